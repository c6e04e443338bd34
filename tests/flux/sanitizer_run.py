"""Runs every kernel of one path in a context of its own, without PyTorch. For compute-sanitizer: PATH"""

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
HIDDEN, MLP = 256, 640
SHAPES = {"modulation": (3 * HIDDEN, HIDDEN), "linear1": (3 * HIDDEN + MLP, HIDDEN), "linear2": (HIDDEN, HIDDEN + MLP)}


def filled(count, dtype, value):
    return Buffer(device, count, dtype, np.full(count, value, dtype)).address


with driver.own_context() as context, driver.entered(context), ExitStack() as cleanup:
    device, runtime = Device("cuda", cleanup), create_runtime(None, cleanup)
    for batch, length, attention_8bit in [(1, 7, 0), (2, 269, 0), (2, 269, 1)]:
        fields = {"heads": 2, "mlp_size": MLP, "max_tokens": batch * length, "max_batch": batch, "runtime": runtime}
        fields["attention_8bit"] = attention_8bit
        config = native.make(native.ssb_config, device=2, portable=sys.argv[1] == "portable", **fields)
        workspace = Buffer(device, lib.ssb_engine_workspace_size(config))
        engine = lib.ssb_engine_create(config, workspace.address, workspace.size)
        for fp8, rounded in [(False, False), (True, False), (False, True)]:
            out = Buffer(device, batch * length * HIDDEN, np.uint16)
            sizes = {"x": batch * length * HIDDEN, "vec": batch * HIDDEN, "query_norm": 128, "key_norm": 128}
            fields = {name: filled(size, np.uint16, 0x3F00) for name, size in sizes.items()}
            for name, (outputs, inputs) in SHAPES.items():
                fields[f"{name}_weight"] = filled(outputs * inputs * (2 - fp8), np.uint8, 0x38)
                fields[f"{name}_scale"] = filled(outputs, np.float32, 0.01)
                fields[f"{name}_bias"] = filled(outputs, np.uint16, 0x3C00)
                fields[f"{name}_format"] = 2 * fp8
            fields |= {"positions": filled(length * 128, np.float32, 0.7), "out": out.address}
            if rounded:
                rows = {"linear1": HIDDEN, "key": HIDDEN, "value": HIDDEN, "mlp": MLP}
                fields |= {f"{name}_weight": filled(count * HIDDEN, np.uint16, 0x3838) for name, count in rows.items()}
                fields["fp8_scratch"] = Buffer(device, lib.ssb_engine_fp8_scratch_size(config)).address
            lib.ssb_engine_forward(
                engine, native.make(native.ssb_forward_args, batch=batch, length=length, **fields), None
            )
            assert (out.read() < 0x7F80).all()
        lib.ssb_engine_destroy(engine)
    assert driver.current_context() == context
print("done")
