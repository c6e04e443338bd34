"""A layer's weights as ComfyUI's own forward would use them.

With little memory, `layer.weight` stays on the CPU without its LoRAs. So the weights come through `cast_bias_weight`,
anew in each call.
"""

import comfy.ops
import torch
from torch import Tensor, nn

from .inlay.flux._rounding import FP8
from .inlay.flux._weights import Linear

_FUNCTIONS = ("weight_function", "bias_function", "weight_lowvram_function", "bias_lowvram_function")


def is_readable(layer: nn.Module) -> bool:
    """Whether it is a linear of ComfyUI's own, whose matrix is an ordinary tensor."""
    return (
        type(layer).__module__ == "comfy.ops"
        and type(layer.weight) is nn.Parameter
        and layer.weight.is_floating_point()
        and getattr(layer, "quant_format", None) is None
    )


def linear_of(layer: nn.Module, x: Tensor, fp8_products: bool) -> Linear:
    """On x's device, and in its type or in FP8."""
    # LoRAs that are not merged yet go into a 16-bit copy.
    stays_fp8 = (
        fp8_products and layer.weight.dtype == FP8 and not any(getattr(layer, name, None) for name in _FUNCTIONS)
    )
    weight, bias = _cast(layer, x, FP8 if stays_fp8 else x.dtype)
    if (scale := getattr(layer, "scale_weight", None)) is None:
        return Linear(weight, bias, torch.ones(1, dtype=torch.float32, device=x.device) if stays_fp8 else None)
    scaled = Linear(weight, bias, scale.to(x.device, torch.float32).reshape(-1))
    return scaled if stays_fp8 else scaled.widened()


def scale_of(norm: nn.Module, x: Tensor) -> Tensor:
    """That of a norm of q or k, which older versions keep in a plain parameter."""
    return norm.scale.to(x.device, x.dtype) if hasattr(norm, "scale") else _cast(norm, x, x.dtype)[0]


def _cast(layer: nn.Module, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    wanted = {"dtype": dtype, "device": x.device, "bias_dtype": x.dtype}
    if not hasattr(comfy.ops, "uncast_bias_weight"):
        return _kept(layer, *comfy.ops.cast_bias_weight(layer, **wanted))
    cast = comfy.ops.cast_bias_weight(layer, **wanted, offloadable=True)
    kept = _kept(layer, *cast[:2])
    comfy.ops.uncast_bias_weight(layer, *cast)
    return kept


def _kept(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """ComfyUI may reuse the memory of a transfer for the next layer's, and a block needs all its layers at once."""
    was_moved = layer.weight.device != weight.device or any(getattr(layer, name, None) for name in _FUNCTIONS)
    if not was_moved:
        return weight, bias
    return weight.clone(), None if bias is None else bias.clone()
