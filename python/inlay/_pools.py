"""What the recurrent families share: pools of states, batches of sequences, and the arguments made from them."""

import copy
import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import _native as native
from ._native import InlayError, Status
from ._torch import address, aligned, is_capturing, precision

# The arguments that can get a sequence skipped, with what an error calls an entry.
_INDICES = {
    "token_ids": "a token id",
    "slots": "a slot",
    "destination_slots": "a destination slot",
    "snapshot_slots": "a snapshot's slot",
    "accepted": "a count of accepted tokens",
}
# For the memory of records in which tokens were ever pending, how to flush a pool with each shape of slot. A graph
# may leave more at any time, so an entry stays.
_flushes = weakref.WeakKeyDictionary[torch.UntypedStorage, dict[torch.Size, Callable[["Pool"], None]]]()


class _CurrentStates:
    """A field that applies pending tokens when it is read."""

    def __get__(self, pool: "Pool | None", _kind: type) -> Tensor:
        if pool is None:
            raise AttributeError("states has no default")
        if pool.records is not None:
            flush = _flushes.get(pool.records.untyped_storage(), {}).get(pool.stored_states.shape[1:])
            if flush:
                flush(pool)
        return pool.stored_states

    def __set__(self, pool: "Pool", states: Tensor) -> None:
        vars(pool)["states"] = states


@dataclass(frozen=True)
class Pool:
    """The states of one layer, by slot. The tensors may be strided views into a server's own pools.

    Attributes:
        states: [slots, heads, ...], in float32 or 16 bits, and dense within a slot. Reading this attribute first
            applies any pending tokens, on the current stream.
        conv_states: [slots, channels, columns], with as many columns as the convolution is wide, or one fewer.
        records: Where tokens are pending, after a deferred commit or under a `write_interval`.
    """

    states: _CurrentStates = _CurrentStates()
    conv_states: Tensor | None = None
    records: Tensor | None = None

    @property
    def stored_states(self) -> Tensor:
        """`states` as they lie. A head with pending tokens starts with a NaN there."""
        return vars(self)["states"]

    def flush_when_read(self, flush: Callable[["Pool"], None]) -> None:
        """From now on, for every pool that shares these records."""
        if self.records is not None:
            _flushes.setdefault(self.records.untyped_storage(), {})[self.stored_states.shape[1:]] = flush

    def __getitem__(self, index: Any) -> "Pool":
        """Indexes the slots of each tensor."""
        states = self.stored_states if isinstance(index, slice) else self.states
        conv_states, records = (None if part is None else part[index] for part in (self.conv_states, self.records))
        return Pool(states[index], conv_states, records)

    def __reduce__(self) -> tuple[type["Pool"], tuple[Tensor, Tensor | None, Tensor | None]]:
        return Pool, (self.states, self.conv_states, self.records)


@dataclass(frozen=True)
class Batch:
    """Which sequences a call has. Every tensor is optional, lives on the device, and is read only there.

    Attributes:
        offsets: int32 [sequences + 1]. With it, inputs are packed as [tokens, ...] instead of [batch, length, ...].
        slots: int32 [sequences]. By default 0, 1, 2 and so on.
        destination_slots: int32 [sequences], where the new states go. By default `slots`.
        has_state: bool [sequences]. False starts from zero states.
        status: int32 [1], which gains the bits of any faults. Without it, a call outside a capture that has
            offsets, slots or other indices waits for the device, and raises if a sequence was skipped for one.
    """

    offsets: Tensor | None = None
    slots: Tensor | None = None
    destination_slots: Tensor | None = None
    has_state: Tensor | None = None
    status: Tensor | None = None


