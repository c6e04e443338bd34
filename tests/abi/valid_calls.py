"""One valid call of every export, each handed to a Sweep. Optional pointers are set, so that NULL is a change.

Usage: valid_calls.py DEVICE present|absent CLASSIFIER_FOLDER SCRATCH_FOLDER
"""

import ctypes
import json
import sys
from pathlib import Path

import numpy as np

from inlay import _native as native
from inlay._device import create_runtime
from inlay._native import lib
from tests.abi import flux_calls
from tests.abi.header import EXPORTS
from tests.abi.sweep import Sweep
from tests.client import text_args
from tests.flux import tiny_model, tiny_pipeline, tiny_vae
from tests.flux.opened import host_floats
from tests.lm import fixed_model
from tests.lm.slot_calls import SAMPLING, samplings
from tests.packs import Pack
from tests.watch import finish

# A batch of two sequences, in pools of four slots.
SEQUENCES, SLOTS = 2, 4
CAPACITY = {"max_tokens": 16, "max_sequences": 4}


def platform(s):
    for name in native.QUERIES:
        s.call(name)
    s.call("inlay_gpu_count", may_fail=not s.on_gpu)
    info = native.inlay_gpu_info()
    s.call("inlay_gpu_get_info", 0, info, ctypes.sizeof(info), may_fail=not s.on_gpu)

    log = native.inlay_log_callback(lambda *_: None)
    loop = native.inlay_parallel_for(lambda _, count, task, data: [task(data, index) for index in range(count)])
    threads = {"parallel_for": loop, "parallel_for_user": 1, "parallel_for_threads": 2}
    config = s.make("inlay_runtime_config", cache_dir="cache", library_path="libraries", log=log, log_user=1, **threads)
    runtime, report = s.create("inlay_runtime_create", config), np.zeros(4096, np.uint8)
    packed = s.make("inlay_runtime_config", **Pack().fields, file_user=1, concurrent_reads=1, shipped_kernels="kernels")
    lib.inlay_runtime_destroy(s.create("inlay_runtime_create", packed))
    s.call("inlay_diagnose", runtime, report, report.size)
    s.call("inlay_retire", runtime)
    s.call("inlay_runtime_destroy", runtime)

    device = s.create("inlay_device_create", s.make("inlay_device_config", device=s.kind))
    s.call("inlay_device_context", device)
    memory, stream = s.call("inlay_alloc", device, 64), ctypes.c_void_p()
    s.call("inlay_stream_create", device, stream)
    values = np.zeros(64, np.uint8)
    s.call("inlay_copy_to_device", device, memory, values, 64, stream.value)
    s.call("inlay_copy_to_host", device, values, memory, 64, stream.value)
    s.call("inlay_stream_wait", device, stream.value)
    s.call("inlay_stream_destroy", device, stream.value)
    s.call("inlay_free", device, memory)
    s.call("inlay_device_destroy", device)


def loaded_model(s, prefix, config):
    """A model takes its weights once, so each variation that succeeds uses one up."""
    cancel = ctypes.c_int32()
    config.progress, config.progress_user = native.inlay_progress_callback(lambda *_: 0), 1
    config.cancel, config.runtime = ctypes.addressof(cancel), create_runtime(None, s)
    models = [s.create(f"{prefix}_model_open", config)]

    def another():
        getattr(lib, f"{prefix}_model_destroy")(models.pop())
        models.append(getattr(lib, f"{prefix}_model_open")(config))
        return models[0]

    size = s.call(f"{prefix}_model_weights_size", models[0])
    s.call(f"{prefix}_model_load", models[0], s.memory(size), size, None, renew=another)
    return models[0]


