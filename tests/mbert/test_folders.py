"""Checkpoint folders as they are published, saved and damaged."""

import json
import os
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch
from transformers import AutoModel, ModernBertForMaskedLM

from inlay import Status
from inlay import _native as native
from inlay._convert import convert
from inlay._native import lib
from tests.client import CPU, CUDA, Backend, Host, open_model, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import edit_json, replace_tensor
from tests.support import refused

TEXTS = checkpoints.PASSAGES[:3] + checkpoints.AWKWARD_TEXTS
[IDS] = random_ids([150], checkpoints.VOCABULARY)
NEW_SPELLING = ["layer_types", "rope_parameters"]


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture(scope="module")
def saved_sentence(tiny, tmp_path_factory):
    prompts = {"query": "search_query: ", "other": "other: "}
    options = {"normalize": True, "max_seq_length": 40, "prompts": prompts, "default_prompt_name": "other"}
    return checkpoints.save_sentence(tmp_path_factory.mktemp("sentence"), tiny, "cls", **options)


@pytest.fixture
def sentence(saved_sentence, tmp_path):
    return shutil.copytree(saved_sentence, tmp_path / "model")


def assert_tokens_match(folder, backend=CPU):
    with Host(folder, backend, max_tokens=256) as host:
        assert relative_error(host.forward([IDS]).tokens, checkpoints.Oracle(folder)(IDS)) <= backend.tolerance


def embed(folder, backend=CPU, **fields):
    with Host(folder, backend, max_tokens=2048) as host:
        return host.embed(TEXTS, **fields)


def assert_vectors_match(folder, backend=CPU, **fields):
    expected = checkpoints.sentence_oracle(folder).encode(TEXTS, **fields)
    assert relative_error(embed(folder, backend, **fields), expected) <= backend.tolerance


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_tensors_and_the_model_prefix(device, tmp_path, dtype):
    assert_tokens_match(checkpoints.save_small(tmp_path, kind=ModernBertForMaskedLM, dtype=dtype), device)


@pytest.mark.parametrize(
    ("remove", "changes"),
    [
        (NEW_SPELLING, {"global_attn_every_n_layers": 2, "global_rope_theta": 500, "local_rope_theta": 50.0}),
        ([*NEW_SPELLING, "global_attn_every_n_layers", "local_attention", "norm_eps", "hidden_activation"], {}),
        ([], {"global_attn_every_n_layers": 1, "global_rope_theta": 7, "layer_norm_eps": 0.5, "unheard_of": [1]}),
        (
            [],
            {
                "local_rope_theta": 50,
                "rope_parameters": {"full_attention": {"rope_theta": 500, "rope_type": "default"}},
            },
        ),
    ],
    ids=["old", "defaults", "new-wins", "kind-by-kind"],
)
def test_config_spellings(folder, remove, changes):
    edit_json(folder / "config.json", remove, **changes)
    assert_tokens_match(folder)


def test_the_old_spelling_of_yarn(folder):
    scaling = {"factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(folder / "config.json", NEW_SPELLING, rope_scaling={"rope_type": "yarn", **scaling})
    assert_tokens_match(folder)
    expected = embed(folder)
    edit_json(folder / "config.json", rope_scaling={"type": "yarn", **scaling})
    assert (embed(folder) == expected).all()


def test_a_null_local_theta_means_the_global_one(folder):
    edit_json(folder / "config.json", NEW_SPELLING, global_rope_theta=500, local_rope_theta=500)
    expected = embed(folder)
    edit_json(folder / "config.json", local_rope_theta=None)
    assert (embed(folder) == expected).all()


def test_a_bare_encoder_is_mean_pooled(device, tiny):
    assert_vectors_match(tiny, device)


@pytest.mark.parametrize(
    "fields", [{}, {"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": "mine "}, {"prompt": ""}], ids=str
)
def test_modules_length_and_prompts(device, saved_sentence, fields):
    assert_vectors_match(saved_sentence, device, **fields)


@pytest.mark.parametrize("flag", ["max_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken", "none"])
def test_the_old_sentence_transformers_layout(sentence, flag):
    flags = {"pooling_mode_mean_tokens": False, **({} if flag == "none" else {f"pooling_mode_{flag}": True})}
    (sentence / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 128, **flags}))
    (sentence / "sentence_bert_config.json").write_text('{"max_seq_length": 25, "do_lower_case": true}')
    modules = json.loads((sentence / "modules.json").read_text())
    for module in modules:
        module["type"] = "sentence_transformers.models." + module["type"].rpartition(".")[2]
    (sentence / "modules.json").write_text(json.dumps(modules))
    assert_vectors_match(sentence)


