"""include/inlay.h in ctypes: constants, structs and signatures."""

import ctypes
from ctypes import (
    POINTER,
    c_char,
    c_char_p,
    c_double,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

DEVICES = {"cpu": 1, "cuda": 2}
PRECISIONS = {"f32": 1, "f16": 2, "bf16": 3, "tf32": 4, "int8": 5, "fp8": 6}
POOLINGS = {"cls": 1, "mean": 2, "max": 3, "mean_sqrt_len_tokens": 4, "weightedmean": 5, "lasttoken": 6}
WEIGHT_FORMATS = {"half": 0, "fp8": 1, "fp8_per_row": 2}
ACTIVATIONS = {"heavy_tail": 1, "softplus": 2}
NO_DECAY = {"nothing": 0, "dt_bias_and_d": 1, "all_vectors": 2}
MISSING = {"driver": 1, "gpu": 2, "nvrtc": 4, "cublaslt": 8, "cache": 16}
SETTINGS = {
    "learning_rate": 1,
    "beta1": 2,
    "beta2": 4,
    "epsilon": 8,
    "weight_decay": 16,
    "max_gradient_norm": 32,
    "growth_interval": 64,
    "no_decay": 128,
}
FAULT_BAD_INDEX = 1
FAULT_BAD_OFFSET = 2
LOG_WARNING = 1
ALIGNMENT = 256

LogCallback = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)
ProgressCallback = ctypes.CFUNCTYPE(c_int32, c_void_p, c_int64, c_int64)


def _fields(**fields: Any) -> list[tuple[str, Any]]:
    return [("struct_size", c_uint64), *fields.items()]


def _all(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


class inlay_runtime_config(ctypes.Structure):
    _fields_ = _fields(cache_dir=c_char_p, library_path=c_char_p, log=LogCallback, log_user=c_void_p)


class inlay_gpu_info(ctypes.Structure):
    _fields_ = _fields(
        name=c_char * 256,
        memory_bytes=c_uint64,
        shared_bytes=c_uint64,
        compute_capability=c_int32,
        driver_version=c_int32,
    )


class inlay_device_config(ctypes.Structure):
    _fields_ = _fields(device=c_int32, device_index=c_int32, context=c_void_p, ignore_current_context=c_int64)


class mbert_model_config(ctypes.Structure):
    _fields_ = _fields(
        folder=c_char_p,
        device=c_int32,
        device_index=c_int32,
        context=c_void_p,
        precision=c_int32,
        load_tokenizer=c_int32,
    )


class mbert_model_info(ctypes.Structure):
    _fields_ = _fields(
        hidden_size=c_int32,
        dimension=c_int32,
        vocabulary_size=c_int32,
        max_positions=c_int32,
        max_length=c_int32,
        pooling=c_int32,
        normalize=c_int32,
        precision=c_int32,
        **_all(c_int32, "max_dimension include_prompt labels classifies_tokens"),
    )


class mbert_config(ctypes.Structure):
    _fields_ = _fields(
        model=c_void_p,
        runtime=c_void_p,
        max_tokens=c_int64,
        max_sequences=c_int64,
        max_shared_bytes=c_int64,
        max_threads=c_int32,
        portable=c_int32,
    )


class mbert_forward_args(ctypes.Structure):
    _fields_ = _fields(
        token_ids=c_void_p,
        offsets=c_void_p,
        tokens=c_int64,
        sequences=c_int64,
        token_embeddings=c_void_p,
        pooled=c_void_p,
        status=c_void_p,
        pooling=c_int32,
        normalize=c_int32,
        logits=c_void_p,
        dimension=c_int32,
        prompt_tokens=c_int32,
    )


class mbert_text_args(ctypes.Structure):
    _fields_ = _fields(
        texts=POINTER(c_char_p),
        lengths=POINTER(c_uint64),
        count=c_int64,
        prompt=c_char_p,
        prompt_name=c_char_p,
        max_length=c_int64,
        pooling=c_int32,
        normalize=c_int32,
        progress=ProgressCallback,
        progress_user=c_void_p,
        second_texts=POINTER(c_char_p),
        second_lengths=POINTER(c_uint64),
        token_spans=c_void_p,
        dimension=c_int32,
        raw_logits=c_int32,
    )


class ssb_config(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int32, "device device_index"),
        **_all(c_void_p, "context runtime"),
        **_all(c_int64, "max_tokens max_batch max_shared_bytes"),
        **_all(c_int32, "max_threads portable precision widen_fp8 heads mlp_size"),
        attention_8bit=c_int64,
    )


