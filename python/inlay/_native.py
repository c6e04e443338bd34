"""include/inlay.h in ctypes. A call that fails raises InlayError."""

import ctypes
import enum
import os
import sys
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path
from typing import Any, TypeVar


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


DEVICES = {"cpu": 1, "cuda": 2}
PRECISIONS = {"f32": 1, "f16": 2, "bf16": 3}
POOLINGS = {"cls": 1, "mean": 2, "max": 3, "mean_sqrt_len_tokens": 4, "weightedmean": 5, "lasttoken": 6}
WEIGHT_FORMATS = {"half": 0, "fp8": 1, "fp8_per_row": 2}
LOG_WARNING = 1
ALIGNMENT = 256

LogCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
ProgressCallback = ctypes.CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64)


def _fields(**fields: Any) -> list[tuple[str, Any]]:
    return [("struct_size", c_uint64), *fields.items()]


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


class inlay_runtime_config(ctypes.Structure):
    _fields_ = _fields(cache_dir=c_char_p, library_path=c_char_p, log=LogCallback, log_user=c_void_p)


class inlay_gpu_info(ctypes.Structure):
    _fields_ = _fields(
        name=c_char * 256,
        memory_bytes=c_uint64,
        shared_bytes=c_uint64,
        compute_capability=c_int32,
        driver_version=c_int32,
    )


class inlay_device_config(ctypes.Structure):
    _fields_ = _fields(device=c_int32, device_index=c_int32, context=c_void_p, ignore_current_context=c_int64)


class mbert_model_config(ctypes.Structure):
    _fields_ = _fields(
        folder=c_char_p,
        device=c_int32,
        device_index=c_int32,
        context=c_void_p,
        precision=c_int32,
        load_tokenizer=c_int32,
    )


class mbert_model_info(ctypes.Structure):
    _fields_ = _fields(
        hidden_size=c_int32,
        dimension=c_int32,
        vocabulary_size=c_int32,
        max_positions=c_int32,
        max_length=c_int32,
        pooling=c_int32,
        normalize=c_int32,
        precision=c_int32,
    )


class mbert_config(ctypes.Structure):
    _fields_ = _fields(
        model=c_void_p,
        runtime=c_void_p,
        max_tokens=c_int64,
        max_sequences=c_int64,
        max_shared_bytes=c_int64,
        max_threads=c_int32,
        portable=c_int32,
    )


class mbert_forward_args(ctypes.Structure):
    _fields_ = _fields(
        token_ids=c_void_p,
        offsets=c_void_p,
        tokens=c_int64,
        sequences=c_int64,
        token_embeddings=c_void_p,
        pooled=c_void_p,
        status=c_void_p,
        pooling=c_int32,
        normalize=c_int32,
    )


class mbert_text_args(ctypes.Structure):
    _fields_ = _fields(
        texts=POINTER(c_char_p),
        lengths=POINTER(c_uint64),
        count=c_int64,
        prompt=c_char_p,
        prompt_name=c_char_p,
        max_length=c_int64,
        pooling=c_int32,
        normalize=c_int32,
        progress=ProgressCallback,
        progress_user=c_void_p,
    )


class ssb_config(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int32, "device device_index"),
        **_all(c_void_p, "context runtime"),
        **_all(c_int64, "max_tokens max_batch max_shared_bytes"),
        **_all(c_int32, "max_threads portable precision widen_fp8 heads mlp_size"),
    )


class ssb_forward_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "batch length"),
        **_all(c_void_p, "x vec positions out modulation_weight modulation_scale modulation_bias"),
        **_all(c_void_p, "linear1_weight linear1_scale linear1_bias linear2_weight linear2_scale linear2_bias"),
        **_all(c_void_p, "query_norm key_norm"),
        **_all(c_int32, "modulation_format linear1_format linear2_format positions_per_item"),
    )


def _engine(prefix: str, config: type[ctypes.Structure], **calls: type[ctypes.Structure]) -> dict[str, list[Any]]:
    """The functions that every family has, and its compute calls with their arguments."""
    return {
        **{f"{kind.__name__}_init": [None, POINTER(kind), c_size_t] for kind in (config, *calls.values())},
        **{f"{prefix}_{name}": [c_int32, c_void_p, POINTER(args), c_void_p] for name, args in calls.items()},
        f"{prefix}_workspace_size": [c_size_t, POINTER(config)],
        f"{prefix}_precompile": [c_int32, POINTER(config), c_int32],
        f"{prefix}_create": [c_void_p, POINTER(config), c_void_p, c_size_t],
        f"{prefix}_destroy": [c_int32, c_void_p],
    }


