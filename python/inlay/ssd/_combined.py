"""The scan with the signature that mamba-ssm gives it."""

import math

import torch
from torch import Tensor

from .._pools import Batch
from ._layer import Layer


def mamba_chunk_scan_combined(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    seq_idx: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    return_varlen_states: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """The forward pass of mamba-ssm's function of this name, for 16-bit x, B and C.

    x is [batch, length, heads, head size]. Returns the output, then if asked the float32 final states of each row, and
    of each sequence in `cu_seqlens`. `chunk_size` would only affect rounding, and is ignored. With `seq_idx` or
    `cu_seqlens` the call waits for the device; `Layer.prefill` with a status word takes packed sequences without that.
    """
    inputs = [x, dt, B, C, *[z] * (z is not None)]
    if torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in [*inputs, A, D, dt_bias, initial_states]
    ):
        raise RuntimeError("this scan has no backward pass; call it under torch.no_grad()")
    if return_varlen_states and (cu_seqlens is None or len(x) != 1):
        raise ValueError("return_varlen_states needs cu_seqlens and a batch of one row")
    if seq_idx is not None and seq_idx.shape != x.shape[:2]:
        raise ValueError(f"seq_idx is {list(seq_idx.shape)}; it must be {list(x.shape[:2])}")
    shape = {"head_size": x.shape[-1], "groups": B.shape[-2], "state_size": B.shape[-1]}
    layer = Layer(A, dt_bias, D, a_is_log=False, dt_softplus=dt_softplus, dt_limit=dt_limit, **shape)

    offsets, firsts, lasts = None, slice(None), slice(None)
    if return_varlen_states and cu_seqlens is not None:
        offsets, firsts, lasts = cu_seqlens.int(), slice(1), slice(-1, None)
    elif seq_idx is not None and x.numel():
        starts = seq_idx.diff(prepend=seq_idx[:, :1] - 1) != 0
        offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
        ends = starts.sum(1).cumsum(0)
        firsts, lasts = ends - starts.sum(1), ends - 1
    pool = layer.new_pool(len(x) if offsets is None else len(offsets) - 1)
    if initial_states is not None:
        pool.states[firsts] = initial_states.float()
    packed = inputs if offsets is None else [tensor.flatten(0, 1) for tensor in inputs]
    out = layer.prefill(
        pool, packed[0], packed[1], packed[2], packed[3], None if z is None else packed[4], Batch(offsets)
    ).view(x.shape)
    extras = [pool.states[lasts]] * return_final_states + [pool.states] * return_varlen_states
    return (out, *extras) if extras else out