class ssb_forward_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "batch length"),
        **_all(c_void_p, "x vec positions out modulation_weight modulation_scale modulation_bias"),
        **_all(c_void_p, "linear1_weight linear1_scale linear1_bias linear2_weight linear2_scale linear2_bias"),
        **_all(c_void_p, "query_norm key_norm"),
        **_all(c_int32, "modulation_format linear1_format linear2_format positions_per_item"),
        **_all(c_void_p, "key_weight value_weight mlp_weight fp8_scratch"),
    )


def _strided(names: str, *strides: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name in names.split():
        fields |= {name: c_void_p} | {f"{name}_{stride}": c_int64 for stride in strides}
    return fields


_RECURRENT_CONFIG: dict[str, Any] = dict(
    device=c_int32,
    device_index=c_int32,
    context=c_void_p,
    runtime=c_void_p,
    **_all(c_int64, "max_tokens max_sequences max_shared_bytes"),
    **_all(c_int32, "max_threads portable precision state_precision conv_width"),
    **_all(c_int32, "conv_keeps_width conv_state_f32 padding_slot"),
)
_SEQUENCES: dict[str, Any] = dict(
    sequences=c_int64,
    tokens=c_int64,
    **_all(c_void_p, "offsets slots destination_slots has_state"),
    slot_count=c_int64,
    status=c_void_p,
    states=c_void_p,
    state_stride=c_int64,
)
_CONV_POOL: dict[str, Any] = dict(
    conv_states=c_void_p,
    **_all(c_int64, "conv_slot_stride conv_channel_stride conv_column_stride"),
)


class gdn_verify_config(ctypes.Structure):
    _fields_ = _fields(
        **_RECURRENT_CONFIG,
        **_all(c_int32, "key_heads value_heads key_size value_size max_window"),
        **_all(c_int32, "keys_innermost interleaved sigmoid_gate limit_alpha clamp_norm"),
        beta_scale=c_float,
        norm_epsilon=c_float,
        write_interval=c_int64,
    )


class gdn_args(ctypes.Structure):
    _fields_ = _fields(
        **_SEQUENCES,
        **_CONV_POOL,
        records=c_void_p,
        **_strided("qkv z a b out", "stride"),
        **_all(c_void_p, "conv_weight a_log dt_bias norm_weight"),
        state_snapshots=c_void_p * 16,
        conv_snapshots=c_void_p * 16,
        state_snapshot_stride=c_int64,
        conv_snapshot_stride=c_int64,
        snapshot_slots=c_void_p,
        snapshot_slot_count=c_int64,
        accepted=c_void_p,
        advance=c_int32,
        defer=c_int32,
        window_id=c_int64,
    )


class gdn_delta_rule_args(ctypes.Structure):
    _fields_ = _fields(**_SEQUENCES, **_strided("q k v g beta out", "stride"), normalize=c_int64)


class gdn_verify_fused_conv_kn_args(ctypes.Structure):
    _fields_ = _fields(
        num_tokens=c_int64,
        conv_state=c_void_p,
        new_input=c_void_p,
        input_stride=c_int64,
        weight=c_void_p,
        **_strided("output", "stride"),
        conv_state_inter=c_void_p,
        inter_stride=c_int64,
        l2_eps=c_float,
        output_f32=c_int32,
    )


class gdn_decode_norm_snap_args(ctypes.Structure):
    _fields_ = _fields(
        batch_size=c_int64,
        **_all(c_void_p, "h_state query key"),
        qk_stride=c_int64,
        value=c_void_p,
        v_stride=c_int64,
        gate=c_void_p,
        beta=c_void_p,
        gb_stride=c_int64,
        z_gate=c_void_p,
        z_stride=c_int64,
        norm_weight=c_void_p,
        output=c_void_p,
        out_stride=c_int64,
        h_inter=c_void_p,
        h_inter_seq_stride=c_int64,
    )


class ssd_config(ctypes.Structure):
    _fields_ = _fields(
        **_RECURRENT_CONFIG,
        **_all(c_int32, "heads head_size state_size groups norm_groups"),
        **_all(c_int32, "gate_after_norm"),
        norm_epsilon=c_double,
        write_interval=c_int64,
    )


class ssd_args(ctypes.Structure):
    _fields_ = _fields(
        **_SEQUENCES,
        **_CONV_POOL,
        **_strided("x b c dt z out", "stride", "sequence_stride"),
        **_all(c_void_p, "a dt_bias d conv_weight conv_bias"),
        **_all(c_void_p, "norm_weight"),
        dt_min=c_float,
        dt_max=c_float,
        **_all(c_int32, "dt_softplus dt_f32 a_is_log d_per_channel"),
        records=c_void_p,
    )


class m3_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "sequences tokens"),
        **_all(c_void_p, "offsets slots destination_slots has_state"),
        slot_count=c_int64,
        **_all(c_void_p, "status states token_ids features hidden logits"),
        last_only=c_int64,
    )


