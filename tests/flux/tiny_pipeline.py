"""The smallest folder of a whole pipeline, with tokenizers in the files that FLUX.1 has. Needs no PyTorch."""

import json

import numpy as np
from safetensors.numpy import save_file
from tokenizers.pre_tokenizers import ByteLevel

from tests.flux import tiny_model, tiny_vae

WEIGHTS = "diffusion_pytorch_model.safetensors"
MERGES = ["t h", "th e</w>", "i n", "t i", "ti d", "tid e</w>", "Ã ¶", "' s</w>", "in g</w>"]
LETTERS = sorted(ByteLevel.alphabet())
START, END = "<|startoftext|>", "<|endoftext|>"
CLIP_TOKENS = [
    *LETTERS,
    *(f"{letter}</w>" for letter in LETTERS),
    *(merge.replace(" ", "") for merge in MERGES),
    START,
    END,
]
T5_PIECES = ["<pad>", "</s>", "<unk>", *"▁abcdefghijklmnopqrstuvwxyzT.,", "▁the", "▁tide", "in", "▁a"]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")


def _added(content, normalized=False):
    return dict.fromkeys(["lstrip", "rstrip", "single_word"], False) | {
        "content": content,
        "normalized": normalized,
        "special": True,
    }


def save_tokenizers(folder):
    write_json(folder / "tokenizer/vocab.json", {token: id for id, token in enumerate(CLIP_TOKENS)})
    (folder / "tokenizer/merges.txt").write_text("\n".join(["#version: 0.2", *MERGES, ""]), encoding="utf-8")
    table = {CLIP_TOKENS.index(token): _added(token, token == START) for token in (START, END)}
    config = {"bos_token": START, "eos_token": END, "pad_token": END, "unk_token": END, "added_tokens_decoder": table}
    write_json(
        folder / "tokenizer/tokenizer_config.json",
        config | {"model_max_length": 77, "tokenizer_class": "CLIPTokenizer"},
    )

    pieces = [[piece, 0.0 if id < 3 else -3 - id / 100] for id, piece in enumerate(T5_PIECES)]
    texts = [{"Sequence": {"id": id, "type_id": 0}} for id in "AB"]
    end, ends = {"SpecialToken": {"id": "</s>", "type_id": 0}}, {"</s>": {"id": "</s>", "ids": [1], "tokens": ["</s>"]}}
    steps = {
        "added_tokens": [_added(piece) | {"id": id} for id, piece in enumerate(T5_PIECES[:3])],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [texts[0], end],
            "pair": texts,
            "special_tokens": ends,
        },
    }
    write_json(
        folder / "tokenizer_2/tokenizer.json", steps | {"model": {"type": "Unigram", "unk_id": 2, "vocab": pieces}}
    )
    config = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>", "extra_ids": 0, "model_max_length": 512}
    write_json(folder / "tokenizer_2/tokenizer_config.json", config | {"tokenizer_class": "T5TokenizerFast"})


def _random(shapes):
    rng = np.random.default_rng(0)
    return {name: rng.normal("norm" in name, 0.1, shape).astype(np.float16) for name, shape in shapes.items()}


def clip_shapes(width=64):
    modules = {f"self_attn.{name}_proj": (width, width) for name in ("q", "k", "v", "out")}
    modules |= {"mlp.fc1": (width, width), "mlp.fc2": (width, width), "layer_norm1": (width,), "layer_norm2": (width,)}
    modules = {f"encoder.layers.0.{name}": shape for name, shape in modules.items()} | {"final_layer_norm": (width,)}
    shapes = {
        "embeddings.token_embedding.weight": (len(CLIP_TOKENS), width),
        "embeddings.position_embedding.weight": (77, width),
    }
    for name, shape in modules.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return {f"text_model.{name}": shape for name, shape in shapes.items()}


def t5_shapes(width=64, mlp=64, layers=1, vocabulary=64):
    layer = {f"0.SelfAttention.{name}": (width, width) for name in "qkvo"}
    layer |= {f"1.DenseReluDense.wi_{half}": (mlp, width) for half in (0, 1)} | {"1.DenseReluDense.wo": (width, mlp)}
    layer |= {"0.layer_norm": (width,), "1.layer_norm": (width,)}
    shapes = {f"encoder.block.{index}.layer.{name}": shape for index in range(layers) for name, shape in layer.items()}
    shapes["encoder.block.0.layer.0.SelfAttention.relative_attention_bias"] = 32, width // 64
    shapes |= {"shared": (vocabulary, width), "encoder.final_layer_norm": (width,)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def t5_tensors():
    return _random(t5_shapes())


def save_encoders(folder):
    save_tokenizers(folder)
    config = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "hidden_act": "quick_gelu"}
    write_json(folder / "text_encoder/config.json", config | {"eos_token_id": 2, "layer_norm_eps": 1e-5})
    save_file(_random(clip_shapes()), folder / "text_encoder/model.safetensors")
    config = {"d_model": 64, "num_layers": 1, "feed_forward_proj": "gated-gelu", "layer_norm_epsilon": 1e-6}
    write_json(folder / "text_encoder_2/config.json", config | {"relative_attention_max_distance": 128})
    save_file(t5_tensors(), folder / "text_encoder_2/model.safetensors")
    return folder


def save(folder):
    save_encoders(folder)
    config = {"_class_name": "FlowMatchEulerDiscreteScheduler", "use_dynamic_shifting": True, "shift": 3.0}
    write_json(folder / "scheduler/scheduler_config.json", config | {"base_shift": 0.5, "max_image_seq_len": 4096})
    for part in ("transformer", "vae"):
        (folder / part).mkdir()
    tiny_model.save(folder / "transformer" / WEIGHTS, pooled=64)
    tiny_vae.save(folder / "vae" / WEIGHTS, widths=[32] * 4)
    return folder
