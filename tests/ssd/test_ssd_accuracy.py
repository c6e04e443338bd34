"""Prefill and decode against the recurrence in float64."""

from dataclasses import replace

import pytest
import torch

from inlay import _native as native
from inlay import ssd
from inlay._native import lib
from inlay.ssd import Batch
from tests.client import Backend
from tests.ops.recurrent import Bench, assert_close, decode_all, same_states
from tests.oracles.recurrent import normal, ssd_inputs, ssd_layer, ssd_reference
from tests.support import ROOT, build_c, run
from tests.tensors import Engine, error, same_bits

# Heads, head size, state size and groups.
MODELS = [
    *((heads, 64, 128, 1) for heads in (24, 32, 48, 64, 80, 128)),
    *((heads, 64, 128, 8) for heads in (64, 128, 256)),
    (256, 64, 256, 8), (128, 80, 128, 8), (96, 80, 128, 8), (48, 32, 128, 1), (48, 64, 256, 1),
    (32, 128, 256, 1), (24, 128, 256, 1), (32, 128, 256, 2),
]  # fmt: skip
SMALL = {"heads": 6, "head_size": 32, "state_size": 48, "groups": 2}


def shaped(shape):
    return dict(zip(SMALL, shape, strict=True))


def check_lengths(bench, layer, lengths):
    """Packed, and then one more token for each sequence."""
    start, inputs = bench.pool(layer, len(lengths)), ssd_inputs(layer, bench.dtype, sum(lengths))
    pool, token = bench.copy(start), ssd_inputs(layer, bench.dtype, len(lengths), 1, seed=2)
    out = layer.prefill(
        pool, *inputs, Batch(bench.offsets(lengths), status=bench.status), bench.empty(*inputs[0].shape)
    )
    for index, rows in enumerate(torch.arange(sum(lengths)).split(lengths)):
        assert_close(
            out[None, rows],
            pool[index : index + 1],
            ssd_reference(layer, start[index : index + 1], *(part[None, rows] for part in inputs)),
        )
    expected = ssd_reference(layer, pool, *token)
    assert_close(decode_all(layer, pool, token), pool, expected)
    assert bench.faults() == 0


@pytest.mark.parametrize(
    "shape",
    sorted({(2 * groups, *sizes, groups) for _, *sizes, groups in MODELS} | {(1, 16, 16, 1), (2, 256, 240, 2)}),
    ids=str,
)
def test_every_kind_of_shape(every, shape):
    check_lengths(every, ssd_layer(every.device, whole=every.dtype, **shaped(shape)), [0, 1, 63, 64, 65])


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("shape", MODELS, ids=str)
def test_every_model_at_every_length(shape, record_property):
    layer, errors = ssd_layer("cuda", **shaped(shape)), []
    for length in (0, 1, 63, 64, 65, 8191):
        inputs, pool = ssd_inputs(layer, torch.bfloat16, 1, length), layer.new_pool(1)
        expected = ssd_reference(layer, pool, *inputs)
        for path in (Backend("cuda", "bf16"), Backend("cuda", "bf16", portable=True)):
            with Bench(path) as bench:
                out = layer.prefill(own := bench.copy(pool), *inputs, out=bench.empty(*inputs[0].shape))
                assert_close(out, own, expected)
                errors += [error(out, expected[0]), error(own.states, expected[1].states)]
    record_property("error", max(errors))


def test_long_sequences_with_few_heads_are_cut_into_segments(every):
    layer = ssd_layer(every.device, **SMALL, dt_bias=torch.full([6], -7.0, device=every.device))
    check_lengths(every, layer, [256, 257, 1, 1000, *[8191, 9000] * (every.device == "cuda")])


