"""Fills a kernel cache for an engine that is described by the fields of its C structs. Needs no GPU."""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from . import _native as native
from ._device import library_path
from ._hub import checkpoint_folder
from ._native import lib

Kind = type[ctypes.Structure]


class _DllSizes(ctypes.Structure):
    """The arguments that the Flux DLL's calls take in place of a config."""

    _fields_ = (("batch", ctypes.c_int32), ("seq_len", ctypes.c_int32))


class _PipelineParts(ctypes.Structure):
    """The precisions of a pipeline's transformer and T5, which are fields of their own configs."""

    _fields_ = (("precision", ctypes.c_int32), ("t5_precision", ctypes.c_int32))


# The prefix of each engine's calls, and the structs that describe it. The last is its config.
ENGINES: dict[str, tuple[str, list[Kind]]] = {
    "mbert": ("mbert", [native.mbert_model_config, native.mbert_config]),
    "flux": ("ssb_engine", [native.ssb_config]),
    "flux-blocks": ("flux_blocks", [native.flux_blocks_config]),
    "flux-dll": ("ssb", [_DllSizes]),
    "flux-pipeline": ("flux_pipeline", [_PipelineParts, native.flux_pipeline_config]),
    "flux-text": ("flux_text", [native.flux_text_model_config, native.flux_text_config]),
    "flux-transformer": ("flux_engine", [native.flux_model_config, native.flux_config]),
    "flux-vae": ("flux_vae", [native.flux_vae_model_config, native.flux_vae_config]),
    "gdn": ("gdn_verify", [native.gdn_verify_config]),
    "ssd": ("ssd", [native.ssd_config]),
    "m3": ("m3_engine", [native.m3_shape, native.m3_model_config, native.m3_engine_config]),
    "m3-mixer": ("m3_mixer", [native.m3_shape, native.m3_mixer_config]),
    "m3-trainer": ("m3_trainer", [native.m3_shape, native.m3_model_config, native.m3_trainer_config]),
    "lm": ("lm", [native.lm_model_config, native.lm_config]),
}
_CHOICES = {
    "precision": native.PRECISIONS,
    "state_precision": native.PRECISIONS,
    "t5_precision": native.PRECISIONS,
    "a_activation": native.ACTIVATIONS,
    "no_decay": native.NO_DECAY,
    "encoder": native.TEXT_ENCODERS,
}
_NUMBERS = {ctypes.c_int32: int, ctypes.c_int64: int, ctypes.c_float: float, ctypes.c_double: float}
_NOT_SETTINGS = {"device", "device_index", "given_settings", "load_tokenizer", "reserved"}


def _settable(kind: Kind) -> dict[str, type]:
    fields: Any = kind._fields_
    return {name: _NUMBERS[of] for name, of in fields if of in _NUMBERS and name not in _NOT_SETTINGS}


def _values(kind: Kind, settings: Mapping[str, str]) -> dict[str, object]:
    values: dict[str, object] = {}
    for name, number in _settable(kind).items():
        if name in settings and name in _CHOICES:
            values[name] = native.number(name, settings[name].lower(), _CHOICES[name])
        elif name in settings:
            try:
                values[name] = number(settings[name])
            except ValueError:
                wanted = "a whole number" if number is int else "a number"
                raise ValueError(f"{name} is {settings[name]!r}; it must be {wanted}") from None
    return values


def _open(family: str, cleanup: ExitStack, **fields: object) -> object:
    model = getattr(lib, f"{family}_model_open")(native.make(getattr(native, f"{family}_model_config"), **fields))
    cleanup.callback(getattr(lib, f"{family}_model_destroy"), model)
    return model


