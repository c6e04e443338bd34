"""A layer's calls. They run on the tensors' device and PyTorch's current stream, without gradients."""

import ctypes
import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _native as native
from .._native import lib
from .._pools import Arguments, Batch, Pool, zero_pool
from .._recurrent import RecurrentLayer, as_type
from .._torch import Engines

_engines = Engines("ssd", native.ssd_config)
# The fields of a Layer that are those of ssd_config, and its others but the tensors.
_SETTINGS = [
    "head_size",
    "state_size",
    "groups",
    "norm_groups",
    "norm_epsilon",
    "gate_after_norm",
    "padding_slot",
    "write_interval",
]
_options_of = attrgetter(*_SETTINGS, "a_is_log", "dt_softplus")


@dataclass(frozen=True)
class Layer(RecurrentLayer):
    """The scan alone, or with `conv_weight` and `norm_weight` everything between a layer's projections.

    `a` is A_log, or A itself if not `a_is_log`. `d` is [heads] or [heads, head_size]. The other options are those of
    ssd_config and ssd_args.

    x, z and the result have all heads' channels, B and C all groups' states, and dt one value for each head. They are
    16-bit, though dt may be float32, and may be strided views such as the slices of the input projection.
    """

    a: Tensor
    dt_bias: Tensor | None = None
    d: Tensor | None = None
    _: KW_ONLY
    head_size: int = 64
    state_size: int = 128
    groups: int = 1
    conv_weight: Tensor | None = None
    conv_bias: Tensor | None = None
    norm_weight: Tensor | None = None
    norm_groups: int | None = None
    norm_epsilon: float = 1e-5
    gate_after_norm: bool = False
    a_is_log: bool = True
    dt_softplus: bool = True
    dt_limit: tuple[float, float] = (0.0, math.inf)
    padding_slot: int = -1
    write_interval: int = 1

    _prefix, _args = "ssd", native.ssd_args

    @property
    def state_shape(self) -> list[int]:
        """Of one slot."""
        return [len(self.a), self.head_size, self.state_size]

    def new_pool(self, slots: int, dtype: torch.dtype = torch.float32) -> Pool:
        """Zero states, and with a `write_interval` the records that it needs."""
        pool = zero_pool(slots, self.state_shape, dtype, self.conv_weight, self.a.device)
        return self._with_records(pool) if self.write_interval > 1 else pool

    def prefill(
        self,
        pool: Pool,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        z: Tensor | None = None,
        batch: Batch | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs sequences of any length: [batch, length, ...], or [tokens, ...] with offsets."""
        call, out = self._arguments(pool, self._tensors(x, dt, b, c, z, out), batch, one_token=False)
        self._run("prefill", call)
        return out

    def decode(
        self,
        pool: Pool,
        x: Tensor,
        dt: Tensor,
        b: Tensor,
        c: Tensor,
        z: Tensor | None = None,
        batch: Batch | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs one token of each sequence: [batch, ...]."""
        tensors, options = self._tensors(x, dt, b, c, z, out), (_options_of(self), *self.dt_limit)
        return self._decode(
            pool, batch, tensors, options, lambda: self._arguments(pool, tensors, batch, one_token=True)
        )

    @property
    def _settings(self) -> dict[str, Any]:
        norm_groups = self.groups if self.norm_groups is None else self.norm_groups
        conv = {} if self.conv_weight is None else {"conv_width": self.conv_weight.shape[-1]}
        shape = {"heads": len(self.a), "norm_groups": norm_groups, **conv}
        return {name: getattr(self, name) for name in _SETTINGS} | shape

    def _enqueue(
        self, function: Callable[..., Any], args: ctypes.Structure, call: Arguments, capacities: Mapping[str, int]
    ) -> None:
        _engines.call(function, args, call.device, call.settings, capacities)

    def _records_size(self) -> int:
        return int(lib.ssd_records_size(native.make(native.ssd_config, device=native.DEVICES["cpu"], **self._settings)))

    def _add_pool(self, call: Arguments, pool: Pool) -> None:
        call.settings |= self._settings
        call.states(pool.stored_states, self.state_shape)
        if self.conv_weight is not None:
            call.convolution(self.conv_weight, pool, len(self.a) * self.head_size + 2 * self.groups * self.state_size)
        self._add_records(call, pool)

    def _tensors(
        self, x: Tensor, dt: Tensor, b: Tensor, c: Tensor, z: Tensor | None, out: Tensor | None
    ) -> dict[str, Tensor | None]:
        return {
            "x": x,
            "dt": dt,
            "b": b,
            "c": c,
            "z": z,
            "out": out,
            "a": as_type(self.a, torch.float32),
            "dt_bias": as_type(self.dt_bias, torch.float32),
            "d": as_type(self.d, torch.float32),
            "conv_weight": self.conv_weight,
            "conv_bias": as_type(self.conv_bias, x.dtype),
            "norm_weight": as_type(self.norm_weight, x.dtype),
        }

    def _arguments(
        self, pool: Pool, tensors: dict[str, Tensor], batch: Batch | None, one_token: bool
    ) -> tuple[Arguments, Tensor]:
        x, dt, heads = tensors["x"], tensors["dt"], len(self.a)
        width, keys = heads * self.head_size, self.groups * self.state_size
        call = Arguments(x, batch, x.dtype, one_token)
        self._add_pool(call, pool)
        for name, size in [("x", width), ("b", keys), ("c", keys), *[("z", width)] * (tensors["z"] is not None)]:
            call.rows(name, tensors[name], size, by_sequence=True)
        dt_f32, per_channel = dt.dtype == torch.float32, self.d is not None and self.d.ndim == 2
        call.rows("dt", dt, heads, dt.dtype if dt_f32 else None, step=1, by_sequence=True)
        call.parameter("a", tensors["a"], [heads], torch.float32)
        call.parameter("dt_bias", tensors["dt_bias"], [heads], torch.float32)
        call.parameter("d", tensors["d"], [heads, self.head_size][: 1 + per_channel], torch.float32)
        call.parameter("conv_bias", tensors["conv_bias"], [width + 2 * keys], x.dtype)
        call.parameter("norm_weight", tensors["norm_weight"], [width], x.dtype)
        flags = {
            "dt_f32": dt_f32,
            "d_per_channel": per_channel,
            "a_is_log": self.a_is_log,
            "dt_softplus": self.dt_softplus,
        }
        call.fields |= flags | {"dt_min": self.dt_limit[0], "dt_max": self.dt_limit[1]}
        return call, call.output(tensors["out"], *x.shape[len(call.leading) :])


def release() -> None:
    """Frees the workspaces that calls keep for the next, except those that a CUDA graph has captured."""
    _engines.release()
