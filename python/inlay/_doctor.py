"""What this machine has of all that the CUDA device needs."""

import ctypes
from contextlib import ExitStack
from dataclasses import dataclass

from . import _native as native
from ._device import create_runtime
from ._native import lib


@dataclass(frozen=True)
class Diagnosis:
    missing: frozenset[str]
    """Some of "driver", "gpu", "nvrtc", "cublaslt" and "cache"."""
    report: str
    """A line for each finding, with a remedy for what is missing."""


def diagnose() -> Diagnosis:
    """Looks for the driver, GPUs, NVIDIA's libraries and the kernel cache, as this package's engines would."""
    report = ctypes.create_string_buffer(1 << 16)
    with ExitStack() as cleanup:
        bits = lib.inlay_diagnose(create_runtime(None, cleanup), report, len(report))
    return Diagnosis(frozenset(name for name, bit in native.MISSING.items() if bits & bit), report.value.decode())


def verdict(missing: frozenset[str]) -> str:
    if missing & {"driver", "gpu"}:
        return "Only the CPU device can run."
    if "nvrtc" in missing:
        return "On CUDA, only engines whose kernels are in the cache can run."
    if "cublaslt" in missing:
        return "All families can run on CUDA, but Mamba-3 cannot train there."
    return "All families can run on CUDA."
