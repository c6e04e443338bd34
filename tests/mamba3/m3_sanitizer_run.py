"""Runs every kernel that one shape has, bad input included, without PyTorch. For compute-sanitizer: CASE"""

import ctypes
import sys
from contextlib import ExitStack

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import BAD_INDEX, BAD_OFFSET, Buffer

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0
TOKENS, LOGITS = 520, 52
precision, sizes = {
    "small": (
        "f16",
        {"hidden_size": 32, "inner_size": 32, "head_size": 16, "state_size": 16, "vocabulary_size": LOGITS},
    ),
    "official": ("bf16", {"hidden_size": 256, "inner_size": 64, "vocabulary_size": LOGITS}),
    "odd": (
        "f32",
        {"hidden_size": 24, "inner_size": 48, "head_size": 24, "state_size": 22, "input_size": 5, "output_norm": 1},
    ),
}[sys.argv[1]]

with ExitStack() as cleanup:
    device, runtime, rng = Device("cuda", cleanup), create_runtime(None, cleanup), np.random.default_rng(0)

    def put(values, kind=np.int32):
        return Buffer(device, np.shape(values), kind, values).address

    def zeros(count):
        return put(np.zeros(count), np.float32)

    shape = native.make(native.m3_shape, mlp_size=128, logits_size=LOGITS, **sizes)
    choices = {"device": device.kind, "precision": native.PRECISIONS[precision]}
    model = lib.m3_model_open(native.make(native.m3_model_config, shape=ctypes.addressof(shape), **choices))
    weights, slot = (
        Buffer(device, lib.m3_model_weights_size(model)),
        native.get_info(native.m3_model_info, lib.m3_model_get_info, model).slot_size // 4,
    )
    lib.m3_model_load(model, weights.address, weights.size, None)
    capacities, status = (
        {"model": model, "runtime": runtime, "max_tokens": TOKENS, "max_sequences": 5},
        Buffer(device, 1, np.uint32, [0]),
    )
    ids = put([*rng.integers(0, LOGITS, TOKENS - 1), 999])
    inputs = (
        {"token_ids": ids} if shape.vocabulary_size else {"features": put(rng.normal(size=(TOKENS, 5)), np.float32)}
    )
    inputs |= {"status": status.address}
    ragged = {"sequences": 5, "tokens": TOKENS, "offsets": put([0, 300, 300, 299, 334, 340])}

    config = native.make(native.m3_engine_config, **capacities)
    workspace = Buffer(device, lib.m3_engine_workspace_size(config))
    engine, logits = lib.m3_engine_create(config, workspace.address, workspace.size), zeros(TOKENS * LOGITS)
    pool = {"states": zeros(3 * slot), "slots": put([2, 9, 0, -1, 1]), "slot_count": 3}
    for call, batch in [
        (lib.m3_prefill, ragged),
        (lib.m3_burn_in, {"sequences": 5, "tokens": 10}),
        (lib.m3_step, {"sequences": 5, "tokens": 5}),
    ]:
        call(engine, native.make(native.m3_args, logits=logits, **inputs, **pool, **batch), None)
    draw = {"logits": logits, "token_ids": zeros(1), "seeds": zeros(2), "temperature": 1, "top_k": 9, "top_p": 0.9}
    lib.m3_sample(engine, native.make(native.m3_sample_args, sequences=1, **draw), None)
    lib.m3_state_reset(engine, native.make(native.m3_state_args, count=5, **pool), None)

    config = native.make(native.m3_trainer_config, **capacities)
    for name in ("parameters", "gradients", "activations"):
        size = getattr(lib, f"m3_trainer_{name}_size")(config)
        setattr(config, name, Buffer(device, size).address), setattr(config, f"{name}_size", size)
    workspace = Buffer(device, lib.m3_trainer_workspace_size(config))
    trainer = lib.m3_trainer_create(config, workspace.address, workspace.size)
    lib.m3_trainer_initialize(trainer, None)
    for batch in (
        {"sequences": 5, "tokens": 15},
        ragged | {"offsets": put([0, 131, 131, 130, 136, 137]), "tokens": 170},
    ):
        states = {"initial_states": zeros(5 * slot), "final_states": zeros(5 * slot)}
        gradients = {"initial_state_gradients": zeros(5 * slot), "final_state_gradients": zeros(5 * slot)}
        lib.m3_trainer_forward(trainer, native.make(native.m3_forward_args, **inputs, **states, **batch), None)
        lib.m3_trainer_backward(trainer, native.make(native.m3_backward_args, target_ids=ids, **gradients), None)
        lib.m3_trainer_update(trainer, native.make(native.m3_update_args), None)
    assert status.read()[0] == BAD_INDEX | BAD_OFFSET
    lib.m3_trainer_destroy(trainer), lib.m3_engine_destroy(engine), lib.m3_model_destroy(model)
print("done")
