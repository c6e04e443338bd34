"""Random Gated DeltaNet and Mamba-2 layers and inputs, and their recurrences in float64. The tests use these too.

A reference takes [batch, length, ...] and returns the output and the new states, leaving its arguments alone.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from inlay import gdn, ssd
from inlay._pools import Pool


def normal(device: str | torch.device, seed: int) -> Callable[..., Tensor]:
    generator = torch.Generator(device).manual_seed(seed)
    return lambda *shape: torch.randn(shape, generator=generator, device=device)


def convolve(history: Tensor, inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """`history` is [batch, channels, columns]."""
    width, length = weight.shape[-1], inputs.shape[1]
    whole = torch.cat([history.double(), inputs.double().mT], 2)
    seen = whole[..., history.shape[2] - (width - 1) :]
    sums = sum(seen[..., tap : tap + length] * weight.double()[:, tap, None] for tap in range(width))
    return functional.silu(sums + (0 if bias is None else bias.double()[:, None])).mT, whole[..., length:]


def rms_norm(x: Tensor, width: int, epsilon: float) -> Tensor:
    groups = x.unflatten(-1, (x.shape[-1] // width, width))
    return (groups * (groups.square().mean(-1, keepdim=True) + epsilon).rsqrt()).flatten(-2)


def gdn_layer(
    device: str,
    dtype: torch.dtype = torch.bfloat16,
    heads: tuple[int, int] = (16, 48),
    sizes: tuple[int, int] = (128, 128),
    width: int = 4,
    **options: Any,
) -> gdn.Layer:
    """`heads` and `sizes` are those of keys and of values. Heads remember from one token to a few hundred."""
    draw, channels = normal(device, 0), 2 * heads[0] * sizes[0] + heads[1] * sizes[1]
    weights = (
        (draw(channels, width) / 2).to(dtype),
        draw(heads[1]),
        draw(heads[1]) - 4,
        (1 + draw(sizes[1]) / 4).to(dtype),
    )
    return gdn.Layer(*weights, key_heads=heads[0], **options)


def gdn_inputs(layer: gdn.Layer, *leading: int, seed: int = 1) -> list[Tensor]:
    """qkv, z, a and b, as slices of one projection."""
    heads = len(layer.a_log)
    widths = [len(layer.conv_weight), heads * len(layer.norm_weight), heads, heads, -2 * heads % 8]
    return list(
        normal(layer.a_log.device, seed)(*leading, sum(widths)).to(layer.conv_weight.dtype).split(widths, -1)[:4]
    )


def delta_rule(
    states: Tensor, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, clamp: bool = False
) -> tuple[Tensor, Tensor]:
    """`states` is [batch, heads, key, value]."""
    q, k = (heads.double().repeat_interleave(v.shape[2] // heads.shape[2], 2) for heads in (q, k))
    states, out = states.double(), torch.empty_like(v, dtype=torch.float64)
    for t in range(v.shape[1]):
        states = alpha[:, t, :, None, None] * states
        change = beta[:, t, :, None] * (v[:, t] - (k[:, t, :, None] @ states)[:, :, 0])
        states = states + k[:, t, :, :, None] * change[:, :, None]
        out[:, t] = (q[:, t, :, None] @ states)[:, :, 0]
        if clamp:
            states = states * (1000 / states.norm(dim=(2, 3), keepdim=True)).clamp(max=1)
    return out / math.sqrt(q.shape[-1]), states


def gdn_reference(layer: gdn.Layer, pool: Pool, qkv: Tensor, z: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Pool]:
    heads, key, value = (layer.settings[name] for name in ("value_heads", "key_size", "value_size"))
    mixed, history = convolve(pool.conv_states, qkv, layer.conv_weight)
    q, k, v = mixed.split([layer.key_heads * key, layer.key_heads * key, heads * value], -1)
    q, k = (rms_norm(part, key, 1e-6 / key).unflatten(-1, (layer.key_heads, key)) / math.sqrt(key) for part in (q, k))
    alpha = (-layer.a_log.double().exp() * functional.softplus(a.double() + layer.dt_bias)).exp()
    alpha, beta = alpha.clamp(1e-6, 1 - 1e-6) if layer.limit_alpha else alpha, layer.beta_scale * b.double().sigmoid()
    states = pool.states.mT if layer.keys_innermost else pool.states
    o, states = delta_rule(states, q, k, v.unflatten(-1, (heads, value)), alpha, beta, layer.clamp_norm)
    gate = z.double().sigmoid() * (1 if layer.sigmoid_gate else z)
    out = rms_norm(o.flatten(2), value, layer.norm_epsilon) * layer.norm_weight.repeat(heads) * gate
    return out, Pool(states.mT if layer.keys_innermost else states, history)


def ssd_layer(device: str, heads: int, whole: torch.dtype | None = None, width: int = 4, **options: Any) -> ssd.Layer:
    """The scan alone, or with `whole` also a convolution and a norm of that type."""
    draw, shape = normal(device, 0), ssd.Layer(torch.empty(heads), **options)
    if whole:
        channels = heads * shape.head_size + 2 * shape.groups * shape.state_size
        weights = {
            "conv_weight": draw(channels, width) / 2,
            "conv_bias": draw(channels) / 2,
            "norm_weight": 1 + draw(heads * shape.head_size) / 4,
        }
        options = {name: tensor.to(whole) for name, tensor in weights.items()} | options
    return ssd.Layer(**{"a": draw(heads), "dt_bias": draw(heads) - 4, "d": draw(heads) / 4, **options})


def ssd_inputs(layer: ssd.Layer, dtype: torch.dtype, *leading: int, seed: int = 1) -> list[Tensor]:
    """x, dt, B, C and z, as slices of one projection."""
    heads, keys = len(layer.a), layer.groups * layer.state_size
    widths = [heads * layer.head_size, heads * layer.head_size, keys, keys, heads, -heads % 8]
    z, x, b, c, dt, _ = normal(layer.a.device, seed)(*leading, sum(widths)).to(dtype).split(widths, -1)
    return [x, dt, b, c, z]


def ssd_reference(
    layer: ssd.Layer, pool: Pool, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, z: Tensor | None = None
) -> tuple[Tensor, Pool]:
    heads, history = len(layer.a), None
    if layer.conv_weight is not None:
        mixed, history = convolve(pool.conv_states, torch.cat([x, b, c], -1), layer.conv_weight, layer.conv_bias)
        x, b, c = mixed.split([x.shape[-1], b.shape[-1], c.shape[-1]], -1)
    x = x.double().unflatten(-1, (heads, layer.head_size))
    b, c = (part.double().unflatten(-1, (layer.groups, 1, layer.state_size)) for part in (b, c))
    delta = dt.double() + (0 if layer.dt_bias is None else layer.dt_bias)
    delta = (functional.softplus(delta) if layer.dt_softplus else delta).clamp(*layer.dt_limit)
    decay = (delta * (-layer.a.double().exp() if layer.a_is_log else layer.a)).exp()[..., None, None]
    scaled, y = (delta[..., None] * x).flatten(2).unflatten(2, (layer.groups, -1, 1)), torch.empty_like(x)
    states = pool.states.double().clone(memory_format=torch.contiguous_format)
    by_group = states.view(len(states), layer.groups, -1, layer.state_size)
    for t in range(x.shape[1]):
        states.mul_(decay[:, t])
        y[:, t] = (by_group.addcmul_(scaled[:, t], b[:, t]) @ c[:, t].mT).view_as(y[:, t])
    y = (y if layer.d is None else y + layer.d.view(heads, -1) * x).flatten(2)
    gate = 1 if z is None else functional.silu(z.double())
    y = y if layer.gate_after_norm else y * gate
    if layer.norm_weight is not None:
        y = rms_norm(y, y.shape[-1] // (layer.norm_groups or layer.groups), layer.norm_epsilon) * layer.norm_weight
    return y * gate if layer.gate_after_norm else y, Pool(states, history)
