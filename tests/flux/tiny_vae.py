"""A VAE's decoder under BFL's names, and the smallest file of one. Needs no PyTorch."""

from itertools import pairwise

import numpy as np
from safetensors.numpy import save_file


def shapes(widths=(64, 32), blocks=2):
    """`widths` are in running order."""
    first, last = widths[0], widths[-1]
    modules = {"conv_in": (first, 16, 3, 3), "norm_out": (last,), "conv_out": (3, last, 3, 3)}
    modules |= {f"mid.attn_1.{name}": (first, first, 1, 1) for name in ("q", "k", "v", "proj_out")}
    modules["mid.attn_1.norm"] = (first,)
    residuals = {f"mid.block_{number}": (first, first) for number in (1, 2)}
    for index, (before, width) in enumerate(pairwise([first, *widths])):
        level = len(widths) - 1 - index
        residuals |= {f"up.{level}.block.{block}": (width if block else before, width) for block in range(blocks)}
        modules |= {f"up.{level}.upsample.conv": (width, width, 3, 3)} if level else {}
    for name, (inputs, outputs) in residuals.items():
        modules |= {f"{name}.norm1": (inputs,), f"{name}.conv1": (outputs, inputs, 3, 3)}
        modules |= {f"{name}.norm2": (outputs,), f"{name}.conv2": (outputs, outputs, 3, 3)}
        modules |= {f"{name}.nin_shortcut": (outputs, inputs, 1, 1)} if inputs != outputs else {}
    tensors = {}
    for name, shape in modules.items():
        tensors |= {f"decoder.{name}.weight": shape, f"decoder.{name}.bias": shape[:1]}
    return tensors


def tensors(**sizes):
    rng = np.random.default_rng(0)
    return {
        name: rng.normal(len(shape) == 1 and name.endswith("weight"), 0.05, shape).astype(np.float16)
        for name, shape in shapes(**sizes).items()
    }


def save(path, **sizes):
    save_file(tensors(**sizes), path)
    return path
