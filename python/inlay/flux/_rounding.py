"""Rounding weights to e4m3 without undoing a small change to them."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
_SAMPLED_WEIGHTS = 1 << 18


def to_fp8(values: Tensor, seed: int = 0) -> Tensor:
    """Of a float32 matrix that is scaled to e4m3's range.

    Weights that were in FP8 before a change, such as a LoRA, would mostly return to their old values if rounded to the
    nearest. Those are rounded up or down at random instead, which has no bias and keeps exact values.
    """
    if values.is_meta or not _lie_near_the_grid(_some_rows(values)):
        return values.to(FP8)
    step, generator = _step(values), torch.Generator(values.device).manual_seed(seed)
    chance, below = torch.rand(values.shape, generator=generator, device=values.device), (values / step).floor()
    most = torch.finfo(FP8).max
    return ((below + (chance < values / step - below)) * step).clamp(-most, most).to(FP8)


def were_in_fp8(weight: Tensor) -> bool:
    """Whether a 16-bit matrix lies near e4m3's values once each row is scaled to that range."""
    rows = _some_rows(weight.detach()).float()
    return _lie_near_the_grid(rows / rows.abs().amax(1, keepdim=True).clamp(min=1e-30) * torch.finfo(FP8).max)


def _some_rows(matrix: Tensor) -> Tensor:
    return matrix[:: 1 + matrix.numel() // _SAMPLED_WEIGHTS]


def _step(values: Tensor) -> Tensor:
    """e4m3 has four significant bits, and no step below 2⁻⁹."""
    return (torch.frexp(values).exponent - 4).clamp(min=-9).float().exp2()


def _lie_near_the_grid(values: Tensor) -> bool:
    """Other weights are a quarter of a step from it on average. Each 0.001 less would lose 1% of a change.

    The margin is five standard errors, and what 16-bit weights can differ by.
    """
    steps = (values / _step(values))[values != 0]
    return len(steps) > 0 and bool((steps - steps.round()).abs().mean() < 0.248 - 0.72 * len(steps) ** -0.5)
