"""The loaded library, with all that _header declares. A call that fails raises InlayError."""

import ctypes
import enum
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from . import _header
from ._header import *  # noqa: F403
from ._inputs import check_choice


def _choices(prefix: str) -> dict[str, int]:
    """The header's constants that start so, by the rest of their names."""
    found = {name: value for name, value in vars(_header).items() if name.startswith(prefix)}
    return {name.removeprefix(prefix).lower(): value for name, value in found.items() if name != f"{prefix}DEFAULT"}


DEVICES = _choices("INLAY_DEVICE_")
PRECISIONS = _choices("INLAY_PRECISION_")
MISSING = _choices("INLAY_MISSING_")
WEIGHT_FORMATS = _choices("SSB_WEIGHT_FORMAT_")
ACTIVATIONS = _choices("M3_ACTIVATION_")
NO_DECAY = _choices("M3_NO_DECAY_")
SETTINGS = _choices("M3_SETTING_")
TEXT_ENCODERS = _choices("FLUX_TEXT_ENCODER_")
ENDS = _choices("LM_END_")
# By sentence-transformers' names.
POOLINGS = {
    "cls": _header.MBERT_POOLING_CLS,
    "mean": _header.MBERT_POOLING_MEAN,
    "max": _header.MBERT_POOLING_MAX,
    "mean_sqrt_len_tokens": _header.MBERT_POOLING_MEAN_SQRT_LENGTH,
    "weightedmean": _header.MBERT_POOLING_WEIGHTED_MEAN,
    "lasttoken": _header.MBERT_POOLING_LAST,
}
ALIGNMENT = 256
# These only read, and leave the thread's last error as it is.
QUERIES = [name for name in _header.SIGNATURES if name.endswith(("_version", "_last_error", "_last_status"))]


class Status(enum.IntEnum):
    """The category of an error."""

    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_HANDLE = 2
    BUSY = 3
    BAD_FILE = 4
    UNSUPPORTED = 5
    UNAVAILABLE = 6
    CUDA = 7
    OUT_OF_MEMORY = 8
    NON_FINITE = 9
    CANCELLED = 10
    INTERNAL = 11


class InlayError(RuntimeError):
    """A call into the library failed. The text is the library's own."""

    def __init__(self, message: str, status: Status = Status.INTERNAL) -> None:
        super().__init__(message)
        self.status = status


_FILE = "inlay.dll" if sys.platform == "win32" else "libinlay.so"
PATH = os.environ.get("INLAY_LIBRARY") or str(Path(__file__).with_name(_FILE))
lib = ctypes.CDLL(PATH)


def _raise_on_failure(result: Any, _function: object, _arguments: object) -> Any:
    # Every failure returns -1, 0 or NULL. From Python 3.12 on, the garbage collector may run before this does, and
    # what it destroys erases the thread's error. -1 is a failure all the same, and a later call refuses 0 or NULL.
    if result in (-1, 0, None) and ((status := lib.inlay_last_status()) or result == -1):
        text = lib.inlay_last_error() or b"a call failed, and a garbage collection erased the reason; repeat it"
        raise InlayError(text.decode(), Status(status or Status.INTERNAL))
    return result


for _name, (_result, *_arguments) in _header.SIGNATURES.items():
    _function = getattr(lib, _name)
    _function.restype, _function.argtypes = _result, _arguments
    if _name not in QUERIES:
        _function.errcheck = _raise_on_failure

Struct = TypeVar("Struct", bound=ctypes.Structure)


def make(kind: type[Struct], **fields: object) -> Struct:
    """A struct with the library's defaults, and those of the given fields that are not None."""
    struct = kind()
    getattr(lib, f"{kind.__name__}_init")(struct, ctypes.sizeof(kind))
    for name, value in fields.items():
        getattr(kind, name)  # ctypes would accept a misspelt field in silence
        if value is None:
            continue
        stored = value.encode(errors="surrogatepass") if isinstance(value, str) else value
        if isinstance(stored, bytes) and b"\0" in stored:
            raise ValueError(f"{name} holds a NUL character")
        setattr(struct, name, stored)
        if isinstance(stored, int) and stored and getattr(struct, name) != stored:
            raise ValueError(f"{name} is {stored}, which is out of range")
    return struct


def get_info(kind: type[Struct], function: Callable[..., int], subject: int) -> Struct:
    info = kind()
    function(subject, info, ctypes.sizeof(kind))
    return info


def number(name: str, choice: str | None, choices: dict[str, int]) -> int | None:
    """The library's number for a named choice."""
    if choice is None:
        return None
    check_choice(name, choice, choices)
    return choices[choice]