def modernbert(s, folder):
    model = loaded_model(s, "mbert", s.make("mbert_model_config", folder=folder, device=s.kind))
    info = s.fill("mbert_model_get_info", model, struct="mbert_model_info")
    s.call("mbert_model_label", model, 1)
    engine = s.engine("mbert", s.make("mbert_config", model=model, **CAPACITY))

    options = {"pooling": native.POOLINGS["max"], "normalize": 1, "dimension": 8}
    args = s.make(
        "mbert_forward_args",
        token_ids=s.values(range(5)),
        offsets=s.values([0, 2, 5], np.int64),
        tokens=5,
        sequences=2,
        token_embeddings=s.memory(5 * info.hidden_size * 4),
        pooled=s.memory(2 * info.dimension * 4),
        logits=s.memory(2 * info.labels * 4),
        status=s.values([0]),
        prompt_tokens=1,
        **options,
    )
    s.call("mbert_forward", engine, args, None)

    pairs, room = text_args(["a tide", "b"], ["the moon", "c"]), 2 * info.dimension
    results, ids, offsets, spans = (np.zeros(2 * room, kind) for kind in (np.float32, np.int32, np.int64, np.int64))
    cancel, cut_count = ctypes.c_int32(), ctypes.c_int64()
    args = s.make(
        "mbert_text_args",
        texts=pairs.texts,
        lengths=(ctypes.c_uint64 * 2)(6, 1),
        second_texts=pairs.second_texts,
        second_lengths=(ctypes.c_uint64 * 2)(8, 1),
        count=2,
        prompt="q: ",
        max_length=12,
        progress=native.inlay_progress_callback(lambda *_: 0),
        progress_user=1,
        cancel=ctypes.addressof(cancel),
        cut_count=ctypes.addressof(cut_count),
        token_spans=spans.ctypes.data,
        **options,
    )
    s.call("mbert_embed", engine, args, results, room, None)
    s.call("mbert_score", engine, args, results, room, None)
    s.call("mbert_tokenize", engine, args, ids, room, offsets)
    s.call("mbert_destroy", engine)
    s.call("mbert_model_destroy", model)


def flux(s):
    """The weights are FP8, with room for the 16 bits that a format of 0 reads."""
    hidden, mlp, tokens = 128, 128, 6
    config = s.make("ssb_config", device=s.kind, heads=1, mlp_size=mlp, max_tokens=8, max_batch=2)
    engine, fields = s.engine("ssb_engine", config), {}
    shapes = {"modulation": (3 * hidden, hidden), "linear1": (3 * hidden + mlp, hidden), "linear2": (hidden, 256)}
    for name, (outputs, inputs) in shapes.items():
        sizes = {f"{name}_weight": outputs * inputs * 2, f"{name}_scale": 4, f"{name}_bias": outputs * 2}
        fields |= buffers(s, **sizes) | {f"{name}_format": native.WEIGHT_FORMATS["fp8"]}
    rows = tokens * hidden * 2
    fields |= buffers(s, x=rows, out=rows, vec=2 * hidden * 2, positions=3 * 128 * 4, query_norm=256, key_norm=256)
    fields |= buffers(s, key_weight=2 * hidden * hidden, value_weight=2 * hidden * hidden, mlp_weight=2 * mlp * hidden)
    fields |= buffers(s, fp8_scratch=s.call("ssb_engine_fp8_scratch_size", config))
    s.call("ssb_engine_forward", engine, s.make("ssb_forward_args", batch=2, length=3, **fields), None)
    s.call("ssb_engine_destroy", engine)


def flux_model(s, scratch):
    path, lora = tiny_model.save(Path(scratch) / "flux"), tiny_model.save_lora(Path(scratch) / "lora")
    loras = {"lora_paths": (ctypes.c_char_p * 1)(bytes(lora)), "lora_strengths": host_floats([0.5])}
    model = loaded_model(s, "flux", s.make("flux_model_config", path=str(path), device=s.kind, lora_count=1, **loras))
    s.fill("flux_model_get_info", model, struct="flux_model_info")
    flux_calls.engine(s, model)
    s.call("flux_model_destroy", model)
    header = json.dumps({name: {"dtype": "F16", "shape": shape} for name, shape in tiny_model.shapes().items()})
    s.call("flux_find_single_block", header.encode(), 0, np.zeros(8192, np.uint8))


