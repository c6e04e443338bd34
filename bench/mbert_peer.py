"""ModernBERT as fast as PyTorch runs it: packed tokens, FlashAttention-2, and everything between compiled."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from transformers import ModernBertModel


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return functional.layer_norm(x, gain.shape, gain)


@torch.compile(dynamic=False)
def project(normed: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    def turn(heads: Tensor) -> Tensor:
        low, high = heads.chunk(2, -1)
        return torch.cat([low * cos - high * sin, high * cos + low * sin], -1)

    q, k, v = (normed @ weight.T).unflatten(1, (3, -1, 2 * cos.shape[-1])).unbind(1)
    return turn(q), turn(k), v


@torch.compile(dynamic=False)
def complete(x: Tensor, attended: Tensor, matrices: list[Tensor], gains: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The rest of a layer. Returns the residual, and the next layer's normed input."""
    x = x + attended.flatten(1) @ matrices[0].T
    value, gate = (norm(x, gains[0]) @ matrices[1].T).chunk(2, -1)
    x = x + (functional.gelu(value) * gate) @ matrices[2].T
    return x, norm(x, gains[1])


def packed_forward(model: ModernBertModel, lengths: list[int]) -> Callable[[Tensor], Tensor]:
    """From packed token ids to token embeddings, with the weights of a 16-bit model."""
    config, longest = model.config, max(lengths)
    offsets = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
    positions = torch.cat([torch.arange(length) for length in lengths]).cuda()
    pairs = config.hidden_size // config.num_attention_heads // 2
    tables = {}
    for kind, rope in config.rope_parameters.items():
        angles = positions[:, None, None] * rope["rope_theta"] ** (-torch.arange(pairs).cuda() / pairs)
        tables[kind] = angles.cos().to(model.dtype), angles.sin().to(model.dtype)
    next_norms = [*(layer.attn_norm for layer in model.layers[1:]), model.final_norm]

    def forward(ids: Tensor) -> Tensor:
        x = normed = model.embeddings(ids)
        for layer, kind, next_norm in zip(model.layers, config.layer_types, next_norms, strict=True):
            reach = None if kind == "full_attention" else config.local_attention // 2
            qkv = project(normed, layer.attn.Wqkv.weight, *tables[kind])
            attended, *_ = torch.ops.aten._flash_attention_forward(
                *qkv,
                offsets,
                offsets,
                longest,
                longest,
                0.0,
                False,
                False,
                window_size_left=reach,
                window_size_right=reach,
            )
            matrices = [layer.attn.Wo.weight, layer.mlp.Wi.weight, layer.mlp.Wo.weight]
            x, normed = complete(x, attended, matrices, [layer.mlp_norm.weight, next_norm.weight])
        return normed

    return forward
