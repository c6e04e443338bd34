"""Opening and loading a model of any family. Needs no PyTorch."""

import ctypes

from inlay import _native as native
from inlay._device import Device
from inlay._native import lib, make
from tests.client import Buffer


def open_model(cleanup, family, path, lora=None, device="cpu", **fields):
    fields["path" if family in ("m3", "flux") else "folder"] = str(path)
    if lora:
        fields |= {"lora_paths": (ctypes.c_char_p * 1)(lora.encode()), "lora_count": 1}
    config = make(getattr(native, f"{family}_model_config"), device=native.DEVICES[device], **fields)
    model = getattr(lib, f"{family}_model_open")(config)
    cleanup.callback(getattr(lib, f"{family}_model_destroy"), model)
    return model


def load(cleanup, family, model, device="cpu"):
    weights = Buffer(Device(device, cleanup), getattr(lib, f"{family}_model_weights_size")(model))
    getattr(lib, f"{family}_model_load")(model, weights.address, weights.size, None)
    return weights.read().tobytes()
