"""Giving another library's modules a forward of ours, and taking it back. The modules and their parameters stay."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def _is_own(forward: Any, module: nn.Module) -> bool:
    """Whether it is the method of the module's class. Removing a hook leaves that as an attribute."""
    if isinstance(forward, Replacement):
        return not forward.active and forward.wrapper is None
    return isinstance(forward, MethodType) and forward.__self__ is module and forward.__func__ is type(module).forward


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's forward."""
    wrapper = vars(module).get("forward")
    return bool(module._forward_hooks or module._forward_pre_hooks or (wrapper and not _is_own(wrapper, module)))


def _forward_places(module: nn.Module) -> list[tuple[object, str]]:
    """Where a forward is kept: on the module, and by the hooks of accelerate and diffusers, which call it."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", [])
    hooks = [(reference, name) for reference in references for name in ("forward", "original_forward")]
    return [(module, "forward"), (module, "_old_forward"), *hooks]


class Replacement:
    """A module's forward. A call that it cannot honour goes to the original."""

    def __init__(self, module: nn.Module, warned: set[str]) -> None:
        self.module, self.warned, self.active = module, warned, True
        self.wrapper: Callable[..., Any] | None = None
        """What an unknown hook had put in the place of the class's forward, which only it can call."""

    def original(self, *arguments: Any, **options: Any) -> Any:
        if self.wrapper is not None:
            return self.wrapper(*arguments, **options)
        return type(self.module).forward(self.module, *arguments, **options)

    def is_overridden(self) -> bool:
        """Whether someone else has replaced the forward of the module, or of its class."""
        kind = type(self.module)
        return self.wrapper is not None or getattr(kind.forward, "__module__", None) != kind.__module__

    def declines(self, reason: str | None) -> bool:
        """Whether the original must run. Each reason gives one warning for the whole model."""
        if reason and self.active:
            if torch.compiler.is_compiling():
                _warn(type(self.module).__name__, reason)
            elif reason not in self.warned:
                self.warned.add(reason)
                _warn(type(self.module).__name__, reason)
        return bool(reason) or not self.active


@torch.compiler.assume_constant_result
def _warn(kind: str, reason: str) -> None:
    """Under `torch.compile` it runs while tracing, and leaves nothing in the graph."""
    warnings.warn(f"Inlay runs the original {kind}, because {reason}", stacklevel=4)


def install(model: nn.Module, modules: Iterable[nn.Module], make: Callable[[nn.Module, set[str]], Replacement]) -> None:
    """Goes beneath the hooks that there are, so that it runs under them and stays when they are removed."""
    remove(model)
    warned: set[str] = set()
    for module in modules:
        ours = module.inlay_forward = make(module, warned)
        places = [place for place in _forward_places(module) if _is_own(getattr(*place, None), module)]
        if not places:
            ours.wrapper, places = module.forward, [(module, "forward")]
        for holder, name in places:
            setattr(holder, name, ours)


def remove(model: nn.Module) -> None:
    for module in model.modules():
        if (ours := vars(module).pop("inlay_forward", None)) is None:
            continue
        # An unknown hook that was added later may go on calling it.
        ours.active = False
        for holder, name in _forward_places(module):
            if getattr(holder, name, None) is ours:
                setattr(holder, name, ours.wrapper or MethodType(type(module).forward, module))
        if _is_own(vars(module).get("forward"), module):
            del module.forward


def unsuitable(used: Sequence[Tensor], sixteen_bit: Sequence[Tensor]) -> str | None:
    """Why Inlay cannot compute with these tensors, if it cannot."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in used):
        return "gradients are needed; use torch.no_grad()"
    if {tensor.dtype for tensor in sixteen_bit} not in ({torch.bfloat16}, {torch.float16}):
        return "its inputs and parameters are not all bfloat16 or all float16"
    if len({tensor.device for tensor in used}) > 1 or used[0].device.type not in ("cpu", "cuda"):
        return "its inputs and parameters are not all on the CPU or on one NVIDIA GPU"
    return None
