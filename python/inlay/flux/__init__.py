"""The blocks of FLUX.1 on PyTorch tensors. Needs PyTorch, and diffusers for `patch` and `quantise`."""

from ._block import forward, position_table
from ._checkpoint import from_state_dict, load
from ._diffusers import patch, quantise, unpatch
from ._layers import release
from ._weights import Linear, Weights

__all__ = [
    "Linear",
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
