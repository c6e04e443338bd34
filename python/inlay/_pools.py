"""What the recurrent families share: pools of states, batches of sequences, and the arguments made from them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._torch import address, aligned, precision


@dataclass(frozen=True)
class Pool:
    """The states of one layer, by slot. The tensors may be strided views into a server's own pools.

    Attributes:
        states: [slots, heads, ...], in float32 or 16 bits, and dense within a slot.
        conv_states: [slots, channels, columns], with as many columns as the convolution is wide, or one fewer.
        records: Gated DeltaNet's replay records.
    """

    states: Tensor
    conv_states: Tensor | None = None
    records: Tensor | None = None

    def __getitem__(self, index: Any) -> "Pool":
        """Indexes the slots of each tensor."""
        conv_states, records = (None if part is None else part[index] for part in (self.conv_states, self.records))
        return Pool(self.states[index], conv_states, records)


@dataclass(frozen=True)
class Batch:
    """Which sequences a call has. Every tensor is optional, lives on the device, and is read only there.

    Attributes:
        offsets: int32 [sequences + 1]. With it, inputs are packed as [tokens, ...] instead of [batch, length, ...].
        slots: int32 [sequences]. By default 0, 1, 2 and so on.
        destination_slots: int32 [sequences], where the new states go. By default `slots`.
        has_state: bool [sequences]. False starts from zero states.
        status: int32 [1], which gains the bits of any faults.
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
        out = torch.empty(shape, dtype=self.dtype, device=self.device) if out is None else out
        self.dense("out", out, shape, self.dtype)
        return out

    def states(self, states: Tensor, shape: list[int]) -> None:
        address("a slot of the pool's states", states[0], shape, states.dtype, self.device)
        self.fields |= {"states": states.data_ptr(), "state_stride": slot_stride(states), "slot_count": len(states)}
        self.settings["state_precision"] = precision("the type of the pool's states", states.dtype)

    def convolution(self, weight: Tensor, pool: Pool, channels: int) -> None:
        width, states = weight.shape[-1], pool.conv_states
        self.parameter("conv_weight", weight.flatten(1), [channels, width], self.dtype)
        shapes = [(len(pool.states), channels, columns) for columns in (width - 1, width)]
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
