"""A host that opens a FLUX checkpoint, and runs it on a few tokens. Needs no PyTorch."""

import ctypes
from contextlib import ExitStack

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib, make
from tests.client import Buffer


def host_floats(values):
    return ctypes.cast((ctypes.c_float * len(values))(*values), ctypes.c_void_p)


class Opened(ExitStack):
    """Each of `loras` is a path and a strength."""

    def __init__(self, path, loras=(), device="cpu", precision=None, **fields):
        super().__init__()
        config = make(
            native.flux_model_config,
            path=str(path),
            device=native.DEVICES[device],
            precision=precision and native.PRECISIONS[precision],
            lora_paths=(ctypes.c_char_p * len(loras))(*(bytes(path) for path, _ in loras)),
            lora_strengths=host_floats([strength for _, strength in loras]),
            lora_count=len(loras),
            **fields,
        )
        self.model, self.device_name = lib.flux_model_open(config), device
        self.info = native.get_info(native.flux_model_info, lib.flux_model_get_info, self.model)
        self.size = lib.flux_model_weights_size(self.model)
        self.callback(lib.flux_model_destroy, self.model)

    def load(self):
        self.device = Device(self.device_name, self)
        weights = Buffer(self.device, self.size)
        lib.flux_model_load(self.model, weights.address, self.size, None)
        return weights

    def start(self):
        self.load()
        sizes = {"max_image_tokens": 16, "max_text_tokens": 8, "max_threads": 1}
        config = make(native.flux_config, model=self.model, runtime=create_runtime(None, self), **sizes)
        workspace = Buffer(self.device, lib.flux_engine_workspace_size(config))
        self.engine = lib.flux_engine_create(config, workspace.address, workspace.size)
        self.callback(lib.flux_engine_destroy, self.engine)
        self.table_size = lib.flux_engine_modulations_size(config) // 4
        return self

    def floats(self, values):
        return Buffer(self.device, np.shape(values), np.float32, values).address

    def modulations(self, steps, **fields):
        out = Buffer(self.device, (steps, self.table_size), np.float32)
        lib.flux_engine_modulate(
            self.engine, make(native.flux_modulate_args, steps=steps, out=out.address, **fields), None
        )
        return out

    def sample(self, latent, text, pooled, sigmas, guidance):
        steps, sigmas = len(sigmas) - 1, host_floats(sigmas)
        table = self.modulations(steps, sigmas=sigmas, pooled=self.floats(pooled), guidance=guidance)
        out, (_, height, width) = Buffer(self.device, latent.shape, np.float32), latent.shape
        given = {"latent": self.floats(latent), "text": self.floats(text), "modulations": table.address}
        sizes = {"height": height, "width": width, "text_length": len(text), "steps": steps}
        args = make(native.flux_step_args, out=out.address, sigmas=sigmas, **given, **sizes)
        lib.flux_engine_sample(self.engine, args, None)
        return out.read()
