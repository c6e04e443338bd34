"""What the layers of Gated DeltaNet and Mamba-2 share: the calls on slots, and a quick way for a repeated call."""

import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from . import _native as native
from ._native import lib
from ._pools import Arguments, Batch, Pool, on_slots

# Of one call.
_MOST_SEQUENCES = 16384
# Enough for a server's every size of batch.
_MOST_CHECKED_CALLS = 4096


class _CheckedCall:
    """A call that has passed the checks, which depend on nothing of its tensors' addresses but their alignment."""

    def __init__(self, call: Arguments, args: ctypes.Structure, out: Tensor) -> None:
        self.call, self.args, self.out_shape = call.without_tensors(), args, out.shape
        self.capacities, self.waits = call.capacities, call.may_skip and "status" not in call.fields
        self.new_out = torch.zeros if call.may_skip else torch.empty


_checked_calls: dict[Hashable, _CheckedCall] = {}


def as_type(parameter: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return parameter if parameter is None or parameter.dtype == dtype else parameter.detach().to(dtype)


class RecurrentLayer(ABC):
    _prefix: ClassVar[str]
    _args: ClassVar[type[ctypes.Structure]]
    conv_weight: Tensor | None
    write_interval: int

    def flush(self, pool: Pool, batch: Batch | None = None) -> None:
        """Applies pending tokens, as reading `pool.states` does: for the batch's slots, by default for all."""
        if pool.records is not None and not pool.records.is_contiguous():
            # As in `pool[::2]`. The library takes a stride for the states alone.
            records = pool.records.contiguous()
            self.flush(Pool(pool.stored_states, pool.conv_states, records), batch)
            pool.records.copy_(records)
        elif batch is not None and batch.slots is not None:
            self._run_on_slots("flush", pool, on_slots(batch.slots, None, batch.status, self._input_type(pool)))
        else:
            for first in range(0, len(pool.stored_states), _MOST_SEQUENCES):
                part = pool[first : first + _MOST_SEQUENCES]
                call = Arguments(part.stored_states, None, self._input_type(pool), one_token=True)
                self._run_on_slots("flush", part, call)

    def reset(self, pool: Pool, slots: Tensor, status: Tensor | None = None) -> None:
        """Makes the int32 `slots` those of new sequences."""
        self._run_on_slots("state_reset", pool, on_slots(slots, None, status, self._input_type(pool)))

    def copy(self, pool: Pool, slots: Tensor, destination_slots: Tensor, status: Tensor | None = None) -> None:
        """Copies slots, with all their tokens."""
        self._run_on_slots("state_copy", pool, on_slots(slots, destination_slots, status, self._input_type(pool)))

    def _input_type(self, pool: Pool) -> torch.dtype:
        """For a call without inputs. Either type serves, unless the convolution's states have one."""
        types = [tensor.dtype for tensor in (pool.conv_states, self.conv_weight) if tensor is not None]
        return next((dtype for dtype in types if dtype.itemsize == 2), torch.bfloat16)

    @abstractmethod
    def _records_size(self) -> int:
        """Of one slot. It raises for a layer that is past the library's limits."""

    @abstractmethod
    def _add_pool(self, call: Arguments, pool: Pool) -> None: ...

    @abstractmethod
    def _enqueue(
        self, function: Callable[..., Any], args: ctypes.Structure, call: Arguments, capacities: Mapping[str, int]
    ) -> None: ...

    def _with_records(self, pool: Pool) -> Pool:
        states = pool.stored_states
        return Pool(states, pool.conv_states, states.new_zeros(len(states), self._records_size(), dtype=torch.uint8))

    def _add_records(self, call: Arguments, pool: Pool) -> None:
        if pool.records is not None:
            call.dense("records", pool.records, [len(pool.stored_states), self._records_size()], torch.uint8)
        elif self.write_interval > 1:
            raise ValueError(f"write_interval is {self.write_interval}, but the pool has no records; use new_pool")

    def _run(self, verb: str, call: Arguments, other_cause: str = "") -> None:
        with call.raising_faults(other_cause):
            args = native.make(self._args, **call.fields)
            self._enqueue(getattr(lib, f"{self._prefix}_{verb}"), args, call, call.capacities)

    def _run_on_slots(self, verb: str, pool: Pool, call: Arguments) -> None:
        self._add_pool(call, pool)
        self._run(verb, call)

    def _decode(
        self,
        pool: Pool,
        batch: Batch | None,
        tensors: dict[str, Tensor | None],
        options: Hashable,
        check: Callable[[], tuple[Arguments, Tensor]],
    ) -> Tensor:
        """`tensors` has the call's others by their fields, and `options` all else that `check` reads.

        Checking takes several times as long as the GPU does, so it is done once for each kind of call.
        """
        if self.write_interval > 1:
            pool.flush_when_read(self.flush)
        tensors.update(states=pool.stored_states, conv_states=pool.conv_states, records=pool.records)
        if batch is not None:
            tensors.update(vars(batch))
        addresses, kinds = {}, [self._prefix, options]
        for name, tensor in tensors.items():
            if tensor is not None:
                addresses[name] = address = tensor.data_ptr()
                kinds += name, tensor.shape, tensor.stride(), tensor.dtype, tensor.device, address % 16
        checked = _checked_calls.get(kind := tuple(kinds))
        if checked is None:
            call, out = check()
            self._run("decode", call)
            # Otherwise a tensor was copied or left out.
            if all(call.fields.get(name) == address for name, address in addresses.items()):
                if len(_checked_calls) >= _MOST_CHECKED_CALLS:
                    _checked_calls.clear()
                _checked_calls[kind] = _CheckedCall(call, native.make(self._args, **call.fields), out)
            return out

        call, function, out = checked.call, getattr(lib, f"{self._prefix}_decode"), tensors["out"]
        if out is None:
            out = checked.new_out(checked.out_shape, dtype=call.dtype, device=call.device)
            addresses["out"] = out.data_ptr()
        args = self._args.from_buffer_copy(checked.args)
        for name, address in addresses.items():
            setattr(args, name, address)
        if checked.waits:
            with (call := call.copy()).raising_faults():
                args.status = call.fields.get("status")
                self._enqueue(function, args, call, checked.capacities)
        else:
            self._enqueue(function, args, call, checked.capacities)
        return out
