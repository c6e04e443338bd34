"""GGUF's weights against transformers in FP32 with the same weights dequantised, and loading in 8 bits."""

import dataclasses

import numpy as np
import pytest
import torch

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests.client import CPU, CUDA, random_ids, relative_error
from tests.lm import checkpoints, gguf_files, published, slot_calls
from tests.lm.chats import Words
from tests.lm.checkpoints import config_of, logits_of
from tests.lm.draft_calls import draft
from tests.lm.gguf_files import KINDS, WIDE
from tests.lm.labs import Lab
from tests.lm.multi_token import Head, add_head
from tests.lm.test_lm_accuracy import OTHER_CONFIGS, assert_close
from tests.lm.test_lm_drafts import TOLERANCES as HEAD_TOLERANCES
from tests.lm.test_lm_drafts import WITH_HEAD
from tests.support import refused

(IDS,) = random_ids([110], 301)
# A call of each size that has products of its own, and then decoding.
PIECES = [70, 3, 12, 22]


def at(precision, backend=CPU):
    return dataclasses.replace(backend, precision=precision)


def logits(path, backend=CPU):
    with Lab(path, backend, slots=1) as lab:
        return lab.feed(IDS, PIECES)


def assert_is_its_oracle(path, config, architecture, backend):
    assert_close(logits(path, backend), logits_of(gguf_files.oracle(path, config), IDS), architecture, backend)


@pytest.mark.parametrize("kind", KINDS)
def test_every_type(tmp_path, device, kind):
    config = config_of("llama", **WIDE["llama"])
    assert_is_its_oracle(gguf_files.write_random(tmp_path / "a.gguf", config, kind), config, "llama", device)


def test_types_that_differ_within_a_stack(tmp_path, architecture, backend):
    config = config_of(architecture, **WIDE[architecture])
    path = gguf_files.write_random(tmp_path / "a.gguf", config, gguf_files.mixed)
    assert_is_its_oracle(path, config, architecture, backend)


def test_qwens_stacked_projections_beside_a_multi_token_head(tmp_path, device):
    config = config_of("qwen", **WIDE["qwen"])
    path = gguf_files.write_random(tmp_path / "a.gguf", config, gguf_files.q4_k_m(config), stacked=True, has_head=True)
    assert_is_its_oracle(path, config, "qwen", device)


def test_a_converted_folder_is_the_same_model(tiny_lm, tmp_path, architecture, device):
    folder = tiny_lm(architecture)
    path = gguf_files.convert(folder, tmp_path / "a.gguf")
    assert_close(logits(path, device), logits_of(checkpoints.oracle(folder), IDS), architecture, device)


def test_a_files_multi_token_head_is_the_folders(tmp_path, device):
    folder = add_head(checkpoints.save_tiny(tmp_path / "folder", "qwen"))
    head, held = Head(folder), list(map(int, IDS[:20]))
    with Lab(gguf_files.convert(folder, tmp_path / "a.gguf"), device, **WITH_HEAD) as lab:
        lab.prefill([held])
        [drafts], [rows], status = draft(lab, [7], 3, [0], with_logits=True)
    expected = head.logits(held, head.hidden_states(held), [7, *drafts[:-1]])
    assert status == 0 and max(map(relative_error, rows, expected)) < HEAD_TOLERANCES[device.precision]


# GGUF has no key for limits on the time step.
@pytest.mark.parametrize("name", [name for name in OTHER_CONFIGS if name != "mamba2-limited-steps"])
def test_other_configs(tmp_path, name):
    architecture, changes = OTHER_CONFIGS[name]
    folder = checkpoints.save_tiny(tmp_path, architecture, **changes)
    path = gguf_files.convert(folder, tmp_path / "a.gguf", stacked=True)
    assert_close(logits(path), logits_of(checkpoints.oracle(folder), IDS), architecture, CPU)


def eight_bit_blocks(values):
    groups = values.reshape(-1, 32)
    d = (np.abs(groups).max(1, keepdims=True) / np.float32(127)).astype(np.float16)
    integers = np.rint(groups * (1 / d.astype(np.float32))).astype(np.int8)
    return np.hstack([d.view(np.uint8), integers.view(np.uint8)]).reshape(len(values), -1), gguf_files.Type.Q8_0


