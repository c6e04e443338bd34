"""GGUF files, written by the gguf package as llama.cpp's converter lays them out, and their weights in transformers.

A `kind` is the name of the matrices' type, such as "Q4_K", or a function from a matrix's name in the file to that.
"""

import functools
import json
import math
import os
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from transformers.initialization import no_init_weights
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

BLOCK_KINDS = ["Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]
KINDS = ["F32", "F16", "BF16", *BLOCK_KINDS]
FAMILIES = {"llama": "llama", "qwen3_5_text": "qwen35", "granitemoehybrid": "granitehybrid", "mamba2": "mamba2"}
# Changes to the tiny shapes, after which blocks of 256 divide every row.
WIDE = {
    "llama": {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4},
    "qwen": {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "linear_value_head_dim": 128},
    "granite": {"hidden_size": 256, "shared_intermediate_size": 512, "num_attention_heads": 4, "mamba_n_heads": 8},
    "mamba2": {"hidden_size": 256, "num_heads": 16},
}
STACKS = {"attn_qkv_gate": ("attn_qkv", "attn_gate"), "ssm_beta_alpha": ("ssm_beta", "ssm_alpha")}


@dataclass
class Place:
    """One of the file's tensors: `store` makes it of transformers' tensor, and `restore` undoes that."""

    name: str
    stored_name: str
    store: Callable = lambda values: values
    restore: Callable = lambda values: values


def _swap(first, second, unit, start=0, axis=0):
    """From `start` on, an axis is [any][first][second][unit], and becomes [any][second][first][unit]."""

    def swap(values, first, second):
        indices = torch.arange(values.shape[axis], device=values.device)
        moved = indices[start:].view(-1, first, second, unit).transpose(1, 2).flatten()
        return values.index_select(axis, torch.cat([indices[:start], moved]))

    return functools.partial(swap, first=first, second=second), functools.partial(swap, first=second, second=first)


def _attends(config):
    layers = config.num_hidden_layers
    if config.model_type in ("llama", "mamba2"):
        return [config.model_type == "llama"] * layers
    return [kind in ("attention", "full_attention") for kind in config.layer_types]


def _head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _mixer_places(config, attends, norm):
    is_qwen = config.model_type == "qwen3_5_text"
    if attends:
        pairs = () if is_qwen else _swap(2, _head_size(config) // 2, 1)
        yield from ((f"self_attn.{part}_proj.weight", f"attn_{part}.weight", *pairs) for part in "qk")
        yield from [("self_attn.v_proj.weight", "attn_v.weight"), ("self_attn.o_proj.weight", "attn_output.weight")]
        yield from ((f"self_attn.{part}_norm.weight", f"attn_{part}_norm.weight", *norm) for part in "qk")
    elif is_qwen:
        key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
        tile = functools.partial(_swap, key_heads, config.linear_num_value_heads // key_heads)
        channels, heads = tile(size, 2 * key_heads * config.linear_key_head_dim), tile(1)
        for name, *rest in [
            ("in_proj_qkv.weight", "attn_qkv.weight", *channels),
            ("in_proj_z.weight", "attn_gate.weight", *tile(size)),
            ("in_proj_b.weight", "ssm_beta.weight", *heads),
            ("in_proj_a.weight", "ssm_alpha.weight", *heads),
            ("conv1d.weight", "ssm_conv1d.weight", lambda w: channels[0](w[:, 0]), lambda w: channels[1](w)[:, None]),
            ("A_log", "ssm_a", lambda a: -heads[0](a).exp(), lambda a: heads[1](-a).log()),
            ("dt_bias", "ssm_dt.bias", *heads),
            ("norm.weight", "ssm_norm.weight"),
            ("out_proj.weight", "ssm_out.weight", *tile(size, axis=1)),
        ]:
            yield f"linear_attn.{name}", *rest
    else:
        module, groups = (
            ("mixer", config.n_groups) if config.model_type == "mamba2" else ("mamba", config.mamba_n_groups)
        )
        for name, *rest in [
            ("in_proj.weight", "ssm_in.weight"),
            ("conv1d.weight", "ssm_conv1d.weight", lambda w: w[:, 0], lambda w: w[:, None]),
            ("conv1d.bias", "ssm_conv1d.bias"),
            ("dt_bias", "ssm_dt.bias"),
            ("A_log", "ssm_a", lambda a: -a.exp()[:, None], lambda a: (-a).log().flatten()),
            ("D", "ssm_d", lambda d: d[:, None], torch.flatten),
            ("norm.weight", "ssm_norm.weight", lambda w: w.view(groups, -1), torch.flatten),
            ("out_proj.weight", "ssm_out.weight"),
        ]:
            yield f"{module}.{name}", *rest


def _layer_places(config, attends, norm):
    yield from _mixer_places(config, attends, norm)
    if config.model_type == "mamba2":
        yield "norm.weight", "attn_norm.weight"
        return
    second_norm = "post_attention_norm" if config.model_type == "qwen3_5_text" else "ffn_norm"
    yield "input_layernorm.weight", "attn_norm.weight", *norm
    yield "post_attention_layernorm.weight", f"{second_norm}.weight", *norm
    if config.model_type == "granitemoehybrid":
        yield "shared_mlp.input_linear.weight", "ffn_gate.weight", lambda both: both.chunk(2)[0]
        yield "shared_mlp.input_linear.weight", "ffn_up.weight", lambda both: both.chunk(2)[1]
        yield "shared_mlp.output_linear.weight", "ffn_down.weight"
    else:
        yield from ((f"mlp.{part}_proj.weight", f"ffn_{part}.weight") for part in ("gate", "up", "down"))


def places(config):
    """Of every tensor that such a model may have. Two that share a name are its halves."""
    norm = (lambda w: w + 1, lambda w: w - 1) if config.model_type == "qwen3_5_text" else ()
    body, table, last = (
        ("backbone", "embeddings", "norm_f") if config.model_type == "mamba2" else ("model", "embed_tokens", "norm")
    )
    yield Place(f"{body}.{table}.weight", "token_embd.weight")
    yield Place(f"{body}.{last}.weight", "output_norm.weight", *norm)
    yield Place("lm_head.weight", "output.weight")
    layers = [*((f"{body}.layers.{at}", attends) for at, attends in enumerate(_attends(config)))]
    for block, (module, attends) in enumerate([*layers, *[("mtp.layers.0", True)] * bool(norm)]):
        for name, stored_name, *steps in _layer_places(config, attends, norm):
            yield Place(f"{module}.{name}", f"blk.{block}.{stored_name}", *steps)
    head = f"blk.{len(layers)}.nextn"
    yield Place("mtp.fc.weight", f"{head}.eh_proj.weight")
    for name, stored_name in {
        "pre_fc_norm_embedding": "enorm",
        "pre_fc_norm_hidden": "hnorm",
        "norm": "shared_head_norm",
    }.items():
        yield Place(f"mtp.{name}.weight", f"{head}.{stored_name}.weight", *norm)


def model_keys(config, has_head=False):
    """With their prefix."""
    kind, attends = config.model_type, _attends(config)
    keys = {
        "block_count": len(attends) + has_head,
        "embedding_length": config.hidden_size,
        "vocab_size": config.vocab_size,
    }
    if kind == "mamba2":
        keys |= {"context_length": 1 << 20, "feed_forward_length": 0, "attention.head_count": 0}
        keys["attention.layer_norm_rms_epsilon"] = config.layer_norm_epsilon
        ssm = [config.conv_kernel, config.state_size, config.n_groups, config.num_heads, config.head_dim]
    else:
        rope, size = config.rope_parameters or {}, _head_size(config)
        keys |= {
            "context_length": config.max_position_embeddings,
            "feed_forward_length": getattr(config, "shared_intermediate_size", config.intermediate_size),
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            "attention.key_length": size,
            "attention.value_length": size,
            "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
            "rope.freq_base": float(rope.get("rope_theta", 1e4)),
            "rope.dimension_count": int(size * rope.get("partial_rotary_factor", 1)),
        }
        if rope.get("rope_type") == "linear":
            keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": rope["factor"]}
        ssm = None
    if kind == "qwen3_5_text":
        interval = attends.index(True) + 1
        assert attends == [(at + 1) % interval == 0 for at in range(len(attends))]
        keys |= {"full_attention_interval": interval, "rope.dimension_sections": [*rope["mrope_section"], 0]}
        keys |= {"nextn_predict_layers": 1} if has_head else {}
        ssm = [config.linear_conv_kernel_dim, config.linear_key_head_dim, config.linear_num_key_heads]
        ssm += [config.linear_num_value_heads, config.linear_value_head_dim]
    if kind == "granitemoehybrid":
        keys |= {
            "attention.head_count_kv": [config.num_key_value_heads * each for each in attends],
            "rope.scaling.finetuned": config.position_embedding_type == "rope",
            "expert_count": 0,
            "embedding_scale": float(config.embedding_multiplier),
            "residual_scale": float(config.residual_multiplier),
            "logit_scale": float(config.logits_scaling),
            "attention.scale": float(config.attention_multiplier),
        }
        ssm = [
            config.mamba_d_conv,
            config.mamba_d_state,
            config.mamba_n_groups,
            config.mamba_n_heads,
            config.mamba_d_head,
        ]
    if ssm:
        names = ["conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"]
        keys |= {f"ssm.{name}": size for name, size in zip(names, [*ssm[:4], ssm[3] * ssm[4]], strict=True)}
    return {"general.architecture": FAMILIES[kind], **{f"{FAMILIES[kind]}.{key}": value for key, value in keys.items()}}


def tokenizer_keys(folder, vocabulary, pre):
    """`pre` names the rule by which a byte-level tokenizer splits words."""
    saved, tokenizer = (
        json.loads((folder / "tokenizer.json").read_text()),
        transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    )
    texts, added = {at: text for text, at in tokenizer.get_vocab().items()}, tokenizer.added_tokens_decoder
    is_byte_level = not saved["model"]["byte_fallback"]

    def class_of(at):
        if at in added:
            return gguf.TokenType.CONTROL if added[at].special else gguf.TokenType.USER_DEFINED
        if at not in texts:
            return gguf.TokenType.UNUSED
        return gguf.TokenType.BYTE if not is_byte_level and texts[at].startswith("<0x") else gguf.TokenType.NORMAL

    keys = {
        "tokens": [texts.get(at, f"[PAD{at}]") for at in range(vocabulary)],
        "token_type": [int(class_of(at)) for at in range(vocabulary)],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "add_bos_token": len(tokenizer.encode("")) > 0,
    }
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in saved["model"]["merges"]]
    if is_byte_level:
        keys |= {"model": "gpt2", "pre": pre, "merges": [" ".join(merge) for merge in merges]}
    else:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        keys |= {"model": "llama", "scores": [-float(ranks.get(text, len(merges))) for text in keys["tokens"]]}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return keys | {"tokenizer.chat_template": tokenizer.chat_template}


@dataclass
class Contents:
    """What a file will hold. A tensor is its bytes, with a row for each of its own, and its type."""

    keys: dict
    tensors: dict

    def writer(self, path, alignment=None, **options):
        """Leaves out keys that are None. `options` are those of the GGUFWriter."""
        writer = gguf.GGUFWriter(path, self.keys["general.architecture"], **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            if value is not None and key != "general.architecture":
                is_count = type(value) is int and value >= 0
                writer.add_key_value(
                    key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
                )
        for name, (data, kind) in self.tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        return writer

    def write(self, path, **options):
        writer = self.writer(path, **options)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return Path(path)


def encode(values, kind="F32"):
    return gguf.quantize(np.ascontiguousarray(values, np.float32), Type[kind]).view(np.uint8), Type[kind]


def _stored(config, weights, stacked):
    """The file's tensors, in f32."""
    stored = {at.stored_name: at.store(weights[at.name].float()) for at in places(config) if at.name in weights}
    for both, (first, second) in STACKS.items() if stacked else ():
        for name in [name for name in stored if name.endswith(f".{first}.weight")]:
            stored[name.replace(first, both)] = torch.cat([stored.pop(name), stored.pop(name.replace(first, second))])
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "llama3":
        scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
        stored["rope_freqs.weight"] = rope["rope_theta"] ** -(torch.arange(len(scaled)) / len(scaled)) / scaled
    return stored


def _kind_of(kind, name, shape):
    """Vectors and convolutions stay in F32. As in llama-quantize, rows that a block won't divide get a smaller."""
    if len(shape) == 1 or name.endswith(("norm.weight", "conv1d.weight", "ssm_a", "ssm_d")):
        return "F32"
    kind = kind(name) if callable(kind) else kind
    if kind.endswith("_K") and shape[1] % 256:
        kind = "Q8_0" if kind == "Q6_K" else "Q5_0"
    return "F16" if kind in BLOCK_KINDS and shape[1] % 32 else kind


def contents_of(folder, kind="F32", stacked=False, pre="gpt-2"):
    """Of a transformers folder, with any tokenizer and multi-token head. Only llama.cpp can round to the K types."""
    folder, weights = Path(folder), {}
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    for shard in folder.glob("*.safetensors"):
        weights |= {name.replace(".language_model.", "."): w for name, w in safetensors.torch.load_file(shard).items()}
    keys = model_keys(config, "mtp.fc.weight" in weights)
    has_tokenizer = (folder / "tokenizer.json").exists()
    keys |= tokenizer_keys(folder, config.vocab_size, pre) if has_tokenizer else {"tokenizer.ggml.model": "no_vocab"}
    stored = _stored(config, weights, stacked)
    return Contents(keys, {name: encode(w.numpy(), _kind_of(kind, name, w.shape)) for name, w in stored.items()})


def convert(folder, path, kind="F32", **options):
    return contents_of(folder, kind, **options).write(path)


def q4_k_m(config):
    """The kind that llama-quantize makes of that name."""
    layers, head = config.num_hidden_layers, "token_embd" if config.tie_word_embeddings else "output"

    def kind(name):
        if not name.startswith("blk."):
            return "Q6_K" if name == f"{head}.weight" else "Q4_K"
        _, layer, part, *_ = name.split(".")
        has_more_bits = not layers // 8 <= int(layer) < 7 * layers // 8 or (int(layer) - layers // 8) % 3 == 2
        return "Q6_K" if has_more_bits and part in ("ffn_down", "attn_v", "attn_qkv", "attn_qkv_gate") else "Q4_K"

    return kind


def mixed(name):
    """A kind that differs between the parts of each stack, and between layers."""
    return KINDS[zlib.crc32(name.encode()) % len(KINDS)]


def random_blocks(rng, shape, kind, deviation):
    """Every bit is random, but for d and dmin, which vary around those that give a mean of 0 and this deviation."""
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    middle = {"Q4_K": 7.5, "Q5_K": 15.5}.get(kind)

    def blocks(count, scale):
        data = rng.bit_generator.random_raw(-(-count * size // 8)).view(np.uint8)[: count * size].reshape(count, size)
        d, halves = scale * (0.5 + rng.random(count, np.float32)), data.view(np.float16)
        if middle:
            halves[:, 0], halves[:, 1] = d, d * middle * (0.8 + 0.4 * rng.random(count, np.float32))
        else:
            halves[:, -1 if kind == "Q6_K" else 0] = np.where(data[:, 2] & 1, d, -d)
        return data

    scale = deviation / float(gguf.dequantize(blocks(64, 1.0), Type[kind]).std())
    return blocks(shape[0] * shape[1] // values, scale).reshape(shape[0], -1), Type[kind]


def _shapes(config, has_head):
    with torch.device("meta"):
        weights = dict(transformers.AutoModelForCausalLM.from_config(config).named_parameters())
    if has_head:
        layer, width = f"model.layers.{_attends(config).index(True)}.", config.hidden_size
        weights |= {name.replace(layer, "mtp.layers.0."): w for name, w in weights.items() if name.startswith(layer)}
        weights["mtp.fc.weight"] = torch.empty(width, 2 * width, device="meta")
        for norm in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            weights[f"mtp.{norm}.weight"] = weights["model.norm.weight"]
    return weights


def random_contents(config, kind, seed=0, stacked=False, has_head=False):
    """Without a tokenizer. The weights have the sizes that `checkpoints.randomise` gives them."""

    def tensor(name, shape):
        rng, own_kind = np.random.default_rng([seed, zlib.crc32(name.encode())]), _kind_of(kind, name, shape)
        deviation = (2 if name == "token_embd.weight" else 1) / shape[-1] ** 0.5
        if own_kind in BLOCK_KINDS:
            return random_blocks(rng, shape, own_kind, deviation)
        noise = rng.standard_normal(shape, np.float32)
        if name.endswith("ssm_a"):
            return encode(-np.exp(noise - 1.5))
        if "norm" in name:
            values = 1 + 0.3 * noise
        elif name.endswith("ssm_dt.bias"):
            values = noise - 1.5
        else:
            values = noise * (0.5 if name.endswith(("bias", "ssm_d")) else deviation)
        return encode(torch.from_numpy(values).bfloat16().half().numpy(), own_kind)

    shapes = {name: tuple(w.shape) for name, w in _stored(config, _shapes(config, has_head), stacked).items()}
    with ThreadPoolExecutor() as pool:
        tensors = dict(zip(shapes, pool.map(tensor, shapes, shapes.values()), strict=True))
    return Contents(model_keys(config, has_head) | {"tokenizer.ggml.model": "no_vocab"}, tensors)


def write_random(path, config, kind, **options):
    return random_contents(config, kind, **options).write(path)


def write_hollow(path, config, kind):
    """A sparse file of the right size, whose weights are all 0."""
    writer = Contents(model_keys(config), {}).writer(path)
    for name, weight in _stored(config, _shapes(config, False), False).items():
        own_kind = Type[_kind_of(kind, name, weight.shape)]
        shape = gguf.quant_shape_to_byte_shape(weight.shape, own_kind)
        writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), own_kind)
    data = sum(gguf.GGUFWriter.ggml_pad(tensor.nbytes, 32) for tensor in writer.tensors[0].values())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, gguf.GGUFWriter.ggml_pad(path.stat().st_size, 32) + data)
    return path


def weights_of(path, config, device="cpu"):
    """The file's weights in f32, under transformers' names and in its order, with those of any multi-token head."""

    def dequantised(tensor):
        values = gguf.dequantize(tensor.data, tensor.tensor_type).reshape(tensor.shape[::-1])
        return tensor.name, torch.tensor(values, device=device)

    with ThreadPoolExecutor(8) as pool:
        stored, weights = dict(pool.map(dequantised, gguf.GGUFReader(path).tensors)), {}
    for both, parts in STACKS.items():
        for name in [name for name in stored if name.endswith(f".{both}.weight")]:
            second = config.linear_num_value_heads * (config.linear_value_head_dim if "gate" in both else 1)
            values = stored.pop(name)
            stored |= zip(
                (name.replace(both, part) for part in parts), (values[:-second], values[-second:]), strict=True
            )
    for place in places(config):
        if place.stored_name in stored:
            values = place.restore(stored.pop(place.stored_name))
            weights[place.name] = torch.cat([weights[place.name], values]) if place.name in weights else values
    assert set(stored) <= {"rope_freqs.weight"}
    return weights


@torch.no_grad()
def oracle(path, config, device="cpu"):
    """transformers' model in FP32, with the file's weights dequantised."""
    weights = weights_of(path, config, device)
    with torch.device(device), no_init_weights():
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.tie_weights()
    for name, weight in model.named_parameters():
        weight.copy_(weights.pop(name))
    assert all(name.startswith("mtp.") for name in weights)
    return model.eval()