class m3_state_args(ctypes.Structure):
    _fields_ = _fields(
        count=c_int64,
        **_all(c_void_p, "slots destination_slots"),
        slot_count=c_int64,
        **_all(c_void_p, "states destination_states status"),
    )


class m3_sample_args(ctypes.Structure):
    _fields_ = _fields(
        sequences=c_int64,
        **_all(c_void_p, "logits seeds token_ids status"),
        **_all(c_float, "temperature top_p"),
        top_k=c_int64,
    )


class m3_engine_config(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_void_p, "model runtime"),
        **_all(c_int64, "max_tokens max_sequences max_shared_bytes"),
        **_all(c_int32, "max_threads portable padding_slot step_only"),
    )


class m3_shape(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int32, "hidden_size layers inner_size head_size state_size groups"),
        rope_fraction=c_float,
        a_activation=c_int32,
        a_floor=c_float,
        **_all(c_int32, "output_norm mlp_size vocabulary_size input_size logits_size tie_embeddings"),
        **_all(c_float, "norm_epsilon mixer_epsilon"),
        reserved=c_int32,
    )


class m3_mixer_config(ctypes.Structure):
    _fields_ = _fields(
        shape=c_void_p,
        **_all(c_int32, "device device_index"),
        **_all(c_void_p, "context runtime"),
        **_all(c_int64, "max_tokens max_sequences max_shared_bytes"),
        **_all(c_int32, "max_threads portable padding_slot precision"),
        backward=c_int64,
    )


class m3_mixer_weights(ctypes.Structure):
    _fields_ = _fields(**_all(c_void_p, "in_proj out_proj dt_bias d b_norm c_norm b_bias c_bias norm"))


class m3_mixer_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "sequences tokens"),
        **_all(c_void_p, "offsets slots destination_slots has_state"),
        slot_count=c_int64,
        **_all(c_void_p, "status weights input output initial_states final_states activations"),
        activations_size=c_uint64,
        **_all(c_void_p, "output_gradient input_gradient weight_gradients final_state_gradients"),
        initial_state_gradients=c_void_p,
        replace_matrix_gradients=c_int64,
    )


class m3_model_config(ctypes.Structure):
    _fields_ = _fields(
        path=c_char_p,
        shape=c_void_p,
        **_all(c_int32, "device device_index"),
        context=c_void_p,
        **_all(c_int32, "precision a_activation"),
        seed=c_uint64,
        **_all(c_double, "dt_min dt_max dt_init_floor"),
    )


class m3_model_info(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_uint64, "slot_size saved_state_size"), flat_values=c_int64, **_all(c_int32, "tensors precision")
    )


class m3_tensor_info(ctypes.Structure):
    _fields_ = _fields(name=c_char * 96, shape=c_int64 * 3, **_all(c_int64, "rank offset row_stride"))


class m3_trainer_config(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_void_p, "model runtime"),
        **_all(c_int64, "max_tokens max_sequences max_shared_bytes"),
        **_all(c_int32, "max_threads portable"),
        parameters=c_void_p,
        parameters_size=c_uint64,
        gradients=c_void_p,
        gradients_size=c_uint64,
        activations=c_void_p,
        activations_size=c_uint64,
        **_all(c_double, "learning_rate beta1 beta2 epsilon weight_decay max_gradient_norm initial_loss_scale"),
        **_all(c_int32, "growth_interval no_decay"),
        given_settings=c_int64,
    )


class m3_forward_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "sequences tokens"),
        **_all(c_void_p, "offsets has_state status token_ids features initial_states final_states outputs"),
    )


