"""Which extreme values the header allows. Every other one must be refused.

A value that the valid call already has, such as a NULL stream or a stride of -1, is no variation and is not listed.

An entry is `field=value,value`, with the wildcards of a shell. The field is the end of a path like `args.weights.norm`.
"""

import re
from fnmatch import fnmatchcase

_POOLS = "slots=NULL destination_slots=NULL has_state=NULL offsets=NULL status=NULL tokens=0 sequences=0"

# By the exports that they apply to.
VALID = {
    ".*_(size|precompile|create|open)": "device_index=max max_threads=max padding_slot=* precision=0",
    ".*_create": "workspace_size=max,half",
    ".*_destroy": "engine=NULL model=NULL mixer=NULL trainer=NULL runtime=NULL",
    ".*_model_open": "runtime=NULL progress=NULL progress_user=NULL cancel=NULL",
    ".*_model_load": "weights_size=max,half",
    # The platform
    "inlay_device_destroy": "device=NULL",
    "inlay_runtime_create": """
        cache_dir=NULL library_path=NULL log=NULL log_user=NULL write_file=NULL file_user=NULL concurrent_reads=0
        parallel_for*=NULL,0
        shipped_kernels=NULL
    """,
    "inlay_diagnose": "runtime=NULL",
    "inlay_retire": "handle=NULL",
    "inlay_free": "memory=NULL",
    "inlay_copy_.*": "size=0 stream=NULL",
    "inlay_stream_(wait|destroy)": "stream=NULL",
    # FLUX's files
    "flux_model_open": "lora_count=0 lora_strengths=NULL",
    # ModernBERT
    "mbert_model_open": "load_tokenizer=0",
    "mbert_model_label|m3_model_get_tensor": "index=0",
    "mbert_forward": """
        tokens=0 sequences=0 token_embeddings=NULL pooled=NULL logits=NULL status=NULL pooling=0 normalize=0,-1
        dimension=-1 prompt_tokens=0
    """,
    "mbert_(embed|score|tokenize)": """
        count=0 lengths=NULL second_lengths=NULL *lengths[[]0]=0 second_texts=NULL prompt=NULL max_length=-1
        progress=NULL progress_user=NULL cancel=NULL cut_count=NULL token_spans=NULL capacity=max,half
    """,
    "mbert_embed": "pooling=0 normalize=0,-1 dimension=-1 raw_logits=*",
    "mbert_score": "pooling=* normalize=* dimension=*",
    "mbert_tokenize": "pooling=* normalize=* dimension=* raw_logits=*",
    # FLUX
    "ssb_engine_forward": "*_format=0 fp8_scratch=NULL",
    "ssb_create.*": "workspace_buf_size=max,half",
    "ssb_(prepare|finish|forward)": "fp8_mask=*",
    "ssb_finish": "l2w_scale=NULL",
    "flux_blocks_destroy": "blocks=NULL",
    "flux_blocks_modulate": "format=0",
    "flux_schedule": "image_tokens=0",
    "flux_engine_modulate": "guidance=0,-1",
    "flux_engine_(step|sample)": "reference=NULL base=NULL *_residuals=NULL *_residuals[[]0]=NULL factor=0,-1",
    "flux_engine_step": "steps=* sigmas=NULL",
    "flux_engine_sample": "factor=*",
    "flux_text_model_open": "load_tokenizer=0 tokenizer_path=NULL",
    "flux_text_(workspace_size|precompile|create)": "max_tokens=-1",
    "flux_text_forward": "hidden_states=NULL pooled=NULL status=NULL",
    "flux_pipeline_(workspace_size|precompile|create)": "scheduler_path=NULL load_in_turn=0",
    "flux_pipeline_generate": """
        t5_prompt=NULL guidance=0,-1 seed=* noise=NULL progress=NULL progress_user=NULL cancel=NULL
    """,
    "flux_pipeline_destroy": "pipeline=NULL",
    "flux_vae_forward": "pixels=NULL values=NULL status=NULL cancel=NULL",
    # Gated DeltaNet. Each call on a whole layer reads only the arguments that it needs.
    "gdn_verify_(.*_size|precompile|create)": "beta_scale=0",
    "gdn_(verify|commit|flush|decode|prefill|delta_rule|state_.*)": _POOLS,
    "gdn_(verify|commit|decode|prefill|state_.*)": "records=NULL",
    "gdn_(verify|commit)": "snapshot_slots=NULL snapshot_slot_count=-1",
    "gdn_(verify|flush|decode|prefill|state_.*)": "accepted=NULL defer=*",
    "gdn_(flush|decode|prefill|state_.*)": "*snapshot*=* advance=* window_id=*",
    "gdn_(commit|flush|state_.*)": """
        qkv*=* z*=* a=* a_stride=* b=* b_stride=* out*=* conv_weight=* a_log=* dt_bias=* norm_weight=*
    """,
    "gdn_flush": "tokens=* conv_*=*",
    "gdn_state_.*": "tokens=*",
    "gdn_delta_rule": "normalize=0",
    "gdn_verify_fused_conv_kn": "conv_state_inter=NULL output_f32=0",
    "gdn_decode_norm_snap": "batch_size=0 h_inter=NULL",
    # Mamba-2. A stride of 0 gives every sequence the same input.
    "ssd_(prefill|decode)": f"""
        {_POOLS} z=NULL dt_bias=NULL d=NULL conv_bias=NULL norm_weight=NULL dt_max=0,max,inf dt_min=max dt_softplus=0
        a_is_log=0 [xbcz]_sequence_stride=0 dt_sequence_stride=0
    """,
    "ssd_flush": "conv_*=*",
    "ssd_(flush|state_.*)": f"""
        {_POOLS} tokens=* conv_states=NULL [xbczad]=* [xbcz]_*=* d[t_]*=* a_is_log=* out*=* conv_weight=* conv_bias=*
        norm_weight=*
    """,
    # Mamba-3
    "m3_.*": "shape.inner_size=-1 shape.a_floor=0 shape.output_norm=0 shape.mlp_size=0 shape.vocabulary_size=0",
    "m3_model_open": "seed=* dt_init_floor=0 shape.logits_size=0",
    "m3_(step|burn_in|prefill)": f"{_POOLS} hidden=NULL logits=NULL",
    "m3_state_(reset|copy)": "count=0 slots=NULL destination_slots=NULL destination_states=NULL status=NULL",
    "m3_state_save": "size=max,half",
    "m3_sample": "sequences=0 status=NULL temperature=0 top_k=0,max",
    "m3_mixer_(.*_size|precompile|create)": "backward=0 tokens=0",
    "m3_mixer_(step|burn_in|prefill|backward)": f"{_POOLS} initial_states=NULL final_states=NULL",
    "m3_mixer_(step|burn_in)": "activations_size=*",
    "m3_mixer_(step|burn_in|prefill)": "replace_matrix_gradients=*",
    "m3_mixer_prefill": "activations=NULL activations_size=max,half",
    "m3_mixer_backward": "activations_size=max,half output=NULL input_gradient=NULL *_state_gradients=NULL",
    "m3_trainer_(.*_size|precompile|create)": """
        learning_rate=0 beta?=0 weight_decay=0 max_gradient_norm=max,inf growth_interval=max no_decay=0
    """,
    "m3_trainer_(.*_size|precompile)": "parameters*=* gradients*=* activations*=*",
    "m3_trainer_create": "parameters_size=max,half gradients_size=max,half activations_size=max,half",
    "m3_trainer_forward": f"{_POOLS} initial_states=NULL final_states=NULL outputs=NULL",
    "m3_trainer_backward": "loss=NULL status=NULL *_state_gradients=NULL scale=0,-1 ignore_index=*",
    "m3_trainer_set_learning_rate": "learning_rate=0",
    "m3_trainer_update": "learning_rate=NULL status=NULL",
    # Language models
    "lm_(.*_size|precompile|create)": "max_context=-1",
    "lm_(prefill|decode|sample|draft|verify|reset|copy)": "sequences=0 status=NULL",
    "lm_(prefill|decode)": "logits=NULL token_logits=NULL hidden_states=NULL",
    "lm_(prefill|slot_saved_size)": "tokens=0",
    "lm_decode": "tokens=*",
    "lm_sample": "allowed=NULL",
    "lm_draft": "from_head=0",
    "lm_verify": "allowed=NULL max_lengths=NULL end_count=0 token_logits=NULL hidden_states=NULL",
    "lm_slot_tokens": "token_ids=NULL capacity=max,half",
    "lm_slot_save": "size=max,half",
    "lm_model_open": "load_tokenizer=0 multi_token_head=-1",
    "lm_(tokenize|chat_begin)": """
        *_count=0 text_bytes=0,-1 variables=NULL add_generation_prompt=0 add_special_tokens=0 parse_control_tokens=0
    """,
    "lm_(tokenize|model_end_tokens)": "token_ids=NULL",
    "lm_detokenize": "count=0 keep_special_tokens=0 text=NULL",
    "lm_chat_create": "max_context=-1 memory_size=max,half",
    "lm_chat_.*": "conversation=0",
    "lm_chat_begin": """
        turn=NULL max_new_tokens=0,-1,max seed=* temperature=0,-1 top_k=0,-1,max top_p=-1 min_p=0,-1 allowed=NULL
        reuse=0 repetition_penalty=-1 presence_penalty=0,-1 ignore_end_tokens=0 drafts=0,-1
    """,
    "lm_chat_step": "budget=0,max",
    "lm_chat_save": "bytes=NULL",
    "lm_chat_destroy": "chat=NULL",
}


def is_valid(export, path, word):
    entries = (entry for exports, listed in VALID.items() if re.fullmatch(exports, export) for entry in listed.split())
    return any(
        fnmatchcase(f".{path}", f"*.{field}") and (words == "*" or word in words.split(","))
        for field, words in (entry.split("=") for entry in entries)
    )
