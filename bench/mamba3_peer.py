"""The authors' Mamba-3 layer, from mamba-ssm, and the recorded times of mamba-rs."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import triton_peers
from inlay.mamba3 import Shape
from tests.oracles import mamba3 as reference
from timing import Row

# By wall clock in its fastest mode. It needs a newer Rust and compiles for minutes, so these were taken apart.
MAMBA_RS_US = {"m3-small-step-64": 89.6, "m3-small-prefill": 8987, "m3-small-train": 82780, "m3-small-train-rl": 1530}
# Its default model, and its classifier.
AGENT = Shape(128, 4, head_size=16, state_size=16)
CLASSIFIER = Shape(384, 24, head_size=16, state_size=16, output_norm=True)
_LARGE_KERNELS = {"mamba3_siso_fwd_kernel", "mamba3_siso_bwd_kernel_dqkv", "mamba3_siso_bwd_kernel_rotary_bias_angles"}


def beside_mamba_rs(name: str, row: Row) -> tuple[str, Row]:
    return name, row | {"peer_us": MAMBA_RS_US[name], "peer": "mamba-rs 0.8.2, timed apart on the same kind of card"}


@functools.cache
def layer_class() -> Any:
    """With 55 of its kernels' 243 configurations left to tune, which takes three minutes."""
    triton_peers.install()
    from mamba_ssm.modules.mamba3 import Mamba3
    from triton.runtime.autotuner import Autotuner

    modules = [module for name, module in sys.modules.items() if name.startswith("mamba_ssm.ops.triton.mamba3.")]
    tuned = {
        id(kernel): (name, kernel)
        for module in modules
        for name, kernel in vars(module).items()
        if isinstance(kernel, Autotuner)
    }
    for name, kernel in tuned.values():
        if len(kernel.configs) > 9:
            plain = [config for config in kernel.configs if config.maxnreg is None and config.num_warps in (4, 8)]
            kernel.configs = [config for config in plain if name in _LARGE_KERNELS or config.num_stages == 1]
    return Mamba3


def layer(shape: Shape, weights: reference.Weights, dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    """It has only the softplus activation."""
    made = layer_class()(shape.hidden_size, shape.state_size, headdim=shape.head_size, device="cuda", dtype=dtype)
    made.load_state_dict(weights)
    return made


def training_step(shape: Shape, weights: reference.Weights, inputs: Tensor, gradient: Tensor) -> Callable[[], None]:
    """Its layers and its fused add and norm under autocast, with PyTorch's fused AdamW."""
    layers = [
        layer(shape, reference.under(f"backbone.layers.{index}.mixer.", weights), torch.float32)
        for index in range(shape.layers)
    ]
    from mamba_ssm.ops.triton.layer_norm import RMSNorm

    norms = [RMSNorm(shape.hidden_size, device="cuda") for _ in range(shape.layers + 1)]
    optimiser = torch.optim.AdamW(nn.ModuleList(layers + norms).parameters(), 1e-5, fused=True, capturable=True)
    inputs, gradient = inputs.bfloat16(), gradient.bfloat16()

    @torch.enable_grad()
    def step() -> None:
        optimiser.zero_grad()
        mixed, residual = inputs, None
        with torch.autocast("cuda", torch.bfloat16, cache_enabled=False):
            for norm, mixer in zip(norms, layers, strict=False):
                normed, residual = norm(mixed, residual, prenorm=True, residual_in_fp32=True)
                mixed = mixer(normed)
            outputs = norms[-1](mixed, residual, residual_in_fp32=True)
        outputs.backward(gradient)
        optimiser.step()

    return step
