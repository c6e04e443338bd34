"""A host of flux_vae_: a loaded model and one engine, in guarded memory. Needs no PyTorch."""

from contextlib import ExitStack

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import CPU, Buffer


def open_vae(cleanup, path, device="cpu", **fields):
    config = native.make(native.flux_vae_model_config, path=str(path), device=native.DEVICES[device], **fields)
    model = lib.flux_vae_model_open(config)
    cleanup.callback(lib.flux_vae_model_destroy, model)
    return model


class Decoder(ExitStack):
    """`fields` are those of flux_vae_config."""

    def __init__(self, path, backend=CPU, **fields):
        super().__init__()
        with ExitStack() as cleanup:
            self.device = Device(backend.engine_device, cleanup)
            model = open_vae(cleanup, path, backend.engine_device, max_threads=fields.get("max_threads"))
            self.info = native.get_info(native.flux_vae_model_info, lib.flux_vae_model_get_info, model)
            weights = Buffer(self.device, lib.flux_vae_model_weights_size(model))
            lib.flux_vae_model_load(model, weights.address, weights.size, None)
            weights.check_guards()
            fields = backend.limits | fields | {"model": model, "runtime": create_runtime(None, cleanup)}
            config = native.make(native.flux_vae_config, **fields)
            self.workspace = Buffer(self.device, lib.flux_vae_workspace_size(config))
            self.engine = lib.flux_vae_create(config, self.workspace.address, self.workspace.size)
            cleanup.callback(lib.flux_vae_destroy, self.engine)
            self.push(cleanup.pop_all())

    def __call__(self, latent, **fields):
        call = Decoding(self, latent, **fields)
        call.enqueue()
        return call.read()


class Decoding:
    """The buffers and arguments of one flux_vae_forward. `read` gives it `pixels`, `values` and `status`."""

    def __init__(self, decoder, latent, **fields):
        (_, height, width), scale, device = latent.shape, decoder.info.scale, decoder.device
        self.decoder, self.latent = decoder, Buffer(device, latent.shape, np.float32, latent)
        self.results = {
            "pixels": Buffer(device, (scale * height, scale * width, 3)),
            "values": Buffer(device, (scale * height, scale * width, 3), np.float32),
            "status": Buffer(device, 1, np.uint32, [0]),
        }
        fields = {name: buffer.address for name, buffer in self.results.items()} | fields
        fields = {"height": height, "width": width, "latent": self.latent.address} | fields
        self.args = native.make(native.flux_vae_args, **fields)

    def enqueue(self, stream=None):
        lib.flux_vae_forward(self.decoder.engine, self.args, stream)

    def read(self):
        self.pixels, self.values, [self.status] = (buffer.read() for buffer in self.results.values())
        self.decoder.workspace.check_guards()
        return self


def random_latent(height, width, channels=16, seed=1):
    return np.random.default_rng(seed).standard_normal((channels, height, width), np.float32)
