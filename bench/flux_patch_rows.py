"""A step of diffusers' FLUX.1 through `flux.patch`, timed and checked as flux_step_rows does it for the C call."""

import time
from dataclasses import replace

import torch
from torch import nn

from flux_step_rows import FLOOR_US, GUIDANCE, RECORDED_PEER_US, SIGMA
from inlay import flux
from tests.oracles import flux_model as oracle
from timing import Row, Rows, checked_error

TOLERANCES = {"bf16": 0.045, "fp8": 0.2}


def size(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in [*model.parameters(), *model.buffers()])


def step_us(model: nn.Module, inputs: oracle.Inputs, steps: int) -> float:
    """The loop of diffusers' pipeline, with Euler steps of one size."""
    tokens, ids = oracle._tokens_and_ids(inputs.latent, 0)
    latent, text, pooled = (tensor[None].bfloat16() for tensor in (tokens, inputs.text, inputs.pooled))
    sigmas, ids = torch.linspace(1, 1 / steps, steps, device=ids.device)[:, None], ids.float()
    constants = {"txt_ids": ids.new_zeros(text.shape[1], 3), "guidance": ids.new_tensor([GUIDANCE])}
    torch.get_device_module(latent.device).synchronize()
    start = time.perf_counter()
    for sigma in sigmas:
        latent = latent - model(latent, text, pooled, sigma, ids, **constants).sample / steps
    if not latent.isfinite().all():
        raise ArithmeticError("the sampled latent is not finite")
    return round(1e6 * (time.perf_counter() - start) / steps)


def rows(with_peer: bool, device: str = "cuda", side: int = 128, text: int = 512, **config: object) -> Rows:
    """The peer's times are always the recorded ones. In FP8 the model is held in FP8 alone, with 8-bit attention."""
    model = oracle.random_model(device, torch.float32, **config)
    inputs = replace(oracle.random_inputs(model, (side, side), text), guidance=GUIDANCE)
    expected, whole = oracle.velocity(model, inputs, SIGMA), size(nn.Module.bfloat16(model))
    for precision, tolerance in TOLERANCES.items():
        if precision == "fp8":
            flux.quantise(model)
        flux.patch(model, attention_8bit=precision == "fp8")
        row: Row = {"error": checked_error(oracle.velocity(model, inputs, SIGMA), expected, tolerance)}
        # The first loop brings the card to its power limit.
        row["ours_us"] = [step_us(model, inputs, steps) for steps in (8, 28)][1]
        row |= {"tokens": side * side // 4 + text, "share_of_bf16_memory": round(size(model) / whole, 3)}
        yield f"flux-patch-{precision}", row | {"floor_us": FLOOR_US[precision], "peer_us": RECORDED_PEER_US[precision]}
        flux.unpatch(model)
