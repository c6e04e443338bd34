"""The files that load and those that are refused, the converter, and text generation."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from inlay import Status, mamba3
from inlay.mamba3 import Shape
from tests.mamba3.labs import model_reference
from tests.oracles import mamba3 as reference
from tests.support import child_environment, refused
from tests.tensors import error, same_bits

MAMBA_RS = Path(__file__).with_name("mamba-rs-model.safetensors")
SHAPE = Shape(
    32, 2, head_size=16, state_size=16, mlp_size=128, vocabulary_size=272, logits_size=272, tie_embeddings=True
)
WEIGHTS = reference.random_weights(SHAPE)
IDS = torch.tensor([[5, 271, 0, 17, 100]])


@pytest.fixture
def folder(tmp_path):
    return reference.save_official(tmp_path / "my módel", SHAPE, WEIGHTS)


def logits(source, **options):
    with mamba3.Model(source, "cpu", **options) as model:
        return model.prefill(model.new_states(1), IDS)


def edit(folder, ssm_cfg=(), **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    config["ssm_cfg"].update(ssm_cfg)
    (folder / "config.json").write_text(json.dumps(config))


def convert(folder):
    return subprocess.run(
        [sys.executable, "-m", "inlay", "convert", folder], capture_output=True, text=True, env=child_environment()
    )


@pytest.mark.parametrize("activation", [None, "softplus"])
def test_the_official_layout(folder, activation):
    """The config's MLP width and vocabulary are rounded up, and its mimo_rank means nothing."""
    edit(folder, d_intermediate=100, vocab_size=260)
    shape = Shape(**vars(SHAPE) | {"a_activation": activation or "heavy_tail"})
    expected = model_reference(shape, reference.in_float64(WEIGHTS, "cpu"), IDS)[0]
    assert error(logits(folder, a_activation=activation), expected) < 1e-5
    assert same_bits(logits(folder / "model.safetensors"), logits(folder))


def test_a_tied_head_that_is_not_the_embedding_is_refused(folder):
    stored = load_file(folder / "model.safetensors")
    save_file(stored | {"lm_head.weight": stored["backbone.embedding.weight"].flip(0)}, folder / "model.safetensors")
    with refused(Status.BAD_FILE, "lm_head.weight", "tie_embeddings"):
        logits(folder)


def test_an_untied_head_groups_and_the_output_norm(tmp_path):
    shape = Shape(32, 1, 96, 8, 12, 2, 1.0, a_floor=0.7, output_norm=True, vocabulary_size=272, logits_size=272)
    weights = reference.random_weights(shape)
    expected = model_reference(shape, reference.in_float64(weights, "cpu"), IDS)[0]
    assert error(logits(reference.save_official(tmp_path, shape, weights)), expected) < 1e-5


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_from_a_windows_editor(folder, encoding):
    expected, path = logits(folder), folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert same_bits(logits(folder), expected)


