"""What `Model` and `Trainer` share: a model's handle on a device, and its inputs as arguments."""

import ctypes
import os

import torch
from torch import Tensor

from .. import _native as native
from .._hub import checkpoint_folder
from .._interrupts import Cancel
from .._native import InlayError, Status, lib
from .._owner import Owner
from .._pools import Arguments, Batch
from .._torch import placement
from ._shape import Shape

Source = str | os.PathLike[str] | Shape


def int32(name: str, ids: Tensor) -> Tensor:
    """An id beyond 32 bits must not wrap round to a good one."""
    if ids.is_floating_point() or ids.is_complex() or ids.dtype == torch.bool:
        raise TypeError(f"{name} is {ids.dtype}; it must be integers")
    return ids.clamp(-(2**31), 2**31 - 1) if ids.dtype == torch.int64 else ids


class Opened(Owner):
    def __init__(
        self, source: Source, device: str | torch.device, precision: str | None, seed: int, a_activation: str | None
    ) -> None:
        super().__init__()
        self._device = torch.empty(0, device=device).device
        shape = source.to_native() if isinstance(source, Shape) else None
        self._cancel = Cancel()
        config = native.make(
            native.m3_model_config,
            path=None if isinstance(source, Shape) else checkpoint_folder(source),
            shape=shape and ctypes.addressof(shape),
            precision=native.number("precision", precision, native.PRECISIONS),
            a_activation=native.number("a_activation", a_activation, native.ACTIVATIONS),
            seed=seed,
            cancel=self._cancel.address,
            **placement(self.device, self._cleanup),
        )
        self._model: int = lib.m3_model_open(config)
        self._cleanup.callback(lib.m3_model_destroy, self._model)
        self._info = native.get_info(native.m3_model_info, lib.m3_model_get_info, self._model)
        self._shape = Shape.from_native(native.get_info(native.m3_shape, lib.m3_model_get_shape, self._model))

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def shape(self) -> Shape:
        return self._shape

    def new_states(self, slots: int) -> Tensor:
        """A pool of new sequences. `shape.pieces` gives views of it."""
        return torch.zeros(slots, self.shape.slot_values, dtype=torch.float32, device=self.device)

    def _check_open(self) -> None:
        """For a use that the library does not see."""
        if not self._finalizer.alive:
            raise InlayError(f"the {type(self).__name__} is closed; create another", Status.INVALID_HANDLE)

    def _new(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _arguments(self, inputs: Tensor, batch: Batch | None, one_token: bool = False) -> Arguments:
        takes_ids, packed = self.shape.vocabulary_size > 0, batch is not None and batch.offsets is not None
        axes = ["sequences"] if one_token else ["tokens"] if packed else ["sequences", "length"]
        axes += [] if takes_ids else [str(self.shape.feature_size)]
        if inputs.dim() != len(axes) or inputs.device != self.device:
            raise ValueError(
                f"inputs is {list(inputs.shape)} on {inputs.device}; it must be [{', '.join(axes)}] on {self.device}"
            )
        call = Arguments(inputs, batch, torch.float32, one_token)
        if takes_ids:
            call.parameter("token_ids", int32("inputs", inputs), [*call.leading], torch.int32)
        else:
            call.parameter("features", inputs, [*call.leading, self.shape.feature_size], torch.float32)
        return call