class m3_backward_args(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_void_p, "target_ids target_values output_gradient loss status feature_gradient"),
        **_all(c_void_p, "final_state_gradients initial_state_gradients"),
        scale=c_double,
        **_all(c_int32, "ignore_index accumulate"),
    )


class m3_update_args(ctypes.Structure):
    _fields_ = _fields(**_all(c_void_p, "learning_rate status"))


class m3_trainer_report(ctypes.Structure):
    _fields_ = _fields(
        **_all(c_int64, "steps skipped_steps"),
        **_all(c_float, "loss gradient_norm"),
        applied=c_int32,
        loss_scale=c_float,
        learning_rate=c_double,
    )


def _engine(prefix: str, config: type[ctypes.Structure], **calls: type[ctypes.Structure]) -> dict[str, list[Any]]:
    """The functions that every family has, and its compute calls with their arguments."""
    return {
        **{f"{kind.__name__}_init": [None, POINTER(kind), c_size_t] for kind in (config, *calls.values())},
        **{name: [c_int32, c_void_p, POINTER(args), c_void_p] for name, args in calls.items()},
        f"{prefix}_workspace_size": [c_size_t, POINTER(config)],
        f"{prefix}_precompile": [c_int32, POINTER(config), c_int32],
        f"{prefix}_create": [c_void_p, POINTER(config), c_void_p, c_size_t],
        f"{prefix}_destroy": [c_int32, c_void_p],
    }