def flux_vae(s, scratch):
    path = tiny_vae.save(Path(scratch) / "ae.safetensors", widths=[32])
    model = loaded_model(s, "flux_vae", s.make("flux_vae_model_config", path=str(path), device=s.kind))
    s.fill("flux_vae_model_get_info", model, struct="flux_vae_model_info")
    engine, cancel = s.engine("flux_vae", s.make("flux_vae_config", model=model, max_latent_pixels=6)), ctypes.c_int32()
    given = buffers(s, latent=6 * 16 * 4, pixels=6 * 3, values=6 * 3 * 4, status=4)
    args = s.make("flux_vae_args", height=2, width=3, cancel=ctypes.addressof(cancel), **given)
    s.call("flux_vae_forward", engine, args, None)
    s.call("flux_vae_destroy", engine)
    s.call("flux_vae_model_destroy", model)


def flux_images(s, scratch):
    folder = str(tiny_pipeline.save(Path(scratch) / "pipeline"))
    place, encoders = {"path": folder, "device": s.kind}, {}
    for name, kind in native.TEXT_ENCODERS.items():
        config = s.make("flux_text_model_config", encoder=kind, tokenizer_path=folder, **place)
        model = encoders[name] = loaded_model(s, "flux_text", config)
        s.fill("flux_text_model_get_info", model, struct="flux_text_model_info")
        s.call("flux_text_tokenize", model, b"tide", np.zeros(4, np.int32), 4)
        engine = s.engine("flux_text", s.make("flux_text_config", model=model, max_tokens=4))
        given = buffers(s, hidden_states=2 * 64 * 4, status=4, **{"pooled": 64 * 4} if name == "clip" else {})
        args = s.make("flux_text_args", tokens=2, token_ids=s.values([1, 2]), **given)
        s.call("flux_text_forward", engine, args, None)
        s.call("flux_text_destroy", engine)
    flux_calls.pipeline(s, encoders, place)
    for model in encoders.values():
        s.call("flux_text_model_destroy", model)


def flux_dll(s):
    """These run only on CUDA. Without it there is no engine, and no need for the 270 MB of weights."""
    tokens, hidden, mlp = 4, 3072, 12288
    size = s.call("ssb_workspace_size", 1, tokens)
    s.call("ssb_precompile", None, 1, tokens, 80, may_fail=not s.on_gpu)
    other = s.create("ssb_create_with_runtime", None, 1, tokens, s.memory(size), size, may_fail=not s.on_gpu)
    lib.ssb_destroy(other)
    engine = s.create("ssb_create", 1, tokens, s.memory(size), size, may_fail=not s.on_gpu)
    halves = {
        **dict.fromkeys(["d_x", "d_q", "d_k", "d_v", "d_attn", "d_out"], tokens * hidden),
        **dict.fromkeys(["d_vec", "d_gate", "l2b"], hidden),
        **dict.fromkeys(["mod_w_scale", "l1w_scale", "l2w_scale"], 2),
        **{"d_pe": tokens * 128, "d_mlp": tokens * mlp, "qns": 128, "kns": 128},
        **{"mod_b": 3 * hidden, "mod_w": 3 * hidden * hidden, "l2w": hidden * (hidden + mlp)},
        **{"l1b": 3 * hidden + mlp, "l1w": (3 * hidden + mlp) * hidden},
    }
    given = buffers(s, **{name: 2 * count if engine else 16 for name, count in halves.items()})
    for name, mask in [("ssb_prepare", 7), ("ssb_finish", 0), ("ssb_forward", 7)]:
        arguments = given | {"engine": engine, "fp8_mask": mask, "stream_handle": None}
        s.call(name, *(arguments[parameter] for parameter in EXPORTS[name]), may_fail=not engine)
    s.call("ssb_destroy", engine)


def buffers(s, **sizes):
    return {name: s.memory(size) for name, size in sizes.items()}


def batch(s, length):
    """Sequences of one token have no offsets, as a step requires."""
    return {
        "sequences": SEQUENCES,
        "tokens": SEQUENCES * length,
        "offsets": s.values([0, length, 2 * length]) if length > 1 else None,
        "has_state": s.values([1, 0], np.uint8),
        "status": s.values([0]),
    }


def slots(s):
    return {"slots": s.values([1, 0]), "destination_slots": s.values([2, 3]), "slot_count": SLOTS}


