"""A layer's calls. They run on the tensors' device and PyTorch's current stream, without gradients."""

import ctypes
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, fields
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from .. import _native as native
from .._native import lib
from .._pools import Arguments, Batch, Pool, slot_stride, zero_pool
from .._recurrent import RecurrentLayer, as_type
from .._torch import Engines, is_capturing
from ._snapshots import Claim, Taken

_engines = Engines("gdn_verify", native.gdn_verify_config)
_window_numbers = itertools.count()


@dataclass(frozen=True)
class Window:
    """A verified window: its outputs, and the means to keep some of it."""

    out: Tensor
    _layer: "Layer"
    _pool: Pool
    _snapshots: Sequence[Pool | None]
    _claim: Claim | None
    _call: Arguments

    def commit(self, accepted: Tensor, defer: bool = False) -> None:
        """Keeps the first `accepted` (int32 [sequences]) tokens of each sequence, from snapshots if the verify took
        any, else by replay. With `defer`, a replay is left for whatever reads the slot next.

        It is a fault if a later call has replaced the window's snapshots or records.
        """
        call = self._call.copy()
        call.dense("accepted", accepted, [call.fields["sequences"]], torch.int32)
        if self._claim:
            call.dense("accepted", self._claim.without_replaced(accepted), [len(accepted)], torch.int32)
        call.fields["defer"] = defer
        if defer:
            self._pool.flush_when_read(self._layer.flush)
        self._layer._run(
            "commit", call, other_cause=", or a window that was committed before or replaced by a later call"
        )

    def __reduce__(self) -> str:
        raise TypeError("a Window belongs to its pool, and cannot be copied or pickled; copy its out")


