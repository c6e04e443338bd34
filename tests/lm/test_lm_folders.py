"""Folders as they are published, and those that must be refused."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from inlay import Status
from tests.client import CUDA, random_ids
from tests.lm.checkpoints import change_config, oracle
from tests.lm.labs import Lab, open_model
from tests.support import refused

[IDS] = random_ids([20], 301)


def logits(folder):
    with Lab(folder, slots=1) as lab:
        return lab.feed(IDS, [18]).tobytes()


def change_tensors(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.fixture
def copy(tiny_lm, tmp_path):
    return lambda architecture: shutil.copytree(tiny_lm(architecture), tmp_path / "copy")


def test_qwen_with_a_vision_tower_and_a_multi_token_head(tiny_lm, copy):
    folder, others = copy("qwen"), ["model.visual.merger.norm.weight", "mtp.fc.weight"]
    text = json.loads((folder / "config.json").read_text())
    del text["layer_types"]
    whole = {"model_type": "qwen3_5", "text_config": text | {"full_attention_interval": 2}, "tie_word_embeddings": True}
    (folder / "config.json").write_text(json.dumps(whole))

    def rename(tensors):
        plain = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items()}
        named = {name.replace("model.", "model.language_model.", 1): tensor for name, tensor in plain.items()}
        return named | {name: torch.ones(3) for name in others}

    assert logits(change_tensors(folder, rename)) == logits(tiny_lm("qwen"))


@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("granite", {"layer_types": ["mamba", "attention", "mamba"]}),
        ("mamba2", {"time_step_limit": [0.0, float("inf")], "_name_or_path": 'to "Infinity" and beyond'}),
        ("llama", {"remove": ["rope_parameters"], "rope_theta": 100000, "rope_scaling": None}),
    ],
)
def test_older_spellings_of_a_config(tiny_lm, copy, architecture, changes):
    assert logits(change_config(copy(architecture), **changes)) == logits(tiny_lm(architecture))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_has_saved(tiny_lm, copy, encoding):
    path = copy("mamba2") / "config.json"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert logits(path.parent) == logits(tiny_lm("mamba2"))


def test_shards(tiny_lm, tmp_path):
    oracle(tiny_lm("granite")).save_pretrained(tmp_path, max_shard_size="600KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2 and logits(tmp_path) == logits(tiny_lm("granite"))


@pytest.mark.parametrize(
    ("architecture", "changes", "words"),
    [
        ("granite", {"num_local_experts": 8}, ["num_local_experts", "experts are not"]),
        ("qwen", {"model_type": "qwen3_5_moe_text"}, ["model_type", "experts are not"]),
        ("llama", {"model_type": "gpt2"}, ["gpt2", "llama", "mamba2"]),
        ("llama", {"rope_parameters": {"rope_type": "longrope", "factor": 2.0}}, ["rope_type", "longrope"]),
        ("qwen", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, ["rope_type", "yarn"]),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 8.0}}, ["low_freq_factor is absent"]),
        ("llama", {"partial_rotary_factor": 0.5}, ["partial_rotary_factor"]),
        ("llama", {"attention_bias": True}, ["attention_bias"]),
        ("llama", {"hidden_act": "gelu"}, ["hidden_act", "gelu"]),
        ("llama", {"num_key_value_heads": 4}, ["num_key_value_heads", "divisor"]),
        ("llama", {"quantization_config": {"quant_method": "awq"}}, ["quantization_config"]),
        ("qwen", {"layer_types": ["linear_attention", "sliding_attention", "mamba"]}, ["sliding_attention"]),
        ("qwen", {"layer_types": ["linear_attention"]}, ["layer_types", "3"]),
        ("granite", {"position_embedding_type": "alibi"}, ["position_embedding_type", "alibi"]),
        ("mamba2", {"use_bias": True}, ["use_bias"]),
        ("mamba2", {"time_step_limit": [2.0, 1.0]}, ["time_step_limit"]),
        ("llama", {"num_hidden_layers": 1}, ["model.layers.1.", "no place"]),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(copy, architecture, changes, words):
    with refused(Status.UNSUPPORTED, *words):
        open_model(change_config(copy(architecture), **changes))


def test_a_shape_that_only_the_cpu_has(copy):
    with refused(Status.UNSUPPORTED, "head_dim", 32, "on CUDA"):
        open_model(change_config(copy("llama"), head_dim=32), CUDA)


@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_missing_tensor(copy, name):
    with refused(Status.BAD_FILE, "no tensor", name):
        open_model(change_tensors(copy("llama"), lambda tensors: {key: tensors[key] for key in tensors if key != name}))


@pytest.mark.parametrize(
    "name", ["model.layers.0.self_attn.q_proj.bias", "model.layers.0.self_attn.q_norm.weight", "x"]
)
def test_an_extra_tensor(copy, name):
    with refused(Status.UNSUPPORTED, f"tensor {name},"):
        open_model(change_tensors(copy("llama"), lambda tensors: tensors | {name: torch.ones(64)}))