def gated_delta_net(s):
    heads, keys, values, channels, state = 2, 32, 64, 128, 2 * 32 * 32 * 4
    shape = {"key_heads": 1, "value_heads": heads, "key_size": 32, "value_size": 32, "max_window": 2}
    config = s.make("gdn_verify_config", device=s.kind, **shape, **CAPACITY)
    engine, records = s.engine("gdn_verify", config), s.call("gdn_verify_records_size", config)
    pools = buffers(s, states=SLOTS * state, conv_states=SLOTS * 3 * channels * 2)
    weights = buffers(s, conv_weight=channels * 4 * 2, a_log=heads * 4, dt_bias=heads * 4, norm_weight=32 * 2)
    snapshots = {
        "state_snapshots": (ctypes.c_void_p * 16)(s.memory(SLOTS * state)),
        "conv_snapshots": (ctypes.c_void_p * 16)(s.memory(SLOTS * 3 * channels * 2)),
        "snapshot_slots": s.values(range(4)),
        "snapshot_slot_count": SLOTS,
    }
    common = pools | weights | snapshots | slots(s) | {"records": s.memory(SLOTS * records, 0)}
    for verb, length in [
        ("prefill", 3),
        ("decode", 1),
        ("verify", 2),
        ("commit", 2),
        ("flush", 2),
        ("state_copy", 2),
        ("state_reset", 2),
    ]:
        row = 2 * SEQUENCES * length
        rows = buffers(s, qkv=row * channels, z=row * values, a=row * heads, b=row * heads, out=row * values)
        given = batch(s, length) | ({"has_state": None} if verb == "verify" else {})
        given |= {"destination_slots": None} if verb == "state_reset" else {}
        s.call(f"gdn_{verb}", engine, s.make("gdn_args", accepted=s.values([1, 1]), **common | rows | given), None)

    rows = buffers(s, q=12 * keys, k=12 * keys, v=12 * values, out=12 * values)
    gates = {"g": s.memory(24 * heads, 0), "beta": s.memory(24 * heads), "normalize": 1}
    args = s.make("gdn_delta_rule_args", states=pools["states"], **rows, **gates, **batch(s, 3), **slots(s))
    s.call("gdn_delta_rule", engine, args, None)

    rows = buffers(s, new_input=4 * channels, output=8 * channels, weight=8 * channels)
    rows |= buffers(s, conv_state=16 * channels, conv_state_inter=32 * channels)
    s.call("gdn_verify_fused_conv_kn", engine, s.make("gdn_verify_fused_conv_kn_args", num_tokens=2, **rows), None)

    rows = buffers(s, query=8 * keys, key=8 * keys, value=8 * values, gate=8 * heads, beta=8 * heads)
    rows |= buffers(s, h_state=2 * state, h_inter=2 * state, z_gate=4 * values, output=4 * values, norm_weight=64)
    s.call("gdn_decode_norm_snap", engine, s.make("gdn_decode_norm_snap_args", batch_size=2, **rows), None)
    s.call("gdn_verify_destroy", engine)


def mamba2(s):
    heads, width, keys, channels = 2, 32, 16, 64
    shape = {"heads": heads, "head_size": 16, "state_size": 16, "write_interval": 4}
    config = s.make("ssd_config", device=s.kind, **shape, **CAPACITY)
    engine, records = s.engine("ssd", config), s.call("ssd_records_size", config)
    common = buffers(s, states=SLOTS * width * keys * 4, conv_states=SLOTS * 3 * channels * 2) | slots(s)
    common |= buffers(s, a=4 * heads, dt_bias=4 * heads, d=4 * heads, norm_weight=2 * width)
    common |= buffers(s, conv_weight=8 * channels, conv_bias=2 * channels)
    common["records"] = s.memory(SLOTS * records, 0)
    for name in ["ssd_prefill", "ssd_decode", "ssd_flush", "ssd_state_copy", "ssd_state_reset"]:
        length = 3 if name == "ssd_prefill" else 1
        row = 2 * SEQUENCES * length
        rows = buffers(s, x=row * width, z=row * width, out=row * width, b=row * keys, c=row * keys, dt=row * heads)
        rows |= {"destination_slots": None} if name == "ssd_state_reset" else {}
        s.call(name, engine, s.make("ssd_args", **common | rows | batch(s, length)), None)
    s.call("ssd_destroy", engine)


