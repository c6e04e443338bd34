"""Writing states rarely changes no bit, whatever is done to a pool in between."""

import copy
import dataclasses
import pickle
import random

import pytest
import torch

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from inlay._pools import Batch, Pool
from tests.client import BAD_INDEX, NON_FINITE
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer, ssd_inputs, ssd_layer
from tests.support import refused
from tests.tensors import same_bits

SLOTS = 4
# The family, the write interval, the states' type and the layer.
CASES = {
    "gdn": ("gdn", 8, torch.float32, {"heads": (1, 2), "sizes": (32, 96)}),
    "gdn-bf16": ("gdn", 3, torch.bfloat16, {"heads": (2, 2), "sizes": (64, 32), "keys_innermost": True}),
    "gdn-27b": ("gdn", 16, torch.float32, {"keys_innermost": True}),
    "ssd": ("ssd", 16, torch.float32, {"heads": 4, "groups": 2, "head_size": 32, "state_size": 48}),
    "ssd-f16-whole": ("ssd", 5, torch.float16, {"heads": 2, "head_size": 96, "state_size": 16, "whole": True}),
    "ssd-wide": ("ssd", 2, torch.float32, {"heads": 1, "head_size": 80, "state_size": 192}),
    "ssd-nemotron": ("ssd", 12, torch.float32, {"heads": 128, "groups": 8}),
}
REAL_SIZES = ["gdn-27b", "ssd-nemotron"]


class Twins:
    """A layer that writes at every token and one that does so rarely, with a pool each."""

    def __init__(self, bench, case):
        self.bench, (self.family, self.interval, state_type, options) = bench, CASES[case]
        if case in REAL_SIZES and bench.device == "cpu":
            pytest.skip("a size for the GPU")
        if self.family == "gdn":
            layer, records = gdn_layer(bench.device, bench.dtype, **options), {"replay": True}
        else:
            layer, records = ssd_layer(bench.device, **options | {"whole": options.get("whole") and bench.dtype}), {}
        self.layers = [layer, dataclasses.replace(layer, write_interval=self.interval)]
        self.pools = [bench.pool(layer, SLOTS, state_type, **records) for layer in self.layers]
        self.seed = 0

    def inputs(self, *leading):
        self.seed += 1
        if self.family == "gdn":
            return gdn_inputs(self.layers[0], *leading, seed=self.seed)
        return ssd_inputs(self.layers[0], self.bench.dtype, *leading, seed=self.seed)

    def both(self, work):
        first, second = (work(layer, pool) for layer, pool in zip(self.layers, self.pools, strict=True))
        assert first is None or same_bits(first, second)

    def decode(self, count=SLOTS, batch=None):
        inputs = self.inputs(count)
        self.both(lambda layer, pool: layer.decode(pool, *inputs, batch))


def overwrite(twins, way, source, target, saved):
    """Writes go to the tensors as they lie, as a C host's do."""
    bench = twins.bench
    one, other, prompt = bench.numbers(source), bench.numbers(target), twins.inputs(2, 3)
    fork = Batch(slots=bench.numbers(source, source), destination_slots=bench.numbers(target, -1))

    def work(layer, pool):
        if way == "restore":
            pool.stored_states[target] = saved
        elif way == "zero one head":
            pool.stored_states[target, -1] = 0
        elif way == "reset":
            layer.reset(pool, other)
        elif way == "copy":
            layer.copy(pool, one, other)
        elif way == "flush":
            layer.flush(pool, Batch(slots=bench.numbers(target, target)))
        elif way == "prefill":
            return layer.prefill(pool, *prompt, Batch(slots=bench.numbers(source, target)))
        elif way == "fork by prefill":
            return layer.prefill(pool, *prompt, fork)
        else:
            fresh = Batch(slots=bench.numbers(source, target), has_state=bench.numbers(1, 0).bool())
            return layer.decode(pool, *(part[:, 0] for part in prompt), fork if way == "fork" else fresh)

    twins.both(work)


def speculate(twins, slots, chance):
    bench, lengths = twins.bench, [chance.randint(0, 4) for _ in slots[1:]] + [chance.randint(1, 4)]
    inputs, batch = twins.inputs(sum(lengths)), Batch(bench.offsets(lengths), bench.numbers(*slots))
    accepted = bench.numbers(*(length and chance.randint(1, length) for length in lengths))
    way = chance.choice(["defer"] * 5 + ["at once", "read first", "drop", "advance", "snapshots"])

    def work(layer, pool):
        side = [layer.new_pool(SLOTS, pool.stored_states.dtype) for _ in range(4 * (way == "snapshots"))]
        window = layer.verify(pool, *inputs, batch, snapshots=side, advance=way == "advance")
        assert way != "read first" or pool.states.isfinite().all()
        if way not in ("drop", "advance"):
            window.commit(accepted, defer=way != "at once")
        return window.out

    twins.both(work)


