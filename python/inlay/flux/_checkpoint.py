"""A block's weights from the checkpoints of Black Forest Labs, ComfyUI and diffusers."""

import json
import os
import re
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from .._torch import aligned
from ._weights import FP8, Linear, Weights

_PREFIXES = ["", "model.diffusion_model.", "diffusion_model.", "transformer."]
# The modules of each field of Weights, by the name of the list of blocks.
_SCHEMES = {
    "single_blocks": [["modulation.lin"], ["linear1"], ["linear2"], ["norm.query_norm"], ["norm.key_norm"]],
    "single_transformer_blocks": [
        ["norm.linear"],
        ["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"],
        ["proj_out"],
        ["attn.norm_q"],
        ["attn.norm_k"],
    ],
}
# What a linear may have beside its weight and bias. The scales of inputs are not needed, since each token gets its own.
_LINEAR_PARTS = ["weight", "bias", "scale_weight", "weight_scale", "scale_input", "input_scale", "comfy_quant"]
_STORED = {torch.float32, torch.float16, torch.bfloat16, FP8, torch.float8_e5m2}


def _object(name: str, value: object) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{name} is not a JSON object; download the checkpoint again")
    return value


def _parse(name: str, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    return _object(name, value)


class _Reader:
    def __init__(
        self,
        names: Collection[str],
        get: Callable[[str], torch.Tensor],
        metadata: Mapping[str, str],
        device: torch.device | str | None,
        dtype: torch.dtype,
    ) -> None:
        self.names, self.get, self.device, self.dtype = names, get, device, dtype
        formats = _parse("_quantization_metadata", metadata.get("_quantization_metadata", "{}"))
        self.layers = _object("layers in _quantization_metadata", formats.get("layers", {}))

    def weights(self, index: int) -> Weights:
        for prefix in _PREFIXES:
            for blocks, fields in _SCHEMES.items():
                block = f"{blocks}.{index}."
                if any(name.startswith(prefix + block) for name in self.names):
                    self.refuse_unknown(index, prefix + block, fields)
                    linears = (self.linear(prefix, [block + part for part in parts]) for parts in fields[:3])
                    norms = (self.tensor(prefix + block + name, "scale", "weight") for [name] in fields[3:])
                    modulation, linear1, linear2 = linears
                    return Weights(modulation, linear1, linear2, *(norm.to(self.dtype) for norm in norms))
        raise KeyError(f"the checkpoint has neither single_blocks.{index} nor single_transformer_blocks.{index}")

    def refuse_unknown(self, index: int, block: str, fields: list[list[str]]) -> None:
        """A scale of another scheme, or an adapter under any prefix, would change what the block computes."""
        known = {f"{block}{module}.{part}" for modules in fields[:3] for module in modules for part in _LINEAR_PARTS}
        known |= {self.find(block + module, "scale", "weight") or "" for [module] in fields[3:]}
        for part in ("weight", "bias"):
            fused, apart = f"{block}attn.to_qkv.{part}", [f"{block}attn.to_{name}.{part}" for name in "qkv"]
            if all(name in self.names for name in [fused, *apart]):
                thirds = zip(self.get(fused).float().chunk(3), apart, strict=False)
                known |= {fused} if all(torch.equal(rows, self.get(name).float()) for rows, name in thirds) else set()
        of_the_block = re.compile(rf"single_(transformer_)?blocks[._]{index}[._]")
        if unknown := sorted(name for name in self.names if name not in known and of_the_block.search(name)):
            raise ValueError(
                f"the checkpoint has {unknown[0]}, which would not be applied; merge any adapter, and use 16-bit "
                "weights or FP8 ones with a scale for each matrix or row"
            )
        for module in (block + module for modules in fields[:3] for module in modules):
            if f"{module}.scale_weight" in self.names and f"{module}.weight_scale" in self.names:
                raise ValueError(f"{module} has both scale_weight and weight_scale; use a checkpoint with one of them")

    def find(self, module: str, *spellings: str) -> str | None:
        return next((name for name in (f"{module}.{last}" for last in spellings) if name in self.names), None)

    def tensor(self, module: str, *spellings: str) -> torch.Tensor:
        name = self.find(module, *spellings)
        if name is None:
            raise KeyError(f"the checkpoint has no {module}.{spellings[0]}; if it is sharded, give its whole folder")
        tensor = self.get(name).detach()
        if tensor.dtype not in _STORED:
            raise ValueError(f"{name} is {tensor.dtype}, which is not supported; use a 16-bit or FP8 checkpoint")
        return aligned(tensor.to(self.device))

    def part(self, prefix: str, module: str) -> tuple[Linear, bool]:
        """A linear as stored, with a scale, and whether it may be multiplied in FP8."""
        settings = self.layers.get(module) or self.layers.get(prefix + module) or {}
        settings = _object(f"{module} in _quantization_metadata", settings)
        if own := self.find(prefix + module, "comfy_quant"):
            text = self.get(own)
            settings = _parse(own, bytes(text.flatten().tolist()) if text.dtype == torch.uint8 else b"")
        if (form := settings.get("format", "float8_e4m3fn")) not in ("float8_e4m3fn", "float8_e5m2"):
            raise ValueError(
                f"{module} has the format {form!r}, which is not supported; use a 16-bit or FP8 checkpoint"
            )
        weight, bias = self.tensor(prefix + module, "weight"), self.tensor(prefix + module, "bias")
        scale = torch.ones(1, device=weight.device)
        if self.find(prefix + module, "scale_weight", "weight_scale"):
            scale = self.tensor(prefix + module, "scale_weight", "weight_scale").float().reshape(-1)
        if weight.ndim != 2 or len(scale) not in (1, len(weight)):
            found = f"{len(scale)} scales for a weight of {list(weight.shape)}"
            raise ValueError(f"{module} has {found}; it must have one, or one for each row of a matrix")
        if bias.shape != weight.shape[:1]:
            found = f"a bias of {list(bias.shape)} for a weight of {list(weight.shape)}"
            raise ValueError(f"{module} has {found}; it must have one value for each row")
        marker = prefix + "scaled_fp8"
        widened = settings.get("full_precision_matrix_mult") or (marker in self.names and self.get(marker).numel() == 2)
        return Linear(weight, bias.to(self.dtype), scale), weight.dtype == FP8 and not widened

    def linear(self, prefix: str, modules: list[str]) -> Linear:
        """Stacked matrices keep their own scales, as scales of rows, so nothing is quantised twice."""
        parts, in_fp8 = zip(*(self.part(prefix, module) for module in modules), strict=True)
        if len(widths := {part.weight.shape[1] for part in parts}) > 1:
            raise ValueError(f"{', '.join(modules)} have {sorted(widths)} columns; use tensors of one checkpoint")
        bias = torch.cat([part.bias for part in parts])
        if not all(in_fp8):
            return Linear(torch.cat([part.dequantised().to(self.dtype) for part in parts]), bias)
        if len(parts) == 1:
            return parts[0]
        weight = torch.cat([part.weight.view(torch.uint8) for part in parts]).view(FP8)
        return Linear(weight, bias, torch.cat([part.scale.expand(len(part.weight)) for part in parts]))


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
    return _Reader(tensors.keys(), tensors.__getitem__, metadata or {}, device, dtype).weights(index)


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
        # A clone, because the tensor maps the file, and the process would die if that were then overwritten.
        return _Reader(files, lambda name: files[name].get_tensor(name).clone(), metadata, device, dtype).weights(index)
