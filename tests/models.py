"""Opening and loading a model of any family, and making a trainer. Needs no PyTorch."""

import ctypes
from pathlib import Path

from inlay import _native as native
from inlay._device import Device
from inlay._native import lib, make
from tests.client import Buffer

STORED_MAMBA3 = Path(__file__).parent / "states/mamba3-model-2.safetensors"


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


def trainer_of(cleanup, runtime=None):
    """On the CPU, for the stored model."""
    model = open_model(cleanup, "m3", STORED_MAMBA3)
    config, device = make(native.m3_trainer_config, model=model, runtime=runtime, max_tokens=4), Device("cpu", cleanup)
    for name in ("parameters", "gradients", "activations"):
        size = getattr(lib, f"m3_trainer_{name}_size")(config)
        setattr(config, name, device.allocate(size))
        setattr(config, f"{name}_size", size)
    size = lib.m3_trainer_workspace_size(config)
    trainer = lib.m3_trainer_create(config, device.allocate(size), size)
    cleanup.callback(lib.m3_trainer_destroy, trainer)
    return trainer
