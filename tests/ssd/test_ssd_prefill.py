"""Prefill in the shapes that Hopper runs as a pipeline."""

from dataclasses import replace

import pytest
import torch

from inlay.ssd import Batch
from tests.ops.recurrent import assert_close, same_states
from tests.oracles.recurrent import normal, ssd_inputs, ssd_layer, ssd_reference
from tests.ssd.test_ssd_accuracy import check_lengths, shaped
from tests.tensors import same_bits


@pytest.mark.parametrize("shape", [(4, 64, 128, 2), (3, 64, 64, 1), (1, 128, 128, 1)], ids=str)
def test_segments(every, shape):
    slow = torch.full([shape[0]], -7.0, device=every.device)
    layer = ssd_layer(every.device, **shaped(shape), dt_bias=slow, d=normal(every.device, 3)(*shape[:2]))
    check_lengths(every, layer, [513, 0, 1, 1600, 512])


def test_many_heads_scan_a_long_sequence_whole(bench):
    check_lengths(bench, ssd_layer(bench.device, whole=bench.dtype, **shaped((52, 64, 64, 2))), [450, 3, 65])


@pytest.mark.parametrize("hazard", ["total decay", "no decay", "large states"])
def test_hazards_in_prefill(every, hazard):
    layer = ssd_layer(every.device, **shaped((2, 64, 128, 1)))
    x, dt, b, c, _ = ssd_inputs(layer, every.dtype, 1, 300)
    if hazard == "total decay":
        dt[:, 3::7], dt[:, 40:120] = 100, 30
    else:
        layer = replace(layer, a=layer.a - 30)
    if hazard == "large states":
        x.abs_().mul_(30), b.abs_(), c.div_(100), dt.add_(5)
    pool = every.pool(layer, 1)
    expected = ssd_reference(layer, pool, x, dt, b, c)
    assert_close(layer.prefill(pool, x, dt, b, c), pool, expected)


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16])
def test_neighbours_full_of_nan_change_no_bits(bench, state_type):
    """The second sequence is padding, and the batch fills the GPU."""
    layer, lengths = ssd_layer(bench.device, **shaped((4, 64, 64, 2))), [70, 9, 600, *[1] * 33]
    inputs, start = ssd_inputs(layer, bench.dtype, sum(lengths) + 3)[:4], bench.pool(layer, len(lengths), state_type)
    for part in inputs:
        part[70:79] = part[-3:] = torch.nan
    slots, pool = bench.numbers(0, -1, *range(2, len(lengths))), bench.copy(start)
    batch = Batch(bench.offsets(lengths), slots, status=bench.status)
    out = layer.prefill(pool, *inputs, batch=batch, out=bench.empty(*inputs[0].shape))
    assert out[70:79].isnan().all() and out[-3:].isnan().all() and bench.faults() == 0
    rows = torch.arange(sum(lengths)).split(lengths)
    for index in (0, 2, 35):
        own, alone = [part[None, rows[index]] for part in inputs], bench.copy(start[index : index + 1])
        expected = ssd_reference(layer, alone, *own)
        assert same_bits(layer.prefill(alone, *own), out[None, rows[index]])
        assert same_states(alone, pool[index : index + 1])
        assert_close(out[None, rows[index]], alone, expected)


def test_time_major_and_shared_inputs_give_the_same_bits(bench):
    layer = ssd_layer(bench.device, **shaped((2, 64, 64, 1)))
    x, dt, b, c, _ = (part.transpose(0, 1) for part in ssd_inputs(layer, bench.dtype, 330, 3))
    inputs, pools = [x, dt, b[:1].expand_as(b), c], [bench.pool(layer, 3) for _ in range(2)]
    expected = ssd_reference(layer, pools[0], *inputs)
    out = layer.prefill(pools[0], *inputs)
    assert same_bits(out, layer.prefill(pools[1], *(part.contiguous() for part in inputs))) and same_states(*pools)
    assert_close(out, pools[0], expected)