OPTIONS = {
    "gate after the norm": {"gate_after_norm": True, "norm_epsilon": 0.5},
    "one norm": {"norm_groups": 1, "width": 2},
    "no norm or bias": {"norm_weight": None, "conv_bias": None, "dt_bias": None, "d": None, "width": 8},
    "no convolution": {"conv_weight": None, "conv_bias": None},
    "clamp": {"dt_limit": (0.02, 0.05)},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_options(bench, option):
    check_lengths(bench, ssd_layer(bench.device, whole=bench.dtype, **SMALL, **OPTIONS[option]), [70, 3])


@pytest.mark.parametrize("hazard", ["total decay", "no decay", "large states"])
def test_hazards(every, hazard):
    layer = ssd_layer(every.device, **SMALL)
    x, dt, b, c, _ = ssd_inputs(layer, every.dtype, 2, 300)
    if hazard == "total decay":
        dt[:, 3::7], dt[:, 40:90] = 100, 30
    else:
        layer = replace(layer, a=layer.a - 30)
    if hazard == "large states":
        x.abs_().mul_(30), b.abs_(), c.div_(100), dt.add_(5)
    pool = every.pool(layer, 2)
    expected, stepped = ssd_reference(layer, pool, x, dt, b, c), every.copy(pool)
    assert hazard != "large states" or expected[1].states.max() > 5000
    assert_close(layer.prefill(pool, x, dt, b, c), pool, expected)
    assert_close(decode_all(layer, stepped, [x, dt, b, c]), stepped, expected, state_tolerance=1e-5)


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16, torch.float16])
def test_pieces_slots_and_neighbours(every, state_type):
    layer, lengths = ssd_layer(every.device, whole=every.dtype, **SMALL), [33, 0, 2, 700, 5]
    start, inputs = every.pool(layer, 9, state_type), ssd_inputs(layer, every.dtype, sum(lengths))
    start.states[[0, 6]] = inputs[0][-5:] = torch.nan
    sources, destinations, kept = (
        every.numbers(3, 1, 1, 6, -1),
        every.numbers(3, 8, 7, 6, -1),
        every.numbers(1, 1, 1, 0, 1).bool(),
    )
    pool, batch = every.copy(start), Batch(every.offsets(lengths), sources, destinations, kept, every.status)
    out = layer.prefill(pool, *inputs, batch, every.empty(*inputs[0].shape))
    assert out[-5:].isnan().all() and every.faults() == 0 and same_states(pool[[0, 1, 2, 4, 5]], start[[0, 1, 2, 4, 5]])
    for index, rows in enumerate(torch.arange(sum(lengths)).split(lengths)[:-1]):
        alone = every.copy(start[sources[index : index + 1]] if kept[index] else layer.new_pool(1, state_type))
        own, pieces = [part[None, rows] for part in inputs], every.copy(alone)
        expected = ssd_reference(layer, alone, *own)
        assert same_bits(layer.prefill(alone, *own), out[None, rows]) and same_states(
            alone, pool[destinations[index : index + 1]]
        )
        assert_close(out[None, rows], alone, expected)
    split = [part.split([1, 2, 0, 65, 630, 2], 1) for part in own]
    outs = [layer.prefill(pieces, *piece) for piece in list(zip(*split, strict=True))[:-1]]
    assert_close(torch.cat([*outs, decode_all(layer, pieces, [part[-1] for part in split])], 1), pieces, expected)


@pytest.mark.parametrize("state_size", [64, 128])
@pytest.mark.parametrize("gate", [False, True])
def test_a_batch_that_fills_the_gpu_gives_the_bits_of_a_sequence_alone(bench, state_size, gate):
    layer = ssd_layer(bench.device, **shaped((4, 64, state_size, 1)))
    inputs, start = ssd_inputs(layer, bench.dtype, 40, 170)[: 4 + gate], bench.pool(layer, 40)
    pool, alone = bench.copy(start), bench.copy(start[-1:])
    out, own = layer.prefill(pool, *inputs), [part[-1:] for part in inputs]
    assert same_bits(layer.prefill(alone, *own), out[-1:]) and same_states(alone, pool[-1:])
    assert_close(out[-1:], alone, ssd_reference(layer, start[-1:], *own))


