"""A host of flux_text_: an opened encoder and one engine, in guarded memory. Needs no PyTorch."""

from contextlib import ExitStack

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import CPU, Buffer


class Encoder(ExitStack):
    """`fields` are those of flux_text_model_config."""

    def __init__(self, path, kind, backend=CPU, **fields):
        super().__init__()
        self.kind, self.backend = kind, backend
        place = {"device": native.DEVICES[backend.engine_device], "precision": native.PRECISIONS.get(backend.precision)}
        config = native.make(
            native.flux_text_model_config, path=str(path), encoder=native.TEXT_ENCODERS[kind], **place, **fields
        )
        self.model = lib.flux_text_model_open(config)
        self.callback(lib.flux_text_model_destroy, self.model)
        self.info = native.get_info(native.flux_text_model_info, lib.flux_text_model_get_info, self.model)

    def tokenize(self, text, length=None):
        ids = np.full(length or self.info.usual_length, -1, np.int32)
        return ids, lib.flux_text_tokenize(self.model, text.encode(), ids.ctypes.data, len(ids))

    def start(self, **fields):
        """Loads the model. `fields` are those of flux_text_config."""
        self.device = Device(self.backend.engine_device, self)
        weights = Buffer(self.device, lib.flux_text_model_weights_size(self.model))
        lib.flux_text_model_load(self.model, weights.address, weights.size, None)
        weights.check_guards()
        fields = self.backend.limits | fields | {"runtime": create_runtime(None, self)}
        config = native.make(native.flux_text_config, model=self.model, **fields)
        self.workspace = Buffer(self.device, lib.flux_text_workspace_size(config))
        self.engine = lib.flux_text_create(config, self.workspace.address, self.workspace.size)
        self.callback(lib.flux_text_destroy, self.engine)
        return self

    def prepare(self, ids):
        """The arguments of a call, and its buffers."""
        width = self.info.hidden_size
        buffers = {
            "token_ids": Buffer(self.device, len(ids), np.int32, ids),
            "status": Buffer(self.device, 1, np.uint32, [0]),
        }
        buffers["hidden_states"] = Buffer(self.device, (len(ids), width), np.float32)
        buffers |= {"pooled": Buffer(self.device, width, np.float32)} if self.kind == "clip" else {}
        addresses = {name: buffer.address for name, buffer in buffers.items()}
        return native.make(native.flux_text_args, tokens=len(ids), **addresses), buffers

    def __call__(self, ids):
        args, buffers = self.prepare(ids)
        lib.flux_text_forward(self.engine, args, None)
        results = {name: buffer.read() for name, buffer in buffers.items()}
        self.workspace.check_guards()
        return results
