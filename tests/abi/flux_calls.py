"""The valid calls of flux_engine_, flux_pipeline_ and flux_blocks_, for valid_calls.py."""

import ctypes

import numpy as np

from inlay import _native as native

HIDDEN = MLP = 128


def engine(s, model):
    """For the loaded model of tests/flux/tiny_model.py."""
    config = s.make("flux_config", model=model, max_image_tokens=3, max_text_tokens=2)
    handle, sigmas = s.engine("flux_engine", config), np.zeros(2, np.float32)
    table = s.memory(s.call("flux_engine_modulations_size", config))
    s.call("flux_schedule", 1, 2, sigmas)
    args = s.make("flux_modulate_args", sigmas=sigmas.ctypes.data, pooled=s.memory(8 * 4), out=table)
    s.call("flux_engine_modulate", handle, args, None)
    fields = {name: s.memory(2 * 64 * 4) for name in ("latent", "reference", "text", "out", "base")}
    fields |= {"height": 2, "width": 4, "reference_height": 2, "reference_width": 2, "text_length": 2}
    fields |= {f"{kind}_residuals": (ctypes.c_void_p * 1)(s.memory(2 * HIDDEN * 4)) for kind in ("double", "single")}
    args = s.make("flux_step_args", modulations=table, steps=1, sigmas=sigmas.ctypes.data, **fields)
    s.call("flux_engine_step", handle, args, None)
    s.call("flux_engine_sample", handle, args, None)
    s.call("flux_engine_destroy", handle)


def pipeline(s, encoders, place):
    """For the folder of tests/flux/tiny_pipeline.py."""

    def opened(prefix):
        model = getattr(native.lib, f"{prefix}_open")(native.make(getattr(native, f"{prefix}_config"), **place))
        s.callback(getattr(native.lib, f"{prefix}_destroy"), model)
        return model

    fields = {**encoders, "transformer": opened("flux_model"), "vae": opened("flux_vae_model")}
    fields |= {"scheduler_path": place["path"], "load_in_turn": 1}
    handle = s.engine(
        "flux_pipeline", s.make("flux_pipeline_config", max_pixels=256, max_text_tokens=2, max_steps=1, **fields)
    )
    noise, pixels, cancel = np.zeros(64, np.float32), np.zeros(3 * 256, np.uint8), ctypes.c_int32()
    fields = {"prompt": "tide", "t5_prompt": "a", "width": 16, "height": 16, "steps": 1, "text_length": 2}
    fields |= {"noise": noise.ctypes.data, "pixels": pixels.ctypes.data, "cancel": ctypes.addressof(cancel)}
    fields |= {"progress": native.inlay_progress_callback(lambda *_: 0), "progress_user": 1}
    s.call("flux_pipeline_generate", handle, s.make("flux_generate_args", **fields), None)
    s.call("flux_pipeline_destroy", handle)


def blocks(s):
    """The weights are FP8, with room for the 16 bits that a format of 0 reads."""

    def linear(outputs, inputs):
        sizes = {"weight": 2 * outputs * inputs, "scale": 4, "bias": 2 * outputs}
        return native.flux_linear(format=1, **{name: s.memory(size) for name, size in sizes.items()})

    def stream():
        sizes = {"x": 8 * HIDDEN, "out": 8 * HIDDEN, "modulation": 24 * HIDDEN, "query_norm": 256, "key_norm": 256}
        return {"length": 2, **{name: s.memory(size) for name, size in sizes.items()}}

    handle = s.engine("flux_blocks", s.make("flux_blocks_config", device=s.kind, heads=1, mlp_size=MLP, max_tokens=4))
    shapes = {"qkv": (3 * HIDDEN, HIDDEN), "projection": (HIDDEN, HIDDEN)}
    shapes |= {"mlp_in": (MLP, HIDDEN), "mlp_out": (HIDDEN, MLP)}
    layers, positions = {name: linear(*shape) for name, shape in shapes.items()}, s.memory(4 * 128 * 4)
    streams = {name: native.flux_stream(**stream(), **layers) for name in ("text", "image")}
    s.call("flux_blocks_double", handle, s.make("flux_double_args", positions=positions, **streams), None)
    layers = {"linear1": linear(3 * HIDDEN + MLP, HIDDEN), "linear2": linear(HIDDEN, HIDDEN + MLP)}
    s.call("flux_blocks_single", handle, s.make("flux_single_args", positions=positions, **stream(), **layers), None)
    fields = {"vec": s.memory(2 * HIDDEN), "out": s.memory(24 * HIDDEN), "matrix": linear(6 * HIDDEN, HIDDEN)}
    s.call("flux_blocks_modulate", handle, s.make("flux_blocks_modulate_args", **fields), None)
    s.call("flux_blocks_destroy", handle)
