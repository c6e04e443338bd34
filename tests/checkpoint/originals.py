"""The smallest files that reach every part of each reader. Each function fills a folder."""

import base64
import json
import shutil

import tokenizers
import torch
from safetensors.torch import save_file
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers, processors
from transformers import ModernBertForSequenceClassification, ModernBertForTokenClassification

from inlay.mamba3 import Shape
from tests.flux import encoder_files, tiny_model, tiny_pipeline, tiny_vae
from tests.lm import checkpoints as language_models
from tests.lm import fixed_model, gguf_files, talkers
from tests.lm.gguf_files import Contents, encode
from tests.mbert import checkpoints
from tests.oracles import mamba3 as mamba3_reference
from tests.support import ROOT

ENCODER = {"hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64, "num_hidden_layers": 2}
SPECIAL = ["[UNK]", "[CLS]", "[SEP]"]
PIECES = [*SPECIAL, *"▁abcdefghijklmnopqrstuvwxyz.,", "▁the", "▁tide", "##e", "##s"]


def character_map(trie_bytes=1024, replacements=b"x\0"):
    """SentencePiece's normaliser, with an empty trie of 1,024 bytes."""
    return trie_bytes.to_bytes(4, "little") + bytes(1024) + replacements


def precompiled(**changes):
    return {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(character_map(**changes)).decode()}


def classifier(folder):
    """Byte-level BPE, YaRN and a head for sequences."""
    yarn = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
    yarn |= {"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 0.5}
    rope = {"full_attention": yarn, "sliding_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}
    checkpoints.save_small(folder, kind=ModernBertForSequenceClassification, **ENCODER)
    checkpoints.edit_json(folder / "config.json", rope_parameters=rope, id2label={"0": "ebb", "1": "flood"})


def tagger(folder):
    """WordPiece, shards of bf16 and a head for tokens."""
    checkpoints.save_small(folder, kind=ModernBertForTokenClassification, dtype=torch.bfloat16, shard="99KB", **ENCODER)
    words = tokenizers.Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(PIECES)}, unk_token="[UNK]"))
    words.normalizer, words.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    words.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.BertPreTokenizer(), pre_tokenizers.FixedLength(9)])
    words.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    words.add_special_tokens(SPECIAL)
    words.enable_padding(length=8)
    words.enable_truncation(8, stride=2)
    words.save(str(folder / "tokenizer.json"))


def sentence(folder):
    """Unigram behind a long pipeline, and every kind of module."""
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm

    encoder = checkpoints.save_small(folder / "encoder", **ENCODER)
    options = {"prompts": {"query": "query: "}, "default_prompt_name": "query", "truncate_dim": 4}
    steps = [Dense(64, 8), LayerNorm(8)]
    checkpoints.save_sentence(folder, encoder, "mean", True, 40, steps, include_prompt=False, **options)
    shutil.rmtree(encoder)
    words = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in PIECES], 0))
    steps = [normalizers.Precompiled(character_map()), normalizers.Replace(Regex(" {2,}"), " "), normalizers.NFKC()]
    words.normalizer = normalizers.Sequence([*steps, normalizers.Strip(), normalizers.Prepend(" ")])
    steps = [pre_tokenizers.Split(Regex(r"\d+(?!\.)"), "isolated"), pre_tokenizers.Punctuation()]
    words.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.Metaspace()])
    steps = [processors.ByteLevel(), processors.RobertaProcessing(("[SEP]", 2), ("[CLS]", 1))]
    words.post_processor, words.decoder = processors.Sequence(steps), decoders.Metaspace()
    words.add_special_tokens(SPECIAL)
    words.add_tokens([tokenizers.AddedToken("tide", lstrip=True, rstrip=True)])
    words.save(str(folder / "tokenizer.json"))


def official(folder):
    shape = Shape(16, 2, head_size=8, state_size=8, mlp_size=128, vocabulary_size=32, logits_size=32)
    mamba3_reference.save_official(folder, shape, mamba3_reference.random_weights(shape))


def mamba_rs(folder):
    shutil.copy(ROOT / "tests/mamba3/mamba-rs-model.safetensors", folder / "model.safetensors")


def trained(folder):
    shutil.copy(ROOT / "tests/states/mamba3-model-2.safetensors", folder / "model.safetensors")


def saved_state(folder):
    shutil.copy(ROOT / "tests/states/mamba3-state-2.safetensors", folder / "state.safetensors")


def _save_decoder(folder, architecture, **changes):
    """Only the files that a model without its tokenizer reads."""
    language_models.save_tiny(folder, architecture, hidden_size=16, vocab_size=20, **changes)
    (folder / "generation_config.json").unlink()


def llama(folder):
    """With Llama 3's RoPE."""
    rope = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "original_max_position_embeddings": 64}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    _save_decoder(folder, "llama", dtype=torch.bfloat16, rope_parameters=rope, head_dim=16, num_attention_heads=4)


