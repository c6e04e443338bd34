"""A state belongs to its sequence, whatever is pending in its slot."""

import copy
import pickle
import random

import pytest
import torch

from inlay import Status, gdn
from inlay.gdn import Batch, Pool
from tests.client import BAD_INDEX, NON_FINITE
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer
from tests.support import refused
from tests.tensors import same_bits


@pytest.fixture
def layer(bench):
    return gdn_layer(bench.device, bench.dtype, (2, 6), (32, 64))


def committed_both_ways(bench, layer, slots=3, dtype=torch.float32):
    """Two pools with the same tokens, which in the second are pending."""
    pools = [bench.pool(layer, slots, dtype, replay=True) for _ in range(2)]
    for pool, defer in zip(pools, [False, True], strict=True):
        layer.verify(pool, *gdn_inputs(layer, slots, 4)).commit(bench.numbers(*[3] * slots), defer)
    return pools


READS = {
    "states": lambda pool: pool,
    "slice": lambda pool: pool[1:],
    "every other": lambda pool: pool[::2],
    "gather": lambda pool: pool[[2, 0]],
    "one slot": lambda pool: pool[1],
    "deepcopy": copy.deepcopy,
    "pickle": lambda pool: pickle.loads(pickle.dumps(pool)),
    "another pool": lambda pool: Pool(pool.stored_states, pool.conv_states, pool.records),
}


@pytest.mark.parametrize("read", READS)
def test_whoever_reads_a_pool_sees_the_committed_tokens(bench, layer, read):
    assert same_states(*map(READS[read], committed_both_ways(bench, layer)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_random_overwrites_end_pending_records(bench, layer, dtype):
    """Writes go to the tensors as they lie, as a C host's do. The twin never defers."""
    pools, chance = committed_both_ways(bench, layer, 4, dtype), random.Random(0)
    saved = bench.copy(pools[0])

    def overwrite(pool, way, source, target):
        one, other = bench.numbers(source), bench.numbers(target)
        if way == "zero":
            pool.stored_states[target] = pool.conv_states[target] = 0
        elif way == "restore":
            pool.stored_states[target], pool.conv_states[target] = saved.states[0], saved.conv_states[0]
        elif way == "reset":
            layer.reset(pool, other)
        elif way == "copy":
            layer.copy(pool, one, other)
        elif way == "snapshot":
            where = {"snapshots": [pool], "snapshot_slots": bench.numbers([target, -1, -1, -1])}
            layer.verify(pool, *gdn_inputs(layer, 1, 1), Batch(slots=one), **where)
        elif way == "without records":
            fresh = Batch(slots=other, has_state=bench.numbers(0).bool())
            layer.prefill(Pool(pool.stored_states, pool.conv_states), *gdn_inputs(layer, 1, 3), fresh)
        else:
            others = [slot for slot in range(4) if slot != source]
            fork = Batch(slots=bench.numbers(*[source] * 3), destination_slots=bench.numbers(*others))
            getattr(layer, way)(pool, *gdn_inputs(layer, *[3, 5][: 1 + (way == "prefill")]), fork)

    ways = ["zero", "restore", "reset", "copy", "snapshot", "without records", "prefill", "decode"]
    for step in range(60):
        way, slots = ways[step % len(ways)], chance.sample(range(4), 2)
        inputs, accepted = gdn_inputs(layer, 4, 4, seed=step), bench.numbers(*chance.choices([1, 2, 3, 4], k=4))
        outs = []
        for pool, defer in zip(pools, [False, True], strict=True):
            overwrite(pool, way, *slots)
            window = layer.verify(pool, *inputs)
            window.commit(accepted, defer)
            outs.append(window.out)
        assert same_bits(*outs), way
    assert same_states(*pools) and pools[1].states.isfinite().all()


def test_a_call_that_is_denied_the_records_says_so(bench, layer):
    _, pool = committed_both_ways(bench, layer)
    out = layer.decode(Pool(pool.stored_states, pool.conv_states), *gdn_inputs(layer, 3), Batch(status=bench.status))
    assert bench.faults() == NON_FINITE and out.isnan().all()


@pytest.mark.parametrize("later", ["verify", "reset", "copy", "snapshots"])
def test_committing_a_replaced_window_is_an_error(bench, layer, later):
    pool, side = bench.pool(layer, 3, replay=True), bench.pool(layer, 8)
    options = {"snapshots": [side[position::4] for position in range(4)]} if later == "snapshots" else {}
    window = layer.verify(pool, *gdn_inputs(layer, 2, 4), **options)
    twin = bench.copy(pool)
    layer.verify(twin, *(part[:, :2] for part in gdn_inputs(layer, 2, 4)), advance=True)
    if later == "reset":
        layer.reset(pool, bench.numbers(0))
    elif later == "copy":
        layer.copy(pool, bench.numbers(2), bench.numbers(0))
    else:
        layer.verify(pool, *gdn_inputs(layer, 1, 4, seed=9), **options)
    before = bench.copy(pool)
    with refused(Status.INVALID_ARGUMENT, "replaced by a later call"):
        window.commit(bench.numbers(2, 2))
    assert same_states(pool[0], before[0]) and same_states(pool[1], twin[1])


def test_windows_that_share_nothing_are_committed_in_any_order(bench, layer):
    pool, side, inputs = bench.pool(layer, 4, replay=True), bench.pool(layer, 4), gdn_inputs(layer, 1, 1)
    twin, windows = bench.copy(pool), []
    for slot, options in enumerate([{}, {}, {"snapshots": [side[::2]]}, {"snapshots": [side[1::2]]}]):
        batch = Batch(slots=bench.numbers(slot))
        windows.append(layer.verify(pool, *inputs, batch, **options))
        layer.verify(twin, *inputs, batch, advance=True)
    for window in windows:
        window.commit(bench.numbers(1))
    assert same_states(pool, twin)


def test_by_default_a_c_hosts_windows_are_told_apart_by_their_inputs(bench, layer, monkeypatch):
    engines = gdn._layer._engines

    def without_ids(function, args, *others, call=engines.call):
        args.window_id = 0
        call(function, args, *others)

    monkeypatch.setattr(engines, "call", without_ids)
    pool, batch = bench.pool(layer, 1, replay=True), Batch(status=bench.status)
    windows = [layer.verify(pool, *gdn_inputs(layer, 1, 4, seed=seed), batch) for seed in range(2)]
    for window, fault in zip(windows, [BAD_INDEX, 0], strict=True):
        window.commit(bench.numbers(2))
        assert bench.faults() == fault


def test_a_window_cannot_be_copied(bench, layer):
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(layer.verify(bench.pool(layer, 1, replay=True), *gdn_inputs(layer, 1, 2)))