@pytest.mark.parametrize("steps", [48, pytest.param(300, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", CASES)
def test_random_calls_give_the_bits_of_writing_at_every_token(bench, case, steps):
    twins, chance = Twins(bench, case), random.Random(case)
    saved = twins.pools[0].states[0].clone()
    ways = ["restore", "zero one head", "reset", "copy", "flush", "prefill", "fork by prefill", "fork", "fresh"]
    for step in range(steps):
        slots = chance.sample(range(SLOTS), chance.choice([1, 3, SLOTS, SLOTS]))
        if twins.family == "gdn" and chance.random() < 0.5:
            speculate(twins, slots, chance)
        else:
            twins.decode(len(slots), Batch(slots=bench.numbers(*slots), status=bench.status))
        if step % 5 == 4:
            overwrite(twins, ways[step // 5 % len(ways)], *chance.sample(range(SLOTS), 2), saved)
    assert same_states(*twins.pools) and twins.pools[1].states.isfinite().all() and bench.faults() == 0


@pytest.mark.parametrize("case", ["gdn", "ssd"])
def test_cuda_writes_each_head_once_in_an_interval_and_few_at_a_time(bench, case):
    twins, writes = Twins(bench, case), []
    for _ in range(2 * twins.interval):
        before = twins.pools[1].stored_states[..., 1:].clone()
        twins.decode()
        writes.append((before != twins.pools[1].stored_states[..., 1:]).flatten(2).any(2))
    writes = torch.stack(writes).int()
    if bench.backend.engine_device == "cpu":
        assert writes.all()
    else:
        assert (writes.sum(0) == 2).all() and writes.flatten(1).float().mean(1).max() <= 0.25


@pytest.mark.parametrize("case", ["gdn", "ssd"])
def test_whoever_reads_a_pool_sees_every_token(bench, case):
    twins = Twins(bench, case)
    for read in [
        lambda pool: pool[1:],
        lambda pool: pool[::2],
        lambda pool: pool[[2, 0]],
        copy.deepcopy,
        lambda pool: pickle.loads(pickle.dumps(pool)),
    ]:
        twins.decode(), twins.decode()
        assert same_states(*map(read, twins.pools))


@pytest.mark.parametrize("case", ["gdn", "ssd"])
def test_a_state_without_its_records_cannot_pass_for_current(bench, case):
    twins = Twins(bench, case)
    twins.decode()
    (plain, rare), bare = twins.layers, Pool(twins.pools[1].stored_states, twins.pools[1].conv_states)
    with pytest.raises(ValueError, match="the pool has no records"):
        rare.decode(bare, *twins.inputs(SLOTS))
    plain.decode(bare, *twins.inputs(SLOTS), Batch(status=bench.status))
    assert bench.faults() == (NON_FINITE if bench.backend.engine_device == "cuda" else 0)


def test_mamba_2_takes_tokens_of_both_types_on_one_pool(bench):
    twins = Twins(bench, "ssd")
    for bench.dtype in [torch.float16, torch.bfloat16, torch.float16]:
        twins.decode()
    assert same_states(*twins.pools)


def test_a_window_does_not_outlast_the_records_that_it_follows(bench):
    if bench.backend.engine_device == "cpu":
        pytest.skip("the CPU leaves no tokens pending under a window")
    twins = Twins(bench, "gdn")
    twins.decode()
    layer, pool = twins.layers[1], twins.pools[1]
    window = layer.verify(pool, *twins.inputs(SLOTS, 2), Batch(status=bench.status))
    pool.stored_states[1] = 0
    window.commit(bench.numbers(*[2] * SLOTS), defer=True)
    assert bench.faults() == BAD_INDEX and not pool.states[1].any() and pool.states.isfinite().all()


@pytest.mark.parametrize("interval", [0, 17])
def test_the_interval_has_limits(interval):
    config = native.make(native.ssd_config, device=native.DEVICES["cpu"], heads=1, write_interval=interval)
    with refused(Status.INVALID_ARGUMENT, f"config.write_interval is {interval}", 16):
        lib.ssd_records_size(config)
