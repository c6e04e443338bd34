"""Mamba-3 SISO on PyTorch tensors: inference, training and the mixer. `Model.generate` needs tokenizers."""

from .._pools import Batch
from ._mixer import Mixer, MixerFunction, release
from ._model import Model
from ._shape import Shape, StatePieces
from ._trainer import Report, Trainer

__all__ = ["Batch", "Mixer", "MixerFunction", "Model", "Report", "Shape", "StatePieces", "Trainer", "release"]
