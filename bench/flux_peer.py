"""The single-stream block in PyTorch, for torch.compile."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from inlay.flux import Linear, Weights


def linear(x: Tensor, layer: Linear, fixed_scale: Tensor | None) -> Tensor:
    """In FP8, with one scale for each tensor and fast accumulation: the quickest form that cuBLASLt has."""
    if layer.scale is None:
        return functional.linear(x, layer.weight, layer.bias)
    scale = x.abs().max().float().clamp(min=1e-12) / 448 if fixed_scale is None else fixed_scale
    rows = (x.float() / scale).clamp(-448, 448).to(layer.weight.dtype).flatten(0, -2)
    product = torch._scaled_mm(rows, layer.weight.T, scale, layer.scale[0], layer.bias, None, x.dtype, True)
    return product.unflatten(0, x.shape[:-1])


def prepare(
    weights: Weights, x: Tensor, vec: Tensor, positions: Tensor, dtype: torch.dtype, fixed_scale: Tensor | None = None
) -> tuple[list[Tensor], Tensor, Tensor]:
    """q, k and v of [batch, length, heads, 128] in `dtype`, the first product's whole result, and the gate."""

    def rope(heads: Tensor, gain: Tensor) -> Tensor:
        even, odd = functional.rms_norm(heads, [128], gain, 1e-6).float().unflatten(-1, (64, 2)).unbind(-1)
        cos, sin = positions[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    hidden = x.shape[-1]
    shift, scale, gate = linear(functional.silu(vec), weights.modulation, None)[:, None].chunk(3, -1)
    wide = linear(functional.layer_norm(x, [hidden], eps=1e-6) * (1 + scale) + shift, weights.linear1, fixed_scale)
    q, k, v = wide[..., : 3 * hidden].unflatten(-1, (3, -1, 128)).unbind(2)
    return [part.to(dtype) for part in (rope(q, weights.query_norm), rope(k, weights.key_norm), v)], wide, gate


def finish(
    weights: Weights, x: Tensor, attended: Tensor, wide: Tensor, gate: Tensor, fixed_scale: Tensor | None = None
) -> Tensor:
    mlp = functional.gelu(wide[..., 3 * x.shape[-1] :], approximate="tanh")
    return x + gate * linear(torch.cat([attended.flatten(2), mlp], -1), weights.linear2, fixed_scale)


def block(weights: Weights, x: Tensor, vec: Tensor, positions: Tensor) -> Tensor:
    """With PyTorch's attention."""
    qkv, wide, gate = prepare(weights, x, vec, positions, x.dtype)
    attended = functional.scaled_dot_product_attention(*(part.transpose(1, 2) for part in qkv))
    return finish(weights, x, attended.transpose(1, 2), wide, gate)


def block_with_fp8_attention(weights: Weights) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Compiled on both sides of FlashAttention-3, with a fixed scale for the activations as calibration would give."""
    from fa3_fwd_interface import flash_attn_func

    scale = torch.tensor(1 / 8, device="cuda")
    before, after = (partial(torch.compile(half, dynamic=False), weights) for half in (prepare, finish))

    def forward(x: Tensor, vec: Tensor, positions: Tensor) -> Tensor:
        qkv, wide, gate = before(x, vec, positions, torch.float8_e4m3fn, scale)
        return after(x, flash_attn_func(*qkv), wide, gate, scale)

    return forward
