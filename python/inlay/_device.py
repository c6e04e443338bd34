"""GPUs, and the handles that every family needs: a device with its memory, and a runtime."""

import ctypes
import importlib.util
import logging
import os
import re
import sys
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from . import _native as native
from ._native import lib

_logger = logging.getLogger("inlay")


@dataclass(frozen=True)
class Gpu:
    index: int
    name: str
    memory_bytes: int
    compute_capability: int


def gpus() -> list[Gpu]:
    """The NVIDIA GPUs of this machine. Empty when there is no usable driver."""
    try:
        count = lib.inlay_gpu_count()
    except native.InlayError as error:
        _logger.info("%s", error)
        return []
    infos = (native.get_info(native.inlay_gpu_info, lib.inlay_gpu_get_info, index) for index in range(count))
    return [Gpu(index, i.name.decode(), i.memory_bytes, i.compute_capability) for index, i in enumerate(infos)]


class Device:
    """Memory on "cpu", on "cuda" (the thread's current context, else GPU 0) or on "cuda:N". `cleanup` frees it."""

    def __init__(self, name: str, cleanup: ExitStack) -> None:
        parts = re.fullmatch(r"cpu|cuda(?::(\d+))?", name)
        if not parts:
            raise ValueError(f"device is {name!r}; it must be cpu, cuda or cuda:N")
        self.kind = native.DEVICES[name.partition(":")[0]]
        index = None if parts[1] is None else int(parts[1])
        config = native.make(
            native.inlay_device_config, device=self.kind, device_index=index, ignore_current_context=index is not None
        )
        self.handle: int = lib.inlay_device_create(config)
        cleanup.callback(lib.inlay_device_destroy, self.handle)
        self.context: int | None = lib.inlay_device_context(self.handle)

    def allocate(self, size: int) -> int:
        return int(lib.inlay_alloc(self.handle, size))

    def create_stream(self) -> int | None:
        stream = ctypes.c_void_p()
        lib.inlay_stream_create(self.handle, stream)
        return stream.value


def _forward_log(_user: int | None, level: int, message: bytes) -> None:
    _logger.log(logging.WARNING if level == native.INLAY_LOG_LEVEL_WARNING else logging.INFO, "%s", message.decode())


_log_callback = native.inlay_log_callback(_forward_log)


def library_path() -> str:
    """The user's INLAY_LIBRARY_PATH, then the folders of the NVIDIA wheels that this interpreter can import.

    On Windows, PyTorch has its own copies instead of those wheels.
    """
    wheels = importlib.util.find_spec("nvidia")
    roots = (wheels and wheels.submodule_search_locations) or []
    layouts = ("cu13/lib", "cu13/bin/x86_64", "cuda_nvrtc/lib", "cuda_nvrtc/bin", "cublas/lib", "cublas/bin")
    folders = [str(Path(root, layout)) for root in roots for layout in layouts if Path(root, layout).is_dir()]
    if sys.platform == "win32" and (torch := importlib.util.find_spec("torch")):
        folders += [str(Path(root, "lib")) for root in torch.submodule_search_locations or []]
    return os.pathsep.join([os.environ.get("INLAY_LIBRARY_PATH", ""), *folders])


def create_runtime(cache_dir: str | os.PathLike[str] | None, cleanup: ExitStack) -> int:
    """A runtime that logs to the "inlay" logger."""
    folder = None if cache_dir is None else os.fspath(cache_dir)
    config = native.make(native.inlay_runtime_config, cache_dir=folder, library_path=library_path(), log=_log_callback)
    runtime: int = lib.inlay_runtime_create(config)
    cleanup.callback(lib.inlay_runtime_destroy, runtime)
    return runtime