def test_a_folder_in_8_bits_has_the_bits_of_a_q8_0_file(tiny_lm, tmp_path, device):
    contents = gguf_files.contents_of(tiny_lm("llama"))
    matrices = {name: data.view(np.float32) for name, (data, _) in contents.tensors.items() if data.ndim == 2}
    contents.tensors |= {name: eight_bit_blocks(values) for name, values in matrices.items()}
    from_file = logits(contents.write(tmp_path / "a.gguf"), at(None, device))
    assert logits(tiny_lm("llama"), at("int8", device)).tobytes() == from_file.tobytes()


def test_8_bits_stay_near_the_folders_weights(tiny_lm, architecture, device):
    expected = logits_of(checkpoints.oracle(tiny_lm(architecture)), IDS)
    error = relative_error(logits(tiny_lm(architecture), at("int8", device)), expected)
    assert 1e-4 < error < {"llama": 0.06, "qwen": 0.12, "granite": 0.02, "mamba2": 0.07}[architecture]


def test_the_precision_that_is_reported(tiny_lm, tmp_path):
    plain, quantised = tiny_lm("llama"), gguf_files.convert(tiny_lm("llama"), tmp_path / "a.gguf", "Q4_0")
    for path, backend, asked, used in [
        (plain, CPU, None, "f32"),
        (plain, CPU, "bf16", "bf16"),
        (plain, CPU, "int8", "int8"),
        (plain, CUDA, "int8", "int8"),
        (quantised, CPU, None, "int8"),
        (quantised, CPU, "f32", "f32"),
        (quantised, CUDA, None, "bf16"),
        (quantised, CUDA, "f16", "f16"),
    ]:
        with Words(path, at(asked, backend), 0) as words:
            assert words.info.precision == native.PRECISIONS[used]
    with refused(Status.UNSUPPORTED, "F16", "F32, BF16 or INT8"):
        Words(quantised, at("f16"), 0)


def test_a_slot_belongs_to_the_weights_as_they_are_loaded(tiny_lm, tmp_path):
    plain, contents = tiny_lm("llama"), gguf_files.contents_of(tiny_lm("llama"), "Q8_0")
    whole = contents.write(tmp_path / "whole.gguf")
    contents.write(tmp_path / "split.gguf", split_max_tensors=15)
    contents.tensors["blk.1.ffn_up.weight"][0][5, 7] ^= 1
    models = {
        "plain": [(plain, "f32"), (plain, "bf16")],
        "rounded": [(plain, "int8")],
        "file": [(whole, "f32"), (whole, "int8"), (tmp_path / "split-00001-of-00002.gguf", None)],
        "changed": [(contents.write(tmp_path / "changed.gguf"), "f32")],
    }
    saved = {}
    for name, [(path, precision), *_] in models.items():
        with Lab(path, at(precision)) as lab:
            lab.prefill([IDS[:5]])
            saved[name] = slot_calls.save(lab, 0)
    for name, alike in models.items():
        for path, precision in alike:
            with Lab(path, at(precision)) as lab:
                slot_calls.load(lab, 0, saved[name])
                for other in saved.keys() - {name}:
                    with refused(Status.BAD_FILE, "other weights"):
                        slot_calls.load(lab, 1, saved[other])


def weights_size(path, backend):
    with Words(path, backend, 0) as words:
        return lib.lm_model_weights_size(words.model)


@pytest.mark.parametrize(
    ("shape", "kinds"),
    [
        ("0.8b", [*KINDS, "Q4_K_M"]),
        *((shape, ["Q4_K_M", "Q4_0"]) for shape in ("135m", "h-350m", "mamba-130m")),
        *(pytest.param(shape, ["Q4_K_M"], marks=pytest.mark.full) for shape in ("4b", "27b", "h-micro")),
    ],
)
def test_weights_take_at_most_a_tenth_more_than_their_file(tmp_path, shape, kinds):
    architecture, fields = published.SHAPES[shape]
    config = config_of(architecture, **fields)
    for kind in kinds:
        path = gguf_files.write_hollow(tmp_path / kind, config, gguf_files.q4_k_m(config) if kind == "Q4_K_M" else kind)
        ratios = [weights_size(path, at(None, backend)) / path.stat().st_size for backend in (CPU, CUDA)]
        assert max(ratios) <= 1.1, (kind, ratios)


@pytest.mark.parametrize("backend", [CPU, CUDA], ids=["host", "card"])
def test_8_bits_take_about_half_of_16(tmp_path, backend):
    folder = checkpoints.save_tiny(tmp_path, "llama", dtype=torch.bfloat16, **WIDE["llama"])
    assert weights_size(folder, at("int8", backend)) < 0.56 * (folder / "model.safetensors").stat().st_size
