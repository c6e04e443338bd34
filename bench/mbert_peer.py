"""ModernBERT in PyTorch, on packed tokens, with everything between the attentions compiled."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers import ModernBertModel

# From q, k and v of [tokens, heads, size], and how far a token sees to either side if that is limited.
Attend = Callable[[tuple[Tensor, Tensor, Tensor], int | None], Tensor]
# What FP8 multiplies every activation by. A calibrated model knows such a factor beforehand.
FIXED_FACTOR = 16


def offsets_of(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *lengths]).cumsum(0).int().cuda()


def flash_attention_2(lengths: list[int]) -> Attend:
    spans = (offsets_of(lengths),) * 2 + (max(lengths),) * 2
    return lambda qkv, reach: torch.ops.aten._flash_attention_forward(
        *qkv, *spans, 0.0, False, False, window_size_left=reach, window_size_right=reach
    )[0]


def flash_attention_4(lengths: list[int]) -> Attend:
    from flash_attn.cute.interface import flash_attn_func, flash_attn_varlen_func

    offsets, longest = offsets_of(lengths), max(lengths)
    spans = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}

    def attend(qkv: tuple[Tensor, Tensor, Tensor], reach: int | None) -> Tensor:
        if min(lengths) < longest:
            return flash_attn_varlen_func(*qkv, **spans, window_size=(reach, reach))[0]
        rows = (part.unflatten(0, (-1, longest)) for part in qkv)
        return flash_attn_func(*rows, window_size=(reach, reach))[0].flatten(0, 1)

    return attend


def cudnn_and_flex_attention(lengths: list[int]) -> Attend:
    """For sequences of one length, and the window of ModernBERT-base."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    (length,), local = set(lengths), torch.compile(flex_attention, dynamic=False)
    band = create_block_mask(lambda _, __, q, k: (q - k).abs() <= 64, None, None, length, length, BLOCK_SIZE=64)
    tiles = {"BLOCK_M": 64, "BLOCK_N": 64, "num_warps": 4, "num_stages": 2}

    def attend(qkv: tuple[Tensor, Tensor, Tensor], reach: int | None) -> Tensor:
        by_head = [part.unflatten(0, (-1, length)).transpose(1, 2) for part in qkv]
        if reach is not None and reach < length - 1:
            return local(*by_head, block_mask=band, kernel_options=tiles).transpose(1, 2).flatten(0, 1)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return functional.scaled_dot_product_attention(*by_head).transpose(1, 2).flatten(0, 1)

    return attend


@dataclass
class Parts:
    """The defaults are what most people run."""

    attention: Callable[[list[int]], Attend] = flash_attention_2
    fp8: bool = False
    quack: bool = False
    compile_mode: str | None = None


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain)


def in_fp8(weight: Tensor) -> list[Tensor]:
    scale = weight.float().abs().max() / 448
    return [(weight / scale).to(torch.float8_e4m3fn), torch.full_like(scale, 1 / FIXED_FACTOR), scale]


def linear(x: Tensor, matrix: list[Tensor]) -> Tensor:
    weight, *scales = matrix
    if not scales:
        return x @ weight.T
    rows = (x.float() * FIXED_FACTOR).clamp(-448, 448).to(weight.dtype)
    return torch._scaled_mm(rows, weight.T, *scales, out_dtype=x.dtype, use_fast_accum=True)


def project(normed: Tensor, matrix: list[Tensor], cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def rope(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    q, k, v = linear(normed, matrix).unflatten(1, (3, -1, 2 * cos.shape[-1])).unbind(1)
    return rope(q), rope(k), v


def accumulate(x: Tensor, inner: Tensor, matrix: list[Tensor], gain: Tensor) -> tuple[Tensor, Tensor]:
    x = x + linear(inner.flatten(1), matrix)
    return x, norm(x, gain)


def geglu(normed: Tensor, matrix: list[Tensor]) -> Tensor:
    value, gate = linear(normed, matrix).chunk(2, -1)
    return functional.gelu(value) * gate


def quack_geglu() -> Callable[[Tensor, list[Tensor]], Tensor]:
    """Its weight alternates between a row of each half."""
    from quack.gemm_interface import gemm_act

    return lambda normed, matrix: gemm_act(normed, matrix[0].T, activation="geglu", store_preact=False, tuned=False)[1]


def packed_forward(model: ModernBertModel, lengths: list[int], parts: Parts) -> Callable[[Tensor], Tensor]:
    """From packed token ids to token embeddings, with the weights of a 16-bit model."""
    config, attend = model.config, parts.attention(lengths)
    positions = torch.cat([torch.arange(length) for length in lengths]).cuda()
    pairs = config.hidden_size // config.num_attention_heads // 2
    tables = {}
    for kind, rope in config.rope_parameters.items():
        angles = positions[:, None, None] * rope["rope_theta"] ** (-torch.arange(pairs).cuda() / pairs)
        tables[kind] = angles.cos().to(model.dtype), angles.sin().to(model.dtype)

    def matrices(layer: Any) -> list[list[Tensor]]:
        mlp_in = layer.mlp.Wi.weight
        mlp_in = torch.stack(mlp_in.chunk(2), 1).flatten(0, 1) if parts.quack else mlp_in
        weights = layer.attn.Wqkv.weight, layer.attn.Wo.weight, mlp_in, layer.mlp.Wo.weight
        return [in_fp8(weight) if parts.fp8 else [weight] for weight in weights]

    # QuACK cannot be traced, so the parts beside it are compiled one by one.
    compiled = torch.compile(dynamic=False, mode=parts.compile_mode)
    first = compiled(project)
    begin, add, gate = (first, compiled(accumulate), quack_geglu()) if parts.quack else (project, accumulate, geglu)

    def rest(x: Tensor, attended: Tensor, own: list[list[Tensor]], gains: list[Tensor], following: Any) -> Any:
        """Returns the residual, and the next layer's q, k and v or else the model's result."""
        x, normed = add(x, attended, own[1], gains[0])
        x, normed = add(x, gate(normed, own[2]), own[3], gains[1])
        return x, begin(normed, *following) if following else normed

    complete, weights = rest if parts.quack else compiled(rest), [matrices(layer) for layer in model.layers]
    starts = [(own[0], *tables[kind]) for own, kind in zip(weights, config.layer_types, strict=True)]
    next_norms = [*(layer.attn_norm for layer in model.layers[1:]), model.final_norm]

    def forward(ids: Tensor) -> Tensor:
        x = model.embeddings(ids)
        passed = first(x, *starts[0])
        for index, following in enumerate([*starts[1:], None]):
            reach = None if config.layer_types[index] == "full_attention" else config.local_attention // 2
            gains = [model.layers[index].mlp_norm.weight, next_norms[index].weight]
            x, passed = complete(x, attend(passed, reach), weights[index], gains, following)
        return passed

    return forward
