"""A layer's calls. They run on the tensors' device and PyTorch's current stream, without gradients."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native as native
from .._native import lib
from .._pools import Arguments, Batch, Pool, on_slots, zero_pool
from .._torch import Engines

_engines = Engines("ssd", native.ssd_config)


def _call(function: Callable[..., Any], call: Arguments) -> None:
    with call.raising_faults():
        _engines.call(
            function, native.make(native.ssd_args, **call.fields), call.device, call.settings, call.capacities
        )


@dataclass(frozen=True)
class Layer:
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

    @property
    def state_shape(self) -> list[int]:
        """Of one slot."""
        return [len(self.a), self.head_size, self.state_size]

    def new_pool(self, slots: int, dtype: torch.dtype = torch.float32) -> Pool:
        return zero_pool(slots, self.state_shape, dtype, self.conv_weight, self.a.device)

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
        return self._run(pool, [x, dt, b, c, z], batch, out, one_token=False)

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
        return self._run(pool, [x, dt, b, c, z], batch, out, one_token=True)

    def reset(self, pool: Pool, slots: Tensor, status: Tensor | None = None) -> None:
        """Makes the int32 `slots` those of new sequences."""
        self._run_on_slots(lib.ssd_state_reset, pool, slots, None, status)

    def copy(self, pool: Pool, slots: Tensor, destination_slots: Tensor, status: Tensor | None = None) -> None:
        self._run_on_slots(lib.ssd_state_copy, pool, slots, destination_slots, status)

    def _run_on_slots(
        self,
        function: Callable[..., Any],
        pool: Pool,
        slots: Tensor,
        destinations: Tensor | None,
        status: Tensor | None,
    ) -> None:
        call = on_slots(
            slots, destinations, status, torch.bfloat16 if self.conv_weight is None else self.conv_weight.dtype
        )
        self._add_pool(call, pool)
        _call(function, call)

    def _add_pool(self, call: Arguments, pool: Pool) -> None:
        heads, options = (
            len(self.a),
            ["head_size", "state_size", "groups", "norm_epsilon", "gate_after_norm", "padding_slot"],
        )
        call.settings |= {name: getattr(self, name) for name in options}
        call.settings |= {"heads": heads, "norm_groups": self.groups if self.norm_groups is None else self.norm_groups}
        call.states(pool.states, self.state_shape)
        if self.conv_weight is not None:
            call.convolution(self.conv_weight, pool, heads * self.head_size + 2 * self.groups * self.state_size)

    def _run(
        self, pool: Pool, inputs: list[Tensor], batch: Batch | None, out: Tensor | None, one_token: bool
    ) -> Tensor:
        (x, dt, b, c, z), heads = inputs, len(self.a)
        call, width, keys = (
            Arguments(x, batch, x.dtype, one_token),
            heads * self.head_size,
            self.groups * self.state_size,
        )
        self._add_pool(call, pool)
        for name, tensor, size in [
            ("x", x, width),
            ("b", b, keys),
            ("c", c, keys),
            *[("z", z, width)] * (z is not None),
        ]:
            call.rows(name, tensor, size, by_sequence=True)
        dt_f32, per_channel = dt.dtype == torch.float32, self.d is not None and self.d.ndim == 2
        call.rows("dt", dt, heads, dt.dtype if dt_f32 else None, step=1, by_sequence=True)
        call.parameter("a", self.a, [heads], torch.float32)
        call.parameter("dt_bias", self.dt_bias, [heads], torch.float32)
        call.parameter("d", self.d, [heads, self.head_size][: 1 + per_channel], torch.float32)
        call.parameter("conv_bias", self.conv_bias, [width + 2 * keys], x.dtype)
        call.parameter("norm_weight", self.norm_weight, [width], x.dtype)
        out = call.output(out, *x.shape[len(call.leading) :])
        flags = {
            "dt_f32": dt_f32,
            "d_per_channel": per_channel,
            "a_is_log": self.a_is_log,
            "dt_softplus": self.dt_softplus,
        }
        call.fields |= flags | {"dt_min": self.dt_limit[0], "dt_max": self.dt_limit[1]}
        _call(lib.ssd_decode if one_token else lib.ssd_prefill, call)
        return out


def release() -> None:
    """Frees the workspaces that calls keep for the next, except those that a CUDA graph has captured."""
    _engines.release()
