"""Random pipelines of diffusers, and their images for noise as the library takes it."""

from pathlib import Path

import numpy as np
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline
from torch import nn
from transformers import AutoTokenizer


def pipeline_of(parts: dict[str, nn.Module], tokenizers: Path, **scheduler: object) -> FluxPipeline:
    """`parts` and the folders in `tokenizers` have diffusers' names."""
    own = {name: AutoTokenizer.from_pretrained(tokenizers / name) for name in ("tokenizer", "tokenizer_2")}
    pipeline = FluxPipeline(scheduler=FlowMatchEulerDiscreteScheduler(**scheduler), **parts, **own)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def image(
    pipeline: FluxPipeline, noise: np.ndarray, steps: int, guidance: float = 3.5, **options: object
) -> np.ndarray:
    planes = torch.from_numpy(noise).to(pipeline.transformer.device, pipeline.transformer.dtype)
    tokens = nn.functional.pixel_unshuffle(planes, 2).flatten(1).T[None]
    height, width = (side * pipeline.vae_scale_factor for side in noise.shape[1:])
    sizes = {"height": height, "width": width, "num_inference_steps": steps}
    return np.asarray(pipeline(latents=tokens, guidance_scale=guidance, **sizes, **options).images[0])
