"""Prefill in the shapes that Hopper runs as a pipeline."""

import pytest
import torch

from inlay import gdn
from inlay.gdn import Batch
from tests.client import NON_FINITE
from tests.gdn.test_gdn_accuracy import HAZARDS, with_hazard
from tests.ops.recurrent import assert_close, same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer, gdn_reference, normal
from tests.tensors import same_bits


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards_in_prefill(every, hazard, seed):
    layer = gdn_layer(every.device, every.dtype, heads=(1, 2), sizes=(128, 64))
    inputs = gdn_inputs(layer, 1, 330, seed=seed)
    layer, pool = with_hazard(hazard, layer, inputs), every.pool(layer, 1)
    if hazard in ("zeros", "tiny"):
        pool.states.zero_(), pool.conv_states.zero_()
    expected = gdn_reference(layer, pool, *inputs)
    assert_close(layer.prefill(pool, *inputs, out=every.empty(*inputs[1].shape)), pool, expected)


@pytest.mark.parametrize(("key_size", "state_type"), [(64, torch.bfloat16), (128, torch.float32)])
def test_a_ragged_batch_that_fills_the_gpu_gives_the_bits_of_each_sequence_alone(bench, key_size, state_type):
    """The second sequence is padding, and full of NaN."""
    layer = gdn_layer(bench.device, bench.dtype, heads=(1, 2), sizes=(key_size, 128), keys_innermost=key_size == 64)
    lengths = [33, 7, 0, 31, 600, 64, *[1] * 34]
    inputs, start = gdn_inputs(layer, sum(lengths) + 3), bench.pool(layer, len(lengths), state_type)
    for part in inputs:
        part[33:40] = part[-3:] = torch.nan
    slots, pool = bench.numbers(0, -1, *range(2, len(lengths))), bench.copy(start)
    batch = Batch(bench.offsets(lengths), slots, status=bench.status)
    out = layer.prefill(pool, *inputs, batch, bench.empty(*inputs[1].shape))
    assert out[33:40].isnan().all() and out[-3:].isnan().all() and bench.faults() == 0
    assert same_states(pool[1:2], start[1:2])
    rows = torch.arange(sum(lengths)).split(lengths)
    for index in (0, 2, 3, 4, 5, 39):
        own, alone = [part[None, rows[index]] for part in inputs], bench.copy(start[index : index + 1])
        expected = gdn_reference(layer, alone, *own)
        assert same_bits(layer.prefill(alone, *own), out[None, rows[index]])
        assert same_states(alone, pool[index : index + 1])
        assert_close(out[None, rows[index]], alone, expected)


@pytest.mark.parametrize("poisoned", ["k", "v", "g", "beta"])
def test_a_nan_stays_visible_and_in_its_own_sequence(bench, poisoned):
    draw = normal(bench.device, 0)
    q, k, v = (draw(2, 70, 1, 64).to(bench.dtype) for _ in range(3))
    inputs = {"q": q, "k": k, "v": v, "g": -draw(2, 70, 1).abs() / 20, "beta": draw(2, 70, 1).sigmoid()}
    inputs[poisoned][0, 50] = torch.nan
    states = bench.memory.copy(draw(2, 1, 64, 64))
    out = gdn.delta_rule(states, **inputs, batch=Batch(status=bench.status), normalize=True)
    assert out[0, 50:].isnan().all() and out[0, :32].isfinite().all() and out[1].isfinite().all()
    assert bench.faults() == NON_FINITE