@dataclass(frozen=True)
class Layer(RecurrentLayer):
    """Everything between a layer's input and output projections. The options are those of gdn_verify_config.

    Inputs have the type of `conv_weight`. `qkv` has the convolution's channels, `z` and the result all value heads'
    values, and `a` and `b` one value for each value head. When `interleaved`, `qkv` and `b` are the outputs of
    in_proj_qkvz and in_proj_ba, and `z` and `a` are None.
    """

    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    norm_weight: Tensor
    _: KW_ONLY
    key_heads: int
    max_window: int = 4
    keys_innermost: bool = False
    interleaved: bool = False
    sigmoid_gate: bool = False
    limit_alpha: bool = False
    clamp_norm: bool = False
    beta_scale: float = 1.0
    norm_epsilon: float = 1e-6
    padding_slot: int = -1
    write_interval: int = 1

    _prefix, _args = "gdn", native.gdn_args

    @property
    def dtype(self) -> torch.dtype:
        """Of the inputs and the result."""
        return self.conv_weight.dtype

    @property
    def settings(self) -> dict[str, Any]:
        """The layer's fields of gdn_verify_config."""
        heads, value = len(self.a_log), len(self.norm_weight)
        key = (len(self.conv_weight) - heads * value) // max(2 * self.key_heads, 1)
        shape = {"value_heads": heads, "key_size": key, "value_size": value, "conv_width": self.conv_weight.shape[-1]}
        return shape | {name: getattr(self, name) for name in _OPTIONS}

    @property
    def state_shape(self) -> list[int]:
        """Of one slot."""
        sizes = [self.settings["key_size"], len(self.norm_weight)]
        return [len(self.a_log), *(sizes[::-1] if self.keys_innermost else sizes)]

    def new_pool(self, slots: int, dtype: torch.dtype = torch.float32, replay: bool = False) -> Pool:
        """Zero states. With `replay` or a `write_interval`, also the records that those need."""
        pool = zero_pool(slots, self.state_shape, dtype, self.conv_weight, self.conv_weight.device)
        return self._with_records(pool) if replay or self.write_interval > 1 else pool

    def prefill(
        self,
        pool: Pool,
        qkv: Tensor,
        z: Tensor | None,
        a: Tensor | None,
        b: Tensor,
        batch: Batch | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs and keeps sequences of any length: [batch, length, ...], or [tokens, ...] with offsets."""
        call, out = self._arguments(pool, self._tensors(qkv, z, a, b, out), batch)
        self._run("prefill", call)
        return out

    def decode(
        self,
        pool: Pool,
        qkv: Tensor,
        z: Tensor | None,
        a: Tensor | None,
        b: Tensor,
        batch: Batch | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Runs and keeps one token of each sequence: [batch, ...]."""
        tensors = self._tensors(qkv, z, a, b, out)
        return self._decode(
            pool, batch, tensors, _options_of(self), lambda: self._arguments(pool, tensors, batch, True)
        )

    def verify(
        self,
        pool: Pool,
        qkv: Tensor,
        z: Tensor | None,
        a: Tensor | None,
        b: Tensor,
        batch: Batch | None = None,
        out: Tensor | None = None,
        *,
        snapshots: Sequence[Pool | None] = (),
        snapshot_slots: Tensor | None = None,
        advance: bool = False,
    ) -> Window:
        """Runs up to `max_window` tokens of each sequence, with the bits that `decode` would give.

        Args:
            snapshots: For each position, a pool for the states after it, or None. All have the same strides, and the
                pool's within a slot. They may be `pool` itself.
            snapshot_slots: int32 [sequences, max_window]. By default each sequence's number.
            advance: Keeps the whole window at once. Otherwise the states stay before it until the commit.
        """
        call, out = self._arguments(pool, self._tensors(qkv, z, a, b, out), batch, snapshot_slots=snapshot_slots)
        sequences, claim = call.fields["sequences"], None
        call.fields |= {"advance": advance, "window_id": 1 + next(_window_numbers) % 0xFFFF_FFFF}
        call.fields |= self._snapshot_fields(pool, snapshots, call)
        if self.write_interval > 1:
            pool.flush_when_read(self.flush)
        self._run("verify", call)
        # A graph's replays are out of sight.
        if any(snapshots) and not is_capturing(call.device):
            lengths = call.leading[-1] if batch is None or batch.offsets is None else batch.offsets.diff()
            claim = Claim(snapshots, Taken(snapshots, snapshot_slots, lengths, self.padding_slot), sequences)
        return Window(out, self, pool, tuple(snapshots), claim, call)

    def _enqueue(
        self, function: Callable[..., Any], args: ctypes.Structure, call: Arguments, capacities: Mapping[str, int]
    ) -> None:
        _engines.call(function, args, call.device, call.settings, capacities)

    def _records_size(self) -> int:
        config = native.make(native.gdn_verify_config, device=native.DEVICES["cpu"], **self.settings)
        return int(lib.gdn_verify_records_size(config))

    def _add_pool(self, call: Arguments, pool: Pool) -> None:
        call.settings |= (settings := self.settings)
        call.states(pool.stored_states, self.state_shape)
        channels = 2 * self.key_heads * settings["key_size"] + len(self.a_log) * len(self.norm_weight)
        call.convolution(self.conv_weight, pool, channels)
        self._add_records(call, pool)

    def _tensors(
        self, qkv: Tensor, z: Tensor | None, a: Tensor | None, b: Tensor, out: Tensor | None
    ) -> dict[str, Tensor | None]:
        return {
            "qkv": qkv,
            "z": z,
            "a": a,
            "b": b,
            "out": out,
            "conv_weight": self.conv_weight,
            "a_log": as_type(self.a_log, torch.float32),
            "dt_bias": as_type(self.dt_bias, torch.float32),
            "norm_weight": as_type(self.norm_weight, self.conv_weight.dtype),
        }

    def _arguments(
        self,
        pool: Pool,
        tensors: dict[str, Tensor | None],
        batch: Batch | None,
        one_token: bool = False,
        snapshot_slots: Tensor | None = None,
    ) -> tuple[Arguments, Tensor]:
        heads, value = len(self.a_log), len(self.norm_weight)
        call = Arguments(tensors["qkv"], batch, self.dtype, one_token)
        call.dense("snapshot_slots", snapshot_slots, [call.fields["sequences"], self.max_window], torch.int32)
        self._add_pool(call, pool)
        call.rows("qkv", tensors["qkv"], len(self.conv_weight) + self.interleaved * heads * value)
        call.rows("b", tensors["b"], heads * (1 + self.interleaved), step=1)
        if not self.interleaved:
            call.rows("z", tensors["z"], heads * value)
            call.rows("a", tensors["a"], heads, step=1)
        call.parameter("a_log", tensors["a_log"], [heads], torch.float32)
        call.parameter("dt_bias", tensors["dt_bias"], [heads], torch.float32)
        call.parameter("norm_weight", tensors["norm_weight"], [value], call.dtype)
        return call, call.output(tensors["out"], heads * value)

    def _snapshot_fields(self, pool: Pool, snapshots: Sequence[Pool | None], call: Arguments) -> dict[str, Any]:
        def within_slot(some: Pool) -> list[object]:
            return [
                t is not None and (t.shape[1:], t.stride()[1:], t.dtype, t.device)
                for t in (some.stored_states, some.conv_states)
            ]

        taken = [
            (len(s.stored_states), slot_stride(s.stored_states), slot_stride(s.conv_states))
            for s in snapshots
            if s and within_slot(s) == within_slot(pool)
        ]
        if len(snapshots) > self.max_window or len(taken) != sum(map(bool, snapshots)) or len(set(taken)) > 1:
            raise ValueError(
                f"snapshots must be at most {self.max_window} equal pools whose slots are laid out as the pool's"
            )
        if not taken:
            return {}
        if "snapshot_slots" not in call.fields and taken[0][0] < call.fields["sequences"]:
            raise ValueError(f"the snapshots have {taken[0][0]} slots for {call.fields['sequences']} sequences")
        pointers: Any = ctypes.c_void_p * 16
        given: Sequence[Any] = snapshots
        return {
            "state_snapshots": pointers(*(s and s.stored_states.data_ptr() for s in given)),
            "conv_snapshots": pointers(*(s and s.conv_states.data_ptr() for s in given)),
            **dict(
                zip(["snapshot_slot_count", "state_snapshot_stride", "conv_snapshot_stride"], taken[0], strict=True)
            ),
        }


_OPTIONS = [field.name for field in fields(Layer) if field.kw_only]
_options_of = attrgetter(*_OPTIONS)


def delta_rule(
    states: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    batch: Batch | None = None,
    out: Tensor | None = None,
    *,
    normalize: bool = False,
) -> Tensor:
    """The chunked delta rule alone, which updates `states` ([slots, value heads, key size, value size]) in place.

    Args:
        q: 16-bit [..., key heads, key size], as is `k`. With `normalize`, each head gets unit length first.
        v: [..., value heads, value size], as is the result.
        g: [..., value heads]: the logarithm of the decay. `beta` has the same shape.
    """
    call, (key_heads, key), (heads, value) = Arguments(q, batch, q.dtype), q.shape[-2:], v.shape[-2:]
    call.settings |= {"key_heads": key_heads, "key_size": key, "value_heads": heads, "value_size": value}
    call.states(states, [heads, key, value])
    for name, tensor, width in [("q", q, key_heads * key), ("k", k, key_heads * key), ("v", v, heads * value)]:
        call.rows(name, tensor, width)
    for name, tensor in [("g", g), ("beta", beta)]:
        call.rows(name, tensor.float(), heads, torch.float32, step=1)
    call.fields["normalize"] = normalize
    out = call.output(out, heads, value)
    with call.raising_faults():
        args = native.make(native.gdn_delta_rule_args, **call.fields)
        _engines.call(lib.gdn_delta_rule, args, call.device, call.settings, call.capacities)
    return out


def release() -> None:
    """Frees the workspaces that calls keep for the next, except those that a CUDA graph has captured."""
    _engines.release()
