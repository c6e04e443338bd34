"""The single-stream block as fast as PyTorch runs it: one function for torch.compile, with cuDNN's attention."""

import torch
from torch import Tensor
from torch.nn import functional

from inlay.flux import Linear, Weights


def linear(x: Tensor, layer: Linear) -> Tensor:
    """In FP8, with one scale for each tensor and fast accumulation: the quickest form that cuBLASLt has."""
    if layer.scale is None:
        return functional.linear(x, layer.weight, layer.bias)
    scale = x.abs().max().float().clamp(min=1e-12) / 448
    rows = (x.float() / scale).to(layer.weight.dtype).flatten(0, -2)
    product = torch._scaled_mm(rows, layer.weight.T, scale, layer.scale[0], layer.bias, None, x.dtype, True)
    return product.unflatten(0, x.shape[:-1])


def block(weights: Weights, x: Tensor, vec: Tensor, positions: Tensor) -> Tensor:
    def turn(heads: Tensor, gain: Tensor) -> Tensor:
        even, odd = functional.rms_norm(heads, [128], gain, 1e-6).float().unflatten(-1, (64, 2)).unbind(-1)
        cos, sin = positions[:, None].unbind(-1)
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2).to(x.dtype)

    hidden = x.shape[-1]
    shift, scale, gate = linear(functional.silu(vec), weights.modulation)[:, None].chunk(3, -1)
    wide = linear(functional.layer_norm(x, [hidden], eps=1e-6) * (1 + scale) + shift, weights.linear1)
    q, k, v = wide[..., : 3 * hidden].unflatten(-1, (3, -1, 128)).unbind(2)
    heads = [part.transpose(1, 2) for part in (turn(q, weights.query_norm), turn(k, weights.key_norm), v)]
    attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
    joined = torch.cat([attended, functional.gelu(wide[..., 3 * hidden :], approximate="tanh")], -1)
    return x + gate * linear(joined, weights.linear2)
