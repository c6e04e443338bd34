"""Gated DeltaNet on PyTorch tensors. Needs PyTorch, and transformers for `patch`."""

from .._pools import Batch, Pool
from ._layer import Layer, Window, delta_rule, release
from ._qwen import patch, unpatch

__all__ = ["Batch", "Layer", "Pool", "Window", "delta_rule", "patch", "release", "unpatch"]
