"""FLUX.1. `Pipeline` makes images from prompts, and needs only NumPy.

All the rest runs its blocks on PyTorch tensors. That needs PyTorch, and diffusers for `patch` and `quantise`.
"""

import importlib
from typing import TYPE_CHECKING

from ._pipeline import Pipeline

if TYPE_CHECKING:
    from ._block import forward, position_table
    from ._checkpoint import from_state_dict, load
    from ._diffusers import patch, quantise, unpatch
    from ._layers import release
    from ._weights import Linear, Weights

# These import PyTorch, so they wait for the first use of one of their names.
_MODULES = {
    "_block": ["forward", "position_table"],
    "_checkpoint": ["from_state_dict", "load"],
    "_diffusers": ["patch", "quantise", "unpatch"],
    "_layers": ["release"],
    "_weights": ["Linear", "Weights"],
}

__all__ = [
    "Linear",
    "Pipeline",
    "Weights",
    "forward",
    "from_state_dict",
    "load",
    "patch",
    "position_table",
    "quantise",
    "release",
    "unpatch",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    for module, names in _MODULES.items():
        globals().update({each: getattr(importlib.import_module(f".{module}", __name__), each) for each in names})
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
