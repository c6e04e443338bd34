"""A model's shape, and the layout of its states."""

import dataclasses
import math
from typing import NamedTuple

from torch import Tensor

from .. import _native as native


class StatePieces(NamedTuple):
    """Views of a pool, each [slots, layers, heads, ...]."""

    ssm: Tensor
    v: Tensor
    k: Tensor
    angle: Tensor


@dataclasses.dataclass(frozen=True)
class Shape:
    """The fields of `m3_shape` in inlay.h, with the authors' defaults. `inner_size` defaults to twice `hidden_size`."""

    hidden_size: int
    layers: int = 1
    inner_size: int | None = None
    head_size: int = 64
    state_size: int = 128
    groups: int = 1
    rope_fraction: float = 0.5
    a_activation: str = "heavy_tail"
    a_floor: float = 1e-4
    output_norm: bool = False
    mlp_size: int = 0
    vocabulary_size: int = 0
    input_size: int = 0
    logits_size: int = 0
    tie_embeddings: bool = False
    norm_epsilon: float = 1e-5
    mixer_epsilon: float = 1e-5

    @property
    def heads(self) -> int:
        return (self.inner_size or 2 * self.hidden_size) // self.head_size

    @property
    def angles(self) -> int:
        return int(self.state_size * self.rope_fraction) // 2

    @property
    def feature_size(self) -> int:
        return self.input_size or self.hidden_size

    @property
    def output_size(self) -> int:
        """Of the logits, or without a head of the hidden values."""
        return self.logits_size or self.hidden_size

    def _pieces(self) -> list[list[int]]:
        return [
            [self.heads, *sizes]
            for sizes in ([self.head_size, self.state_size], [self.head_size], [self.state_size], [self.angles])
        ]

    @property
    def slot_values(self) -> int:
        """The floats of one sequence's state."""
        return self.layers * 4 * math.ceil(sum(map(math.prod, self._pieces())) / 4)

    def pieces(self, states: Tensor) -> StatePieces:
        """Of float32 [slots, slot_values], or of its gradient."""
        layers, sizes = states.unflatten(-1, (self.layers, -1)), [math.prod(shape) for shape in self._pieces()]
        parts = layers[..., : sum(sizes)].split(sizes, -1)
        return StatePieces(*(part.unflatten(-1, shape) for part, shape in zip(parts, self._pieces(), strict=True)))

    def to_native(self) -> native.m3_shape:
        activation = native.number("a_activation", self.a_activation, native.ACTIVATIONS)
        return native.make(native.m3_shape, **dataclasses.asdict(self) | {"a_activation": activation})

    @classmethod
    def from_native(cls, shape: native.m3_shape) -> "Shape":
        fields = {field.name: getattr(shape, field.name) for field in dataclasses.fields(cls)}
        names = {number: name for name, number in native.ACTIVATIONS.items()}
        flags = {name: bool(fields[name]) for name in ("output_norm", "tie_embeddings")}
        return cls(**fields | flags | {"a_activation": names[shape.a_activation]})