def test_a_time_major_batch_gives_the_same_bits(bench):
    layer = ssd_layer(bench.device, whole=bench.dtype, **SMALL)
    inputs, pools = (
        [part.transpose(0, 1) for part in ssd_inputs(layer, bench.dtype, 70, 3)],
        [bench.pool(layer, 3) for _ in range(2)],
    )
    assert same_bits(layer.prefill(pools[0], *inputs), layer.prefill(pools[1], *(part.contiguous() for part in inputs)))
    assert same_states(*pools)

    # The Python call's output is always batch-major, so this one goes through the C call.
    scan, out, states = (
        replace(layer, conv_weight=None, conv_bias=None, norm_weight=None),
        bench.empty(70, 3, 192),
        pools[0].states.clone(),
    )
    fields = {
        "a": scan.a.data_ptr(),
        "dt_bias": scan.dt_bias.data_ptr(),
        "d": scan.d.data_ptr(),
        "states": states.data_ptr(),
    }
    for name, view in zip(["x", "dt", "b", "c", "z", "out"], [*inputs, out.transpose(0, 1)], strict=True):
        fields |= {name: view.data_ptr(), f"{name}_sequence_stride": view.stride(0), f"{name}_stride": view.stride(1)}
    precision = native.PRECISIONS["f16" if bench.dtype == torch.float16 else "bf16"]
    with Engine("ssd", native.ssd_config, bench.backend, **SMALL, precision=precision) as engine:
        engine.call("ssd_prefill", native.make(native.ssd_args, sequences=3, tokens=210, **fields))
    assert same_bits(out.transpose(0, 1), scan.prefill(ssd.Pool(pools[0].states), *inputs)) and same_bits(
        states, pools[0].states
    )


def test_mamba_chunk_scan_combined(bench):
    draw, layer = normal(bench.device, 3), ssd_layer(bench.device, **SMALL)
    layer = replace(
        layer, a=-layer.a.exp(), a_is_log=False, dt_bias=None, dt_softplus=False, d=draw(6, 32), dt_limit=(0, 0.1)
    )
    (x, _, b, c, z), dt, initial = (
        ssd_inputs(layer, bench.dtype, 2, 100),
        draw(2, 100, 6) / 10,
        draw(2, *layer.state_shape),
    )

    def call(rows, **options):
        x4, z4, b4, c4 = (part[rows].unflatten(-1, (count, -1)) for part, count in [(x, 6), (z, 6), (b, 2), (c, 2)])
        return ssd.mamba_chunk_scan_combined(
            x4, dt[rows], layer.a, b4, c4, 256, layer.d, z4, dt_limit=(0, 0.1), **options
        )

    def expected(row, tokens, states):
        return ssd_reference(layer, ssd.Pool(states[None]), *(part[None, row, tokens] for part in (x, dt, b, c, z)))

    before, (out, final) = initial.clone(), call(slice(2), initial_states=initial, return_final_states=True)
    assert out.shape == (2, 100, 6, 32) and final.dtype == torch.float32 and torch.equal(initial, before)
    assert_close(out[1:].flatten(2), ssd.Pool(final[1:]), expected(1, slice(100), initial[1]))
    assert error(call(slice(1)).flatten(2), expected(0, slice(100), 0 * initial[0])[0]) <= 0.01

    numbers = (torch.arange(100, device=bench.device) >= bench.numbers([41], [100])).int()
    out, final = call(slice(2), seq_idx=numbers, initial_states=initial, return_final_states=True)
    assert_close(out[:1, 41:].flatten(2), ssd.Pool(final[:1]), expected(0, slice(41, 100), 0 * initial[0]))
    assert_close(out[1:].flatten(2), ssd.Pool(final[1:]), expected(1, slice(100), initial[1]))
    out, each = call(slice(1), seq_idx=numbers[:1], cu_seqlens=bench.numbers(0, 41, 100), return_varlen_states=True)
    assert_close(out[:, :41].flatten(2), ssd.Pool(each[:1]), expected(0, slice(41), 0 * initial[0]))
    with pytest.raises(ValueError, match=r"seq_idx is \[1, 100\]; it must be \[2, 100\]"):
        call(slice(2), seq_idx=numbers[:1])
    with pytest.raises(RuntimeError, match="no backward pass"):
        call(slice(1), initial_states=initial[:1].requires_grad_())


@pytest.mark.parametrize("shape", MODELS, ids=str)
def test_the_workspace_is_at_most_x_and_32_mib(shape):
    for tokens in (1, 8192, 2**24):
        config = native.make(native.ssd_config, device=2, **shaped(shape), max_tokens=tokens, max_sequences=16384)
        assert lib.ssd_workspace_size(config) <= tokens * shape[0] * shape[1] * 2 + (32 << 20)


def test_the_c_example(device, tmp_path):
    output = run(build_c(ROOT / "examples_c/ssd_generate.c", tmp_path), *["--cpu"] * (device.device == "cpu"))
    assert output.startswith(f"Device: {device.device.upper()}") and float(output.split()[-1]) <= 0.01
