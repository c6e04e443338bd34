"""A step of the whole of FLUX.1 with random weights, by wall clock over a sampling loop and its modulations.

The weights pass through a temporary file of 24 GB. Errors are those of one velocity against diffusers in FP32.
"""

import json
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from inlay import _native as native
from tests.client import Backend
from tests.flux.steps import Transformer, schedule
from tests.oracles import flux_model as oracle
from tests.tensors import Engine, error
from timing import Row, Rows

# diffusers 0.43 on an H100, with stacked projections, `compile_repeated_blocks` and cuDNN's attention.
RECORDED_PEER_US = {"bf16": 134651, "fp8": 106528}
FLOOR_US = {"bf16": 93200, "fp8": 49700}
# 1,000 times either is exact in bf16, so diffusers embeds the same values in each precision.
SIGMA, GUIDANCE = 0.5, 4.0
# The precision of each row, and whether its attention has 8 bits.
ROWS = {"bf16": ("bf16", 0), "fp8": ("fp8", 1), "fp8-attention16": ("fp8", 0)}


def save(state: dict[str, Tensor], path: Path) -> None:
    """As safetensors, on several threads and without a whole copy in the host's memory."""
    header, starts, end = {}, {}, 0
    for name, tensor in state.items():
        starts[name], end = end, end + tensor.nbytes
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [starts[name], end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb", buffering=0) as file, ThreadPoolExecutor(8) as pool:
        first = file.write(len(text).to_bytes(8, "little") + text)

        def write(name: str) -> None:
            values = state[name].flatten().view(torch.uint8).cpu().numpy()
            if os.pwrite(file.fileno(), values.data, first + starts[name]) != len(values):
                raise OSError(f"there is no room for {path}")

        list(pool.map(write, state))


def linear_in_fp8(layer: nn.Linear, x: Tensor) -> Tensor:
    """With one scale for each tensor, as the peer has. bf16 holds every value of e4m3."""
    scales = [tensor.abs().max().float() / 448 for tensor in (x, layer.weight)]
    rounded = [(t / s).to(torch.float8_e4m3fn).to(x.dtype) for t, s in zip((x, layer.weight), scales, strict=True)]
    return (nn.functional.linear(*rounded).float() * scales[0] * scales[1] + layer.bias).to(x.dtype)


def peers(model: nn.Module, inputs: oracle.Inputs) -> dict[str, Tensor]:
    """diffusers' velocity in each precision. It leaves the model in FP32."""
    results = {"bf16": oracle.velocity(model, inputs, SIGMA)}
    layers = [one for name, one in model.named_modules() if "blocks" in name and isinstance(one, nn.Linear)]
    for layer in layers:
        vars(layer)["forward"] = partial(linear_in_fp8, layer)
    results["fp8"] = oracle.velocity(model, inputs, SIGMA)
    for layer in layers:
        del vars(layer)["forward"]
    return results | {"f32": oracle.velocity(nn.Module.float(model), inputs, SIGMA)}


def step_us(ours: Transformer, inputs: oracle.Inputs, steps: int) -> float:
    sigmas, start = schedule(steps, inputs.latent[0].numel() // 4), time.perf_counter()
    if not ours.sample(inputs, sigmas).isfinite().all():
        raise ArithmeticError("the sampled latent is not finite")
    return round(1e6 * (time.perf_counter() - start) / steps)


def rows(with_peer: bool, device: str = "cuda", side: int = 128, text: int = 512, **config: object) -> Rows:
    """The peer's times are always the recorded ones."""
    model, too_inexact = oracle.random_model(device, torch.bfloat16, **config), []
    inputs = replace(oracle.random_inputs(model, (side, side), text), guidance=GUIDANCE)
    capacity = {"max_image_tokens": side * side // 4, "max_text_tokens": text}
    with tempfile.TemporaryDirectory() as folder:
        save(model.state_dict(), path := Path(folder, "flux.safetensors"))
        theirs = peers(model, inputs)
        del model
        torch.cuda.empty_cache()
        for precision in RECORDED_PEER_US:
            backend = Backend(device, precision)
            with Transformer(path, backend, **capacity) as ours:
                for name, eight_bits in [(name, bits) for name, (kind, bits) in ROWS.items() if kind == precision]:
                    fields = capacity | {"model": ours.model, "attention_8bit": eight_bits}
                    ours.engine = ours.enter_context(Engine("flux_engine", native.flux_config, backend, **fields))
                    errors = [error(one, theirs["f32"]) for one in (ours.velocity(inputs, SIGMA), theirs[precision])]
                    # The first loop brings the card to its power limit.
                    row: Row = {"ours_us": [step_us(ours, inputs, steps) for steps in (8, 28)][1]}
                    row |= {"tokens": sum(capacity.values()), "floor_us": FLOOR_US[precision]}
                    row |= {"error": float(f"{errors[0]:.3g}"), "peer_error": float(f"{errors[1]:.3g}")}
                    too_inexact += [] if errors[0] <= 1.25 * errors[1] else [name]
                    yield f"flux-step-{name}", row | {"peer_us": RECORDED_PEER_US[precision]}
    if too_inexact:
        raise ArithmeticError(f"these are much less accurate than the peer: {too_inexact}")
