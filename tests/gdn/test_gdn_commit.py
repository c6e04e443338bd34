"""Commits that must be refused, and the C example."""

import pytest
import torch

from inlay import Status
from inlay.gdn import Batch
from tests.client import BAD_INDEX
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer
from tests.support import ROOT, build_c, refused, run
from tests.tensors import same_bits


@pytest.fixture
def layer(bench):
    return gdn_layer(bench.device, bench.dtype, (2, 6), (32, 32))


@pytest.mark.parametrize("scheme", ["snapshots", "replay", "deferred"])
@pytest.mark.parametrize("count", [0, -1, 4, 17, 2**31 - 1, -(2**31)])
def test_a_bad_count_leaves_only_its_sequence_as_it_was(bench, layer, scheme, count):
    start, inputs, pools = bench.pool(layer, 3, replay=True), gdn_inputs(layer, 3, 3), []
    snapshots = [bench.pool(layer, 3) for _ in range(4 * (scheme == "snapshots"))]
    for middle, fault in [(2, 0), (count, BAD_INDEX)]:
        pools.append(pool := bench.copy(start))
        window = layer.verify(pool, *inputs, Batch(status=bench.status), snapshots=snapshots)
        window.commit(bench.numbers(3, middle, 1), defer=scheme == "deferred")
        layer.flush(pool)
        assert bench.faults() == fault
    assert same_states(pools[1][::2], pools[0][::2]) and same_states(pools[1][1], start[1])
    assert not same_bits(pools[0].states[1], start.states[1])


def test_a_second_replay_a_stale_one_and_a_skipped_snapshot_are_faults(bench, layer):
    pool, inputs, batch = bench.pool(layer, 1, replay=True), gdn_inputs(layer, 1, 3), Batch(status=bench.status)

    def assert_refused(window):
        before = bench.copy(pool)
        window.commit(bench.numbers(2))
        assert bench.faults() == BAD_INDEX and same_states(pool, before)

    window = layer.verify(pool, *inputs, batch)
    window.commit(bench.numbers(2))
    assert_refused(window)
    window = layer.verify(pool, *inputs, batch)
    layer.decode(pool, *(part[:, 0] for part in inputs))
    assert_refused(window)
    assert_refused(layer.verify(pool, *inputs, batch, snapshots=[bench.pool(layer, 1), None, bench.pool(layer, 1)]))


@pytest.mark.parametrize("slot", [-2, 8, 2**31 - 1])
def test_a_bad_snapshot_slot_skips_its_whole_sequence(bench, layer, slot):
    pool, side, inputs = bench.pool(layer, 2), bench.pool(layer, 8), gdn_inputs(layer, 2, 2)
    before, slots = [bench.copy(pool), bench.copy(side)], bench.numbers([0, 1, slot, slot], [4, slot, 6, 7])
    options = {"snapshots": [side] * 4, "snapshot_slots": slots, "advance": True}
    out = layer.verify(pool, *inputs, Batch(status=bench.status), bench.empty(*inputs[1].shape), **options).out
    assert bench.faults() == BAD_INDEX and out[0].isfinite().all() and out[1].isnan().all()
    assert same_states(pool[1], before[0][1]) and same_states(side[2:], before[1][2:]) and same_states(side[1], pool[0])


def test_calls_that_make_no_sense_get_a_message(bench, layer):
    pool, inputs = bench.pool(layer, 1), gdn_inputs(layer, 1, 5)
    with refused(Status.INVALID_ARGUMENT, "5 tokens each", "config.max_window allows 4"):
        layer.verify(pool, *inputs)
    inputs = [part[:, :2] for part in inputs]
    with refused(Status.INVALID_ARGUMENT, "no snapshots", "args.records"):
        layer.verify(pool, *inputs).commit(bench.numbers(1))
    with refused(Status.INVALID_ARGUMENT, "args.has_state", "gdn_prefill"):
        layer.verify(pool, *inputs, Batch(has_state=bench.numbers(0).bool()))
    with refused(Status.INVALID_ARGUMENT, "args.records is NULL"):
        layer.flush(pool)
    with pytest.raises(ValueError, match="laid out as the pool's"):
        layer.verify(pool, *inputs, snapshots=[layer.new_pool(1, torch.bfloat16)])


def test_the_c_example(device, tmp_path):
    output = run(build_c(ROOT / "examples_c/gdn_speculate.c", tmp_path), *["--cpu"] * (device.device == "cpu"))
    assert output.startswith(f"Device: {device.device.upper()}") and "are those of plain decoding" in output
