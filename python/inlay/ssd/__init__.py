"""The Mamba-2 scan on PyTorch tensors. Needs PyTorch, and transformers for `patch`."""

from .._pools import Batch, Pool
from ._combined import mamba_chunk_scan_combined
from ._layer import Layer, release
from ._mamba2 import patch, unpatch

__all__ = ["Batch", "Layer", "Pool", "mamba_chunk_scan_combined", "patch", "release", "unpatch"]
