"""mbert_tokenize and mbert_embed."""

import ctypes
import random
import shutil
import time

import numpy as np
import pytest
from transformers import AutoTokenizer

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests.client import Host, relative_error, text_args
from tests.mbert import checkpoints
from tests.mbert.checkpoints import AWKWARD_TEXTS, PASSAGES
from tests.support import refused


@pytest.fixture(scope="module")
def host(device, tiny):
    with Host(tiny, device, max_tokens=300, max_sequences=7) as host:
        yield host


@pytest.fixture(scope="module")
def reader(granite):
    with Host(granite, max_tokens=8192) as host:
        yield host


@pytest.mark.parametrize("max_length", [2, 3, 20, 300, 8192])
def test_ids_are_those_of_tokenising_the_whole_text(granite, reader, max_length):
    pieces = [*PASSAGES, *AWKWARD_TEXTS, " " * 300, "-" * 700, "é" * 99, "\n" * 50, "x" * 500]
    generator = random.Random(max_length)
    texts = AWKWARD_TEXTS + ["".join(generator.choices(pieces, k=2 ** (count % 11))) for count in range(33)]
    tokenizer = AutoTokenizer.from_pretrained(granite)
    expected = tokenizer(["so: " + text for text in texts], truncation=True, max_length=max_length).input_ids
    assert reader.tokenize(texts, prompt="so: ", max_length=max_length) == expected


@pytest.mark.parametrize("max_length", [3, 50, 51, 300])
def test_pairs_are_cut_as_whole_texts_would_be(granite, reader, max_length):
    generator = random.Random(max_length)
    firsts, seconds = (
        [" ".join(generator.choices(PASSAGES, k=generator.choice([0, 1, 9, 24, 25]))) for _ in range(40)] for _ in "ab"
    )
    tokenizer = AutoTokenizer.from_pretrained(granite)
    expected = tokenizer(["so: " + text for text in firsts], seconds, truncation=True, max_length=max_length).input_ids
    assert reader.tokenize(firsts, seconds, prompt="so: ", max_length=max_length) == expected


