"""A host of flux_engine_: a loaded model and one engine, in guarded memory."""

import ctypes
from contextlib import ExitStack

import numpy as np
import torch

from inlay import _native as native
from inlay._native import lib
from tests import tensors
from tests.client import GPU_MEMORY, Backend

GPU_BACKENDS = [Backend(GPU_MEMORY, kind, portable) for portable in (False, True) for kind in ("bf16", "fp8")]


def schedule(steps, image_tokens):
    sigmas = np.empty(steps + 1, np.float32)
    lib.flux_schedule(steps, image_tokens, sigmas.ctypes.data)
    return sigmas


def open_model(cleanup, path, device, precision, **fields):
    place = {"device": native.DEVICES[device], "precision": native.PRECISIONS[precision]}
    model = lib.flux_model_open(native.make(native.flux_model_config, path=str(path), **place, **fields))
    cleanup.callback(lib.flux_model_destroy, model)
    return model


def _address(tensor):
    return None if tensor is None else tensor.data_ptr()


class Transformer(ExitStack):
    """`fields` are those of flux_config."""

    def __init__(self, path, backend, parts=None, max_image_tokens=512, max_text_tokens=300, **fields):
        super().__init__()
        self.backend, self.memory = backend, tensors.Memory(backend.device)
        self.model = open_model(self, path, backend.engine_device, backend.precision, parts=parts)
        self.weights = self.memory.empty([lib.flux_model_weights_size(self.model)])
        lib.flux_model_load(self.model, self.weights.data_ptr(), len(self.weights), None)
        fields |= {"model": self.model, "max_image_tokens": max_image_tokens, "max_text_tokens": max_text_tokens}
        self.engine = self.enter_context(tensors.Engine("flux_engine", native.flux_config, backend, **fields))
        self.callback(self.memory.check)

    def modulate(self, inputs, sigmas, vec=None, **fields):
        sigmas = np.asarray(sigmas, np.float32)
        out = self.memory.empty([len(sigmas), lib.flux_engine_modulations_size(self.engine.config) // 4], torch.float32)
        given = {"sigmas": sigmas.ctypes.data, "pooled": inputs.pooled.data_ptr(), "guidance": inputs.guidance}
        fields = {"steps": len(sigmas), "out": out.data_ptr(), "vec": _address(vec), **given, **fields}
        self.engine.call("flux_engine_modulate", native.make(native.flux_modulate_args, **fields))
        return out

    def call(self, verb, inputs, modulations, out=None, **fields):
        out = self.memory.empty(inputs.latent.shape, torch.float32) if out is None else out
        given = {name: _address(getattr(inputs, name)) for name in ("latent", "condition", "reference", "text")}
        given |= {"height": out.shape[1], "width": out.shape[2], "text_length": len(inputs.text)}
        if inputs.reference is not None:
            given |= dict(zip(["reference_height", "reference_width"], inputs.reference.shape[1:], strict=True))
        dtype, self.kept = torch.float32 if self.backend.engine_device == "cpu" else torch.bfloat16, []
        for name in ("double_residuals", "single_residuals"):
            if residuals := [None if one is None else one.to(dtype) for one in getattr(inputs, name) or []]:
                self.kept += [residuals, (ctypes.c_void_p * len(residuals))(*map(_address, residuals))]
                given[name] = ctypes.cast(self.kept[-1], ctypes.POINTER(ctypes.c_void_p))
        fields = {**given, "modulations": modulations.data_ptr(), "out": out.data_ptr(), **fields}
        self.engine.call(f"flux_engine_{verb}", native.make(native.flux_step_args, **fields))
        return out

    def velocity(self, inputs, sigma):
        return self.call("step", inputs, self.modulate(inputs, [sigma]))

    def sample(self, inputs, sigmas, modulations=None, out=None):
        modulations = self.modulate(inputs, sigmas[:-1]) if modulations is None else modulations
        return self.call("sample", inputs, modulations, out, steps=len(sigmas) - 1, sigmas=sigmas.ctypes.data)
