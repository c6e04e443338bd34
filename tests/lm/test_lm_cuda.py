"""What only a GPU can show: published shapes, long contexts, graphs, streams and contexts."""

import contextlib
import shutil

import numpy as np
import pytest
import torch

from tests.client import CUDA, Backend, random_ids, relative_error
from tests.cuda import driver
from tests.lm import published
from tests.lm.labs import Forward, Lab

pytestmark = pytest.mark.gpu
PATHS = [Backend("cuda", "bf16", portable) for portable in (False, True)]
DECODED = 8
# Each shape has kernels of its own, and compiling them is most of the time.
ALSO_PORTABLE = ("135m", "0.8b", "27b", "h-1b")


@pytest.fixture
def folder(tmp_path):
    """Such checkpoints would soon fill a disk."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def assert_as_close_as_transformers(ours, theirs, expected):
    assert relative_error(ours, expected) <= 1.25 * relative_error(theirs, expected) < 0.2


def in_turn_if_large(name):
    """Side by side, their oracles would fill the GPU."""
    is_large = name.removeprefix("q4-") in ("2b", "4b", "9b", "27b")
    return pytest.param(name, marks=[pytest.mark.xdist_group("large")] * is_large)


@pytest.mark.full
@pytest.mark.parametrize(
    "name", [in_turn_if_large(name) for name in [*published.SHAPES, "q4-135m", "q4-0.8b", "q4-9b", "q4-h-350m"]]
)
@pytest.mark.early
def test_published_shapes(folder, name):
    """Four layers have every kernel of the whole. The two widest heads would take 4 and 5 GB. In Q4_K_M, 0.8B's head
    and 9B's MLP are widened in several panels."""
    shape = name.removeprefix("q4-")
    save, checkpoint = (published.save, folder) if name == shape else (published.save_q4, folder / "model.gguf")
    changes = {"vocab_size": 32000} if shape in ("9b", "27b") else {}
    model, [ids] = save(checkpoint, shape, num_hidden_layers=4, **changes), random_ids([330], 32000)
    theirs, expected = published.last_logits(model, ids, 2 * DECODED)
    del model
    for path in PATHS if name in ALSO_PORTABLE else PATHS[:1]:
        with Lab(checkpoint, path, slots=24, max_tokens=320, max_sequences=24, max_context=330) as lab:
            for slot in range(24):
                lab.prefill([ids[: -2 * DECODED]], [slot], outputs=[])
            tail = lab.prefill([ids[-2 * DECODED : -DECODED]] * 24, outputs=["token_logits"]).token_logits
            assert_as_close_as_transformers(tail[-DECODED:], theirs[:DECODED], expected[:DECODED])
            # A batch for each instance of the streamed product.
            results = [
                np.stack([lab.decode([at] * len(slots), slots, outputs=["logits"]).logits[-1] for at in ids[-DECODED:]])
                for slots in (range(1), range(1, 6), range(6, 24))
            ]
            assert_as_close_as_transformers(results[0], theirs[DECODED:], expected[DECODED:])
            assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


@pytest.mark.full
@pytest.mark.early
def test_a_context_of_32768(folder):
    model, [ids] = published.save(folder, "0.8b", num_hidden_layers=4, vocab_size=32000), random_ids([32768], 32000)
    model.set_attn_implementation("in_blocks")
    theirs, expected = published.last_logits(model, ids, 2 * DECODED)
    del model
    for path in PATHS:
        with Lab(folder, path, slots=2, max_tokens=5000, max_sequences=1, max_context=32768) as lab:
            for piece in np.array_split(ids[: -2 * DECODED], 7):
                assert lab.prefill([piece], [1], outputs=[]).status == 0
            assert_as_close_as_transformers(lab.feed(ids[-2 * DECODED :], [DECODED], 1), theirs, expected)


@pytest.mark.parametrize("path", PATHS, ids=str)
def test_a_prefill_in_a_graph_replays_on_a_changed_batch(tiny_lm, architecture, path):
    with Lab(tiny_lm(architecture), path) as lab, driver.entered(lab.device.context):
        stream, call = lab.device.create_stream(), Forward(lab, np.zeros(200), [0, 1, 2], [0, 0, 0, 0])
        with contextlib.closing(driver.Graph(stream, lambda: call.enqueue(stream))) as graph:
            assert np.isnan(call.results(stream).logits).all()
            for seed, (offsets, slots) in enumerate([([0, 3, 70, 200], [2, 0, 3]), ([0, 7, 7, 30], [1, -1, 0])]):
                [ids] = random_ids([200], 301, seed)
                for name, values in {"token_ids": ids, "offsets": offsets, "slot_ids": slots}.items():
                    call.buffers[name].write(values)
                lab.empty_slots(), lab.workspace.fill()
                graph.replay()
                replayed = call.results(stream)
                lab.empty_slots()
                rows = slice(offsets[-1])
                assert replayed.status == 0 and np.isfinite(replayed.token_logits[rows]).all()
                assert (replayed.token_logits[rows] == lab.prefill([ids], slots, offsets).token_logits[rows]).all()


def test_a_call_only_enqueues_on_the_given_stream(tiny_lm):
    [ids], side = random_ids([100], 301), torch.cuda.Stream()
    with Lab(tiny_lm("qwen"), CUDA) as lab:
        expected, call = lab.prefill([ids], [1]), Forward(lab, ids, [0], [0, 100])
        late, source = torch.zeros(100, dtype=torch.int32).cuda(), torch.tensor(ids).int().cuda()
        call.args.token_ids = late.data_ptr()
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            torch.cuda._sleep(1_000_000_000)
            late.copy_(source)
        call.enqueue(side.cuda_stream)
        assert not side.query()
        assert (call.results(side.cuda_stream).logits == expected.logits).all()


def test_a_context_that_is_not_the_primary_one(tiny_lm):
    [ids] = random_ids([40], 301)
    with Lab(tiny_lm("granite"), CUDA) as lab, driver.own_context() as own:
        with driver.entered(own):
            other = Lab(tiny_lm("granite"), CUDA)
        with other, driver.entered(lab.device.context):
            assert other.device.context == own != lab.device.context
            assert (other.feed(ids, [36]) == lab.feed(ids, [36])).all()
            assert driver.current_context() == lab.device.context


def test_slots_beyond_4_gib(tiny_lm):
    [ids] = random_ids([40], 301)
    with Lab(tiny_lm("qwen"), CUDA, slots=130, max_context=65536) as lab:
        assert 129 * lab.slot_size > 1 << 32
        assert (lab.feed(ids, [36], 129) == lab.feed(ids, [36], 0)).all()