HIDDEN, VOCABULARY = 16, 24
MIXER = {"hidden_size": HIDDEN, "inner_size": 32, "head_size": 16, "state_size": 16, "output_norm": 1}
F32 = native.PRECISIONS["f32"]


def mamba3(s, scratch):
    shape = s.make("m3_shape", mlp_size=16, vocabulary_size=VOCABULARY, logits_size=VOCABULARY, **MIXER)
    model = loaded_model(s, "m3", s.make("m3_model_config", shape=shape, device=s.kind))
    info = s.fill("m3_model_get_info", model, struct="m3_model_info")
    s.fill("m3_model_get_shape", model, struct="m3_shape")
    s.fill("m3_model_get_tensor", model, 1, struct="m3_tensor_info")
    mamba3_engine(s, model, info)
    mamba3_trainer(s, model, info, f"{scratch}/trained.safetensors".encode())
    s.call("m3_model_destroy", model)


def mamba3_engine(s, model, info):
    engine = s.engine("m3_engine", s.make("m3_engine_config", model=model, **CAPACITY))
    pool = {"states": s.memory(SLOTS * info.slot_size), **slots(s)}
    for name, length in [("m3_prefill", 3), ("m3_burn_in", 3), ("m3_step", 1)]:
        tokens = SEQUENCES * length
        rows = buffers(s, hidden=4 * tokens * HIDDEN, logits=4 * tokens * VOCABULARY)
        args = s.make("m3_args", token_ids=s.values(range(tokens)), **pool, **rows, **batch(s, length))
        s.call(name, engine, args, None)

    given = {"count": SEQUENCES, "status": s.values([0])}
    other = s.memory(SLOTS * info.slot_size)
    s.call("m3_state_copy", engine, s.make("m3_state_args", destination_states=other, **pool, **given), None)
    s.call("m3_state_reset", engine, s.make("m3_state_args", **pool | {"destination_slots": None}, **given), None)
    drawn = buffers(s, logits=8 * VOCABULARY, seeds=16, token_ids=8, status=4)
    args = s.make("m3_sample_args", sequences=SEQUENCES, temperature=0.7, top_p=0.9, top_k=5, **drawn)
    s.call("m3_sample", engine, args, None)

    saved = np.zeros(info.saved_state_size, np.uint8)
    s.call("m3_state_save", model, other, saved, saved.size, None)
    for name in ("m3_state_load", "m3_state_load_any_weights"):
        s.call(name, model, pool["states"], saved, saved.size, None)
    s.call("m3_engine_destroy", engine)


def mamba3_trainer(s, model, info, path):
    config = s.make("m3_trainer_config", model=model, **CAPACITY)
    for name in ("parameters", "gradients", "activations"):
        size = s.call(f"m3_trainer_{name}_size", config)
        setattr(config, name, s.memory(size))
        setattr(config, f"{name}_size", size)
    trainer, states = s.engine("m3_trainer", config), SEQUENCES * info.slot_size
    s.call("m3_trainer_initialize", trainer, None)
    rows = buffers(s, initial_states=states, final_states=states, outputs=4 * 6 * VOCABULARY)
    args = s.make("m3_forward_args", token_ids=s.values(range(6)), **rows, **batch(s, 3))
    s.call("m3_trainer_forward", trainer, args, None)
    rows = buffers(s, loss=4, status=4, final_state_gradients=states, initial_state_gradients=states)
    s.call("m3_trainer_backward", trainer, s.make("m3_backward_args", target_ids=s.values(range(6)), **rows), None)
    s.call("m3_trainer_update", trainer, s.make("m3_update_args", **buffers(s, learning_rate=4, status=4)), None)
    s.fill("m3_trainer_get_report", trainer, struct="m3_trainer_report", after=[None])
    s.call("m3_trainer_set_learning_rate", trainer, 0.5, None)
    s.call("m3_trainer_copy_weights", trainer, model, None, None)
    s.call("m3_trainer_save", trainer, path, 0, None)
    s.call("m3_trainer_resume", trainer, path, None)
    s.call("m3_trainer_destroy", trainer)


