"""Giving another library's modules a forward of ours, and taking it back. The modules and their parameters stay."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn


class Replacement:
    """A module's forward. A call that it cannot honour goes to the original."""

    def __init__(self, module: nn.Module, warned: set[str]) -> None:
        self.module, self.warned, self.active = module, warned, True
        self.original, self.hooked = module.forward, "forward" in vars(module)

    def declines(self, reason: str | None) -> bool:
        """Whether the original must run. Each reason gives one warning for the whole model."""
        if reason and self.active and reason not in self.warned:
            self.warned.add(reason)
            warnings.warn(f"Inlay runs the original {type(self.module).__name__}, because {reason}", stacklevel=3)
        return bool(reason) or not self.active


def install(model: nn.Module, modules: Iterable[nn.Module], make: Callable[[nn.Module, set[str]], Replacement]) -> None:
    remove(model)
    warned: set[str] = set()
    for module in modules:
        module.forward = module.inlay_forward = make(module, warned)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if (ours := vars(module).pop("inlay_forward", None)) is None:
            continue
        # A hook that was added later may go on calling it.
        ours.active = False
        if vars(module).get("forward") is ours:
            del module.forward
            if ours.hooked:
                module.forward = ours.original


def unsuitable(used: Sequence[Tensor], sixteen_bit: Sequence[Tensor]) -> str | None:
    """Why Inlay cannot compute with these tensors, if it cannot."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in used):
        return "gradients are needed; use torch.no_grad()"
    if {tensor.dtype for tensor in sixteen_bit} not in ({torch.bfloat16}, {torch.float16}):
        return "its inputs and parameters are not all bfloat16 or all float16"
    if len({tensor.device for tensor in used}) > 1 or used[0].device.type not in ("cpu", "cuda"):
        return "its inputs and parameters are not all on the CPU or on one NVIDIA GPU"
    return None