# These only read, and leave the thread's last error as it is.
QUERIES: dict[str, list[Any]] = {
    "inlay_abi_version": [c_uint32],
    "inlay_version": [c_char_p],
    "inlay_last_error": [c_char_p],
    "inlay_last_status": [c_int32],
    "mbert_last_error": [c_char_p],
    "ssb_last_error": [c_char_p],
    "gdn_verify_last_error": [c_char_p],
    "ssd_last_error": [c_char_p],
    "m3_last_error": [c_char_p],
}
# The result, then the arguments.
SIGNATURES: dict[str, list[Any]] = {
    **QUERIES,
    "inlay_runtime_config_init": [None, POINTER(inlay_runtime_config), c_size_t],
    "inlay_runtime_create": [c_void_p, POINTER(inlay_runtime_config)],
    "inlay_runtime_destroy": [c_int32, c_void_p],
    "inlay_diagnose": [c_int32, c_void_p, c_void_p, c_size_t],
    "inlay_gpu_count": [c_int32],
    "inlay_gpu_get_info": [c_int32, c_int32, POINTER(inlay_gpu_info), c_size_t],
    "inlay_device_config_init": [None, POINTER(inlay_device_config), c_size_t],
    "inlay_device_create": [c_void_p, POINTER(inlay_device_config)],
    "inlay_device_destroy": [c_int32, c_void_p],
    "inlay_device_context": [c_void_p, c_void_p],
    "inlay_alloc": [c_void_p, c_void_p, c_size_t],
    "inlay_free": [c_int32, c_void_p, c_void_p],
    "inlay_copy_to_device": [c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "inlay_copy_to_host": [c_int32, c_void_p, c_void_p, c_void_p, c_size_t, c_void_p],
    "inlay_stream_create": [c_int32, c_void_p, POINTER(c_void_p)],
    "inlay_stream_wait": [c_int32, c_void_p, c_void_p],
    "inlay_stream_destroy": [c_int32, c_void_p, c_void_p],
    "mbert_model_config_init": [None, POINTER(mbert_model_config), c_size_t],
    "mbert_model_open": [c_void_p, POINTER(mbert_model_config)],
    "mbert_model_get_info": [c_int32, c_void_p, POINTER(mbert_model_info), c_size_t],
    "mbert_model_label": [c_char_p, c_void_p, c_int32],
    "mbert_model_weights_size": [c_size_t, c_void_p],
    "mbert_model_load": [c_int32, c_void_p, c_void_p, c_size_t, c_void_p],
    "mbert_model_destroy": [c_int32, c_void_p],
    **_engine("mbert", mbert_config, mbert_forward=mbert_forward_args),
    "mbert_text_args_init": [None, POINTER(mbert_text_args), c_size_t],
    "mbert_embed": [c_int32, c_void_p, POINTER(mbert_text_args), c_void_p, c_size_t, c_void_p],
    "mbert_score": [c_int32, c_void_p, POINTER(mbert_text_args), c_void_p, c_size_t, c_void_p],
    "mbert_tokenize": [c_int64, c_void_p, POINTER(mbert_text_args), c_void_p, c_size_t, c_void_p],
    **_engine("ssb_engine", ssb_config, ssb_engine_forward=ssb_forward_args),
    "ssb_engine_fp8_scratch_size": [c_size_t, POINTER(ssb_config)],
    "ssb_workspace_size": [c_size_t, c_int32, c_int32],
    "ssb_precompile": [c_int32, c_void_p, c_int32, c_int32, c_int32],
    "ssb_create": [c_void_p, c_int32, c_int32, c_void_p, c_size_t],
    "ssb_destroy": [c_int32, c_void_p],
    "ssb_prepare": [c_int32, *[c_void_p] * 12, c_int32, *[c_void_p] * 6],
    "ssb_finish": [c_int32, *[c_void_p] * 9, c_int32, c_void_p],
    "ssb_forward": [c_int32, *[c_void_p] * 16, c_int32, c_void_p],
    **_engine(
        "gdn_verify",
        gdn_verify_config,
        **_all(gdn_args, "gdn_verify gdn_commit gdn_flush gdn_decode gdn_prefill gdn_state_reset gdn_state_copy"),
        gdn_delta_rule=gdn_delta_rule_args,
        gdn_verify_fused_conv_kn=gdn_verify_fused_conv_kn_args,
        gdn_decode_norm_snap=gdn_decode_norm_snap_args,
    ),
    "gdn_verify_records_size": [c_size_t, POINTER(gdn_verify_config)],
    **_engine("ssd", ssd_config, **_all(ssd_args, "ssd_prefill ssd_decode ssd_flush ssd_state_reset ssd_state_copy")),
    "ssd_records_size": [c_size_t, POINTER(ssd_config)],
    **{
        f"{kind.__name__}_init": [None, POINTER(kind), c_size_t]
        for kind in (m3_shape, m3_model_config, m3_mixer_weights)
    },
    "m3_model_open": [c_void_p, POINTER(m3_model_config)],
    "m3_model_get_info": [c_int32, c_void_p, POINTER(m3_model_info), c_size_t],
    "m3_model_get_shape": [c_int32, c_void_p, POINTER(m3_shape), c_size_t],
    "m3_model_get_tensor": [c_int32, c_void_p, c_int32, POINTER(m3_tensor_info), c_size_t],
    "m3_model_weights_size": [c_size_t, c_void_p],
    "m3_model_load": [c_int32, c_void_p, c_void_p, c_size_t, c_void_p],
    "m3_model_destroy": [c_int32, c_void_p],
    **{
        f"m3_state_{verb}": [c_int32, *[c_void_p] * 3, c_size_t, c_void_p]
        for verb in ("save", "load", "load_any_weights")
    },
    **_engine(
        "m3_engine",
        m3_engine_config,
        **_all(m3_args, "m3_step m3_burn_in m3_prefill"),
        **_all(m3_state_args, "m3_state_reset m3_state_copy"),
        m3_sample=m3_sample_args,
    ),
    **_engine(
        "m3_mixer",
        m3_mixer_config,
        **_all(m3_mixer_args, "m3_mixer_step m3_mixer_burn_in m3_mixer_prefill m3_mixer_backward"),
    ),
    "m3_mixer_slot_size": [c_size_t, POINTER(m3_mixer_config)],
    "m3_mixer_activations_size": [c_size_t, POINTER(m3_mixer_config), c_int64],
    **_engine(
        "m3_trainer",
        m3_trainer_config,
        m3_trainer_forward=m3_forward_args,
        m3_trainer_backward=m3_backward_args,
        m3_trainer_update=m3_update_args,
    ),
    **{
        f"m3_trainer_{name}_size": [c_size_t, POINTER(m3_trainer_config)]
        for name in ("parameters", "gradients", "activations")
    },
    "m3_trainer_initialize": [c_int32, c_void_p, c_void_p],
    "m3_trainer_set_learning_rate": [c_int32, c_void_p, c_double, c_void_p],
    "m3_trainer_resume": [c_int32, c_void_p, c_char_p, c_void_p],
    "m3_trainer_save": [c_int32, c_void_p, c_char_p, c_int32, c_void_p],
    "m3_trainer_get_report": [c_int32, c_void_p, POINTER(m3_trainer_report), c_size_t, c_void_p],
}
