"""Random text encoders of transformers, by default in FLUX.1's sizes, and their results."""

import numpy as np
import torch
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, T5Config, T5EncoderModel

CLIP_L = {"vocab_size": 49408, "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12}
CLIP_L |= {"num_attention_heads": 12, "bos_token_id": 0, "eos_token_id": 2}
T5_XXL = {"vocab_size": 32128, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "d_kv": 64}


def random_encoder(kind: str, device: str = "cpu", **config: object) -> nn.Module:
    """Every value is one of bf16. Matrices keep their input's RMS, and scores have a deviation of about one."""
    with torch.device(device):
        if kind == "clip":
            model = CLIPTextModel(CLIPTextConfig(**{**CLIP_L, **config}))
        else:
            model = T5EncoderModel(T5Config(**{"feed_forward_proj": "gated-gelu", **T5_XXL, **config}))
    generator = torch.Generator(device).manual_seed(0)
    for name, values in model.requires_grad_(False).named_parameters():
        values.normal_(generator=generator)
        if values.ndim == 1:
            values.mul_(0.2).add_(int(name.endswith("weight")))
        elif not any(word in name for word in ("embed", "shared", "relative")):
            values *= (values.shape[1] * (model.config.d_kv if name.endswith(".q.weight") else 1)) ** -0.5
        values.copy_(values.bfloat16())
    return model.eval()


def encode(model: nn.Module, ids: np.ndarray) -> dict[str, np.ndarray]:
    """Under the names of flux_text_args. As in FluxPipeline, there is no mask."""
    with torch.no_grad():
        output = model(torch.as_tensor(ids, device=model.device).long()[None])
    results = {"hidden_states": output.last_hidden_state, "pooled": output.get("pooler_output")}
    return {name: values[0].float().cpu().numpy() for name, values in results.items() if values is not None}
