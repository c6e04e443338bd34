"""Random blocks and inputs, and diffusers' block in FP32 as their reference. The tests use these too."""

import torch
from diffusers.models.transformers.transformer_flux import FluxPosEmbed, FluxSingleTransformerBlock
from torch import Tensor

from inlay.flux import Linear, Weights, position_table


def random_weights(device: str, dtype: torch.dtype = torch.bfloat16, heads: int = 24, mlp: int = 12288) -> Weights:
    """Matrices of standard deviation 0.02 at FLUX.1's size, and with the same effect at others."""
    generator, hidden = torch.Generator(device).manual_seed(0), 128 * heads

    def normal(deviation: float, *shape: int) -> Tensor:
        return (deviation * torch.randn(shape, generator=generator, device=device)).to(dtype)

    def linear(outputs: int, inputs: int) -> Linear:
        return Linear(normal(0.02 * (24 / heads) ** 0.5, outputs, inputs), normal(0.1, outputs))

    linears = linear(3 * hidden, hidden), linear(3 * hidden + mlp, hidden), linear(hidden, hidden + mlp)
    return Weights(*linears, 1 + normal(0.2, 128), 1 + normal(0.2, 128))


def random_inputs(weights: Weights, batch: int, length: int, seed: int = 0) -> tuple[Tensor, Tensor, Tensor]:
    """x of unit RMS, vec, and the positions of some text followed by an image 64 tokens wide."""
    device, hidden = weights.key_norm.device, len(weights.linear2.bias)
    generator = torch.Generator(device).manual_seed(seed + 1)
    x, vec = (torch.randn(batch, *rows, hidden, generator=generator, device=device) for rows in ([length], []))
    pixel = (torch.arange(length, device=device) - length // 9).clamp(min=0)
    ids = torch.stack([pixel // 4096 + seed, pixel // 64, pixel % 64], 1)
    return x.bfloat16(), vec.bfloat16(), position_table(*FluxPosEmbed(10000, [16, 56, 56])(ids))


def reference_block(weights: Weights) -> FluxSingleTransformerBlock:
    hidden, joined = weights.linear2.weight.shape
    with torch.device("meta"):
        block = FluxSingleTransformerBlock(hidden, hidden // 128, 128, (joined - hidden + 0.5) / hidden)
    state = {"attn.norm_q.weight": weights.query_norm.float(), "attn.norm_k.weight": weights.key_norm.float()}
    for linear, modules in [
        (weights.modulation, ["norm.linear"]),
        (weights.linear1, ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"]),
        (weights.linear2, ["proj_out"]),
    ]:
        sizes = [block.get_submodule(module).out_features for module in modules]
        for kind, whole in {"weight": linear.dequantised(), "bias": linear.bias.float()}.items():
            state |= {f"{module}.{kind}": part for module, part in zip(modules, whole.split(sizes), strict=True)}
    block.load_state_dict(state, assign=True)
    return block.requires_grad_(False)


def reference(weights: Weights, x: Tensor, vec: Tensor, positions: Tensor) -> Tensor:
    rotary = positions.float().repeat_interleave(2, 1).unbind(-1)
    return reference_block(weights)(x.float(), x.float()[:, :0], vec.float(), rotary)[1]
