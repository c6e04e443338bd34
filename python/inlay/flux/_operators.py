"""diffusers' two blocks as operators of PyTorch, which `torch.compile` puts in its graph without looking inside."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _layers
from ._rounding import FP8
from ._weights import Linear

# An engine keeps its workspace, which a graph of "reduce-overhead" must not own. PyTorch has the tag from 2.8 on.
_OPTIONS = {"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}


def _operator(block: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A call outside a graph goes around the dispatcher, which takes long over so many tensors."""
    registered = torch.library.custom_op(f"inlay::flux_{block.__name__}", block, mutates_args=(), **_OPTIONS)
    registered.register_fake(_joined_like)

    def call(*arguments: Any) -> Tensor:
        return (registered if torch.compiler.is_compiling() else block)(*arguments)

    return call


def _joined_like(text: Tensor, image: Tensor, *_others: object) -> Tensor:
    return image.new_empty(image.shape[0], text.shape[1] + image.shape[1], image.shape[2])


def _linears(weights: Sequence[Tensor], biases: Sequence[Tensor], scales: Sequence[Tensor | None]) -> list[Linear]:
    """`Fp8Linear` stores its matrix and scales as integers."""
    return [
        Linear(weight, bias) if scale is None else Linear(weight.view(FP8), bias, scale.view(torch.float32))
        for weight, bias, scale in zip(weights, biases, scales, strict=True)
    ]


@_operator
def double_stream(
    text: Tensor,
    image: Tensor,
    vec: Tensor,
    positions: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    norms: Sequence[Tensor],
    attention_8bit: bool,
) -> Tensor:
    return _layers.double_stream(text, image, vec, positions, _linears(weights, biases, scales), norms, attention_8bit)


@_operator
def single_stream(
    text: Tensor,
    image: Tensor,
    vec: Tensor,
    positions: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    scales: Sequence[Tensor | None],
    norms: Sequence[Tensor],
    attention_8bit: bool,
    fp8: bool,
) -> Tensor:
    x, linears = _joined(text, image), _linears(weights, biases, scales)
    return _layers.single_stream(x, vec, positions, linears, norms, fp8, attention_8bit)


def _joined(text: Tensor, image: Tensor) -> Tensor:
    """Without a copy, if they are the two slices of one dense tensor, as a block of ours leaves them."""
    (batch, text_length, hidden), length = text.shape, text.shape[1] + image.shape[1]
    strides = (length * hidden, hidden, 1)
    if (
        text.untyped_storage().data_ptr() == image.untyped_storage().data_ptr()
        and text.stride() == image.stride() == strides
        and image.storage_offset() == text.storage_offset() + text_length * hidden
    ):
        return text.detach().as_strided((batch, length, hidden), strides)
    return torch.cat([text, image], 1)
