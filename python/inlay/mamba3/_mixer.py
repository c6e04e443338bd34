"""The mixer alone, as a function with gradients and as a module."""

import ctypes
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native as native
from .._native import lib
from .._patching import has_hooks
from .._pools import Arguments, Batch
from .._torch import Engines, address, aligned, scratch
from ._shape import Shape

_engines = Engines("m3_mixer", native.m3_mixer_config)
# An engine's settings hold the address, so it must last.
_native_shape = functools.cache(Shape.to_native)


def release() -> None:
    """Frees the mixers' workspaces, but for those that a graph has captured."""
    _engines.release()


def _weight_shapes(shape: Shape) -> dict[str, list[int]]:
    """By the fields of m3_mixer_weights."""
    inner, heads, keys = shape.heads * shape.head_size, shape.heads, shape.state_size
    return {
        "in_proj": [2 * inner + 2 * shape.groups * keys + 3 * heads + shape.angles, shape.hidden_size],
        "out_proj": [shape.hidden_size, inner],
        **{name: [heads] for name in ("dt_bias", "d")},
        **{name: [keys] for name in ("b_norm", "c_norm")},
        **{name: [heads, 1, keys] for name in ("b_bias", "c_bias")},
        **({"norm": [inner]} if shape.output_norm else {}),
    }


