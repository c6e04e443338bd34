"""Makes one large call under ever wider limits on the address space, each in a child. Prints how they ended.

Usage: scarce_memory.py CALL CHECKPOINT SCRATCH_FOLDER LEAST_KIB
"""

import ctypes
import json
import os
import resource
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

from inlay import _native as native
from inlay._device import Device
from inlay._native import InlayError, lib
from tests.client import Host, open_model, text_args

call_name, checkpoint, scratch, least = sys.argv[1:]
kept = ExitStack()
allocate = Device("cpu", kept).allocate


def held(values):
    kept.callback(id, values)
    return values.ctypes.data


def texts(count, text):
    host = kept.enter_context(Host(checkpoint, max_threads=2))
    return host, text_args([text] * count)


def tokenize(count, text):
    (host, args), room = texts(count, text), 1024 * count
    return partial(lib.mbert_tokenize, host.engine, args, allocate(4 * room), room, allocate(8 * count + 8))


def mamba3(**sizes):
    shape = native.make(native.m3_shape, **sizes)
    return lib.m3_model_open(native.make(native.m3_model_config, shape=ctypes.addressof(shape), device=1))


def load(model):
    size = lib.m3_model_weights_size(model)
    return partial(lib.m3_model_load, model, allocate(size), size, None)


def loaded(**sizes):
    model = mamba3(**sizes)
    load(model)()
    return model


def trainer(tokens=8, **sizes):
    config = native.make(native.m3_trainer_config, model=mamba3(**sizes), max_tokens=tokens, max_threads=2)
    for name in ("parameters", "gradients", "activations"):
        size = getattr(lib, f"m3_trainer_{name}_size")(config)
        setattr(config, name, allocate(size)), setattr(config, f"{name}_size", size)
    size = lib.m3_trainer_workspace_size(config)
    handle = lib.m3_trainer_create(config, allocate(size), size)
    lib.m3_trainer_initialize(handle, None)
    return handle


def with_a_file(verb, **sizes):
    handle, path = trainer(**sizes), f"{scratch}/saved".encode()
    lib.m3_trainer_save(handle, path, 0, None)
    return partial(getattr(lib, f"m3_trainer_{verb}"), handle, path, *[0] * (verb == "save"), None)


def backward(tokens=6000):
    handle = trainer(tokens, hidden_size=64, head_size=128, state_size=256)
    features = held(np.ones((tokens, 64), np.float32))
    forward = native.make(native.m3_forward_args, sequences=1, tokens=tokens, features=features)
    lib.m3_trainer_forward(handle, forward, None)
    return partial(lib.m3_trainer_backward, handle, native.make(native.m3_backward_args, target_values=features), None)


def create(width=1 << 20):
    """Each thread gets scratch to sample a row."""
    model = loaded(hidden_size=8, head_size=16, state_size=8, logits_size=width)
    config = native.make(native.m3_engine_config, model=model, max_tokens=2, max_sequences=2, max_threads=2)
    size = lib.m3_engine_workspace_size(config)
    return partial(lib.m3_engine_create, config, allocate(size), size)


def save_state():
    model = loaded(hidden_size=8, inner_size=8192, head_size=128, state_size=256)
    info = native.get_info(native.m3_model_info, lib.m3_model_get_info, model)
    slot = held(np.zeros(info.slot_size, np.uint8))
    return partial(lib.m3_state_save, model, slot, allocate(info.saved_state_size), info.saved_state_size, None)


WIDE = {"hidden_size": 256, "vocabulary_size": 8192}
DEEP = {"hidden_size": 8, "head_size": 16, "state_size": 8, "layers": 300}
CALLS = {
    "open": lambda: partial(open_model, checkpoint),
    "tokenize-many": lambda: tokenize(3000, "a ! " * 200),
    "tokenize-long": lambda: tokenize(2, " " * 150_000 + "a!" * 50_000),
    "load": lambda: load(mamba3(**WIDE)),
    "initialize": lambda: partial(lib.m3_trainer_initialize, trainer(**WIDE), None),
    "save-wide": partial(with_a_file, "save", **WIDE),
    "save-deep": partial(with_a_file, "save", **DEEP),
    "resume-wide": partial(with_a_file, "resume", **WIDE),
    "resume-deep": partial(with_a_file, "resume", **DEEP),
    "backward": backward,
    "create": create,
    "save-state": save_state,
}


def status_with(spare):
    call = CALLS[call_name]()
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + spare, resource.RLIM_INFINITY))
    try:
        call()
    except InlayError as error:
        return error.status
    return 0


endings = []
for kib in (int(least) * 3**step for step in range(8)):
    if not (child := os.fork()):
        os._exit(status_with(kib << 10))
    endings.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    if endings[-1] == 0:
        break
print(json.dumps(endings))
