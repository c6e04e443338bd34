"""Runs a small model's step in a context of its own, without PyTorch. For compute-sanitizer: PATH FOLDER"""

import ctypes
import sys
from contextlib import ExitStack

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import Buffer
from tests.cuda import driver

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0
TEXT, HEIGHT, WIDTH, REFERENCE = 21, 14, 22, 6
TOKENS = HEIGHT * WIDTH // 4


def filled(count, dtype=np.float32, value=0.5):
    return Buffer(device, count, dtype, np.full(count, value, dtype)).address


with driver.own_context() as context, driver.entered(context), ExitStack() as cleanup:
    device, runtime = Device("cuda", cleanup), create_runtime(None, cleanup)
    for precision in ("bf16", "fp8"):
        fields = {"path": sys.argv[2], "device": 2, "precision": native.PRECISIONS[precision]}
        model = lib.flux_model_open(native.make(native.flux_model_config, **fields))
        info = native.get_info(native.flux_model_info, lib.flux_model_get_info, model)
        weights = Buffer(device, lib.flux_model_weights_size(model))
        lib.flux_model_load(model, weights.address, weights.size, None)
        fields = {"max_text_tokens": TEXT, "max_image_tokens": TOKENS + REFERENCE**2 // 4, "runtime": runtime}
        fields |= {"portable": sys.argv[1] == "portable", "attention_8bit": precision == "fp8"}
        config = native.make(native.flux_config, model=model, **fields)
        workspace = Buffer(device, lib.flux_engine_workspace_size(config))
        engine = lib.flux_engine_create(config, workspace.address, workspace.size)

        table, sigmas = Buffer(device, lib.flux_engine_modulations_size(config)).address, np.float32([1, 0])
        fields = {"sigmas": sigmas.ctypes.data, "pooled": filled(info.pooled_size), "out": table}
        lib.flux_engine_modulate(engine, native.make(native.flux_modulate_args, **fields), None)
        out, residual = Buffer(device, 64 * TOKENS, np.float32), filled(TOKENS * info.hidden_size, np.uint16, 0x3F00)
        fields = {"latent": filled(64 * TOKENS), "height": HEIGHT, "width": WIDTH, "out": out.address}
        fields |= {"reference": filled(16 * REFERENCE**2), "reference_height": REFERENCE, "reference_width": REFERENCE}
        fields |= {"text": filled(TEXT * info.text_size), "text_length": TEXT, "modulations": table}
        fields |= {"double_residuals": (ctypes.c_void_p * info.double_blocks)(residual)}
        args = native.make(native.flux_step_args, steps=1, sigmas=sigmas.ctypes.data, **fields)
        lib.flux_engine_sample(engine, args, None)
        assert np.isfinite(out.read()).all()
        lib.flux_engine_destroy(engine)
        lib.flux_model_destroy(model)
    assert driver.current_context() == context
print("done")