def mamba3_mixer(s):
    shape = s.make("m3_shape", **MIXER)
    config = s.make("m3_mixer_config", shape=shape, device=s.kind, precision=F32, backward=1, **CAPACITY)
    mixer, slot = s.engine("m3_mixer", config), s.call("m3_mixer_slot_size", config)
    size = s.call("m3_mixer_activations_size", config, 6)

    def parameters():
        inner, heads, keys, angles = 32, 2, 16, 4
        counts = {"in_proj": (2 * inner + 2 * keys + 3 * heads + angles) * HIDDEN, "out_proj": HIDDEN * inner}
        counts |= {"dt_bias": heads, "d": heads, "b_norm": keys, "c_norm": keys, "norm": inner}
        counts |= {"b_bias": heads * keys, "c_bias": heads * keys}
        return s.make("m3_mixer_weights", **{name: s.memory(4 * count) for name, count in counts.items()})

    common = {"weights": parameters(), **buffers(s, initial_states=SLOTS * slot, final_states=SLOTS * slot), **slots(s)}
    kept, row = {"activations": s.memory(size), "activations_size": size}, 4 * SEQUENCES * HIDDEN
    gradients = buffers(s, output_gradient=3 * row, input_gradient=3 * row) | {"weight_gradients": parameters()}
    gradients |= buffers(s, final_state_gradients=SEQUENCES * slot, initial_state_gradients=SEQUENCES * slot)
    for verb, length, more in [("step", 1, {}), ("burn_in", 3, {}), ("prefill", 3, kept), ("backward", 3, gradients)]:
        given = buffers(s, input=length * row, output=length * row) | batch(s, length) | more
        given |= kept if verb == "backward" else {}
        s.call(f"m3_mixer_{verb}", mixer, s.make("m3_mixer_args", **common, **given), None)
    s.call("m3_mixer_destroy", mixer)