def qwen(folder):
    sizes = {"head_dim": 64, "num_attention_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
    _save_decoder(folder, "qwen", **sizes)


def granite(folder):
    fixed_model.save(folder)


def mamba2(folder):
    _save_decoder(folder, "mamba2", head_dim=8, state_size=8, num_heads=4)


def saved_slot(folder):
    shutil.copy(fixed_model.SAVED_SLOT, folder / "slot.safetensors")


def talker(folder):
    """With a tokenizer, a chat template and every setting of generation_config.json that is read."""
    talkers.save(folder, template="thinking", hidden_size=16, num_attention_heads=2, head_dim=8, num_hidden_layers=1)
    sampling = {
        "do_sample": True,
        "temperature": 0.7,
        "top_k": 9,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
    }
    talkers.edit(folder / "generation_config.json", eos_token_id=[0, 5], num_beams=1, **sampling)


def _save_gguf(folder, architecture, tokenizer=None, **changes):
    """With the tokenizer, and matrices of every type."""
    source = talkers.save(folder / "source", architecture, "thinking", tokenizer, **changes)
    config = language_models.config_of(architecture, vocab_size=talkers.VOCABULARY, **changes)
    contents = gguf_files.random_contents(config, gguf_files.mixed, stacked=True, has_head=architecture == "qwen")
    contents.keys |= gguf_files.tokenizer_keys(source, config.vocab_size, "qwen35")
    contents.keys |= {"general.sampling.temp": 0.7, "general.sampling.top_k": 9}
    shutil.rmtree(source)
    return contents


SMALL_ATTENTION = {"hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}


def qwen_gguf(folder):
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "intermediate_size": 256}
    layers = ["linear_attention", "full_attention"]
    _save_gguf(folder, "qwen", **SMALL_ATTENTION, **sizes, layer_types=layers).write(folder / "model.gguf")


def granite_gguf(folder):
    """In two parts, with a SentencePiece tokenizer."""
    sizes = {"mamba_n_heads": 4, "mamba_d_state": 8, "layer_types": ["mamba", "attention"]}
    contents = _save_gguf(folder, "granite", talkers.sentence_piece_tokenizer(), **SMALL_ATTENTION, **sizes)
    contents.write(folder / "model.gguf", split_max_tensors=len(contents.tensors) - 5)


def flux_block(folder):
    """In diffusers' names, with both of ComfyUI's ways to give a format."""
    block, settings = "single_transformer_blocks.0.", {"format": "float8_e4m3fn", "full_precision_matrix_mult": False}
    shapes = dict.fromkeys(["attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp"], (128, 128))
    tensors = {"attn.norm_q.weight": torch.ones(128), "attn.norm_k.weight": torch.ones(128)}
    for name, shape in (shapes | {"norm.linear": (384, 128), "proj_out": (128, 256)}).items():
        tensors[f"{name}.weight"] = torch.full(shape, 0.25).to(torch.float8_e4m3fn)
        tensors |= {f"{name}.bias": torch.zeros(shape[0]), f"{name}.weight_scale": torch.tensor(0.5)}
    tensors["proj_out.comfy_quant"] = torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
    notes = {"format": "pt", "_quantization_metadata": json.dumps({"layers": {f"{block}norm.linear": settings}})}
    save_file({block + name: tensor for name, tensor in tensors.items()}, folder / "model.safetensors", notes)


def flux_fp8(folder):
    """A whole transformer with scales and a layer's format, and a LoRA."""
    tensors = {name: torch.tensor(values).to(torch.float8_e4m3fn) for name, values in tiny_model.tensors().items()}
    tensors["double_blocks.0.img_attn.proj.weight_scale"] = torch.full((128, 1), 0.5)
    tensors["single_blocks.0.linear1.scale_weight"] = torch.tensor(0.5)
    notes = {"_quantization_metadata": json.dumps({"layers": {"img_in": {"format": "float8_e4m3fn"}}})}
    save_file(tensors, folder / "model.safetensors", notes)
    tiny_model.save_lora(folder / "lora.safetensors")


def flux_pipeline(folder):
    tiny_pipeline.save(folder)


def t5_scaled(folder):
    state = {name: torch.tensor(values) for name, values in tiny_pipeline.t5_tensors().items()}
    encoder_files.save_fp8(state, folder / "t5.safetensors", "weight_scale")


def t5_gguf(folder):
    encoder_files.save_gguf(
        {name: torch.tensor(one) for name, one in tiny_pipeline.t5_tensors().items()}, folder / "t5.gguf"
    )


def vae_file(folder):
    tiny_vae.save(folder / "ae.safetensors", widths=[32, 32])


def vae_folder(folder):
    from tests.oracles.flux_vae import random_vae

    random_vae(widths=(4, 8), norm_num_groups=2, layers_per_block=1, use_post_quant_conv=True).save_pretrained(folder)


def flux_gguf(folder):
    kinds = {1: "F32", 2: "Q4_0"}
    tensors = {
        name: encode(values, kinds[values.ndim] if "blocks." in name else "F16")
        for name, values in tiny_model.tensors().items()
    }
    Contents({"general.architecture": "flux"}, tensors).write(folder / "model.gguf")
    tiny_model.save_lora(folder / "lora.safetensors")