def _converted(weights: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [aligned(weight.detach().to(dtype if index < 2 else torch.float32)) for index, weight in enumerate(weights)]


class _Call(Arguments):
    def __init__(
        self, shape: Shape, inputs: Tensor, batch: Batch | None, weights: Sequence[Tensor], one_token: bool = False
    ) -> None:
        super().__init__(inputs, batch, inputs.dtype, one_token)
        self.shape, self._structs = shape, list[native.m3_mixer_weights]()
        self.row = [*self.leading, shape.hidden_size]
        self.parameter("input", inputs, self.row, self.dtype)
        self.weights("weights", weights, self.dtype)
        self.settings["shape"] = ctypes.addressof(_native_shape(shape))

    def weights(self, field: str, tensors: Sequence[Tensor], dtype: torch.dtype) -> None:
        addresses = {
            name: address(name, tensor, sizes, dtype if name.endswith("proj") else torch.float32, self.device)
            for (name, sizes), tensor in zip(_weight_shapes(self.shape).items(), tensors, strict=True)
        }
        self._structs.append(native.make(native.m3_mixer_weights, **addresses))
        self._alive += tensors
        self.fields[field] = ctypes.addressof(self._structs[-1])

    def run(self, function: Callable[..., Any], activations: Tensor | None = None) -> None:
        if activations is not None:
            self.fields |= {"activations": activations.data_ptr(), "activations_size": len(activations)}
        settings = {**self.settings, "backward": activations is not None}
        # Backward's workspace is too large to round up.
        exact = {f"max_{name}": max(self.fields[name], 1) for name in ("tokens", "sequences")}
        capacities = self.capacities if activations is None else exact
        with self.raising_faults():
            _engines.call(function, native.make(native.m3_mixer_args, **self.fields), self.device, settings, capacities)

    def new_activations(self) -> Tensor:
        tokens, kind = self.fields["tokens"], native.DEVICES[self.device.type]
        config = native.make(native.m3_mixer_config, device=kind, max_tokens=max(tokens, 1), **self.settings)
        return scratch(lib.m3_mixer_activations_size(config, tokens), self.device)


class MixerFunction(torch.autograd.Function):
    """apply(shape, offsets, inputs, states, *weights) gives the outputs and the final states, with all their gradients.

    `inputs` is [sequences, length, hidden_size], or with int32 `offsets` [tokens, hidden_size]. Its type is that of the
    products. `states` is float32 [sequences, slot_values of one layer], or None for new sequences. `weights` are those
    of `m3_mixer_weights` in inlay.h, in that order and in any float type.
    """

    @staticmethod
    def forward(
        ctx: Any, shape: Shape, offsets: Tensor | None, inputs: Tensor, states: Tensor | None, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        shape = shape if shape.layers == 1 else dataclasses.replace(shape, layers=1)
        converted = _converted(weights, inputs.dtype)
        call = _Call(shape, inputs, Batch(offsets), converted)
        pool, outputs = [call.fields["sequences"], shape.slot_values], inputs.new_empty(call.row)
        final = inputs.new_zeros(pool, dtype=torch.float32)
        call.parameter("initial_states", states, pool, torch.float32)
        call.dense("final_states", final, pool, torch.float32)
        call.dense("output", outputs, call.row, inputs.dtype)
        activations = call.new_activations() if any(ctx.needs_input_grad) else None
        call.run(lib.m3_mixer_prefill, activations)
        ctx.shape, ctx.rounds = shape, all(matrix.dtype == inputs.dtype for matrix in weights[:2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(offsets, inputs, states, activations, *converted)
        return outputs, final

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_outputs: Tensor | None, d_final: Tensor | None) -> tuple[Tensor | None, ...]:
        offsets, inputs, states, activations, *weights = ctx.saved_tensors
        call = _Call(ctx.shape, inputs, Batch(offsets), weights)
        pool = [call.fields["sequences"], ctx.shape.slot_values]
        replaced = [torch.empty_like(matrix) for matrix in weights[:2] if ctx.rounds]
        added = weights[len(replaced) :]
        sizes = [4 * math.ceil(weight.numel() / 4) for weight in added]
        flat = inputs.new_zeros(sum(sizes), dtype=torch.float32).split(sizes)
        gradients = replaced + [part[: own.numel()].view(own.shape) for part, own in zip(flat, added, strict=True)]
        d_inputs = inputs.new_empty(call.row) if ctx.needs_input_grad[2] else None
        d_states = inputs.new_zeros(pool, dtype=torch.float32) if ctx.needs_input_grad[3] else None
        call.weights("weight_gradients", gradients, gradients[0].dtype)
        call.fields["replace_matrix_gradients"] = ctx.rounds
        call.parameter("initial_states", states, pool, torch.float32)
        call.parameter(
            "output_gradient", torch.zeros_like(inputs) if d_outputs is None else d_outputs, call.row, inputs.dtype
        )
        call.parameter("final_state_gradients", d_final, pool, torch.float32)
        call.dense("input_gradient", d_inputs, call.row, inputs.dtype)
        call.dense("initial_state_gradients", d_states, pool, torch.float32)
        call.run(lib.m3_mixer_backward, activations)
        return None, None, d_inputs, d_states, *gradients


class _Gain(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))


class Mixer(nn.Module):
    """The authors' `Mamba3` layer: its parameters, their names and their initial values. It follows autocast."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = dataclasses.replace(shape, layers=1)
        # The library names what is wrong with a shape.
        lib.m3_mixer_slot_size(
            native.make(
                native.m3_mixer_config, device=native.DEVICES["cpu"], shape=ctypes.addressof(_native_shape(self.shape))
            )
        )
        sizes = _weight_shapes(shape)
        self.in_proj, self.out_proj = (nn.Linear(*sizes[name][::-1], bias=False) for name in ("in_proj", "out_proj"))
        steps = torch.empty(shape.heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
        self.dt_bias, self.D = nn.Parameter(steps.expm1().log()), nn.Parameter(torch.ones(shape.heads))
        self.B_norm, self.C_norm = _Gain(shape.state_size), _Gain(shape.state_size)
        self.B_bias, self.C_bias = (nn.Parameter(torch.ones(sizes["b_bias"])) for _ in range(2))
        self.norm = _Gain(sizes["norm"][0]) if shape.output_norm else None

    def weights(self) -> list[Tensor]:
        """In the order that `MixerFunction` takes."""
        for name, part in self.named_children():
            kind = nn.Linear if name.endswith("proj") else _Gain
            if type(part).forward is not kind.forward or has_hooks(part) or getattr(part, "bias", None) is not None:
                raise TypeError(
                    f"{name} has an adapter, a hook or a bias, but the mixer reads only its weight; merge that into "
                    "the weight, or express it with torch.nn.utils.parametrize"
                )
        small = [self.dt_bias, self.D, self.B_norm.weight, self.C_norm.weight, self.B_bias, self.C_bias]
        return [self.in_proj.weight, self.out_proj.weight, *small, *([self.norm.weight] if self.norm else [])]

    def new_states(self, slots: int) -> Tensor:
        return self.D.new_zeros(slots, self.shape.slot_values, dtype=torch.float32)

    def forward(
        self, inputs: Tensor, states: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The outputs and the final states, as from `MixerFunction`."""
        if inputs.is_cuda and torch.is_autocast_enabled("cuda"):
            inputs = inputs.to(torch.get_autocast_dtype("cuda"))
        tensors = [inputs, states, *self.weights()]
        if not torch.is_grad_enabled():
            tensors = [None if tensor is None else tensor.detach() for tensor in tensors]
        return MixerFunction.apply(self.shape, offsets, *tensors)

    def _serve(self, function: Callable[..., Any], states: Tensor, inputs: Tensor, batch: Batch | None) -> Tensor:
        call = _Call(self.shape, inputs, batch, _converted(self.weights(), inputs.dtype), function is lib.m3_mixer_step)
        outputs, call.fields["slot_count"] = inputs.new_empty(call.row), len(states)
        for name in ("initial_states", "final_states"):
            call.dense(name, states, [len(states), self.shape.slot_values], torch.float32)
        call.dense("output", outputs, call.row, inputs.dtype)
        call.run(function)
        return outputs

    def prefill(self, states: Tensor, inputs: Tensor, batch: Batch | None = None) -> Tensor:
        """This and the next two are as `Model`'s: they move a pool on in place, without gradients."""
        return self._serve(lib.m3_mixer_prefill, states, inputs, batch)

    def burn_in(self, states: Tensor, inputs: Tensor, batch: Batch | None = None) -> Tensor:
        return self._serve(lib.m3_mixer_burn_in, states, inputs, batch)

    def step(self, states: Tensor, inputs: Tensor, batch: Batch | None = None) -> Tensor:
        return self._serve(lib.m3_mixer_step, states, inputs, batch)
