"""One Gated DeltaNet layer of Qwen3.5 27B, in bf16 with f32 states."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import triton_peers
from inlay import gdn
from recurrent_rows import cycle_us, host_us, numbers, portable, randomised, rotated, rotation_us
from tests.oracles.recurrent import delta_rule, gdn_inputs, gdn_layer, gdn_reference, normal
from timing import Row, Rows, checked_error

TOLERANCE = 0.01
WRITE_INTERVAL = 8


def vllm_window(layer: gdn.Layer, inputs: list[Tensor], slots: Tensor, offsets: Tensor) -> Callable[[gdn.Pool], Tensor]:
    """Its convolution, update and norm, each token's state going to a slot of its own."""
    triton_peers.install()
    from vllm.model_executor.layers.mamba.ops.causal_conv1d import causal_conv1d_update
    from vllm.third_party.flash_linear_attention.ops.fused_gdn_decode_post_conv_mtp import (
        fused_gdn_decode_post_conv_mtp_triton as update,
    )

    (qkv, z, a, b), (count, window), firsts = (
        (part.contiguous() for part in inputs),
        slots.shape,
        slots[:, 0].contiguous(),
    )
    accepted, z, mixed = torch.ones_like(firsts), z.unflatten(1, (-1, 128)), torch.empty_like(qkv)
    # Its convolution state has a column for each draft, and one pool of it serves every rotation.
    history, out = qkv.new_zeros(count * window + 1, 2 + window, qkv.shape[1]).mT, torch.empty_like(z)
    where = {"conv_state_indices": firsts, "num_accepted_tokens": accepted, "query_start_loc": offsets}

    def run(pool: gdn.Pool) -> Tensor:
        causal_conv1d_update(qkv, history, layer.conv_weight, None, "silu", max_query_len=window, out=mixed, **where)
        gates = a, b, layer.a_log, layer.dt_bias
        return update(
            mixed, *gates, slots, offsets, accepted, pool.states, z, layer.norm_weight, out, 128**-0.5, 1e-6, "silu"
        )

    return run


def window_row(kind: str, count: int, window: int, with_peer: bool, interval: int = 1) -> Row:
    layer = gdn_layer("cuda", keys_innermost=True, max_window=window, padding_slot=0, write_interval=interval)
    slots, offsets = 1 + numbers(*range(count * window)).view(count, window), window * numbers(*range(count + 1))
    batch = gdn.Batch(offsets, slots[:, 0].contiguous(), status=numbers(0))
    accepted, by_slot = torch.full_like(offsets[1:], window), gdn.Batch(slots=batch.slots, status=batch.status)
    inputs, start = (
        gdn_inputs(layer, count * window),
        randomised(layer.new_pool(count * window + 1, replay=kind == "replay")),
    )
    pools, out = rotated(start, count * start.states[0].nbytes), torch.empty_like(inputs[1].contiguous())

    qkv, z, a, b = inputs

    def ours(pool: gdn.Pool) -> None:
        if kind == "decode":
            layer.decode(pool, qkv, z, a, b, batch=by_slot, out=out)
        elif kind == "verify":
            layer.verify(pool, qkv, z, a, b, batch=batch, out=out, snapshots=[pool] * window, snapshot_slots=slots)
        else:
            layer.verify(pool, qkv, z, a, b, batch=batch, out=out).commit(accepted, defer=True)

    # The step that is checked follows a write, and has pending tokens.
    cycle = max(interval // window, 1)
    steps = 1 if kind == "verify" else cycle + 2
    for _ in range(steps):
        ours(pools[0])
    repeated = [part.unflatten(0, (count, window)).repeat(1, steps, 1) for part in inputs]
    expected = gdn_reference(layer, start[batch.slots], *repeated)[0][:, -window:].flatten(0, 1)
    row: Row = {"tokens": count * window, "error": checked_error(out, expected, TOLERANCE)}
    row["ours_us"] = cycle_us([partial(ours, pool) for pool in pools], cycle)
    if (kind, count) == ("decode", 1):
        row["host_us"] = host_us(partial(layer.decode, pools[0], qkv, z, a, b, by_slot))
    if with_peer:
        peer = vllm_window(layer, inputs, slots, offsets)
        start = gdn.Pool(start.states, layer.new_pool(len(start.states)).conv_states)
        pools = [gdn.Pool(pool.states) for pool in pools]
        expected = gdn_reference(layer, start[batch.slots], *(part[:, :window] for part in repeated))[0].flatten(0, 1)
        row["peer_error"] = checked_error(peer(start).flatten(1), expected, 2 * TOLERANCE)
        row["peer_us"] = rotation_us([partial(peer, pool) for pool in pools])
    return row


def prefill_inputs(count: int, length: int) -> list[Tensor]:
    """q, k, v, g and beta. They alone are three times the L2 cache."""
    layer, draw = gdn_layer("cuda"), normal("cuda", 1)
    q, k = (functional.normalize(draw(count, length, 16, 128), dim=-1).bfloat16() for _ in range(2))
    v, beta = draw(count, length, 48, 128).bfloat16(), draw(count, length, 48).sigmoid().bfloat16().float()
    g = -layer.a_log.exp() * functional.softplus(draw(count, length, 48) + layer.dt_bias)
    return [q, k, v, g, beta]


def prefill_row(count: int, length: int, with_peer: bool) -> Row:
    layer, (q, k, v, g, beta) = gdn_layer("cuda"), prefill_inputs(count, length)
    states, out, fresh = layer.new_pool(count).states, torch.empty_like(v), torch.zeros(count, dtype=torch.bool).cuda()
    expected, final = delta_rule(states, q, k, v, g.double().exp(), beta)
    ours = partial(gdn.delta_rule, states, q, k, v, g, beta, gdn.Batch(has_state=fresh), out)

    def checked() -> float:
        return max(checked_error(out, expected, TOLERANCE), checked_error(states, final, TOLERANCE))

    row: Row = {"tokens": count * length, "ours_us": rotation_us([ours]), "error": checked()}
    with portable(gdn._layer):
        row |= {"portable_us": rotation_us([ours]), "portable_error": checked()}
    if with_peer:
        triton_peers.install()
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        peer = partial(chunk_gated_delta_rule, q, k, v, g, beta.bfloat16(), output_final_state=True)
        row |= {"peer_us": rotation_us([peer]), "peer_error": checked_error(peer()[0], expected, 2 * TOLERANCE)}
    return row


def rows(with_peer: bool) -> Rows:
    for kind, count, window, interval in [
        ("verify", 1, 4, 1),
        ("verify", 64, 4, 1),
        ("replay", 64, 4, WRITE_INTERVAL),
        ("decode", 1, 1, 1),
        ("decode", 64, 1, WRITE_INTERVAL),
    ]:
        yield f"gdn-{kind}-{count}", window_row(kind, count, window, with_peer, interval)
    yield "gdn-replay-64-writing", window_row("replay", 64, 4, False)
    yield "gdn-decode-64-writing", window_row("decode", 64, 1, False)
    yield "gdn-prefill-8192", prefill_row(1, 8192, with_peer)
    # Without the peer, to show that nothing depends on the round sizes above.
    yield "gdn-replay-61", window_row("replay", 61, 4, False, WRITE_INTERVAL)
    yield "gdn-prefill-8001", prefill_row(1, 8001, False)
    yield "gdn-prefill-8x2048", prefill_row(8, 2048, False)