def test_the_tokenizers_own_padding_and_truncation_are_ignored(device, folder):
    expected = embed(folder, device)
    padding = {"strategy": {"Fixed": 99}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "[PAD]"}
    truncation = {"max_length": 9, "strategy": "LongestFirst", "stride": 0, "direction": "Right"}
    edit_json(folder / "tokenizer.json", padding=padding, truncation=truncation)
    assert (embed(folder, device) == expected).all()
    assert_vectors_match(folder, device)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_behind_links_in_an_awkward_folder(tiny, tmp_path, encoding):
    from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm

    sentence = checkpoints.save_sentence(tmp_path / "model", tiny, steps=[Dense(128, 9), LayerNorm(9)], normalize=True)
    (sentence / "model.safetensors").unlink()
    checkpoints.save_small(sentence, shard="1MB")
    expected, linked = embed(sentence), tmp_path / "mön modèle 模型"
    for path in sentence.rglob("*.json"):
        path.write_text(path.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    shutil.copytree(sentence, linked, copy_function=os.symlink)
    assert (embed(linked) == expected).all()


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "tokenizer.json", "1_Pooling/config.json", "modules.json"]
)
@pytest.mark.parametrize("damage", ["missing", "empty", "truncated", "pipe", "misshapen"])
def test_a_damaged_file_is_named(sentence, name, damage):
    path = sentence / name
    content = path.read_bytes()
    path.unlink()
    if damage == "pipe":
        os.mkfifo(path)
    elif damage == "missing":
        path.symlink_to("nowhere")
    else:
        path.write_bytes({"empty": b"", "truncated": content[: len(content) // 2], "misshapen": b'"a string"'}[damage])
    with refused(Status.BAD_FILE, path):
        open_model(sentence)


@pytest.mark.parametrize(
    ("field", "value", "word"),
    [
        ("model_type", "bert", "bert"),
        ("hidden_activation", "quick_gelu", "quick_gelu"),
        ("is_causal", True, "true"),
        ("partial_rotary_factor", 0.5, "0.5"),
        ("norm_eps", -1, "-1"),
        ("num_attention_heads", 8, "32 or 64"),
        ("num_attention_heads", 0, "32 or 64"),
        ("num_hidden_layers", 10**9, "256"),
        ("vocab_size", 0, "from 1"),
        ("head_dim", 16, "32"),
        ("sliding_window", 5, "64"),
        ("layer_types", ["full_attention"], "4"),
        ("layer_types", ["linear_attention"] * 4, "linear_attention"),
        ("rope_scaling", {"type": "dynamic", "factor": 4}, "dynamic"),
        ("rope_parameters", {"sliding_attention": {"rope_type": "longrope"}}, "longrope"),
        ("quantization_config", {"bits": 4}, "absent"),
    ],
)
def test_an_unsupported_config_value_is_refused_by_name(folder, field, value, word):
    edit_json(folder / "config.json", **{field: value})
    with refused(Status.UNSUPPORTED, "config.json", field, word):
        open_model(folder)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_size": "128"}, ["hidden_size", "string"]),
        ({"local_attention": -1}, ["local_attention", "-1"]),
        ({"rope_parameters": {"rope_theta": 5}}, ["rope_parameters", "full_attention"]),
        ({"intermediate_size": 64}, ["layers.0.mlp.Wi.weight", "[192, 128]", "[128, 128]"]),
        ({"num_hidden_layers": 5, "layer_types": None}, ["no tensor layers.4.attn_norm.weight"]),
    ],
)
def test_a_misshapen_config_is_refused(folder, changes, words):
    edit_json(folder / "config.json", **changes)
    with refused(Status.BAD_FILE, *words):
        open_model(folder)


@pytest.mark.parametrize(
    ("name", "changes", "word"),
    [
        ("1_Pooling/config.json", {"pooling_mode": []}, "pooling_mode"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("config_sentence_transformers.json", {"truncate_dim": 0}, "truncate_dim"),
        ("config.json", {"rope_scaling": {"rope_type": "yarn", "factor": 2, "truncate": False}}, "truncate"),
        ("config.json", {"rope_scaling": {"rope_type": "yarn", "factor": 0}}, "factor"),
        ("sentence_bert_config.json", {"transformer_task": "fill-mask"}, "fill-mask"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"processing_kwargs": {"text": {"max_length": 9}}}, "processing_kwargs"),
        ("sentence_bert_config.json", {"config_args": {"local_attention": 4}}, "config_args"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "message"),
        ("tokenizer_config.json", {"truncation_side": "left"}, "truncation_side"),
    ],
)
def test_an_unsupported_sentence_setting_is_refused_by_name(sentence, name, changes, word):
    edit_json(sentence / name, **changes)
    with refused(Status.UNSUPPORTED, word):
        open_model(sentence)


@pytest.mark.parametrize(
    ("change", "status", "word"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, Status.UNSUPPORTED, "LSTM"),
        ({"type": "my_package.Pooling"}, Status.UNSUPPORTED, "my_package"),
        ({"path": "../elsewhere"}, Status.BAD_FILE, "leaves"),
        ({"path": "/elsewhere"}, Status.BAD_FILE, "leaves"),
    ],
)
def test_foreign_modules_are_refused(sentence, change, status, word):
    modules = json.loads((sentence / "modules.json").read_text())
    modules[1].update(change)
    (sentence / "modules.json").write_text(json.dumps(modules))
    with refused(status, word):
        open_model(sentence)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model.bin.index.json"])