class Arguments:
    """The fields of one call and the settings of its engine, collected from checked tensors."""

    def __init__(self, first: Tensor, batch: Batch | None, dtype: torch.dtype, one_token: bool = False) -> None:
        batch = batch or Batch()
        self.device, self.dtype = first.device, dtype
        self.leading = first.shape[: 1 if one_token or batch.offsets is not None else 2]
        count = len(first) if batch.offsets is None else len(batch.offsets) - 1
        self.fields: dict[str, Any] = {"sequences": count, "tokens": math.prod(self.leading)}
        self.settings: dict[str, float] = {"precision": precision("the type of the inputs", dtype)}
        self._alive: list[Tensor] = []
        self.dense("offsets", batch.offsets, [count + 1], torch.int32)
        self.dense("slots", batch.slots, [count], torch.int32)
        self.dense("destination_slots", batch.destination_slots, [count], torch.int32)
        self.dense("has_state", batch.has_state, [count], torch.bool)
        self.dense("status", batch.status, [1], torch.int32)

    @property
    def capacities(self) -> dict[str, int]:
        """Powers of two, so that growing calls seldom need a new engine."""
        return {f"max_{name}": 1 << max(self.fields[name] - 1, 0).bit_length() for name in ("tokens", "sequences")}

    def copy(self) -> "Arguments":
        other = copy.copy(self)
        other.fields, other._alive = dict(self.fields), list(self._alive)
        return other

    def without_tensors(self) -> "Arguments":
        """A copy that keeps no tensor alive, so that its addresses mean nothing."""
        other = self.copy()
        other._alive.clear()
        return other

    @property
    def may_skip(self) -> bool:
        return any(name in self.fields for name in ("offsets", *_INDICES))

    @contextmanager
    def raising_faults(self, other_cause: str = "") -> Iterator[None]:
        """Around the call, and the making of its struct. `other_cause` is a further reason for a bad index."""
        if "status" in self.fields or not self.may_skip or is_capturing(self.device):
            yield
            return
        status = torch.zeros(1, dtype=torch.int32, device=self.device)
        self.fields["status"] = status.data_ptr()
        try:
            yield
        finally:
            del self.fields["status"]
        faults = int(status)
        if faults & native.INLAY_FAULT_BAD_OFFSET:
            cause = "offsets out of range, out of order or further apart than the call allows"
        elif faults & native.INLAY_FAULT_BAD_INDEX:
            cause = " or ".join(entry for name, entry in _INDICES.items() if name in self.fields) + " out of range"
            cause += other_cause
        else:
            return
        raise InlayError(f"a sequence has {cause}, and was skipped; the others ran", Status.INVALID_ARGUMENT)

    def dense(self, name: str, tensor: Tensor | None, shape: list[int], dtype: torch.dtype) -> None:
        if tensor is not None:
            self.fields[name] = address(name, tensor, shape, dtype, self.device)
            self._alive.append(tensor)

    def parameter(self, name: str, tensor: Tensor | None, shape: list[int], dtype: torch.dtype) -> None:
        """A small input, which is converted if it has another type."""
        self.dense(name, None if tensor is None else aligned(tensor.detach().to(dtype)), shape, dtype)

    def rows(
        self,
        name: str,
        tensor: Tensor | None,
        width: int,
        dtype: torch.dtype | None = None,
        *,
        step: int = 8,
        by_sequence: bool = False,
    ) -> None:
        """An input with a row for each token. It is copied only if its strides are not multiples of `step` values, or
        if it needs a stride between sequences and the call takes none."""
        dtype, rank = dtype or self.dtype, len(self.leading)
        if tensor is None or (tensor.shape[:rank], math.prod(tensor.shape[rank:]), tensor.dtype, tensor.device) != (
            self.leading,
            width,
            dtype,
            self.device,
        ):
            found = "None" if tensor is None else f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            raise ValueError(f"{name} is {found}; it must be {dtype} {[*self.leading, width]} on {self.device}")
        view = tensor.reshape(*(self.leading if by_sequence else [self.fields["tokens"]]), width)
        strides = [stride if size > 1 else width for size, stride in zip(view.shape[:-1], view.stride(), strict=False)]
        offset = view.data_ptr() // dtype.itemsize
        if (
            (width > 1 and view.stride(-1) != 1)
            or strides[-1] < width
            or any(value % step for value in [offset, *strides])
        ):
            view = view.clone(memory_format=torch.contiguous_format)
            strides = [width * view.shape[-2], width][-len(strides) :]
        self.fields |= {name: view.data_ptr(), f"{name}_stride": strides[-1]}
        if len(strides) == 2:
            self.fields[f"{name}_sequence_stride"] = strides[0]
        self._alive.append(view)

    def output(self, out: Tensor | None, *row: int) -> Tensor:
        shape = [*self.leading, *row]
        if out is None:
            # The rows of a skipped sequence, and those outside every sequence, are not written.
            out = (torch.zeros if self.may_skip else torch.empty)(shape, dtype=self.dtype, device=self.device)
        self.dense("out", out, shape, self.dtype)
        return out

    def states(self, states: Tensor, shape: list[int]) -> None:
        if not len(states):
            raise ValueError("the pool has no slots; it needs at least one")
        self._alive.append(states)
        address("a slot of the pool's states", states[0], shape, states.dtype, self.device)
        self.fields |= {"states": states.data_ptr(), "state_stride": slot_stride(states), "slot_count": len(states)}
        self.settings["state_precision"] = precision("the type of the pool's states", states.dtype)

    def convolution(self, weight: Tensor, pool: Pool, channels: int) -> None:
        width, states = weight.shape[-1], pool.conv_states
        self.parameter("conv_weight", weight.flatten(1), [channels, width], self.dtype)
        shapes = [(len(pool.stored_states), channels, columns) for columns in (width - 1, width)]
        if (
            states is None
            or states.shape not in shapes
            or states.dtype not in (self.dtype, torch.float32)
            or states.device != self.device
        ):
            wanted = f"{self.dtype} or float32, {shapes[0]} or {shapes[1]}, on {self.device}"
            found = "None" if states is None else f"{states.dtype} {list(states.shape)} on {states.device}"
            raise ValueError(f"conv_states is {found}; it must be {wanted}")
        strides = {
            "conv_slot_stride": slot_stride(states),
            "conv_channel_stride": states.stride(1),
            "conv_column_stride": states.stride(2),
        }
        self.fields |= {"conv_states": states.data_ptr(), **strides}
        self.settings |= {
            "conv_width": width,
            "conv_keeps_width": states.shape[2] == width,
            "conv_state_f32": states.dtype == torch.float32,
        }


def on_slots(slots: Tensor, destination_slots: Tensor | None, status: Tensor | None, dtype: torch.dtype) -> Arguments:
    """For a call without tokens."""
    return Arguments(slots, Batch(None, slots, destination_slots, None, status), dtype, one_token=True)


def slot_stride(tensor: Tensor) -> int:
    """PyTorch gives an axis of length 1 any stride."""
    return tensor.stride(0) if len(tensor) > 1 else -1


def zero_pool(
    slots: int, state: list[int], dtype: torch.dtype, conv_weight: Tensor | None, device: torch.device
) -> Pool:
    """With the convolution's channels adjacent, which is the fastest layout."""
    states = torch.zeros(slots, *state, dtype=dtype, device=device)
    if conv_weight is None:
        return Pool(states)
    return Pool(states, conv_weight.new_zeros(slots, conv_weight.shape[-1] - 1, len(conv_weight)).mT)
