"""In a batch that fills the GPU several times, each sequence gets the bits that it gets alone."""

import random

import pytest
import torch

from inlay._pools import Batch
from tests.client import BAD_INDEX, CUDA, SIMULATED
from tests.ops.recurrent import Bench, same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer, ssd_inputs, ssd_layer
from tests.tensors import same_bits

pytestmark = pytest.mark.gpu
SEQUENCES, PADDING = 23, 99
GDN_CASES = {
    "small": (torch.float32, {"sizes": (32, 64), "write_interval": 7}),
    "16-bit": (torch.bfloat16, {"sizes": (64, 32), "keys_innermost": True, "max_window": 6, "width": 3}),
    "published": (torch.float32, {"sizes": (128, 128), "keys_innermost": True, "write_interval": 8}),
    "wide-keys": (torch.float16, {"sizes": (256, 128), "write_interval": 3}),
    "wide-values": (torch.float32, {"sizes": (128, 256), "write_interval": 5}),
}
SSD_CASES = {
    "small": (torch.float32, {"head_size": 32, "state_size": 48, "write_interval": 16}),
    "published": (torch.float32, {"head_size": 64, "state_size": 128, "write_interval": 12}),
    "16-bit": (torch.float16, {"head_size": 96, "state_size": 16, "write_interval": 5}),
    "wide": (torch.bfloat16, {"head_size": 80, "state_size": 192, "write_interval": 3}),
}


@pytest.fixture
def bench(monkeypatch):
    """On so few multiprocessors that one sequence is a small batch, and SEQUENCES a large one."""
    monkeypatch.setenv("FAKE_CUDA_MULTIPROCESSORS", "2")
    with Bench(CUDA) as bench:
        yield bench


def some_slots(chance):
    """With a padding row and a bad one."""
    return chance.sample([*chance.sample(range(SEQUENCES), SEQUENCES - 2), PADDING, -4], SEQUENCES)


def call(bench, layer, kind, pool, side, inputs, rows):
    """`rows` has a slot, a length, whether it has a state, and how many tokens are accepted, for each sequence."""
    slots, lengths, has_state, accepted = (bench.numbers(*column) for column in zip(*rows, strict=True))
    out = torch.zeros_like(inputs[1])
    if kind == "decode":
        return layer.decode(pool, *inputs, Batch(slots=slots, has_state=has_state.bool(), status=bench.status), out)
    batch, options = Batch(bench.offsets(lengths.tolist()), slots, status=bench.status), {}
    if kind == "snapshots":
        window = layer.max_window
        places = slots.clamp(0, SEQUENCES - 1)[:, None] * window + bench.numbers(*range(window))
        options = {"snapshots": [side] * window, "snapshot_slots": places}
    layer.verify(pool, *inputs, batch, out, **options).commit(accepted, defer=True)
    return out


@pytest.mark.parametrize("case", GDN_CASES)
def test_gdn(bench, case):
    (state_type, options), chance = GDN_CASES[case], random.Random(case)
    layer = gdn_layer(bench.device, bench.dtype, heads=(1, 3), padding_slot=PADDING, **options)
    together, alone = (bench.pool(layer, SEQUENCES, state_type, replay=True) for _ in range(2))
    side = bench.pool(layer, SEQUENCES * layer.max_window, state_type)
    kinds = ["replay", "decode", "replay", "snapshots", "decode", "replay", "decode"] * (1 if SIMULATED else 4)
    for step, kind in enumerate(kinds):
        slots = some_slots(chance)
        lengths = [1 if kind == "decode" else chance.randint(0, layer.max_window) for _ in slots]
        rows = [
            (slot, length, chance.random() < 0.9, length and chance.randint(1, length))
            for slot, length in zip(slots, lengths, strict=True)
        ]
        inputs = gdn_inputs(layer, sum(lengths), seed=step)
        outs = call(bench, layer, kind, together, side, inputs, rows).split(lengths)
        assert bench.faults() == BAD_INDEX
        for row, out, *own in zip(rows, outs, *(part.split(lengths) for part in inputs), strict=True):
            if row[1] > 0:
                assert same_bits(call(bench, layer, kind, alone, side, own, [row]), out), (step, row)
        bench.faults()
    layer.flush(together), layer.flush(alone)
    assert same_states(together, alone) and together.states.isfinite().all()


@pytest.mark.parametrize("case", SSD_CASES)
def test_ssd(bench, case):
    (state_type, options), chance = SSD_CASES[case], random.Random(case)
    layer = ssd_layer(bench.device, 2, padding_slot=PADDING, **options)
    together, alone = (bench.pool(layer, SEQUENCES, state_type) for _ in range(2))

    def decode(pool, inputs, slots, has_state):
        batch = Batch(slots=slots, has_state=has_state, status=bench.status)
        return layer.decode(pool, *inputs, batch=batch, out=torch.zeros_like(inputs[0]))

    for step in range(layer.write_interval + (2 if SIMULATED else 30)):
        slots = bench.numbers(*some_slots(chance))
        has_state = bench.numbers(*(chance.random() < 0.97 for _ in range(SEQUENCES))).bool()
        inputs = ssd_inputs(layer, bench.dtype, SEQUENCES, seed=step)
        out = decode(together, inputs, slots, has_state)
        assert bench.faults() == BAD_INDEX
        rows = zip(slots.split(1), has_state.split(1), *(part.split(1) for part in inputs), strict=True)
        assert same_bits(torch.cat([decode(alone, own, slot, has) for slot, has, *own in rows]), out), step
        bench.faults()
    layer.flush(together), layer.flush(alone)
    assert same_states(together, alone) and together.states.isfinite().all()
