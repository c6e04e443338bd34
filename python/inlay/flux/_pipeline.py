"""From a prompt to pixels."""

import ctypes
import operator
import os
import secrets
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _native as native
from .._device import Device, create_runtime
from .._hub import checkpoint_folder
from .._interrupts import Cancel
from .._native import lib
from .._owner import Owner

AnyPath = str | os.PathLike[str]
# The prefix of each part's calls, and its folder in a pipeline's.
_PARTS = {
    "clip": ("flux_text_model", "text_encoder"),
    "t5": ("flux_text_model", "text_encoder_2"),
    "transformer": ("flux_model", "transformer"),
    "vae": ("flux_vae_model", "vae"),
}
_TOKEN_SIDE = 16
_LEAST_CAPACITY = {"max_pixels": _TOKEN_SIDE**2, "max_text_tokens": 1, "max_steps": 1}


class Pipeline(Owner):
    """FLUX.1's text encoders, transformer and decoder. It needs no PyTorch."""

    def __init__(
        self,
        model: AnyPath,
        device: str = "cpu",
        precision: str | None = None,
        *,
        t5_precision: str | None = None,
        parts: Mapping[str, AnyPath] | None = None,
        loras: Mapping[AnyPath, float] | None = None,
        skip_text_encoder_loras: bool = False,
        load_in_turn: bool = False,
        attention_8bit: bool = False,
        max_threads: int | None = None,
        cache_dir: AnyPath | None = None,
        revision: str | None = None,
    ) -> None:
        """Opens and checks all four parts, and then loads them.

        Args:
            model: diffusers' folder of a pipeline, or owner/name on the hub.
            device: "cpu", "cuda" or "cuda:N".
            precision: The transformer's: "bf16", "f16", "fp8", or on the CPU "f32".
            t5_precision: On CUDA, "bf16" or "fp8".
            parts: Files or folders that replace the pipeline's "clip", "t5", "transformer" or "vae".
            loras: The strength of each file that is merged into the transformer.
            skip_text_encoder_loras: Leaves out their keys for the text encoders, which are otherwise refused.
            load_in_turn: Keeps only one part in memory at a time, and so reads them all again for each image.
            attention_8bit: On CUDA, faster and less exact attention in the transformer.
            max_threads: The most threads for loading and CPU work.
            cache_dir: Where compiled kernels are kept.
            revision: Of a model on the hub.
        """
        super().__init__()
        given = {name: str(Path(path).expanduser()) for name, path in (parts or {}).items()}
        if unknown := sorted(set(given) - set(_PARTS)):
            raise ValueError(f"parts has {unknown[0]!r}; the parts are {', '.join(_PARTS)}")
        own: dict[str, dict[str, Any]] = {
            "clip": {"encoder": native.FLUX_TEXT_ENCODER_CLIP},
            "t5": {"encoder": native.FLUX_TEXT_ENCODER_T5},
            "transformer": _lora_fields(loras or {}) | {"skip_text_encoder_loras": skip_text_encoder_loras},
            "vae": {},
        }
        own["t5"]["precision"] = native.number("t5_precision", t5_precision, native.PRECISIONS)
        own["transformer"]["precision"] = native.number("precision", precision, native.PRECISIONS)
        with ExitStack() as cleanup:
            self._device, cancel = Device(device, cleanup), Cancel()
            replaced = [f"{_PARTS[name][1]}/*" for name in given]
            folder = os.path.abspath(checkpoint_folder(model, revision, ignore_patterns=replaced))
            own["clip"]["tokenizer_path"] = own["t5"]["tokenizer_path"] = folder
            shared = {"runtime": create_runtime(cache_dir, cleanup), "max_threads": max_threads}
            place = {"device": self._device.kind, "context": self._device.context, "cancel": cancel.address}
            models = {}
            for name, (prefix, _) in _PARTS.items():
                fields = {"path": given.get(name, folder), **shared, **place, **own[name]}
                models[name] = getattr(lib, f"{prefix}_open")(
                    native.make(getattr(native, f"{prefix}_config"), **fields)
                )
                cleanup.callback(getattr(lib, f"{prefix}_destroy"), models[name])
            self._fields: dict[str, object] = {**models, **shared, "scheduler_path": folder}
            self._fields |= {"load_in_turn": load_in_turn, "attention_8bit": attention_8bit}
            # Parts that do not fit together are refused here, before the long wait.
            lib.flux_pipeline_workspace_size(
                native.make(native.flux_pipeline_config, **self._fields, **_LEAST_CAPACITY)
            )
            self._vae = native.get_info(native.flux_vae_model_info, lib.flux_vae_model_get_info, models["vae"])
            info = native.get_info(native.flux_model_info, lib.flux_model_get_info, models["transformer"])
            self._usual_steps, self._stream = 28 if info.has_guidance else 4, self._device.create_stream()
            for name, (prefix, _) in {} if load_in_turn else _PARTS.items():
                size = getattr(lib, f"{prefix}_weights_size")(models[name])
                cancel.load(
                    getattr(lib, f"{prefix}_load"), models[name], self._device.allocate(size), size, self._stream
                )
            # The engine and its workspace, which grow with the images.
            self._engine_cleanup = cleanup.enter_context(ExitStack())
            self._engine: int | None = None
            self._capacity = _LEAST_CAPACITY
            self._cleanup.push(cleanup.pop_all())

    def _start_in_process(self) -> None:
        super()._start_in_process()
        # The thread that is in `progress`, while `generate` holds the lock and the workspace.
        self._reporter: int | None = None

    def _refuse_from_progress(self, call: str) -> None:
        if self._reporter == threading.get_ident():
            message = f"progress calls {call} on its own pipeline; raise an exception there to stop the image"
            raise native.InlayError(message, native.Status.BUSY)

    def close(self) -> None:
        self._refuse_from_progress("close")
        super().close()

    def latent_shape(self, width: int = 1024, height: int = 1024) -> tuple[int, int, int]:
        """That of `noise`: in FLUX.1, (16, height / 8, width / 8)."""
        for name, side in {"width": width, "height": height}.items():
            if operator.index(side) <= 0 or side % _TOKEN_SIDE:
                message = f"{name} is {side}; it must be a positive multiple of {_TOKEN_SIDE}"
                raise native.InlayError(message, native.Status.INVALID_ARGUMENT)
        return self._vae.latent_channels, height // self._vae.scale, width // self._vae.scale

    def generate(
        self,
        prompt: str,
        width: int = 1024,
        height: int = 1024,
        steps: int | None = None,
        guidance: float = 3.5,
        noise: ArrayLike | None = None,
        *,
        seed: int | None = None,
        t5_prompt: str | None = None,
        text_length: int = 512,
        progress: Callable[[int, int], object] | None = None,
    ) -> NDArray[np.uint8]:
        """Makes an image of shape (height, width, 3). Ctrl-C stops it.

        Args:
            prompt: It may be empty. Each encoder takes as many of its tokens as fit.
            width: A multiple of 16.
            height: A multiple of 16.
            steps: By default 28, or 4 for a model without guidance, such as schnell.
            guidance: A model without guidance ignores it.
            noise: Standard normal values in the `latent_shape`, with or without a batch of one before it.
            seed: Gives the noise, though not PyTorch's. With neither, each image is another.
            t5_prompt: Another prompt for T5, as diffusers' `prompt_2`.
            text_length: The tokens to which T5's prompt is cut and padded, as diffusers' `max_sequence_length`.
            progress: Gets how much is done, and of how much. An exception from it stops the call.
        """
        self._refuse_from_progress("generate")
        for name, text in {"prompt": prompt, "t5_prompt": t5_prompt or ""}.items():
            if not isinstance(text, str):
                raise TypeError(f"{name} is of type {type(text).__name__}; pass one str")
        if noise is not None and seed is not None:
            raise ValueError("noise and seed are both given; give one of them")
        shape, cancel, raised = self.latent_shape(width, height), Cancel(), list[BaseException]()
        values = None if noise is None else np.ascontiguousarray(noise, np.float32)
        if values is not None and values.shape not in (shape, (1, *shape)):
            raise ValueError(f"noise has shape {values.shape}; for this width and height it must have {shape}")

        def report(_user: int | None, done: int, total: int) -> bool:
            self._reporter = threading.get_ident()
            try:
                if progress:
                    progress(done, total)
            except BaseException as error:  # It must not cross the library's frames.
                raised.append(error)
            self._reporter = None
            return bool(raised)

        sizes = {"width": width, "height": height, "text_length": text_length}
        sizes["steps"] = self._usual_steps if steps is None else steps
        args = native.make(
            native.flux_generate_args,
            prompt=prompt,
            t5_prompt=t5_prompt,
            guidance=guidance,
            seed=secrets.randbits(64) if seed is None else operator.index(seed),
            noise=None if values is None else values.ctypes.data,
            progress=native.inlay_progress_callback(report),
            cancel=cancel.address,
            **{name: operator.index(size) for name, size in sizes.items()},
        )
        with self._lock:
            engine = self._engine_for(
                max_pixels=args.width * args.height, max_text_tokens=args.text_length, max_steps=args.steps
            )
            pixels = np.empty((height, width, 3), np.uint8)
            args.pixels = pixels.ctypes.data
            try:
                cancel.run(lambda: lib.flux_pipeline_generate(engine, args, self._stream), is_long=True)
            except native.InlayError:
                if not raised:
                    raise
        if raised:
            raise raised.pop()
        return pixels

    def _engine_for(self, **needed: int) -> int:
        if not self._finalizer.alive:
            raise ValueError("the pipeline is closed; create another")
        capacity = {name: max(size, self._capacity[name]) for name, size in needed.items()}
        if self._engine is None or capacity != self._capacity:
            config = native.make(native.flux_pipeline_config, **self._fields, **capacity)
            size = lib.flux_pipeline_workspace_size(config)
            # If there is no room for this one, the next call asks only for what it needs itself.
            self._engine, self._capacity = None, _LEAST_CAPACITY
            self._engine_cleanup.close()
            workspace = self._device.allocate(size)
            self._engine_cleanup.callback(lib.inlay_free, self._device.handle, workspace)
            engine: int = lib.flux_pipeline_create(config, workspace, size)
            self._engine_cleanup.callback(lib.flux_pipeline_destroy, engine)
            self._engine, self._capacity = engine, capacity
        return self._engine


def _lora_fields(loras: Mapping[AnyPath, float]) -> dict[str, Any]:
    paths = (ctypes.c_char_p * len(loras))(*(os.fsencode(Path(path).expanduser()) for path in loras))
    strengths = (ctypes.c_float * len(loras))(*loras.values())
    return {"lora_count": len(loras), "lora_paths": paths, "lora_strengths": ctypes.cast(strengths, ctypes.c_void_p)}
