"""T5's tensors in the forms of ComfyUI's single files. Each function also returns what its file then holds."""

import re

import gguf
import torch
from safetensors.torch import save_file

from tests.lm.gguf_files import Contents, encode

GGUF_NAMES = {
    "shared": "token_embd",
    "encoder.final_layer_norm": "enc.output_norm",
    r"encoder.block.(\d+).layer": r"enc.blk.\1",
    "0.layer_norm": "attn_norm",
    "0.SelfAttention.relative_attention_bias": "attn_rel_b",
    "0.SelfAttention.": "attn_",
    "1.layer_norm": "ffn_norm",
    "1.DenseReluDense.wi_0": "ffn_gate",
    "1.DenseReluDense.wi_1": "ffn_up",
    "1.DenseReluDense.wo": "ffn_down",
}


def _is_product(name, values):
    return values.ndim == 2 and ".block." in name and "relative" not in name


def save_fp8(state, path, scale_name=None, prefix=""):
    """Without a name for the scales, every tensor is simply rounded."""
    stored, held = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if scale_name else {}, {}
    for name, values in state.items():
        scale = 1
        if scale_name and _is_product(name, values):
            # A power of two keeps the weights within bf16.
            largest = values.abs().amax(1, keepdim=True) if scale_name == "weight_scale" else values.abs().max()
            scale = stored[name.removesuffix("weight") + scale_name] = 2 ** (largest.float() / 448).log2().ceil()
        stored[name] = (values / scale).to(torch.float8_e4m3fn)
        held[name] = stored[name].float() * scale
    save_file({prefix + name: values for name, values in stored.items()}, path)
    return held


def save_gguf(state, path):
    """As llama.cpp's mixtures do, it gives v more bits than q and k."""
    stored, held = {}, {}
    for name, values in state.items():
        own = name
        for pattern, replacement in GGUF_NAMES.items():
            own = re.sub(pattern, replacement, own)
        kind = "Q8_0" if name == "shared.weight" or ".v." in name else "Q4_0" if _is_product(name, values) else "F32"
        stored[own] = encode(values.float().numpy(), kind)
        held[name] = torch.tensor(gguf.dequantize(*stored[own]))
    keys = {"general.architecture": "t5encoder", "t5encoder.attention.layer_norm_rms_epsilon": 1e-6}
    Contents(keys, stored).write(path)
    return held
