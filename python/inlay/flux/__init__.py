"""The single-stream block of FLUX.1 on PyTorch tensors. Needs PyTorch, and diffusers for `patch`."""

from ._block import forward, position_table, release
from ._checkpoint import from_state_dict, load
from ._diffusers import patch, unpatch
from ._weights import Linear, Weights

__all__ = ["Linear", "Weights", "forward", "from_state_dict", "load", "patch", "position_table", "release", "unpatch"]
