"""ComfyUI's two kinds of block, on Inlay."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .inlay._patching import has_hooks, unsuitable
from .inlay.flux import _layers
from .inlay.flux._block import HEAD
from .weights import is_readable, linear_of, scale_of

# What ComfyUI gives a block, or takes from it.
Inputs = dict[str, Any]

_STREAMS = ("txt", "img")
# By the class of a block, in the order in which Inlay takes them.
_LINEARS = {
    "DoubleStreamBlock": [
        f"{stream}_{name}" for stream in _STREAMS for name in ("mod.lin", "attn.qkv", "attn.proj", "mlp.0", "mlp.2")
    ],
    "SingleStreamBlock": ["modulation.lin", "linear1", "linear2"],
}
_HEAD_NORMS = {
    "DoubleStreamBlock": [f"{stream}_attn.norm.{name}_norm" for stream in _STREAMS for name in ("query", "key")],
    "SingleStreamBlock": ["norm.query_norm", "norm.key_norm"],
}
_LAYER_NORMS = {
    "DoubleStreamBlock": ["txt_norm1", "txt_norm2", "img_norm1", "img_norm2"],
    "SingleStreamBlock": ["pre_norm"],
}
_ACTIVATIONS = {"DoubleStreamBlock": ["txt_mlp.1", "img_mlp.1"], "SingleStreamBlock": ["mlp_act"]}
# Patches that act before the first block.
_OUTER_PATCHES = ("post_input",)


def is_flux_1(transformer: nn.Module) -> bool:
    """Other models, such as FLUX.2 and Chroma, share its classes."""
    if (type(transformer).__module__, type(transformer).__name__) != ("comfy.ldm.flux.model", "Flux"):
        return False
    return any(_is_as_built(block, dict(block.named_modules())) for block in transformer.single_blocks)


def _is_as_built(block: nn.Module, parts: dict[str, nn.Module]) -> bool:
    """Whether all that the kernels take for granted holds."""
    kind = type(block).__name__
    if kind not in _LINEARS or getattr(block, "flipped_img_txt", False):
        return False
    if any(name not in parts for names in (_LINEARS, _HEAD_NORMS, _LAYER_NORMS, _ACTIVATIONS) for name in names[kind]):
        return False
    return (
        block.hidden_size == block.num_heads * HEAD
        and all(getattr(parts[name], "bias", None) is not None for name in _LINEARS[kind])
        and all(parts[name].bias.numel() % HEAD == 0 for name in _LINEARS[kind])
        and all(getattr(parts[name], "eps", None) in (None, _layers.EPSILON) for name in _HEAD_NORMS[kind])
        and all(_layers.is_plain_layer_norm(parts[name]) for name in _LAYER_NORMS[kind])
        and all(_layers.is_tanh_gelu(parts[name]) for name in _ACTIVATIONS[kind])
    )


class Pass:
    """The blocks of one pass through a model. Each gives None if ComfyUI's own must run."""

    def __init__(self, fp8_products: bool, attention_8bit: bool, warn: Callable[[str], None]) -> None:
        self.fp8_products, self.attention_8bit, self.warn = fp8_products, attention_8bit, warn

    def double_stream(self, block: nn.Module, inputs: Inputs) -> Inputs | None:
        text, image = inputs["txt"], inputs["img"]
        if (shared := self.shared_arguments(block, [text, image], inputs)) is None:
            return None
        out = _layers.double_stream(text, image, *shared, attention_8bit=self.attention_8bit)
        return {"txt": out[:, : text.shape[1]], "img": out[:, text.shape[1] :]}

    def single_stream(self, block: nn.Module, inputs: Inputs) -> Inputs | None:
        if (shared := self.shared_arguments(block, [inputs["img"]], inputs)) is None:
            return None
        return {"img": _layers.single_stream(inputs["img"], *shared, fp8=False, attention_8bit=self.attention_8bit)}

    def shared_arguments(self, block: nn.Module, streams: list[Tensor], inputs: Inputs) -> tuple[Any, ...] | None:
        """vec, the positions, the linears and the norms' scales."""
        parts, kind, x = dict(block.named_modules()), type(block).__name__, streams[-1]
        if reason := _obstacle(block, parts, streams, inputs):
            self.warn(reason)
            return None
        # The first column of each rotation is its cosine and sine.
        positions = inputs["pe"][:, 0, ..., 0].squeeze(0).to(x.device, torch.float32)
        linears = [linear_of(parts[name], x, self.fp8_products) for name in _LINEARS[kind]]
        return inputs["vec"], positions, linears, [scale_of(parts[name], x) for name in _HEAD_NORMS[kind]]


def _obstacle(block: nn.Module, parts: dict[str, nn.Module], streams: list[Tensor], inputs: Inputs) -> str | None:
    kind, options = type(block), inputs.get("transformer_options") or {}
    if (
        not _is_as_built(block, parts)
        or kind.forward.__module__ != "comfy.ldm.flux.layers"
        or any(map(has_hooks, parts.values()))
    ):
        return "another node has changed or hooked it"
    if not all(is_readable(parts[name]) for name in _LINEARS[kind.__name__]):
        return "its weights are in a quantised format other than plain or scaled FP8"
    if inputs.get("attn_mask") is not None:
        return "attention has a mask"
    if "optimized_attention_override" in options:
        return "another node replaces attention"
    if patches := sorted(
        name for name, given in options.get("patches", {}).items() if given and name not in _OUTER_PATCHES
    ):
        return f"another node has added {' and '.join(patches)}"
    if not _have_usual_shapes(streams, inputs["vec"], inputs["pe"], block.hidden_size):
        return "its inputs do not have the usual shapes"
    return unsuitable([*streams, inputs["vec"]], [*streams, inputs["vec"]])


def _have_usual_shapes(streams: list[Tensor], vec: object, rotations: object, hidden: int) -> bool:
    if not isinstance(vec, Tensor) or not isinstance(rotations, Tensor):
        return False
    batch = len(streams[0])
    return (
        all(x.ndim == 3 and x.numel() and x.shape[::2] == (batch, hidden) for x in streams)
        and vec.shape in ((batch, hidden), (1, hidden))
        and rotations.shape[0] in (batch, 1)
        and rotations.shape[1:] == (1, sum(x.shape[1] for x in streams), HEAD // 2, 2, 2)
    )