def language_model(s, scratch):
    folder = str(fixed_model.save(Path(scratch) / "language"))
    model = loaded_model(s, "lm", s.make("lm_model_config", folder=folder, device=s.kind, load_tokenizer=0))
    info = s.fill("lm_model_get_info", model, struct="lm_model_info")
    config = s.make("lm_config", model=model, max_context=64, max_window=4, **CAPACITY)
    engine, slot = s.engine("lm", config), s.call("lm_slot_size", config)
    # The first slot starts with a token, for the stand-in driver, whose prefill adds none.
    pool, row = s.values([1, *[0] * (SLOTS * slot // 4 - 1)]), 4 * SEQUENCES * info.vocabulary_size
    named = {"slots": pool, "slot_count": SLOTS, "slot_ids": s.values([1, 0]), "sequences": SEQUENCES}
    named["status"] = s.values([0])
    for name, length in [("lm_prefill", 3), ("lm_decode", 1)]:
        tokens = SEQUENCES * length
        rows = buffers(s, logits=row, token_logits=length * row, hidden_states=4 * tokens * info.hidden_size)
        rows |= {"offsets": s.values([0, 3, 6]), "tokens": tokens} if name == "lm_prefill" else {}
        s.call(name, engine, s.make("lm_forward_args", token_ids=s.values(range(tokens)), **named, **rows), None)

    sampling = s.values(samplings([{}, {"temperature": 0.7, "top_k": 5, "repetition_penalty": 1.1}]), SAMPLING)
    drawn = buffers(s, logits=row, allowed=16, token_ids=8)
    s.call("lm_sample", engine, s.make("lm_sample_args", sampling=sampling, **named, **drawn), None)

    windows = {"window": 2, "token_ids": s.values([1, 2]), "drafts": s.values([3, -1]), "sampling": sampling}
    windows |= {"max_lengths": s.values([60, 60]), "end_ids": s.values([4, -1]), "end_count": 1}
    windows |= buffers(s, allowed=32, emitted=16, counts=8, token_logits=2 * row, hidden_states=16 * info.hidden_size)
    drafting = {name: windows[name] for name in ("window", "token_ids", "drafts")}
    s.call("lm_draft", engine, s.make("lm_draft_args", **named, **drafting), None)
    s.call("lm_verify", engine, s.make("lm_verify_args", **named, **windows), None)

    ids, saved = np.zeros(64, np.int32), np.zeros(s.call("lm_slot_saved_size", engine, 64), np.uint8)
    s.call("lm_slot_tokens", engine, pool, ids, ids.size, None)
    size = s.call("lm_slot_save", engine, pool, saved, saved.size, None)
    s.call("lm_slot_load", engine, pool + 2 * slot, saved, size, None)
    s.call("lm_copy", engine, s.make("lm_slots_args", source_ids=s.values([2, 3]), **named), None)
    s.call("lm_reset", engine, s.make("lm_slots_args", **named), None)
    s.call("lm_destroy", engine)
    s.call("lm_model_destroy", model)


def conversations(s, folder):
    config = s.make("lm_model_config", folder=str(Path(folder) / "talker"), device=s.kind)
    model, ids, text = loaded_model(s, "lm", config), np.ones(64, np.int32), np.zeros(64, np.uint8)
    messages = (native.lm_message * 1)((b"user", b"Why?"))
    asked = s.make("lm_prompt", messages=ctypes.addressof(messages), message_count=1, variables="{}")
    s.call("lm_tokenize", model, s.make("lm_prompt", text="a tide", text_bytes=6, parse_control_tokens=1), ids, 64)
    s.call("lm_tokenize", model, s.make("lm_prompt", token_ids=ids.ctypes.data, token_count=2), ids, 64)
    s.call("lm_detokenize", model, ids, 2, 1, text, 64)
    s.call("lm_model_end_tokens", model, ids, 64)
    s.call("lm_model_get_sampling", model, native.lm_sampling())

    config = s.make("lm_config", model=model, max_context=64, max_window=2, **CAPACITY)
    size, allowed = s.call("lm_chat_memory_size", config), np.full(16, -1, np.int32)
    # The stand-in driver runs no kernel, so what the memory holds must pass for a drawn token.
    chat = s.create("lm_chat_create", config, s.memory(size, 0), size)
    turn = {"max_new_tokens": 2, "seed": 1, "temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "drafts": 1}
    turn |= {"repetition_penalty": 1.1, "presence_penalty": 1, "ignore_end_tokens": 1, "allowed": allowed.ctypes.data}
    turn = s.make("lm_turn", stop=(ctypes.c_char_p * 1)(b"never"), stop_count=1, **turn)
    s.call("lm_chat_begin", chat, 1, asked, turn, undo=lambda _: [lib.lm_chat_cancel(chat, one) for one in (0, 1)])
    s.call("lm_chat_step", chat, 4, None)
    s.fill("lm_chat_poll", chat, 1, struct="lm_reply")
    s.fill("lm_chat_wait", chat, 1, struct="lm_reply", after=[None])
    s.call("lm_chat_cancel", chat, 1)
    saved = np.zeros(size, np.uint8)
    s.call("lm_chat_load", chat, 2, saved, s.call("lm_chat_save", chat, 1, saved, saved.size, None), None)
    s.call("lm_chat_destroy", chat)
    s.call("lm_model_destroy", model)


def main(device, presence, folder, scratch):
    plain = [platform, flux, flux_calls.blocks, flux_dll, gated_delta_net, mamba2, mamba3_mixer]
    with Sweep(device, presence == "present") as s:
        with_files = [(modernbert, folder), (mamba3, scratch), (language_model, scratch), (conversations, folder)]
        for family, *paths in [
            *zip(plain),
            *with_files,
            (flux_model, scratch),
            (flux_vae, scratch),
            (flux_images, scratch),
        ]:
            family(s, *paths)
            s.free_memory()
    finish(outcomes=s.outcomes, counts=s.counts, faults=s.faults)


if __name__ == "__main__":
    main(*sys.argv[1:])
