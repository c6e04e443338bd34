"""The Mamba-2 scan alone, in bf16 with f32 states, for heads of 64 channels and states of 128."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import triton_peers
from inlay import ssd
from recurrent_rows import copies, cycle_us, host_us, numbers, portable, randomised, rotated, rotation_us
from tests.oracles.recurrent import ssd_inputs, ssd_layer, ssd_reference
from timing import Row, Rows, checked_error

Inputs = tuple[Tensor, Tensor, Tensor, Tensor]
TOLERANCE = 0.01
WRITE_INTERVAL = 10
# Heads and groups.
MAMBA2, NEMOTRON = (80, 1), (128, 8)


def inputs_for(layer: ssd.Layer, *leading: int, seed: int = 1) -> Inputs:
    """x, dt, B and C, each dense."""
    x, dt, b, c, _ = (part.contiguous() for part in ssd_inputs(layer, torch.bfloat16, *leading, seed=seed))
    return x, dt, b, c


def by_head(layer: ssd.Layer, x: Tensor, dt: Tensor, b: Tensor, c: Tensor) -> list[Tensor]:
    return [x.unflatten(-1, (-1, 64)), dt, -layer.a.exp(), b.unflatten(-1, (-1, 128)), c.unflatten(-1, (-1, 128))]


def prefill_peer(library: str, chunk: int, layer: ssd.Layer, inputs: Inputs) -> Callable[[], Tensor]:
    triton_peers.install()
    (count, length, _), options = inputs[0].shape, {"D": layer.d, "dt_bias": layer.dt_bias, "dt_softplus": True}
    if library == "mamba-ssm":
        from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

        operands = by_head(layer, *inputs)
        return lambda: mamba_chunk_scan_combined(*operands, chunk, return_final_states=True, **options)[0]
    from vllm.model_executor.layers.mamba.ops.ssd_combined import mamba_chunk_scan_combined_varlen

    operands, each = by_head(layer, *(part.flatten(0, 1) for part in inputs)), length // chunk
    sequences, chunks, out = (
        numbers(*range(count + 1)),
        numbers(*range(count * each + 1)),
        torch.empty_like(operands[0]),
    )
    layout = sequences * length, chunks * chunk, sequences[1:] * each - 1, chunks[:-1] // each

    def run() -> Tensor:
        mamba_chunk_scan_combined_varlen(*operands, chunk, *layout, out, state_dtype=torch.float32, **options)
        return out

    return run


def fastest(peers: dict[str, list[Callable[[], Tensor]]], expected: Tensor) -> Row:
    errors = {
        name: checked_error(calls[0]().view_as(expected), expected, 2 * TOLERANCE) for name, calls in peers.items()
    }
    times = {name: rotation_us(calls) for name, calls in peers.items()}
    best = min(times, key=times.__getitem__)
    return {"peer_us": times[best], "peer_error": errors[best], "peer": best}


def prefill_row(shape: tuple[int, int], count: int, length: int, with_peer: bool) -> Row:
    layer = ssd_layer("cuda", shape[0], groups=shape[1])
    sets = [inputs_for(layer, count, length, seed=seed) for seed in range(copies(count * length * shape[0] * 256))]
    outs, pool = [torch.empty_like(inputs[0]) for inputs in sets], layer.new_pool(count)
    fresh = ssd.Batch(has_state=torch.zeros(count, dtype=torch.bool).cuda())
    calls = [
        partial(layer.prefill, pool, *inputs, batch=fresh, out=out) for inputs, out in zip(sets, outs, strict=True)
    ]
    # A longer sequence's reference starts 16,384 tokens before the end, and all earlier ones have decayed away by the
    # last 4,096, which are compared.
    expected, final = ssd_reference(layer, layer.new_pool(count), *(part[:, -16384:] for part in sets[-1]))
    compared = length if length <= 16384 else 4096

    def checked() -> float:
        error = checked_error(outs[-1][:, -compared:], expected[:, -compared:], TOLERANCE)
        return max(error, checked_error(pool.states, final.states, TOLERANCE))

    row: Row = {"tokens": count * length, "ours_us": rotation_us(calls), "error": checked()}
    if count > 1:
        with portable(ssd._layer):
            row |= {"portable_us": rotation_us(calls), "portable_error": checked()}
    if with_peer:
        forms = [(library, chunk) for library in ("mamba-ssm", "vLLM") for chunk in (128, 256)]
        row |= fastest(
            {
                f"{name}, chunks of {chunk}": [prefill_peer(name, chunk, layer, inputs) for inputs in sets[::-1]]
                for name, chunk in forms
            },
            expected,
        )
    return row


def update_operands(layer: ssd.Layer, inputs: Inputs) -> list[Tensor]:
    """x, dt, A, B, C, D and dt's bias, as the peers' updates take them."""
    x, dt, a, b, c = by_head(layer, *inputs)
    per_head: list[Tensor] = [dt, layer.d, layer.dt_bias]
    dt, d, bias = (part[..., None].expand(*part.shape, 64) for part in per_head)
    return [x, dt, a[:, None, None].expand(-1, 64, 128), b, c, d, bias]


def decode_peers(
    layer: ssd.Layer, inputs: Inputs, pools: list[ssd.Pool], slots: Tensor
) -> dict[str, list[Callable[[], Tensor]]]:
    triton_peers.install()
    from mamba_ssm.ops.triton.selective_state_update import selective_state_update as original
    from vllm.model_executor.layers.mamba.ops.mamba_ssm import selective_state_update as served

    *operands, bias = update_operands(layer, inputs)
    out = torch.empty_like(operands[0])

    def vllm(pool: ssd.Pool) -> Tensor:
        served(pool.states, *operands, dt_bias=bias, dt_softplus=True, state_batch_indices=slots, out=out)
        return out

    # Each starts with a pool of its own, since the first call is the one that is checked.
    authors = [partial(original, pool.states[1:], *operands, dt_bias=bias, dt_softplus=True) for pool in pools]
    return {"mamba-ssm": list(authors), "vLLM": [partial(vllm, pool) for pool in pools[::-1]]}


def decode_row(count: int, with_peer: bool, interval: int = 1) -> Row:
    layer = ssd_layer("cuda", NEMOTRON[0], groups=NEMOTRON[1], padding_slot=0, write_interval=interval)
    start, inputs = randomised(layer.new_pool(count + 1)), inputs_for(layer, count)
    batch, out = ssd.Batch(slots=numbers(*range(1, count + 1)), status=numbers(0)), torch.empty_like(inputs[0])
    pools = rotated(start, start.states.nbytes)
    calls = [partial(layer.decode, pool, *inputs, batch=batch, out=out) for pool in pools]
    # The step that is checked follows a write, and has pending tokens.
    expected = ssd_reference(layer, start[1:], *(part[:, None].expand(-1, interval + 2, -1) for part in inputs))[0]
    for _ in range(interval + 2):
        calls[0]()
    row: Row = {
        "tokens": count,
        "error": checked_error(out, expected[:, -1], TOLERANCE),
        "ours_us": cycle_us(calls, interval),
    }
    if count == 1:
        row["host_us"] = host_us(partial(layer.decode, pools[0], *inputs, batch=batch))
    if not with_peer:
        return row
    return row | fastest(decode_peers(layer, inputs, rotated(start, start.states.nbytes), batch.slots), expected[:, 0])


def rows(with_peer: bool) -> Rows:
    for shape, count, length in [(NEMOTRON, 8, 2048), (MAMBA2, 1, 8192), (MAMBA2, 1, 512)]:
        yield f"ssd-{count}x{length}", prefill_row(shape, count, length, with_peer)
    yield "ssd-decode-64", decode_row(64, with_peer, WRITE_INTERVAL)
    yield "ssd-decode-64-writing", decode_row(64, False)
    yield "ssd-decode-1", decode_row(1, False)
    # Without the peers: an odd size, a very long sequence, and one with few heads.
    yield "ssd-1x8001", prefill_row(MAMBA2, 1, 8001, False)
    yield "ssd-1x131072", prefill_row(MAMBA2, 1, 131072, False)
    yield "ssd-1x16384-8-heads", prefill_row((8, 1), 1, 16384, False)
