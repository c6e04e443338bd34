"""The shapes of published models, with random weights that are made on the GPU."""

import torch
import transformers

from tests.lm import gguf_files
from tests.lm.checkpoints import config_of, randomise


def _qwen(width, layers, mlp, heads, kv_heads, value_heads, tied):
    return "qwen", {
        "vocab_size": 248320,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "layer_types": None,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
        "tie_word_embeddings": tied,
    }


def _granite(width, mlp, heads, kv_heads):
    return "granite", {
        "vocab_size": 100352,
        "hidden_size": width,
        "num_hidden_layers": 4,
        "layer_types": ["mamba", "mamba", "attention", "mamba"],
        "shared_intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "attention_multiplier": heads / width,
        "mamba_n_heads": width // 32,
        "mamba_d_state": 128,
        "rms_norm_eps": 1e-5,
    }


def _mamba2(width, layers):
    fields = {"hidden_size": width, "num_hidden_layers": layers, "num_heads": width // 32}
    return "mamba2", {"vocab_size": 50288, "head_dim": 64, "state_size": 128, **fields}


SMOLLM = {"vocab_size": 49152, "hidden_size": 576, "num_hidden_layers": 30, "intermediate_size": 1536}
SHAPES = {
    "135m": ("llama", {**SMOLLM, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}),
    "0.8b": _qwen(1024, 24, 3584, 8, 2, 16, True),
    "2b": _qwen(2048, 24, 6144, 8, 2, 16, True),
    "4b": _qwen(2560, 32, 9216, 16, 4, 32, True),
    "9b": _qwen(4096, 32, 12288, 16, 4, 32, False),
    "27b": _qwen(5120, 64, 17408, 24, 4, 48, False),
    "h-350m": _granite(768, 2048, 12, 4),
    "h-1b": _granite(1536, 4096, 12, 4),
    "h-micro": _granite(2048, 8192, 32, 8),
    "mamba-130m": _mamba2(768, 24),
    "mamba-2.7b": _mamba2(2560, 64),
}


def _attend_in_blocks(module, query, key, value, mask, scaling, **_):
    """In FP32, PyTorch's attention holds all scores at once, which for 32,768 tokens is 32 GiB."""
    key, value = (part.repeat_interleave(module.num_key_value_groups, 1) for part in (key, value))
    positions, blocks = torch.arange(query.shape[2], device=query.device), []
    for rows in positions.split(1024):
        visible = positions <= rows[:, None]
        blocks.append(
            torch.nn.functional.scaled_dot_product_attention(query[:, :, rows], key, value, visible, scale=scaling)
        )
    return torch.cat(blocks, 2).transpose(1, 2), None


transformers.AttentionInterface.register("in_blocks", _attend_in_blocks)


def save(folder, shape, **changes):
    """Returns the model, in bf16 as it is saved."""
    architecture, fields = SHAPES[shape]
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(architecture, **fields | changes), dtype=torch.bfloat16
        )
    randomise(model).save_pretrained(folder)
    return model


def save_q4(path, shape, **changes):
    """As a GGUF file in Q4_K_M's types. Returns the model, in FP32 with the dequantised weights."""
    architecture, fields = SHAPES[shape]
    config = config_of(architecture, **fields | changes)
    return gguf_files.oracle(gguf_files.write_random(path, config, gguf_files.q4_k_m(config)), config, "cuda")


@torch.no_grad()
def last_logits_of_each(model, cases):
    """For each case of ids and a count, those of the last tokens in 16 bits and in FP32. It leaves the model in 16
    bits: its own, or else bf16. Its buffers, such as RoPE's, keep their types."""
    results, half = [], torch.bfloat16 if model.dtype == torch.float32 else model.dtype
    for dtype in (torch.float32, half):
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        outputs = (
            model(torch.as_tensor(ids, device="cuda")[None], use_cache=False, logits_to_keep=count)
            for ids, count in cases
        )
        results.append([output.logits[0].float().cpu().numpy() for output in outputs])
    return list(zip(*results[::-1], strict=True))


def last_logits(model, ids, count):
    return last_logits_of_each(model, [(ids, count)])[0]
