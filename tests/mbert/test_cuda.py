"""What only a GPU can show: graphs, streams, contexts, large offsets, start-up time and the sanitizers."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import transformers

import inlay
from inlay import Status
from inlay import _native as native
from inlay._native import lib, make
from tests.client import CUDA, Backend, Buffer, Call, Host, open_model, random_ids, relative_error, text_args
from tests.cuda import driver
from tests.mbert import checkpoints
from tests.mbert.checkpoints import VOCABULARY
from tests.support import refused, sanitize

pytestmark = pytest.mark.gpu
PATHS = [Backend("cuda", kind, portable) for kind in ("f16", "int8") for portable in (False, True)]
each_path = pytest.mark.parametrize("path", [*PATHS, Backend("cuda", "tf32")], ids=str)


@each_path
@pytest.mark.parametrize("tokens", [40, 200, 1000, 3000])
def test_a_graph_replays_on_changed_inputs(small, path, tokens):
    with Host(small["head64"], path, max_tokens=tokens) as host, driver.entered(host.device.context):
        stream, call = host.device.create_stream(), Call(host, random_ids([tokens // 4] * 4, VOCABULARY))
        with contextlib.closing(driver.Graph(stream, lambda: call.enqueue(stream))) as graph:
            hopper = inlay.gpus()[0].compute_capability == 90 and not path.portable
            # In INT8, a kernel quantises the input of every product but the first.
            quantisers = 15 * (path.precision == "int8" and tokens > (1024 if hopper else 48))
            assert (
                graph.nodes == (4 if hopper and tokens <= 48 and path.precision != "tf32" else 5) * 4 + 5 + quantisers
            )
            assert np.isnan(call.results(stream).tokens).all()
            for seed, offsets in enumerate([[0, 3, tokens // 3, 2 * tokens // 3, tokens], [0, 7, 7, 30, 30]]):
                [ids] = random_ids([tokens], VOCABULARY, seed + 1)
                call.buffers["token_ids"].write(ids)
                call.buffers["offsets"].write(offsets)
                call.buffers["token_embeddings"].fill()
                host.workspace.fill()
                graph.replay()
                replayed = call.results(stream)
                assert replayed.status == 0 and replayed.same_bits(host.forward([ids], offsets))
                assert np.isfinite(replayed.tokens[: offsets[-1]]).all()


def test_forward_only_enqueues_on_the_given_stream(tiny):
    import torch

    with Host(tiny, CUDA, max_tokens=512) as host:
        sequences, side = random_ids([100, 300], VOCABULARY), torch.cuda.Stream()
        expected, call = host.forward(sequences), Call(host, sequences)
        late, source = torch.zeros(400, dtype=torch.int32).cuda(), torch.tensor(np.concatenate(sequences)).int().cuda()
        call.args.token_ids = late.data_ptr()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000)
            late.copy_(source)
        call.enqueue(side.cuda_stream)
        assert not side.query()
        assert call.results(side.cuda_stream).same_bits(expected)


def test_a_loading_thread_does_not_break_a_capture(tiny, tmp_path):
    def load():
        with Host(tiny, Backend("cuda", "bf16"), max_tokens=16, cache_dir=tmp_path) as other:
            return other.embed(["text"])

    def work():
        call.enqueue(stream)
        assert np.isfinite(loader.submit(load).result()).all()
        with refused(Status.INVALID_ARGUMENT, "being captured"):
            lib.mbert_embed(host.engine, text_args(["a"]), vector.ctypes.data, 128, stream)

    with Host(tiny, CUDA, max_tokens=16) as host, driver.entered(host.device.context), ThreadPoolExecutor(1) as loader:
        stream, call, vector = host.device.create_stream(), Call(host, [[1, 2, 3]]), np.zeros(128, np.float32)
        with contextlib.closing(driver.Graph(stream, work)) as graph:
            graph.replay()
            assert call.results(stream).same_bits(host.forward([[1, 2, 3]]))


def test_contexts_are_taken_in_order_and_left_as_found(tiny):
    sequences = random_ids([100, 300], VOCABULARY)

    def on_a_fresh_thread():
        with Host(tiny, CUDA, max_tokens=512) as host:
            primary, expected = host.device.context, host.forward(sequences)
            assert driver.current_context() is None
            with driver.own_context() as own:
                with driver.entered(own):
                    other = Host(tiny, CUDA, max_tokens=512)
                    assert other.device.context == own != primary
                    assert host.forward(sequences).same_bits(expected)
                    assert driver.current_context() == own
                with other, driver.entered(primary):
                    assert other.forward(sequences).same_bits(expected)
                    # A context in the config wins over the current one.
                    model = open_model(tiny, CUDA, context=own)
                    lib.mbert_model_load(model, other.weights.address, other.weights.size, None)
                    config = make(native.mbert_config, model=model, max_tokens=512, runtime=other.config.runtime)
                    engine = lib.mbert_create(config, other.workspace.address, other.workspace.size)
                    call, stream = Call(other, sequences), other.device.create_stream()
                    lib.mbert_forward(engine, call.args, stream)
                    assert call.results(stream).same_bits(expected)
                    lib.mbert_destroy(engine), lib.mbert_model_destroy(model)
                    assert driver.current_context() == primary
        assert driver.current_context() is None

    with ThreadPoolExecutor(1) as thread:
        thread.submit(on_a_fresh_thread).result()


def test_host_pointers_and_short_allocations_are_refused(tiny):
    with Host(tiny, CUDA, max_tokens=8192) as host:
        ids = np.ones(3, np.int32)
        with refused(Status.INVALID_ARGUMENT, "token_ids", "not memory of this GPU"):
            host.forward([ids], token_ids=ids.ctypes.data)
        with refused(Status.INVALID_ARGUMENT, "token_embeddings needs 4096000 bytes"):
            host.forward([[1] * 1000] * 8, token_embeddings=Buffer(host.device, 1000).address)
        assert host.forward([ids]).status == 0


def test_an_unwritable_cache_only_warns(tiny, caplog):
    with Host(tiny, CUDA, max_tokens=16, cache_dir="/proc/inlay") as host:
        assert np.isfinite(host.embed(["text"])).all()
    assert "cannot write /proc/inlay/" in caplog.text


@pytest.mark.full
@pytest.mark.xdist_group("large")
@each_path
def test_offsets_beyond_32_bits(tmp_path, path):
    """4.3 million tokens put the last rows of every buffer past 2³¹ bytes, and those of q, k and v past 2³¹ values."""
    folder = checkpoints.save_small(tmp_path, "head64", num_hidden_layers=2)
    count, [ids] = 4300, random_ids([1000], VOCABULARY)
    with Host(folder, path, max_tokens=1000 * count, max_sequences=count) as host:
        call = Call(host, [ids] * count)
        call.enqueue()
        first, last = (call.buffers["token_embeddings"].read_rows(range(at, at + 1000)) for at in (0, 4_299_000))
        pooled = call.buffers["pooled"].read()
        host.workspace.check_guards()
    assert relative_error(first, checkpoints.Oracle(folder)(ids)) <= path.tolerance
    assert (first == last).all() and (pooled == pooled[0]).all()


@pytest.mark.full
def test_create_is_quick(granite, tmp_path, record_property):
    with Host(granite, CUDA, max_tokens=16384) as host:
        config = make(native.inlay_runtime_config, cache_dir=str(tmp_path))
        host.config.runtime, host.config.max_threads = lib.inlay_runtime_create(config), 2
        for limit in (20, 1):
            start = time.perf_counter()
            engine = lib.mbert_create(host.config, host.workspace.address, host.workspace.size)
            seconds = time.perf_counter() - start
            lib.mbert_destroy(engine)
            record_property("seconds", seconds)
            assert seconds < limit
        lib.inlay_runtime_destroy(host.config.runtime)


@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize(
    ("shape", "precision", "portable", "task"),
    [
        *((shape, "f16", portable, "Sequence") for shape in checkpoints.SHAPES for portable in (False, True)),
        ("head64", "fp8", False, "Token"),
        ("head64", "int8", True, "Sequence"),
        ("head32", "tf32", False, "Token"),
    ],
)
def test_compute_sanitizer_is_clean(tmp_path, shape, precision, portable, task, tool):
    kind, biases = getattr(transformers, f"ModernBertFor{task}Classification"), precision != "f16"
    folder = checkpoints.save_small(tmp_path, shape, kind, num_hidden_layers=2, norm_bias=biases)
    sanitize(tool, Path(__file__).with_name("sanitizer_run.py"), folder, precision, portable)
