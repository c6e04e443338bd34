"""Engines in PyTorch's memory, on its current stream, and the checks that tensors need before they become pointers."""

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from . import _native as native
from ._device import Device, create_runtime
from ._forks import ForkAware
from ._native import lib

PRECISIONS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


def precision(name: str, dtype: torch.dtype) -> int:
    if dtype not in PRECISIONS:
        raise TypeError(f"{name} is {dtype}; it must be a floating-point type of 16 or 32 bits")
    return native.PRECISIONS[PRECISIONS[dtype]]


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor, or a dense copy. Those mapped from a safetensors file are often aligned only to 8."""
    return tensor.contiguous() if tensor.data_ptr() % 16 == 0 else tensor.clone(memory_format=torch.contiguous_format)


def address(name: str, tensor: torch.Tensor, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> int:
    """Where a dense tensor starts. The library cannot see its shape or type, so they are checked here."""
    if (tuple(tensor.shape), tensor.dtype, tensor.device) != (tuple(shape), dtype, device):
        found = f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}"
        raise ValueError(f"{name} is {found}; it must be {dtype} {list(shape)} on {device}")
    if not tensor.is_contiguous():
        raise ValueError(f"{name} has strides {tensor.stride()}; make it contiguous")
    return tensor.data_ptr()


def scratch(size: int, device: torch.device) -> torch.Tensor:
    """Bytes that are aligned as a workspace must be."""
    block = torch.empty(size + native.ALIGNMENT, dtype=torch.uint8, device=device)
    return block[-block.data_ptr() % native.ALIGNMENT :][:size]


def current_stream(device: torch.device) -> int | None:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None


def is_capturing(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    if device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def placement(device: torch.device, cleanup: ExitStack) -> dict[str, int | None]:
    """The fields by which a config names PyTorch's context for a device."""
    place = Device("cpu" if device.type == "cpu" else str(device), cleanup)
    return {"device": place.kind, "context": place.context}


class _Engine:
    def __init__(
        self, prefix: str, kind: type[ctypes.Structure], device: torch.device, fields: dict[str, float]
    ) -> None:
        with ExitStack() as cleanup:
            # An engine on a model has the model's device.
            place = {} if "model" in fields else placement(device, cleanup)
            config = native.make(kind, runtime=create_runtime(None, cleanup), **place, **fields)
            size = getattr(lib, f"{prefix}_workspace_size")(config)
            self.workspace = scratch(size, device)
            self.handle: int = getattr(lib, f"{prefix}_create")(config, self.workspace.data_ptr(), size)
            cleanup.callback(getattr(lib, f"{prefix}_destroy"), self.handle)
            self._cleanup = cleanup.pop_all()
        self.fields = fields
        self.captured = False

    def close(self) -> None:
        if self.workspace.is_cuda:
            torch.cuda.synchronize(self.workspace.device)
        self._cleanup.close()


class Engines(ForkAware):
    """A family's engines: one for each device, stream and setting, replaced by a larger one when a call needs it.

    An engine that a graph has captured is never freed, since the graph may be replayed at any time.
    """

    def __init__(self, prefix: str, kind: type[ctypes.Structure]) -> None:
        super().__init__()
        self._prefix, self._kind = prefix, kind

    def _start_in_process(self) -> None:
        """No engine works in a forked child."""
        self._lock = threading.Lock()
        self._current: dict[object, _Engine] = {}
        self._kept: list[_Engine] = []

    def call(
        self,
        function: Callable[..., Any],
        args: ctypes.Structure,
        device: torch.device,
        settings: Mapping[str, float],
        capacities: Mapping[str, int],
    ) -> None:
        """`settings` and `capacities` are fields of the config."""
        stream, capturing = current_stream(device), is_capturing(device)
        key = (device, stream, *settings.items())
        with self._lock:
            engine = self._current.get(key)
            if engine is None or any(engine.fields[name] < size for name, size in capacities.items()):
                sizes = {name: max(size, engine.fields[name] if engine else 0) for name, size in capacities.items()}
                replaced, engine = engine, _Engine(self._prefix, self._kind, device, {**settings, **sizes})
                self._current[key] = engine
                if replaced and (replaced.captured or capturing):
                    self._kept.append(replaced)
                elif replaced:
                    replaced.close()
            engine.captured |= capturing
            function(engine.handle, args, stream)

    def release(self) -> None:
        """Waits for the engines that no graph has captured, and frees them."""
        with self._lock:
            for key in [key for key, engine in self._current.items() if not engine.captured]:
                self._current.pop(key).close()

    def close(self) -> None:
        """Frees them all, for when no graph of theirs will be replayed again."""
        with self._lock:
            engines, self._current, self._kept = [*self._current.values(), *self._kept], {}, []
        for engine in engines:
            engine.close()
