"""Random VAEs of diffusers, and their pictures for latents as the library takes them."""

from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL

FLUX = {"latent_channels": 16, "layers_per_block": 2, "scaling_factor": 0.3611, "shift_factor": 0.1159}
FLUX |= {"use_quant_conv": False, "use_post_quant_conv": False}


def empty_vae(widths: tuple[int, ...] = (128, 256, 512, 512), **config: object) -> AutoencoderKL:
    blocks = {
        "down_block_types": ["DownEncoderBlock2D"] * len(widths),
        "up_block_types": ["UpDecoderBlock2D"] * len(widths),
    }
    with torch.device("meta"):
        return AutoencoderKL(**{**FLUX, **blocks, "block_out_channels": widths, **config}).requires_grad_(False).eval()


def random_vae(device: str = "cpu", **config: Any) -> AutoencoderKL:
    """Every value is one of bf16. Convolutions keep their input's RMS, and attention has a few favourites."""
    model, generator, state = empty_vae(**config), torch.Generator(device).manual_seed(0), {}
    for name, empty in model.state_dict().items():
        values = torch.randn(empty.shape, generator=generator, device=device)
        if empty.ndim > 1:
            values *= (2 if "to_q" in name else 1) * empty[0].numel() ** -0.5
        else:
            values = 0.1 * values if name.endswith("bias") else 1 + 0.2 * values
        state[name] = values.bfloat16().float()
    model.load_state_dict(state, assign=True)
    return model


def decode(model: AutoencoderKL, latent: np.ndarray) -> np.ndarray:
    """As FluxPipeline does, but with the channels last, and not clamped."""
    z = torch.from_numpy(latent).to(model.device)[None] / model.config.scaling_factor + (model.config.shift_factor or 0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return model.decode(z.to(model.dtype)).sample[0].permute(1, 2, 0).float().cpu().numpy()