def test_a_pair_of_100_mb_texts_is_cut_within_seconds(reader):
    text = PASSAGES[0].encode() * (100_000_000 // len(PASSAGES[0]))
    args, start = text_args([text], [text]), time.perf_counter()
    assert lib.mbert_tokenize(reader.engine, args, None, 0, None) == 8192
    assert time.perf_counter() - start < 5


@pytest.mark.parametrize("unit", [PASSAGES[0], "a", " ", "\n", "-", "東京", "e\u0301", "[MASK]"])
def test_a_100_mb_text_is_cut_or_refused_within_a_second(reader, granite_weights, unit):
    # Only what has very long tokens may be refused. The small vocabulary has one of 200 spaces.
    sparse = {"published": "-\n", "random": " "}[granite_weights]
    text = unit.encode() * (100_000_000 // len(unit.encode()))
    args, start = text_args([text]), time.perf_counter()
    try:
        assert lib.mbert_tokenize(reader.engine, args, None, 0, None) == 8192
    except native.InlayError as error:
        assert unit in sparse and "texts[0] has only" in str(error)
    assert time.perf_counter() - start < 1


def test_any_number_of_texts_keeps_its_order(host, tiny):
    generator = random.Random(0)
    distinct = [text[: generator.randrange(150)] for text in PASSAGES] + AWKWARD_TEXTS
    choices = [generator.randrange(len(distinct)) for _ in range(1100)]
    expected = checkpoints.sentence_oracle(tiny).encode(distinct)[choices]
    ours = host.embed([distinct[choice] for choice in choices])
    assert max(map(relative_error, ours, expected)) <= host.backend.tolerance


def test_an_empty_list_and_an_empty_text_are_valid(host):
    assert host.embed([]).shape == (0, 128)
    assert lib.mbert_embed(host.engine, native.make(native.mbert_text_args), None, 0, None) == 0
    assert host.tokenize([]) == [] and host.tokenize([""]) == [[1, 2]]


def test_lengths_allow_nul_and_need_no_terminator(host):
    lengths = (ctypes.c_uint64 * 2)(3, 2)
    expected = checkpoints.small_tokenizer()(["a\0b", "on"]).input_ids
    assert host.tokenize([b"a\0b", b"once"], lengths=lengths) == expected


def test_the_capacity_cuts_texts_with_a_warning(host, caplog):
    assert len(host.tokenize([" ".join(PASSAGES)])[0]) == 300
    assert "cut at max_tokens, 300" in caplog.text


@pytest.mark.parametrize(
    ("texts", "fields", "words"),
    [
        (["fine"] * 600 + [b"caf\xe9 au lait"], {}, ["texts[600]", "UTF-8 at byte 3"]),
        (["fine", None], {}, ["texts[1] is NULL"]),
        (["fine"] * 600 + [" " * 1_000_000], {"max_length": 300, "prompt": b"\xff"}, ["args.prompt", "UTF-8"]),
        (["fine"], {"count": -1}, ["args.count is -1"]),
        (["fine"], {"max_length": 301}, ["max_length", "is 301", "to 300"]),
        (["fine"], {"max_length": 1}, ["max_length", "from 2"]),
        (["fine"], {"prompt_name": "title"}, ['prompt_name is "title"']),
        (["fine"], {"prompt_name": "query", "prompt": "x"}, ["both"]),
        (["fine"], {"prompt": "x" * 100_000}, ["prompt", "65536"]),
        (["fine"], {"seconds": [b"\xff"]}, ["second_texts[0]", "UTF-8"]),
        (["fine"], {"seconds": ["too"], "max_length": 2}, ["max_length", "from 3"]),
        (["fine"], {"dimension": 0}, ["args.dimension is 0"]),
        (["fine"], {"pooling": 9}, ["args.pooling is 9"]),
        (["fine"], {"normalize": 2}, ["args.normalize is 2"]),
    ],
)
def test_a_refused_call_writes_nothing_and_leaves_the_engine_usable(host, texts, fields, words):
    before, vectors = host.embed(["fine"]), np.full((len(texts), 128), 7, np.float32)
    with refused(Status.INVALID_ARGUMENT, *words):
        lib.mbert_embed(host.engine, text_args(texts, **fields), vectors.ctypes.data, vectors.size, None)
    assert (vectors == 7).all() and (host.embed(["fine"]) == before).all()


def test_a_huge_text_of_few_tokens_is_refused_before_any_work(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    checkpoints.edit_json(
        folder / "tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "x"}, "content": ""}
    )
    vectors = np.full((601, 128), 7, np.float32)
    with Host(folder, max_tokens=64) as host, refused(Status.INVALID_ARGUMENT, "texts[600] has only 0 tokens"):
        lib.mbert_embed(host.engine, text_args(["a"] * 600 + ["x" * 10**6]), vectors.ctypes.data, vectors.size, None)
    assert (vectors == 7).all()


def test_short_outputs_are_refused(host):
    room = np.zeros(300, np.int64)
    with refused(Status.INVALID_ARGUMENT, "capacity is 255 floats", "need 256"):
        lib.mbert_embed(host.engine, text_args(["a", "b"]), room.ctypes.data, 255, None)
    with refused(Status.INVALID_ARGUMENT, "capacity is 5 ids", "have 6"):
        lib.mbert_tokenize(host.engine, text_args(["a", "b"]), room.ctypes.data, 5, room[100:].ctypes.data)
    assert not room.any()


def test_a_call_counts_the_texts_that_it_cuts(host):
    rng, count = random.Random(0), ctypes.c_int64(-1)
    texts, seconds = ([rng.choice(PASSAGES)[: rng.randrange(60)] for _ in range(600)] for _ in range(2))
    for others in (None, seconds):
        lengths = np.array([len(ids) for ids in host.tokenize(texts, others, cut_count=ctypes.addressof(count))])
        assert count.value == 0
        # Some texts just fit.
        limit = int(np.sort(lengths)[300])
        host.tokenize(texts, others, max_length=limit, cut_count=ctypes.addressof(count))
        assert count.value == (lengths > limit).sum() > 0
    host.embed(["a", "tide " * 100_000, "", "tide " * 20], max_length=8, cut_count=ctypes.addressof(count))
    assert count.value == 2


def test_a_cancelled_call_keeps_its_finished_rows_and_the_engine(host):
    flag, texts = ctypes.c_int32(), ["a"] * 40
    whole, vectors = host.embed(texts), np.zeros((40, host.info.dimension), np.float32)
    cancel = native.inlay_progress_callback(lambda *_: setattr(flag, "value", 1) or 0)
    args = text_args(texts, progress=cancel, cancel=ctypes.addressof(flag))
    with refused(Status.CANCELLED, "cancel flag"):
        lib.mbert_embed(host.engine, args, vectors.ctypes.data, vectors.size, None)
    assert (vectors[:7] == whole[:7]).all() and not vectors[14:].any()
    with refused(Status.CANCELLED, "cancel flag"):
        host.tokenize(texts, cancel=ctypes.addressof(flag))
    flag.value = 0
    assert (host.embed(texts, cancel=ctypes.addressof(flag)) == whole).all()


def test_progress_is_reported_and_can_cancel(host):
    seen = []
    report = native.inlay_progress_callback(lambda _, done, total: seen.append((done, total)) or 0)
    whole = host.embed(["a"] * 20, progress=report)
    assert seen == [(7, 20), (14, 20), (20, 20)]
    vectors = np.zeros_like(whole)
    args = text_args(["a"] * 20, progress=native.inlay_progress_callback(lambda *_: 1))
    with refused(Status.CANCELLED, "after 7 of 20"):
        lib.mbert_embed(host.engine, args, vectors.ctypes.data, vectors.size, None)
    assert (vectors[:7] == whole[:7]).all() and not vectors[7:].any()


def test_a_tokenizer_of_another_checkpoint_is_an_error(device, tmp_path):
    folder = checkpoints.save_small(tmp_path, vocab_size=100)
    with Host(folder, device, max_tokens=256) as host, refused(Status.BAD_FILE, "outside the vocabulary of 100"):
        host.embed(PASSAGES[:1])


def test_text_needs_the_tokenizer(tiny):
    with Host(tiny, load_tokenizer=0, max_tokens=8) as host, refused(Status.INVALID_ARGUMENT, "load_tokenizer"):
        host.embed(["a"])
