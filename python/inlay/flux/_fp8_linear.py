"""A linear layer that holds its matrix in FP8 alone, and looks like a 16-bit one to all other code."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ._rounding import FP8, to_fp8


class Fp8Linear(nn.Linear):
    """Reading `weight` or the state dict gives the true values. A write to either first widens the matrix to 16 bits.

    The scales are powers of two, so that widening is exact. They and the matrix are stored as integers, which a change
    of the model's type leaves alone.
    """

    @classmethod
    def convert(cls, layer: nn.Linear, seed: int) -> None:
        """Keeps the module, with its hooks and its bias."""
        if isinstance(layer, cls) and layer.is_fp8():
            return
        matrix, scales = _rounded(layer.weight.detach(), seed)
        layer.__class__ = cls
        layer._parameters["weight"] = nn.Parameter(matrix.view(torch.uint8), requires_grad=False)
        layer.register_buffer("scales", scales.view(torch.int32), persistent=False)

    def is_fp8(self) -> bool:
        return self._parameters["weight"].dtype == torch.uint8

    @property
    def weight(self) -> Tensor:
        if self.is_fp8() and not torch.compiler.is_compiling():
            return _Weight(self, lambda whole: whole)
        return self.true_weight()

    def true_weight(self) -> Tensor:
        stored = self._parameters["weight"]
        if not self.is_fp8():
            return stored
        return (stored.view(FP8).bfloat16() * self.scales.view(torch.float32).bfloat16()[:, None]).to(self.bias.dtype)

    def widen(self) -> None:
        if self.is_fp8():
            warnings.warn(
                "Inlay holds an FP8 layer in 16 bits again, because its weight is being changed; call "
                "inlay.flux.quantise afterwards to get the memory and the speed back",
                stacklevel=1,
            )
            with torch.inference_mode(False):
                self._parameters["weight"] = nn.Parameter(self.true_weight(), requires_grad=False)

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """On the CPU, since the GPU may have no room for a 16-bit model."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.is_fp8():
            weight = self.true_weight()
            destination[f"{prefix}weight"] = weight if weight.is_meta else weight.cpu()

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.widen()
        super()._load_from_state_dict(state_dict, prefix, *others)

    def _apply(self, change: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`Module.type` converts integers too."""
        if change(self.scales[:0]).dtype != self.scales.dtype:
            self.widen()
        return super()._apply(change, recurse)


def _rounded(weight: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """e4m3, and a scale for each row."""
    values, most = weight.float(), torch.finfo(FP8).max
    fraction, exponent = torch.frexp(values.abs().amax(1).clamp(min=1e-30) / most)
    scales = torch.where(fraction == 0.5, exponent - 1, exponent).float().exp2()
    return to_fp8(values / scales[:, None], seed), scales


class _Weight(Tensor):
    """A layer's weight, or a view of it. It has no memory: each operation on it goes to the layer."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, layer: Fp8Linear, view_of: Callable[[Tensor], Tensor]) -> "_Weight":
        stored = layer._parameters["weight"]
        like = view_of(torch.empty(stored.shape, dtype=layer.bias.dtype, device="meta"))
        return Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=stored.device
        )

    def __init__(self, layer: Fp8Linear, view_of: Callable[[Tensor], Tensor]) -> None:
        self.layer, self.view_of = layer, view_of

    def resolved(self) -> Tensor:
        return self.view_of(self.layer.true_weight().detach())

    def __repr__(self) -> str:
        return repr(self.resolved())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.resolved().__reduce_ex__(protocol)

    @property
    def data(self) -> Tensor:
        return self

    @data.setter
    def data(self, values: Tensor) -> None:
        # `weight.data += change` ends by assigning what it has already changed.
        if values is not self:
            self.layer.widen()
            self.view_of(self.layer.weight).data = tree_map_only(_Weight, _Weight.resolved, values)

    @classmethod
    def __torch_dispatch__(cls, operator: Any, _types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if operator.is_view:
            # Such as `to` and `reshape`, which only may give a view.
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
            return args[0].viewed(lambda tensor: operator(tensor, *args[1:], **kwargs))
        for index, parameter in enumerate(operator._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(parameter.name)
                tree_map_only(cls, lambda weight: weight.layer.widen(), written)
        args, kwargs = tree_map_only(cls, cls.resolved, (args, kwargs))
        return operator(*args, **kwargs)

    def viewed(self, view: Callable[[Tensor], Any]) -> "_Weight | list[_Weight]":
        def part(index: int) -> _Weight:
            return _Weight(self.layer, lambda whole: view(self.view_of(whole))[index])

        like = view(self.view_of(torch.empty_like(self.layer._parameters["weight"], dtype=self.dtype, device="meta")))
        if isinstance(like, Tensor):
            return _Weight(self.layer, lambda whole: view(self.view_of(whole)))
        return [part(index) for index in range(len(like))]
