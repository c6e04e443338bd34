"""A block's weights from the checkpoints of Black Forest Labs, ComfyUI and diffusers.

The library knows their names and forms. It says which tensors make up the block, and this stacks them.
"""

import ctypes
import json
import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from .. import _native as native
from .._torch import aligned
from ._rounding import FP8
from ._weights import Linear, Weights

# What flux_find_single_block asks for.
_FOUND_BYTES = 8192
# As safetensors names them.
_DTYPES = {
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    FP8: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
}


@dataclass
class _Reader:
    # Each tensor's type and shape.
    header: Mapping[str, Mapping[str, object]]
    get: Callable[[str], torch.Tensor]
    metadata: Mapping[str, str]
    device: torch.device | str | None
    dtype: torch.dtype

    def weights(self, index: int) -> Weights:
        modulation, linear1, linear2, [query_norm], [key_norm] = self.find(index)
        norms = (self.tensor(norm["weight"]).to(self.dtype) for norm in (query_norm, key_norm))
        return Weights(self.linear(modulation), self.linear(linear1), self.linear(linear2), *norms)

    def find(self, index: int) -> Any:
        if index not in range(1 << 16):
            raise KeyError(f"there is no block {index}; give a number from 0 on")
        formats = {
            name: self.get(name) for name in self.header if name.endswith(".comfy_quant") and f".{index}." in name
        }
        notes = {
            name: bytes(text.flatten().tolist()).decode(errors="replace")
            for name, text in formats.items()
            if text.dtype == torch.uint8
        }
        header = json.dumps({**self.header, "__metadata__": {**self.metadata, **notes}})
        found = ctypes.create_string_buffer(_FOUND_BYTES)
        try:
            native.lib.flux_find_single_block(header.encode(), index, found)
        except native.InlayError as error:
            if error.status not in (native.Status.BAD_FILE, native.Status.UNSUPPORTED):
                raise
            raise (KeyError if "has no tensor" in str(error) else ValueError)(str(error)) from None
        return json.loads(found.value)

    def tensor(self, name: str) -> torch.Tensor:
        return aligned(self.get(name).detach().to(self.device))

    def part(self, found: Mapping[str, Any], place: int) -> Linear:
        """As stored, with a scale."""
        for name, copy in zip((found["weight"], found["bias"]), found["copies"] or (), strict=False):
            if not torch.equal(self.get(copy).chunk(3)[place].float(), self.get(name).float()):
                raise ValueError(f"{copy} differs from {name}; save the model without fused projections")
        weight, bias = self.tensor(found["weight"]), self.tensor(found["bias"])
        scale = self.tensor(found["scale"]).float() if found["scale"] else torch.ones(1, device=weight.device)
        return Linear(weight, bias.to(self.dtype), scale.reshape(-1))

    def linear(self, found: list[Mapping[str, Any]]) -> Linear:
        """Stacked matrices keep their own scales, as scales of rows, so nothing is quantised twice."""
        parts = [self.part(names, place) for place, names in enumerate(found)]
        bias = torch.cat([part.bias for part in parts])
        if not all(names["fp8"] for names in found):
            return Linear(torch.cat([part.dequantised().to(self.dtype) for part in parts]), bias)
        if len(parts) == 1:
            return parts[0]
        weight = torch.cat([part.weight.view(torch.uint8) for part in parts]).view(FP8)
        scales = [cast(torch.Tensor, part.scale).expand(len(part.weight)) for part in parts]
        return Linear(weight, bias, torch.cat(scales))


def from_state_dict(
    tensors: Mapping[str, torch.Tensor],
    index: int,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    metadata: Mapping[str, str] | None = None,
) -> Weights:
    """The weights of block `index`. e4m3 matrices stay in FP8, and all else becomes `dtype`.

    `metadata` is that of the safetensors file, which may give each layer's format.
    """
    header = {
        name: {"dtype": _DTYPES.get(tensor.dtype, str(tensor.dtype)), "shape": tensor.shape}
        for name, tensor in tensors.items()
        if isinstance(tensor, torch.Tensor)
    }
    return _Reader(header, tensors.__getitem__, metadata or {}, device, dtype).weights(index)


def load(
    path: str | os.PathLike[str], index: int, device: torch.device | str = "cpu", dtype: torch.dtype = torch.bfloat16
) -> Weights:
    """The same from a safetensors file, or from a folder of the shards of one. Reads only that block."""
    from safetensors import SafetensorError, safe_open

    path = Path(path).expanduser()
    files: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    with ExitStack() as opened:
        for name in sorted(path.glob("*.safetensors")) if path.is_dir() else [path]:
            # Opening a pipe would block.
            if os.path.lexists(name) and not name.is_file():
                raise ValueError(f"{name} is not a regular file; give a safetensors file or the transformer's folder")
            try:
                file = opened.enter_context(safe_open(name, "pt"))
            except SafetensorError as cause:
                raise ValueError(f"{name} is damaged or not safetensors ({cause}); download it again") from cause
            if twice := files.keys() & file.keys():
                raise ValueError(f"two files of {path} hold {min(twice)}; give one file, or a folder of one model")
            files |= dict.fromkeys(file.keys(), file)
            metadata |= file.metadata() or {}
        if not files:
            raise FileNotFoundError(f"{path} holds no tensors; give a safetensors file or the transformer's folder")
        slices = {name: file.get_slice(name) for name, file in files.items()}
        header = {name: {"dtype": part.get_dtype(), "shape": part.get_shape()} for name, part in slices.items()}
        # A clone, because the tensor maps the file, and the process would die if that were then overwritten.
        return _Reader(header, lambda name: files[name].get_tensor(name).clone(), metadata, device, dtype).weights(
            index
        )