def test_other_weight_files_get_a_remedy(folder, name):
    (folder / "model.safetensors").rename(folder / name)
    with refused(Status.UNSUPPORTED, name, "inlay convert"):
        open_model(folder)


@pytest.mark.parametrize("name", ["pytorch_model.bin", "pytorch_model-00001-of-00001.bin"])
def test_the_converter_leaves_out_variants_of_the_weights(tiny, folder, name):
    tensors = safetensors.torch.load_file(tiny / "model.safetensors")
    (folder / "model.safetensors").unlink()
    torch.save(tensors, folder / name)
    for variant in ("pytorch_model.fp16.bin", "pytorch_model_1.bin", "pytorch_model-00001-of-00001.fp16.bin"):
        torch.save({key: tensor.half() for key, tensor in tensors.items()}, folder / variant)
    assert list(convert(folder)) == [folder / "model.safetensors"]
    assert (embed(folder) == embed(tiny)).all()


def test_a_bad_shard_is_named(tiny, tmp_path):
    folder = checkpoints.save_small(tmp_path, shard="1MB")
    assert (embed(folder) == embed(tiny)).all()
    index = folder / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"]
    other = min(set(places.values()) - {places["final_norm.weight"]})
    for shard, words in [
        (str(tiny / "model.safetensors"), ["shard path", "leaves"]),
        (os.path.relpath(tiny / "model.safetensors", folder), ["shard path", "leaves"]),
        ("absent.safetensors", ["cannot read", "absent.safetensors"]),
        (other, [other, "no tensor final_norm.weight"]),
    ]:
        edit_json(index, weight_map={**places, "final_norm.weight": shard})
        with refused(Status.BAD_FILE, *words):
            open_model(folder)


