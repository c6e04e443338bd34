"""Decode and prefill against the recurrence in float64."""

from dataclasses import replace

import pytest
import torch

from inlay import _native as native
from inlay import gdn
from inlay._native import make
from inlay.gdn import Batch, Pool
from tests.ops.recurrent import assert_close, decode_all, same_states
from tests.oracles.recurrent import convolve, delta_rule, gdn_inputs, gdn_layer, gdn_reference, normal
from tests.tensors import Engine, error, same_bits

SMALL = {"heads": (2, 6), "sizes": (64, 96)}
HAZARDS = ["none", "total decay", "no decay", "repeated keys", "zeros", "half beta", "tiny", "large"]


def with_hazard(hazard, layer, inputs):
    (qkv, _, a, b), keys = inputs, 2 * layer.key_heads * layer.settings["key_size"]
    if hazard == "total decay":
        # A decay of 1e-11, and of 0, between ordinary tokens.
        layer = replace(layer, a_log=0 * layer.a_log, dt_bias=0 * layer.dt_bias)
        a -= 4
        a[:, 3::7], a[:, 5::11] = 25.3, 30_000
    if hazard in ("no decay", "repeated keys"):
        a.fill_(-100)
    if hazard == "repeated keys":
        qkv[..., :keys] = qkv[:, :1, :keys].clone()
        qkv[..., : keys // 2] = qkv[..., keys // 2 : keys]
        layer = replace(layer, conv_weight=torch.cat([layer.conv_weight[: keys // 2]] * 2 + [layer.conv_weight[keys:]]))
        b.fill_(9)
    if hazard == "zeros":
        qkv[:, :9] = qkv[:, 20:30] = 0
    if hazard == "half beta":
        b.fill_(0.5)
    qkv[..., keys:] *= {"tiny": 1e-2, "large": 300}.get(hazard, 1)
    return layer


@pytest.mark.parametrize("hazard", HAZARDS)
def test_hazards(every, hazard):
    layer = gdn_layer(every.device, every.dtype, **SMALL, keys_innermost=every.backend.portable)
    inputs = gdn_inputs(layer, 2, 200)
    layer, start = with_hazard(hazard, layer, inputs), every.pool(layer, 2)
    if hazard in ("zeros", "tiny"):
        start.states.zero_(), start.conv_states.zero_()
    expected, pool = gdn_reference(layer, start, *inputs), every.copy(start)
    assert_close(layer.prefill(pool, *inputs, out=every.empty(*inputs[1].shape)), pool, expected)
    assert_close(decode_all(layer, start, inputs), start, expected, state_tolerance=1e-5)


@pytest.mark.parametrize("heads", [(16, 16), (16, 32), (16, 48), (16, 64)], ids=str)
def test_every_published_shape(bench, heads):
    layer = gdn_layer(bench.device, bench.dtype, heads)
    inputs, pool = gdn_inputs(layer, 2, 40), bench.pool(layer, 2)
    expected = gdn_reference(layer, pool, *inputs)
    prefilled = layer.prefill(pool, *(part[:, :37] for part in inputs))
    assert_close(torch.cat([prefilled, decode_all(layer, pool, [part[:, 37:] for part in inputs])], 1), pool, expected)


@pytest.mark.parametrize("state_type", [torch.float32, torch.bfloat16, torch.float16])
def test_packed_sequences_pieces_and_neighbours(every, state_type):
    layer, lengths = gdn_layer(every.device, every.dtype, **SMALL), [33, 0, 1, 2, 64, 31, 300, 0]
    start, inputs = every.pool(layer, 16, state_type), gdn_inputs(layer, sum(lengths) + 5)
    sources, destinations = every.numbers(3, 1, 4, 4, 5, 9, 2, 6), every.numbers(3, 8, 10, 11, 5, 12, 2, 13)
    kept = every.numbers(1, 1, 1, 1, 0, 1, 1, 0).bool()
    pool, batch = every.copy(start), Batch(every.offsets(lengths), sources, destinations, kept, every.status)
    out = layer.prefill(pool, *inputs, batch, every.empty(*inputs[1].shape))
    assert out[-5:].isnan().all() and every.faults() == 0
    assert same_states(pool[[0, 1, 4, 6, 7, 9, 14, 15]], start[[0, 1, 4, 6, 7, 9, 14, 15]])
    for index, rows in enumerate(torch.arange(sum(lengths)).split(lengths)):
        own, alone = [part[None, rows] for part in inputs], every.copy(start[sources[index : index + 1]])
        alone.states.mul_(kept[index]).add_(0), alone.conv_states.mul_(kept[index]).add_(0)
        pieces, expected = every.copy(alone), gdn_reference(layer, alone, *own)
        assert_close(out[None, rows], pool[destinations[index : index + 1]], expected)
        assert same_bits(layer.prefill(alone, *own), out[None, rows]) and same_states(
            alone, pool[destinations[index : index + 1]]
        )
        if len(rows) == 300:
            split = (part.split([1, 2, 0, 1, 31, 65, 200], 1) for part in own)
            assert_close(
                torch.cat([layer.prefill(pieces, *piece) for piece in zip(*split, strict=True)], 1), pieces, expected
            )


def test_interleaved_projections_and_other_conv_layouts_give_the_same_bits(bench):
    layer = gdn_layer(bench.device, bench.dtype, **SMALL)
    qkv, z, a, b = inputs = gdn_inputs(layer, 2, 4)
    qkvz, ba = (
        torch.cat([part.unflatten(-1, (2, -1)) for part in parts], -1).flatten(2)
        for parts in ([*qkv.split([128, 128, 576], -1), z], [b, a])
    )
    for call in (gdn.Layer.prefill, lambda *arguments: gdn.Layer.verify(*arguments, advance=True).out):
        flat = bench.pool(layer, 2)
        wide = bench.memory.copy(torch.nn.functional.pad(flat.conv_states.float(), (1, 0), value=torch.nan))
        other = Pool(bench.memory.empty((2, 3, *layer.state_shape), torch.float32)[:, 1].copy_(flat.states), wide)
        assert same_bits(
            call(replace(layer, interleaved=True), other, qkvz, None, None, ba), call(layer, flat, *inputs)
        )
        assert same_bits(other.states, flat.states) and torch.equal(wide, qkv.mT.float())


def test_the_alpha_limit_and_the_norm_clamp(bench):
    layer = gdn_layer(bench.device, bench.dtype, **SMALL, limit_alpha=True, clamp_norm=True)
    inputs, pool = gdn_inputs(layer, 2, 3), bench.pool(layer, 2)
    pool.states.mul_(1e7), inputs[2][0].fill_(-100), inputs[2][1].fill_(30_000)
    for plain, other in [("limit_alpha", 1), ("clamp_norm", 0)]:
        first = [part[:, :1] for part in inputs]
        states = (
            gdn_reference(some, pool, *first)[1].states[other] for some in (layer, replace(layer, **{plain: False}))
        )
        assert error(*states) > 0.1
    expected = gdn_reference(layer, pool, *inputs)
    assert_close(decode_all(layer, pool, inputs), pool, expected, state_tolerance=1e-5)
    with pytest.raises(native.InlayError, match="no chunked form"):
        layer.prefill(pool, *inputs)


@pytest.mark.parametrize("normalize", [False, True])
def test_the_delta_rule_alone(every, normalize):
    draw = normal(every.device, 0)
    q, k, v = (draw(2, 150, *shape).to(every.dtype) for shape in [(2, 64), (2, 64), (4, 32)])
    units = [torch.nn.functional.normalize(part.float(), dim=-1) for part in (q, k)]
    q, k = (q, k) if normalize else (unit.to(every.dtype) for unit in units)
    g, beta, states = -draw(2, 150, 4).abs() / 20, draw(2, 150, 4).sigmoid(), every.memory.copy(draw(2, 4, 64, 32))
    g[:, 77] = -torch.inf
    expected = delta_rule(states, *units, v, g.double().exp(), beta)
    out = gdn.delta_rule(states, q, k, v, g, beta, out=every.empty(*v.shape), normalize=normalize)
    assert error(out, expected[0]) <= 0.01 and error(states, expected[1]) <= 0.01


@pytest.mark.gpu
@pytest.mark.full
def test_a_long_prefill_of_the_27b_shape(record_property):
    layer = gdn_layer("cuda")
    inputs, pool = gdn_inputs(layer, 1, 8191), layer.new_pool(1)
    expected, out = gdn_reference(layer, pool, *inputs), layer.prefill(pool, *inputs)
    record_property("error", [error(out, expected[0]), error(pool.states, expected[1].states)])
    assert_close(out, pool, expected)


def test_the_two_halves_as_calls_of_their_own(bench):
    """With rows as the earlier implementation's hosts have them: wider than their values, and loosely aligned."""
    layer, window, floats = gdn_layer(bench.device, bench.dtype, **SMALL), 5, torch.float32
    (qkv, z, a, b), channels, memory = gdn_inputs(layer, window), len(layer.conv_weight), bench.memory
    start = bench.pool(layer, 1)
    history = memory.copy(torch.nn.functional.pad(start.conv_states.float(), (1, 0)))
    mixed, inter = memory.empty((window, channels + 1), floats), memory.empty((window, channels * 4 + 3), floats)
    precision = native.PRECISIONS["f16" if bench.dtype == torch.float16 else "bf16"]
    with Engine(
        "gdn_verify", native.gdn_verify_config, bench.backend, **layer.settings, precision=precision, max_tokens=16
    ) as engine:
        fields = {
            "num_tokens": window,
            "new_input": qkv.data_ptr(),
            "input_stride": qkv.stride(0),
            "weight": layer.conv_weight.data_ptr(),
        }
        halves, twin = bench.empty(window, channels), history.clone()
        engine.call(
            "gdn_verify_fused_conv_kn",
            make(
                native.gdn_verify_fused_conv_kn_args,
                **fields,
                conv_state=twin.data_ptr(),
                output=halves.data_ptr(),
                output_f32=0,
            ),
        )
        windows = [convolve(history, qkv[None, : t + 1], layer.conv_weight)[1].flatten() for t in range(window)]
        fields |= {
            "output": mixed.data_ptr(),
            "output_stride": channels + 1,
            "conv_state_inter": inter.data_ptr(),
            "inter_stride": inter.stride(0),
        }
        engine.call(
            "gdn_verify_fused_conv_kn",
            make(native.gdn_verify_fused_conv_kn_args, **fields, conv_state=history.data_ptr()),
        )
        assert torch.equal(inter[:, :-3].double(), torch.stack(windows)) and torch.equal(
            history.flatten(), inter[-1, :-3]
        )
        assert same_bits(halves, mixed[:, :-1].to(bench.dtype)) and mixed[:, -1].isnan().all()

        # Each position as one sequence of a batch, from the reference's state before it.
        before = [
            gdn_reference(layer, start, *(part[None, :t] for part in (qkv, z, a, b)))[1].states
            for t in range(window + 1)
        ]
        states, snapshots = (
            memory.copy(torch.cat(before[:-1]).float()),
            memory.empty((window, 2, *layer.state_shape), floats),
        )
        gates = torch.cat(
            [(-layer.a_log.exp() * torch.nn.functional.softplus(a + layer.dt_bias)).exp(), b.float().sigmoid()], 1
        )
        out = bench.empty(window, z.shape[1] + 4)
        buffers = {
            "h_state": states,
            "query": mixed,
            "key": mixed[:, 128:],
            "value": mixed[:, 256:],
            "gate": gates,
            "beta": gates[:, 6:],
        }
        buffers |= {"z_gate": z, "norm_weight": layer.norm_weight, "output": out[:, 4:], "h_inter": snapshots}
        strides = {
            "qk_stride": mixed,
            "v_stride": mixed,
            "gb_stride": gates,
            "z_stride": z,
            "out_stride": out,
            "h_inter_seq_stride": snapshots,
        }
        fields = {name: tensor.data_ptr() for name, tensor in buffers.items()} | {
            name: tensor.stride(0) for name, tensor in strides.items()
        }
        engine.call("gdn_decode_norm_snap", make(native.gdn_decode_norm_snap_args, batch_size=window, **fields))
        assert (
            error(states, torch.cat(before[1:])) <= 1e-5
            and same_bits(snapshots[:, 0], states)
            and snapshots[:, 1].isnan().all()
        )
        assert error(out[None, :, 4:], gdn_reference(layer, start, *(part[None] for part in (qkv, z, a, b)))[0]) <= 0.01
        engine.call(
            "gdn_decode_norm_snap",
            make(native.gdn_decode_norm_snap_args, batch_size=window, **{**fields, "h_inter": None}),
        )
        assert not same_bits(snapshots[:, 0], states)