def _pipeline_parts(settings: Mapping[str, str], cleanup: ExitStack) -> dict[str, object]:
    if "model" not in settings:
        raise ValueError("the engine needs model=FOLDER")
    chosen, place = _values(_PipelineParts, settings), {"device": native.DEVICES["cuda"], "path": settings["model"]}
    clip, t5 = native.FLUX_TEXT_ENCODER_CLIP, native.FLUX_TEXT_ENCODER_T5
    return {
        "clip": _open("flux_text", cleanup, **place, encoder=clip),
        "t5": _open("flux_text", cleanup, **place, encoder=t5, precision=chosen.get("t5_precision")),
        "transformer": _open("flux", cleanup, **place, precision=chosen.get("precision")),
        "vae": _open("flux_vae", cleanup, **place),
    }


def _subject(kinds: list[Kind], settings: Mapping[str, str], cleanup: ExitStack) -> dict[str, object]:
    """The fields by which the engine's config names its device, shape or model."""
    if _PipelineParts in kinds:
        return _pipeline_parts(settings, cleanup)
    cuda, checkpoint = native.DEVICES["cuda"], settings.get("model")
    fields: dict[str, object] = {"device": cuda}
    if native.m3_shape in kinds and checkpoint is None:
        shape = native.make(native.m3_shape, **_values(native.m3_shape, settings))
        cleanup.callback(id, shape)  # keeps it alive
        fields["shape"] = ctypes.addressof(shape)
    elif native.m3_shape in kinds:
        if unused := sorted(set(settings) & set(_settable(native.m3_shape)) - {"a_activation"}):
            raise ValueError(f"{unused[0]} is given, but the model has a shape of its own; give only one of the two")
    kind = next((kind for kind in kinds if kind.__name__.endswith("_model_config")), None)
    if kind is None:
        return fields
    family = kind.__name__.removesuffix("_model_config")
    is_flux = family.startswith("flux")
    fields |= _values(kind, settings)
    if checkpoint is not None:
        # A name on the hub would fetch all of FLUX for one of its parts.
        path = checkpoint if is_flux else checkpoint_folder(checkpoint)
        fields["folder" if hasattr(kind, "folder") else "path"] = path
    elif family == "m3":
        fields["a_activation"] = None  # the shape has it
    else:
        raise ValueError("the engine needs model=" + ("PATH" if is_flux else "FOLDER, or a name on the hub"))
    if hasattr(kind, "load_tokenizer"):
        fields["load_tokenizer"] = 0
    return {"model": _open(family, cleanup, **fields)}


def precompile(engine: str, settings: Mapping[str, str], capabilities: Sequence[int], cache: Path) -> Iterator[str]:
    """Yields a line of progress for each compute capability."""
    prefix, kinds = ENGINES[engine]
    known = {name for kind in kinds for name in _settable(kind)}
    if hasattr(kinds[-1], "model") or _PipelineParts in kinds:
        known.add("model")
    if unknown := sorted(set(settings) - known):
        raise ValueError(f"{engine} has no setting {unknown[0]}; it has {', '.join(sorted(known))}")
    messages: list[str] = []
    log = native.inlay_log_callback(lambda _user, _level, message: messages.append(message.decode()))
    # What NVRTC 12 compiles loads under every supported driver, so its wheel goes before that of 13.
    folders = sorted(library_path().split(os.pathsep), key=lambda folder: "cu13" in Path(folder).parts)
    with ExitStack() as cleanup:
        places = {"cache_dir": str(cache), "library_path": os.pathsep.join(folders)}
        runtime = lib.inlay_runtime_create(native.make(native.inlay_runtime_config, log=log, **places))
        cleanup.callback(lib.inlay_runtime_destroy, runtime)
        fields = _values(kinds[-1], settings)
        if kinds == [_DllSizes]:
            arguments = [runtime, fields.get("batch", 1), fields.get("seq_len", 4608)]
        else:
            arguments = [native.make(kinds[-1], runtime=runtime, **fields, **_subject(kinds, settings, cleanup))]
        for capability in capabilities:
            messages.clear()
            getattr(lib, f"{prefix}_precompile")(*arguments, capability)
            count = sum(message.startswith("compiled ") for message in messages)
            yield f"sm_{capability}: " + (
                f"compiled {count} kernels, {messages[0]}" if count else "already in the cache"
            )
