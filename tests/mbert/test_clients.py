"""The Python package and the C example."""

import pickle
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import inlay
from inlay import Status
from inlay._native import lib
from tests.client import least_cosine, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import AWKWARD_TEXTS, GRANITE, PASSAGES
from tests.support import ROOT, build_c, refused, run, run_python


@pytest.fixture(scope="module")
def reference(granite):
    return checkpoints.sentence_oracle(granite)


def test_encode_equals_sentence_transformers(device, granite, reference):
    texts = PASSAGES + AWKWARD_TEXTS
    with inlay.Encoder(granite, device=device.device, precision=device.precision) as encoder:
        ours, expected = encoder.encode(texts), reference.encode(texts)
        assert (ours.dtype, ours.shape, encoder.dimension, encoder.max_length) == (np.float32, (24, 384), 384, 8192)
        assert max(map(relative_error, ours, expected)) <= device.tolerance
        assert least_cosine(ours, expected) >= 0.9999
        unit = reference.encode(texts[0], prompt="a ", normalize_embeddings=True)
        assert relative_error(encoder.encode(texts[0], prompt="a ", normalize=True), unit) <= device.tolerance


def test_a_hub_name_is_fetched():
    checkpoints.require_hub(GRANITE)
    reference = checkpoints.sentence_oracle(checkpoints.published_or_skip(GRANITE))
    assert relative_error(inlay.Encoder(GRANITE).encode(["text"]), reference.encode(["text"])) <= 2e-4


def test_any_iterable_of_strings_will_do(tiny):
    encoder = inlay.Encoder(tiny)
    expected = encoder.encode(["a", "b"])
    for texts in (("a", "b"), iter("ab"), np.array(["a", "b"])):
        assert (encoder.encode(texts) == expected).all()
    assert encoder.encode([]).shape == (0, 128)
    with ThreadPoolExecutor(4) as pool:
        assert all((vectors == expected).all() for vectors in pool.map(encoder.encode, [["a", "b"]] * 20))


@pytest.mark.parametrize("texts", [b"ab", {"title": "a", "text": "b"}, {"a", "b"}], ids=["bytes", "dict", "set"])
def test_what_would_iterate_into_something_else_is_refused(tiny, texts):
    with pytest.raises(TypeError, match=f"texts is of type {type(texts).__name__}"):
        inlay.Encoder(tiny).encode(texts)


def test_an_encoder_has_no_settings_that_do_nothing(tiny):
    encoder = inlay.Encoder(tiny)
    for name in ("max_length", "dimension", "device", "batch_size"):
        with pytest.raises(AttributeError, match=name):
            setattr(encoder, name, 8)
    assert (encoder.max_length, encoder.dimension) == (1024, 128)


def test_errors_become_exceptions(tiny):
    with refused(Status.BAD_FILE, "no-such-folder is not a folder"):
        inlay.Encoder("no-such-folder")
    for arguments, words in [({"device": "gpu"}, "device is 'gpu'"), ({"precision": "fp16"}, "f32, f16, bf16")]:
        with pytest.raises(ValueError, match=words):
            inlay.Encoder(tiny, **arguments)
    with inlay.Encoder(tiny) as encoder:
        with refused(Status.INVALID_ARGUMENT, "texts[1] is not valid UTF-8"):
            encoder.encode(["fine", "lone \udc80"])
        with pytest.raises(TypeError, match=r"texts\[1\] is of type float"):
            encoder.encode(["fine", float("nan")])
        with pytest.raises(ValueError, match="max_length is 18446744073709551626"):
            encoder.encode("fine", max_length=2**64 + 10)
    with refused(Status.INVALID_HANDLE, "destroyed"):
        encoder.encode("closed")
    assert pickle.loads(pickle.dumps(inlay.InlayError("text", Status.BUSY))).status == Status.BUSY


def test_a_failure_is_raised_even_if_a_finalizer_erases_its_reason(tiny, monkeypatch):
    encoder, garbage, check = inlay.Encoder(tiny), [inlay.Encoder(tiny)], lib.mbert_embed.errcheck
    monkeypatch.setattr(lib.mbert_embed, "errcheck", lambda *given: garbage.clear() or check(*given))
    with refused(Status.INTERNAL, "garbage collection"):
        encoder.encode("lone \udc80")


def test_the_progress_bar_is_optional(tiny, capfd):
    encoder = inlay.Encoder(tiny)
    encoder.encode(PASSAGES)
    assert capfd.readouterr() == ("", "")
    encoder.encode(PASSAGES, progress=True)
    assert "16/16" in capfd.readouterr().err


def test_each_thread_learns_how_many_of_its_texts_were_cut(tiny):
    with inlay.Encoder(tiny) as encoder, ThreadPoolExecutor(1) as other:
        assert encoder.cut_count == 0
        encoder.encode(["a", "tide " * 50, "tide " * 50], max_length=8)
        assert other.submit(lambda: (encoder.encode("tide " * 50, max_length=8), encoder.cut_count)).result()[1] == 1
        assert encoder.cut_count == 2
        encoder.encode("a")
        assert encoder.cut_count == 0


def test_ctrl_c_stops_a_long_job(tiny):
    # A background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    encoder, start = inlay.Encoder(tiny), time.perf_counter()
    threading.Timer(0.5, signal.pthread_kill, [threading.main_thread().ident, signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        encoder.encode(PASSAGES * 5000)
    assert time.perf_counter() - start < 10
    assert np.isfinite(encoder.encode("still usable")).all()


def test_only_a_call_that_can_be_long_starts_a_thread(device, tiny, monkeypatch):
    with inlay.Encoder(tiny, device.device, max_tokens=40) as encoder:
        threads = []
        monkeypatch.setattr(lib, "mbert_embed", lambda *_: threads.append(threading.current_thread()))
        for texts, prompt in [(["a", "b"], ""), ([""] * 9000, ""), (["a", "b" * 70_000], ""), (["a"] * 99, "p" * 999)]:
            encoder.encode(texts, prompt=prompt)
    assert [thread is threading.main_thread() for thread in threads] == [True, False, False, False]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "cuda:0"])
def test_cuda_works_without_pytorch(tiny, tmp_path, name):
    code = """
import sys, inlay
print(*inlay.Encoder(sys.argv[1], sys.argv[2], max_tokens=40).encode("some text"))
assert "torch" not in sys.modules
"""
    printed = run_python(code, tiny, name, INLAY_CACHE_DIR=tmp_path, INLAY_LIBRARY_PATH=None)
    assert relative_error(np.array(printed.split(), float), inlay.Encoder(tiny).encode("some text")) <= 0.02


def test_the_c_example_ranks_as_the_reference_does(device, granite, granite_weights, reference, tmp_path):
    program = build_c(ROOT / "examples_c/rank.c", tmp_path)
    chosen, query, *hits = run(program, *["--cpu"] * (device.device == "cpu"), granite).splitlines()
    assert chosen.startswith(f"Device: {device.device.upper()}")
    scores, passages = zip(*(hit.split("  ") for hit in hits), strict=True)
    vectors = reference.encode([query.removeprefix("Query: "), *passages], normalize_embeddings=True)
    assert np.array(scores, float) == pytest.approx(vectors[1:] @ vectors[0], abs=1.5e-3)
    assert len(passages) == 4 and list(scores) == sorted(scores, key=float, reverse=True)
    assert "tides" in passages[0] or granite_weights == "random"