def test_a_git_lfs_pointer_is_recognised(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\nsize 95332048\n")
    with refused(Status.BAD_FILE, "git lfs pull"):
        open_model(folder)


def test_bad_tensors_are_named(device, folder):
    replace_tensor(folder, "layers.2.attn.Wo.weight", lambda tensor: tensor / 0)
    with refused(Status.BAD_FILE, "layers.2.attn.Wo.weight", "NaN"):
        Host(folder, device)
    replace_tensor(folder, "final_norm.weight", lambda tensor: tensor.to(torch.int8))
    with refused(Status.UNSUPPORTED, "final_norm.weight", "I8"):
        open_model(folder, device)


def test_an_adapter_is_refused_until_it_is_merged(device, folder, tmp_path):
    import peft

    targets = peft.LoraConfig(target_modules=["Wqkv"], init_lora_weights=False)
    adapted = peft.get_peft_model(AutoModel.from_pretrained(folder), targets)
    adapted.save_pretrained(folder)
    with refused(Status.UNSUPPORTED, "adapter_config.json", "merge_and_unload"):
        open_model(folder, device)
    merged = shutil.copytree(folder, tmp_path / "merged", ignore=shutil.ignore_patterns("adapter_*"))
    adapted.merge_and_unload().save_pretrained(merged)
    assert_tokens_match(merged, device)


@pytest.mark.parametrize(
    "name", ["layers.1.attn.Wqkv.lora_A.weight", "layers.3.mlp.Wo.weight_scale_inv", "layers.0.attn.Wo.bias"]
)
def test_a_tensor_that_would_not_be_applied_is_refused(folder, name):
    tensors = safetensors.torch.load((folder / "model.safetensors").read_bytes())
    safetensors.torch.save_file(tensors | {name: torch.ones(128)}, folder / "model.safetensors")
    with refused(Status.UNSUPPORTED, name):
        open_model(folder)


def test_an_overflow_is_an_error_and_not_a_vector(any_precision, folder):
    has_range = any_precision.precision in ("f32", "tf32", "bf16")
    replace_tensor(folder, "layers.1.mlp.Wi.weight", lambda tensor: tensor * 1e4)
    if has_range:
        assert np.isfinite(embed(folder, any_precision)).all()
        replace_tensor(folder, "layers.1.mlp.Wi.weight", lambda tensor: tensor * 1e21)
    with refused(Status.NON_FINITE, "texts[0]", "overflowed"):
        embed(folder, any_precision)


def test_a_file_that_shrinks_after_open_fails_the_load(folder):
    with Host(folder, max_tokens=8) as host:
        model = open_model(folder)
        os.truncate(folder / "model.safetensors", 20_000)
        with refused(Status.BAD_FILE, "model.safetensors"):
            lib.mbert_model_load(model, host.weights.address, host.weights.size, None)
        lib.mbert_model_destroy(model)


def test_devices_refuse_what_they_cannot_run(tiny, tmp_path):
    with refused(Status.UNSUPPORTED, "precision is F16", "F32"):
        open_model(tiny, Backend("cpu", "f16"))
    with refused(Status.UNSUPPORTED, "precision is Fp8", "F32, BF16 or INT8"):
        open_model(tiny, Backend("cpu", "fp8"))
    with refused(Status.BAD_FILE, "is not a folder"):
        open_model(tiny / "config.json")
    odd = checkpoints.save_small(tmp_path, hidden_size=96, num_attention_heads=3)
    assert_tokens_match(odd)
    with refused(Status.UNSUPPORTED, "hidden_size is 96", "multiple of 64"):
        open_model(odd, CUDA)


def test_model_info(saved_sentence):
    model = open_model(saved_sentence, CUDA, precision=0)
    info = native.get_info(native.mbert_model_info, lib.mbert_model_get_info, model)
    lib.mbert_model_destroy(model)
    sizes = (info.hidden_size, info.dimension, info.vocabulary_size, info.max_positions, info.max_length)
    assert sizes == (128, 128, 512, 1024, 40)
    assert (info.pooling, info.normalize, info.precision) == (native.POOLINGS["cls"], 1, native.PRECISIONS["f16"])
