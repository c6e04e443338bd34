"""One block's parameters."""

from dataclasses import dataclass, replace

import torch

from ._rounding import FP8, to_fp8


@dataclass(frozen=True)
class Linear:
    """`weight` is [outputs, inputs]: of the bias's 16-bit type, or e4m3 with one float32 `scale` or one per output."""

    weight: torch.Tensor
    bias: torch.Tensor
    scale: torch.Tensor | None = None

    def quantised(self, per_row: bool = True) -> "Linear":
        if self.scale is not None:
            return self
        weight = self.weight.detach().float()
        largest = weight.abs().amax(1) if per_row else weight.abs().amax().reshape(1)
        scale = largest.clamp(min=1e-30) / torch.finfo(FP8).max
        return Linear(to_fp8(weight / scale[:, None]), self.bias, scale)

    def dequantised(self) -> torch.Tensor:
        """The true weight, in float32."""
        return self.weight.float() if self.scale is None else self.weight.float() * self.scale.reshape(-1, 1)

    def widened(self) -> "Linear":
        """In the bias's 16-bit type."""
        if self.scale is None:
            return self
        return Linear(self.weight.to(self.bias.dtype, copy=True).mul_(self.scale.reshape(-1, 1)), self.bias)


@dataclass(frozen=True)
class Weights:
    """The rows of `modulation` are shift, scale and gate; those of `linear1` are q, k, v and the MLP."""

    modulation: Linear
    linear1: Linear
    linear2: Linear
    query_norm: torch.Tensor
    key_norm: torch.Tensor

    def quantised(self, per_row: bool = True) -> "Weights":
        """With the two large products in FP8. The modulation takes a hundredth of the time, and stays as it is."""
        return replace(self, linear1=self.linear1.quantised(per_row), linear2=self.linear2.quantised(per_row))
