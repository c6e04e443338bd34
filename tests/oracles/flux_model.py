"""Random FLUX transformers of diffusers, their inputs, and their velocity for latents as the library takes them."""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from diffusers import FluxTransformer2DModel
from torch import Tensor

# The MLP is 1,024 wide, so neither it nor the hidden size is a whole number of tiles.
SMALL = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
SMALL |= {"joint_attention_dim": 192, "pooled_projection_dim": 40}
VARIANTS = {"dev": {}, "schnell": {"guidance_embeds": False}, "kontext": {}, "fill": {"in_channels": 384}}


def random_model(device: str = "cpu", dtype: torch.dtype = torch.float32, **config: object) -> FluxTransformer2DModel:
    """Every value is one of bf16. Matrices keep their input's RMS, except that those of modulations halve it."""
    with torch.device("meta"):
        model = FluxTransformer2DModel(**{"guidance_embeds": True, "out_channels": 64, **config})
    generator, state = torch.Generator(device).manual_seed(0), {}
    for name, empty in model.state_dict().items():
        values = torch.randn(empty.shape, generator=generator, device=device, dtype=torch.bfloat16)
        if empty.ndim == 2:
            values *= (0.5 if "norm" in name else 1) * empty.shape[1] ** -0.5
        else:
            values = 0.1 * values if name.endswith("bias") else 1 + 0.2 * values
        state[name] = values.to(dtype)
    model.load_state_dict(state, assign=True)
    return model.requires_grad_(False).eval()


@dataclass(frozen=True)
class Inputs:
    latent: Tensor
    text: Tensor
    pooled: Tensor
    condition: Tensor | None = None
    reference: Tensor | None = None
    guidance: float = 3.5
    # One for each block, or none.
    double_residuals: list[Tensor] | None = None
    single_residuals: list[Tensor] | None = None


def random_inputs(
    model: FluxTransformer2DModel,
    size: tuple[int, int],
    text_length: int,
    reference: tuple[int, int] | None = None,
    control: bool = False,
    seed: int = 1,
) -> Inputs:
    generator, config = torch.Generator(model.device).manual_seed(seed), model.config

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=model.device).bfloat16().float()

    def residuals(blocks: int) -> list[Tensor] | None:
        return [normal(size[0] * size[1] // 4, model.inner_dim) / 2 for _ in range(blocks)] if control else None

    return Inputs(
        latent=normal(16, *size),
        text=normal(text_length, config.joint_attention_dim),
        pooled=normal(config.pooled_projection_dim),
        condition=normal(config.in_channels // 4 - 16, *size) if config.in_channels > 64 else None,
        reference=normal(16, *reference) if reference else None,
        double_residuals=residuals(config.num_layers),
        single_residuals=residuals(config.num_single_layers),
    )


def _tokens_and_ids(planes: Tensor, image: int) -> tuple[Tensor, Tensor]:
    tokens = torch.nn.functional.pixel_unshuffle(planes, 2)
    axes = torch.tensor([image]), *map(torch.arange, tokens.shape[1:])
    return tokens.flatten(1).T, torch.cartesian_prod(*axes).to(planes.device)


def velocity(model: FluxTransformer2DModel, inputs: Inputs, sigma: float) -> Tensor:
    planes = inputs.latent if inputs.condition is None else torch.cat([inputs.latent, inputs.condition])
    images = [_tokens_and_ids(one, index) for index, one in enumerate([planes, inputs.reference]) if one is not None]
    tokens, ids = (torch.cat(parts) for parts in zip(*images, strict=True))

    def batched(values: Tensor | float) -> Tensor:
        return torch.as_tensor(values, device=planes.device, dtype=model.dtype)[None]

    def padded(residuals: list[Tensor] | None) -> list[Tensor] | None:
        return residuals and [batched(torch.nn.functional.pad(r, (0, 0, 0, len(tokens) - len(r)))) for r in residuals]

    (out,) = model(
        hidden_states=batched(tokens),
        encoder_hidden_states=batched(inputs.text),
        pooled_projections=batched(inputs.pooled),
        timestep=batched(sigma),
        guidance=batched(inputs.guidance) if model.config.guidance_embeds else None,
        img_ids=ids.float(),
        txt_ids=ids.new_zeros(len(inputs.text), 3).float(),
        controlnet_block_samples=padded(inputs.double_residuals),
        controlnet_single_block_samples=padded(inputs.single_residuals),
        return_dict=False,
    )
    _, height, width = inputs.latent.shape
    own = out[0, : len(images[0][0])].float()
    return torch.nn.functional.pixel_shuffle(own.T.reshape(-1, height // 2, width // 2), 2)


def sample(model: FluxTransformer2DModel, inputs: Inputs, sigmas: list[float]) -> Tensor:
    for sigma, following in pairwise(sigmas):
        inputs = replace(inputs, latent=inputs.latent + (following - sigma) * velocity(model, inputs, sigma))
    return inputs.latent