@pytest.mark.parametrize(
    ("changes", "status", "words"),
    [
        ({"ssm_cfg": {"is_mimo": True}}, Status.UNSUPPORTED, "MIMO"),
        ({"ssm_cfg": {"layer": "Mamba2"}}, Status.UNSUPPORTED, "Mamba2"),
        ({"attn_layer_idx": [1]}, Status.UNSUPPORTED, "attention layers"),
        ({"rms_norm": False}, Status.UNSUPPORTED, "rms_norm"),
        ({"ssm_cfg": {"headdim": 12}}, Status.UNSUPPORTED, "(headdim) is 12"),
        ({"ssm_cfg": {"rope_fraction": 0.25}}, Status.UNSUPPORTED, "rope_fraction is 0.25"),
        ({"n_layer": 2**31}, Status.UNSUPPORTED, "layers is 2147483648"),
        ({"d_model": "32"}, Status.BAD_FILE, "d_model"),
        ({"pad_vocab_size_multiple": 0}, Status.BAD_FILE, "pad_vocab_size_multiple"),
        ({"n_layer": 3}, Status.BAD_FILE, "no tensor backbone.layers.2."),
        ({"n_layer": 1}, Status.BAD_FILE, "has a tensor backbone.layers.1."),
        ({"tie_embeddings": False}, Status.BAD_FILE, "no tensor lm_head.weight"),
        ({"ssm_cfg": {"d_state": 32}}, Status.BAD_FILE, "backbone.layers.0.mixer.in_proj.weight"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(folder, changes, status, words):
    edit(folder, **changes)
    with refused(status, words, folder):
        logits(folder)


def test_weights_beyond_f16_are_refused(lab, folder):
    save_file(
        WEIGHTS | {"backbone.embedding.weight": 1e7 * WEIGHTS["backbone.embedding.weight"]},
        folder / "model.safetensors",
    )
    with refused(Status.UNSUPPORTED, "backbone.embedding.weight" if lab.device == "cuda" else "the CPU runs only F32"):
        mamba3.Model(folder, lab.device, "f16")


def test_older_mamba_rs_files_without_an_input_projection(tmp_path):
    with safe_open(MAMBA_RS, "pt") as file:
        notes = {
            key: value
            for key, value in file.metadata().items()
            if key not in ("is_outproj_norm", "rms_norm_eps", "scan_mode")
        }
    stored = load_file(MAMBA_RS) | {"input_proj.weight": torch.zeros(0), "input_proj.bias": torch.zeros(0)}
    save_file(stored, tmp_path / "old", notes)
    shape = mamba3.Model(tmp_path / "old", "cpu").shape
    assert (shape.input_size, shape.output_norm, shape.groups, shape.norm_epsilon) == (0, False, 2, pytest.approx(1e-5))
    for change, status, words in [
        ({"mamba_version": "2"}, Status.UNSUPPORTED, "mamba_version 2"),
        ({"d_state": "x"}, Status.BAD_FILE, "d_state"),
    ]:
        save_file(stored, tmp_path / "old", notes | change)
        with refused(status, words):
            mamba3.Model(tmp_path / "old", "cpu")


def test_the_error_for_a_pickle_gives_the_command_that_converts_it(folder):
    expected, stored = (
        logits(folder),
        {name: value.clone() for name, value in load_file(folder / "model.safetensors").items()},
    )
    (folder / "model.safetensors").unlink()
    torch.save(stored | {"lm_head.weight": stored["backbone.embedding.weight"]}, folder / "pytorch_model.bin")
    for source in (folder, folder / "pytorch_model.bin"):
        with refused(Status.UNSUPPORTED, f'python -m inlay convert "{folder}"'):
            logits(source)
    assert convert(folder).stdout == f"Wrote {folder / 'model.safetensors'}\n"
    assert same_bits(logits(folder), expected) and len(list(folder.iterdir())) == 3


def test_the_converter_runs_no_code_and_overwrites_nothing(tmp_path):
    from inlay._convert import convert

    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    for stored, words in [({"weight": Payload()}, "holds more than weights"), ([torch.ones(1)], "not a state dict")]:
        torch.save(stored, tmp_path / "pytorch_model.bin")
        with pytest.raises(ValueError, match=words):
            list(convert(tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["pytorch_model.bin"]
    (tmp_path / "model.safetensors").write_text("mine")
    with pytest.raises(ValueError, match="lacks a model"):
        list(convert(tmp_path))


def test_the_converter_serves_encoders(tiny, tmp_path):
    import shutil

    import inlay
    from inlay._convert import convert

    folder = Path(shutil.copytree(tiny, tmp_path / "encoder"))
    tensors = list(load_file(tiny / "model.safetensors").items())
    (folder / "model.safetensors").unlink()
    for shard in range(2):
        torch.save(dict(tensors[shard::2]), folder / f"pytorch_model-0000{shard + 1}-of-00002.bin")
    assert list(convert(folder)) == [folder / "model.safetensors"]
    assert (
        inlay.Encoder(folder, device="cpu").encode(["a text"]) == inlay.Encoder(tiny, device="cpu").encode(["a text"])
    ).all()


@pytest.fixture
def words(tmp_path):
    """A tokenizer.json with a token for each byte, as a Windows editor saves it, and with padding of its own."""
    tokenizer = Tokenizer(
        models.BPE({piece: index for index, piece in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    plain = Tokenizer.from_str(tokenizer.to_str())
    tokenizer.enable_padding(length=64)
    (tmp_path / "tokenizer.json").write_text(tokenizer.to_str(pretty=True), "utf-8-sig", newline="\r\n")
    return tmp_path / "tokenizer.json", plain


def test_generated_text_streams_whole_characters_until_a_special_token(lab, tmp_path, words):
    (path, tokenizer), text = words, "Tides: Ebbe → 潮汐 🌊 done"
    ids = torch.tensor([tokenizer.encode(text + "<end>xx").ids]).to(lab.device)
    trainer = lab.trainer(SHAPE, learning_rate=0.01)
    for _ in range(60):
        trainer.step(ids[:, :-1], ids[:, 1:])
    trainer.save(tmp_path / "model.safetensors")
    with mamba3.Model(tmp_path, lab.device) as model:
        pieces = list(model.generate("Tides", path))
        assert "".join(pieces) == text[5:] and {"潮", "🌊"} <= set(pieces)
        assert "".join(model.generate("Tides", path, 3)) == ": E"
        drawn = [list(model.generate_ids([1], 20, temperature=3, top_p=0.99, seed=seed)) for seed in (1, 1, 2)]
        assert drawn[0] == drawn[1] != drawn[2]
        with refused(Status.BAD_FILE, "no readable tokenizer.json"):
            next(model.generate("a", tmp_path / "model.safetensors"))
        with pytest.raises(ValueError, match="the prompt must have tokens"):
            next(model.generate("", path))
