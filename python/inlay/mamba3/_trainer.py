"""Training, with the library's own backward pass and optimiser."""

import ctypes
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _native as native
from .._device import create_runtime
from .._native import lib
from .._pools import Arguments, Batch
from .._torch import current_stream, scratch
from ._model import Model
from ._opened import Opened, Source, int32


@dataclasses.dataclass(frozen=True)
class Report:
    """The fields of `m3_trainer_report` in inlay.h, except that the learning rate is `Trainer.learning_rate`."""

    steps: int
    skipped_steps: int
    loss: float
    gradient_norm: float
    applied: bool
    loss_scale: float


def _encoded(path: str | os.PathLike[str]) -> bytes:
    if "\0" in os.fspath(path):
        raise ValueError("path holds a NUL character")
    return os.path.expanduser(path).encode(errors="surrogatepass")


class Trainer(Opened):
    """Trains a model with AdamW. A step runs on PyTorch's current stream without waiting, and can be captured.

    Args:
        source: As for `Model`, with `precision`, `seed` and `a_activation`.
        no_decay: "dt_bias_and_d", "all_vectors" or "nothing".
        config: Other fields of `m3_trainer_config` in inlay.h, such as `max_tokens` and `weight_decay`.
    """

    def __init__(
        self,
        source: Source,
        device: str | torch.device,
        precision: str | None = None,
        *,
        seed: int = 0,
        a_activation: str | None = None,
        no_decay: str | None = None,
        **config: float,
    ) -> None:
        super().__init__(source, device, precision, seed, a_activation)
        groups, runtime = native.number("no_decay", no_decay, native.NO_DECAY), create_runtime(None, self._cleanup)
        fields = {name: value for name, value in {"no_decay": groups, **config}.items() if value is not None}
        given = sum(bit for name, bit in native.SETTINGS.items() if name in fields)
        settings = native.make(
            native.m3_trainer_config, model=self._model, runtime=runtime, given_settings=given, **fields
        )
        names = ("parameters", "gradients", "activations", "workspace")
        self._memory = {name: scratch(getattr(lib, f"m3_trainer_{name}_size")(settings), self.device) for name in names}
        for name in names[:3]:
            setattr(settings, name, self._memory[name].data_ptr())
            setattr(settings, f"{name}_size", len(self._memory[name]))
        self._trainer: int = lib.m3_trainer_create(
            settings, self._memory["workspace"].data_ptr(), len(self._memory["workspace"])
        )
        self._cleanup.callback(self._memory.clear)
        self._cleanup.callback(lib.m3_trainer_destroy, self._trainer)
        if self.device.type == "cuda":
            self._cleanup.callback(torch.cuda.synchronize, self.device)
        self._call(lib.m3_trainer_initialize)
        # On the device, so that a captured step follows it. Once it is assigned, the library's own is out of date.
        self._learning_rate, self._rate_is_assigned = self._new(1).fill_(settings.learning_rate), False
        self._forward: Arguments | None = None

    def _call(self, function: Callable[..., Any], *arguments: object) -> None:
        with self._lock:
            function(self._trainer, *arguments, current_stream(self.device))

    @property
    def learning_rate(self) -> float:
        """Reading it waits for the device. Assigning a number or a tensor does not, and a captured step follows it."""
        # The shortest decimal of that float32.
        return float(str(np.float32(self._learning_rate.item())))

    @learning_rate.setter
    def learning_rate(self, rate: float | Tensor) -> None:
        self._learning_rate[:] = rate.detach() if isinstance(rate, Tensor) else rate
        self._rate_is_assigned = True

    @property
    def gradients(self) -> Tensor:
        """All of them in the trainer's own tensor, for an all-reduce between `backward` and `update`."""
        return self._floats("gradients")

    @gradients.setter
    def gradients(self, gradients: Tensor) -> None:
        self.gradients.copy_(gradients.view(self.gradients.shape))

    def _floats(self, name: str) -> Tensor:
        self._check_open()
        return self._memory[name].view(torch.float32)

    def _named(self, flat: Tensor) -> dict[str, Tensor]:
        named = {}
        for index in range(self._info.tensors):
            info = native.m3_tensor_info()
            lib.m3_model_get_tensor(self._model, index, info, ctypes.sizeof(info))
            shape, values = info.shape[: info.rank], flat[info.offset :]
            strides = [info.row_stride, 1] if info.rank == 2 else torch.empty(shape, device="meta").stride()
            named[info.name.decode()] = values.as_strided(shape, strides)
        return named

    def named_weights(self) -> dict[str, Tensor]:
        """Views of the f32 weights by their official names. They are only for reading."""
        return self._named(self._floats("parameters"))

    def named_gradients(self) -> dict[str, Tensor]:
        """Views of `gradients`. In f16 they are times the loss scale."""
        return self._named(self.gradients)

    def forward(
        self,
        inputs: Tensor,
        batch: Batch | None = None,
        *,
        initial_states: Tensor | None = None,
        final_states: Tensor | None = None,
        out: Tensor | None = None,
    ) -> None:
        """Runs inputs as `Model.prefill` takes them, in a batch without slots.

        The states have a slot for each sequence, and `out` receives float32 [..., shape.output_size].
        """
        if batch is not None and (batch.slots is not None or batch.destination_slots is not None):
            raise ValueError("the batch has slots, but in training a sequence's slot is its number")
        call = self._arguments(inputs, batch)
        for name, states in [("initial_states", initial_states), ("final_states", final_states)]:
            call.dense(name, states, [call.fields["sequences"], self.shape.slot_values], torch.float32)
        call.dense("outputs", out, [*call.leading, self.shape.output_size], torch.float32)
        self._call(lib.m3_trainer_forward, native.make(native.m3_forward_args, **call.fields))
        self._forward = call

    def backward(
        self,
        targets: Tensor | None = None,
        *,
        output_gradient: Tensor | None = None,
        feature_gradient: Tensor | None = None,
        final_state_gradients: Tensor | None = None,
        initial_state_gradients: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        """Returns the loss, on the device: cross-entropy for integer `targets`, else the mean squared error.

        The tensors and `options` (`scale`, `ignore_index`, `accumulate`) are those of `m3_backward_args` in inlay.h.
        """
        loss = self._new()
        fields: dict[str, Any] = {"loss": loss.data_ptr(), **options}
        if call := self._forward:
            earlier, rows, pool = call.fields, [*call.leading], [call.fields["sequences"], self.shape.slot_values]
            call = Arguments(self._new(0, 0), None, torch.float32)
            if targets is not None and not targets.is_floating_point():
                call.parameter("target_ids", int32("targets", targets), rows, torch.int32)
            else:
                call.parameter("target_values", targets, [*rows, self.shape.output_size], torch.float32)
            call.parameter("output_gradient", output_gradient, [*rows, self.shape.output_size], torch.float32)
            call.dense("feature_gradient", feature_gradient, [*rows, self.shape.feature_size], torch.float32)
            call.dense("final_state_gradients", final_state_gradients, pool, torch.float32)
            call.dense("initial_state_gradients", initial_state_gradients, pool, torch.float32)
            fields |= call.fields | {"status": earlier.get("status")}
            del fields["sequences"], fields["tokens"]
        self._call(lib.m3_trainer_backward, native.make(native.m3_backward_args, **fields))
        return loss

    def update(self) -> None:
        """One step of AdamW, unless a gradient is not finite or a batch was faulty. `report` tells."""
        args = native.make(native.m3_update_args, learning_rate=self._learning_rate.data_ptr())
        self._call(lib.m3_trainer_update, args)

    def step(self, inputs: Tensor, targets: Tensor, batch: Batch | None = None) -> Tensor:
        """Forward, backward and update. Returns the loss, on the device."""
        self.forward(inputs, batch)
        loss = self.backward(targets)
        self.update()
        return loss

    def report(self) -> Report:
        """Waits. Raises, once, if a batch since the last report had a bad target, token id or offset."""
        report = self._native_report()
        return Report(
            report.steps,
            report.skipped_steps,
            report.loss,
            report.gradient_norm,
            bool(report.applied),
            report.loss_scale,
        )

    def _native_report(self) -> native.m3_trainer_report:
        report = native.m3_trainer_report()
        self._call(lib.m3_trainer_get_report, report, ctypes.sizeof(report))
        return report

    def copy_weights_to(self, model: Model) -> None:
        """Gives a model of the same shape these weights, on any device and in any precision. Waits.

        Its captured calls follow, and it then equals a model that is opened from a file saved now.
        """
        if not isinstance(model, Model):
            raise TypeError(f"model is of type {type(model).__name__}; it must be a mamba3.Model")
        with self._lock, model._lock:
            streams = current_stream(self.device), current_stream(model.device)
            lib.m3_trainer_copy_weights(self._trainer, model._model, *streams)

    def save(self, path: str | os.PathLike[str], *, weights_only: bool = False) -> None:
        """Writes a file that `resume` and `Model` take. An earlier file stays whole until the new one is."""
        if self._rate_is_assigned and not weights_only:
            self._call(lib.m3_trainer_set_learning_rate, self.learning_rate)
        self._call(lib.m3_trainer_save, _encoded(path), weights_only)

    def resume(self, path: str | os.PathLike[str]) -> None:
        """Goes on from a file, with its settings for all that was neither given to this trainer nor assigned."""
        self._call(lib.m3_trainer_resume, _encoded(path))
        if not self._rate_is_assigned:
            self._learning_rate.fill_(self._native_report().learning_rate)
