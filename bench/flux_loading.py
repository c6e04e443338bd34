"""Times flux_model_load at FLUX.1's widths, from files in the page cache, with and without a LoRA of rank 128.

Usage: python -m bench.flux_loading DEVICE DOUBLE_BLOCKS SINGLE_BLOCKS. The whole model has 19 and 38.
"""

import math
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from inlay._device import Device
from inlay._native import lib
from tests.flux import tiny_model
from tests.flux.opened import Opened

RANK = 128


def write(folder: Path, shapes: dict[str, tuple[int, ...]]) -> tuple[Path, Path]:
    """All tensors are views of one array, so writing takes little memory."""
    some = np.random.default_rng(0).normal(0, 0.02, 1_000_003).astype(np.float16)
    values = np.resize(some, max(map(math.prod, shapes.values())))
    factors: dict[str, tuple[int, ...]] = {}
    for name, shape in shapes.items():
        if len(shape) == 2:
            module = name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": (RANK, shape[1]), f"{module}.lora_B.weight": (shape[0], RANK)}
    paths = folder / "model.safetensors", folder / "lora.safetensors"
    for path, tensors in zip(paths, (shapes, factors), strict=True):
        save_file({name: values[: math.prod(shape)].reshape(shape) for name, shape in tensors.items()}, path)
    return paths


def main(device: str, doubles: str, singles: str) -> None:
    shapes = tiny_model.shapes(3072, 12288, int(doubles), int(singles), text=4096, pooled=768)
    print(f"{sum(map(math.prod, shapes.values())) / 1e9:.2f} billion weights in f16")
    with tempfile.TemporaryDirectory() as folder:
        path, lora = write(Path(folder), shapes)
        for precision in ("bf16", "fp8"):
            for loras in ([], [(lora, 1.0)]):
                with Opened(path, loras, device, precision) as host:
                    weights = Device(device, host).allocate(host.size)
                    wall, busy = time.perf_counter(), time.process_time()
                    lib.flux_model_load(host.model, weights, host.size, None)
                    wall, busy = time.perf_counter() - wall, time.process_time() - busy
                print(f"to {precision}, {len(loras)} LoRAs: {wall:.2f} s, and {busy:.2f} s of all threads")


if __name__ == "__main__":
    main(*sys.argv[1:])