# These only read, and leave the thread's last error as it is.
_QUERIES: dict[str, list[Any]] = {
    "inlay_abi_version": [c_uint32],
    "inlay_version": [c_char_p],
    "inlay_last_error": [c_char_p],
    "inlay_last_status": [c_int32],
    "mbert_last_error": [c_char_p],
    "ssb_last_error": [c_char_p],
}
# The result, then the arguments.
SIGNATURES: dict[str, list[Any]] = {
    **_QUERIES,
    "inlay_runtime_config_init": [None, POINTER(inlay_runtime_config), c_size_t],
    "inlay_runtime_create": [c_void_p, POINTER(inlay_runtime_config)],
    "inlay_runtime_destroy": [c_int32, c_void_p],
    "inlay_gpu_count": [c_int32],
    "inlay_gpu_get_info": [c_int32, c_int32, POINTER(inlay_gpu_info), c_size_t],
    "inlay_device_config_init": [None, POINTER(inlay_device_config), c_size_t],
    "inlay_device_create": [c_void_p, POINTER(inlay_device_config)],
    "inlay_device_destroy": [c_int32, c_void_p],
    "inlay_device_context": [c_void_p, c_void_p],
    "inlay_alloc": [c_void_p, c_void_p, c_size_t],
    "inlay_free": [c_int32, c_void_p, c_void_p],
    "inlay_copy_to_device": [c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "inlay_copy_to_host": [c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "inlay_stream_create": [c_int32, c_void_p, POINTER(c_void_p)],
    "inlay_stream_wait": [c_int32, c_void_p, c_void_p],
    "inlay_stream_destroy": [c_int32, c_void_p, c_void_p],
    "mbert_model_config_init": [None, POINTER(mbert_model_config), c_size_t],
    "mbert_model_open": [c_void_p, POINTER(mbert_model_config)],
    "mbert_model_get_info": [c_int32, c_void_p, POINTER(mbert_model_info), c_size_t],
    "mbert_model_weights_size": [c_size_t, c_void_p],
    "mbert_model_load": [c_int32, c_void_p, c_void_p, c_size_t, c_void_p],
    "mbert_model_destroy": [c_int32, c_void_p],
    **_engine("mbert", mbert_config, forward=mbert_forward_args),
    "mbert_text_args_init": [None, POINTER(mbert_text_args), c_size_t],
    "mbert_embed": [c_int32, c_void_p, POINTER(mbert_text_args), c_void_p, c_size_t, c_void_p],
    "mbert_tokenize": [c_int64, c_void_p, POINTER(mbert_text_args), c_void_p, c_size_t, c_void_p],
    **_engine("ssb_engine", ssb_config, forward=ssb_forward_args),
    "ssb_workspace_size": [c_size_t, c_int32, c_int32],
    "ssb_create": [c_void_p, c_int32, c_int32, c_void_p, c_size_t],
    "ssb_destroy": [c_int32, c_void_p],
    "ssb_prepare": [c_int32, *[c_void_p] * 12, c_int32, *[c_void_p] * 6],
    "ssb_finish": [c_int32, *[c_void_p] * 9, c_int32, c_void_p],
    "ssb_forward": [c_int32, *[c_void_p] * 16, c_int32, c_void_p],
}

_FILE = "inlay.dll" if sys.platform == "win32" else "libinlay.so"
PATH = os.environ.get("INLAY_LIBRARY") or str(Path(__file__).with_name(_FILE))
lib = ctypes.CDLL(PATH)


def _raise_on_failure(result: Any, _function: object, _arguments: object) -> Any:
    # Every failure returns -1, 0 or NULL.
    if result in (-1, 0, None) and (status := lib.inlay_last_status()):
        raise InlayError(lib.inlay_last_error().decode(), Status(status))
    return result


for _name, (_result, *_arguments) in SIGNATURES.items():
    _function = getattr(lib, _name)
    _function.restype, _function.argtypes = _result, _arguments
    if _name not in _QUERIES:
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
    if choice is not None and choice not in choices:
        raise ValueError(f"{name} is {choice!r}; it must be one of {', '.join(choices)}")
    return None if choice is None else choices[choice]
