"""GGUF files as people have them: split, misnamed, damaged or of another kind."""

import copy
import struct

import gguf
import numpy as np
import pytest

from inlay import Status
from inlay._hub import checkpoint_folder
from tests.checkpoint.mutations import fields_of_gguf
from tests.lm import gguf_files
from tests.lm.chats import Words
from tests.lm.checkpoints import config_of
from tests.lm.gguf_files import Type, encode
from tests.lm.labs import Lab
from tests.support import refused

UP = "blk.0.ffn_up.weight"
BAD, UNSUPPORTED = Status.BAD_FILE, Status.UNSUPPORTED


@pytest.fixture(scope="module")
def originals():
    wide = gguf_files.WIDE
    return {name: gguf_files.random_contents(config_of(name, **wide[name]), "Q4_K") for name in wide}


@pytest.fixture
def contents(originals):
    return copy.deepcopy(originals["llama"])


def bits(path):
    with Lab(path, slots=1) as lab:
        return lab.prefill([[5, 6, 7]]).logits.tobytes()


def assert_refused(path, status, *words):
    with refused(status, path.name, *words):
        Words(path, load_tokenizer=0)


def test_names_alignments_and_parts_make_no_difference(contents, tmp_path):
    expected = bits(contents.write(tmp_path / "a.gguf"))
    assert bits(contents.write(tmp_path / "sha256-0f Größe", alignment=4096)) == expected
    contents.write(tmp_path / "b.gguf", split_max_tensors=9, small_first_shard=True)
    parts = sorted(tmp_path.glob("b-*"))
    assert len(parts) == 4 and all(bits(part) == expected for part in parts)


def test_a_split_file_must_be_whole(contents, originals, tmp_path):
    contents.write(tmp_path / "a.gguf", split_max_tensors=9)
    originals["granite"].write(tmp_path / "b.gguf", split_max_tensors=15)
    first, second, third = sorted(tmp_path.glob("a-*"))
    content = second.read_bytes()
    for replacement, words in [
        (content[:-1000], "is truncated"),
        (third.read_bytes(), "is not part 2 of 3"),
        ((tmp_path / "b-00002-of-00003.gguf").read_bytes(), "is not part 2 of 3"),
    ]:
        second.write_bytes(replacement)
        with refused(BAD, second.name, words):
            Words(first, load_tokenizer=0)
    second.unlink()
    with refused(BAD, second.name, "part 2", "is missing"):
        Words(third, load_tokenizer=0)
    assert_refused(first.rename(tmp_path / "renamed.gguf"), BAD, "part 1 of 3", "-00001-of-00003.gguf")


def test_a_download_that_was_cut_anywhere(contents, tmp_path):
    content, path = contents.write(tmp_path / "a.gguf").read_bytes(), tmp_path / "cut.gguf"
    for length in [*range(0, fields_of_gguf(content)[1] + 40, 7), len(content) // 2, len(content) - 1]:
        path.write_bytes(content[:length])
        assert_refused(path, BAD, "is truncated", length, "download it again")


def test_every_other_type_is_named(contents, tmp_path):
    for kind in set(Type) - {Type[name] for name in gguf_files.KINDS}:
        contents.tensors[UP] = np.zeros(gguf.quant_shape_to_byte_shape((512, 256), kind), np.uint8), kind
        assert_refused(contents.write(tmp_path / "a.gguf"), UNSUPPORTED, UP, f"has type {kind.name};", "Q4_K_M")


def set_field(owner, index, value):
    def change(content):
        at, size = fields_of_gguf(content)[0][owner][index]
        return content[:at] + value.to_bytes(size, "little") + content[at + size :]

    return change


BYTES = {
    "version 2": (lambda old: b"GGUF\2" + old[5:], UNSUPPORTED, "version 2"),
    "version 4": (lambda old: b"GGUF\4" + old[5:], UNSUPPORTED, "version 4"),
    "big-endian": (lambda old: b"GGUF" + struct.pack(">I", 3) + old[8:], UNSUPPORTED, "big-endian"),
    "pointer": (lambda _: b"version 1\noid sha256:0f\nsize 91234567\n", BAD, "Git LFS pointer"),
    "error page": (lambda _: b"<!DOCTYPE html><title>401</title>", BAD, 'not a GGUF file: it starts with "<!DOCTYP"'),
    "two in one": (lambda old: old * 2, BAD, "is too long"),
    "tensor twice": (lambda old: old.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), BAD, f"a second tensor {UP}"),
    "key twice": (lambda old: old.replace(b"llama.context_length", b"llama.rope.freq_base"), BAD, "freq_base twice"),
    "overlap": (set_field(UP, -1, 64), BAD, f"overlap: token_embd.weight and {UP}"),
    "unknown type": (set_field(UP, -2, 999), UNSUPPORTED, "type number 999"),
    "broken blocks": (set_field(UP, 3, 128), BAD, "blocks of 256"),
}


@pytest.mark.parametrize("case", BYTES)
def test_a_damaged_header(contents, tmp_path, case):
    path, (change, status, words) = contents.write(tmp_path / "a.gguf"), BYTES[case]
    path.write_bytes(change(path.read_bytes()))
    assert_refused(path, status, words)


KEYS = [
    ("llama", "general.type", "adapter", UNSUPPORTED, "LoRA adapter"),
    ("llama", "general.architecture", "clip", UNSUPPORTED, "mmproj"),
    ("llama", "general.architecture", "qwen35moe", UNSUPPORTED, '"qwen35moe"'),
    ("llama", "llama.expert_count", 8, UNSUPPORTED, "llama.expert_count is 8"),
    ("llama", "llama.rope.scaling.type", "yarn", UNSUPPORTED, 'llama.rope.scaling.type is "yarn"'),
    ("llama", "llama.rope.scaling.attn_factor", 1.25, UNSUPPORTED, "attn_factor is 1.25"),
    ("llama", "llama.rope.dimension_count", 32, UNSUPPORTED, "llama.rope.dimension_count"),
    ("llama", "llama.attention.sliding_window", 4096, UNSUPPORTED, "sliding_window is 4096"),
    ("llama", "llama.attention.head_count", [4, 2], UNSUPPORTED, "the same in every layer"),
    ("llama", "llama.block_count", 2**31, UNSUPPORTED, "llama.block_count is 2147483648"),
    ("llama", "llama.block_count", 3, BAD, "no tensor blk.2.attn_norm.weight"),
    ("llama", "llama.block_count", 1, UNSUPPORTED, "a tensor blk.1."),
    ("llama", "llama.embedding_length", 2**30, UNSUPPORTED, "llama.embedding_length is 1073741824"),
    ("llama", "llama.embedding_length", None, BAD, "no key llama.embedding_length"),
    ("llama", "llama.embedding_length", "wide", BAD, "llama.embedding_length"),
    ("llama", "llama.feed_forward_length", 256, BAD, "blk.0.ffn_gate.weight"),
    ("qwen", "qwen35.ssm.group_count", 1, BAD, "blk.0.attn_qkv.weight"),
    ("qwen", "qwen35.ssm.state_size", 0, UNSUPPORTED, "qwen35.ssm.state_size is 0"),
    ("granite", "granitehybrid.attention.head_count_kv", [0, 1], UNSUPPORTED, "head_count_kv is 2"),
    ("mamba2", "mamba2.ssm.time_step_rank", 7, UNSUPPORTED, "mamba2.ssm.inner_size is 512"),
]


@pytest.mark.parametrize(("name", "key", "value", "status", "words"), KEYS)
def test_a_key_that_is_not_implemented_or_does_not_fit(originals, tmp_path, name, key, value, status, words):
    changed = gguf_files.Contents(originals[name].keys | {key: value}, originals[name].tensors)
    assert_refused(changed.write(tmp_path / "a.gguf"), status, words)


def test_a_tensor_that_would_be_left_out(contents, tmp_path):
    contents.tensors["blk.0.attn_q.bias"] = encode(np.ones(256))
    assert_refused(contents.write(tmp_path / "a.gguf"), UNSUPPORTED, "blk.0.attn_q.bias")


@pytest.mark.parametrize(("kind", "half"), [*((kind, 0) for kind in gguf_files.BLOCK_KINDS), ("Q4_K", 1), ("Q5_K", 1)])
def test_a_scale_that_is_not_finite(contents, tmp_path, device, kind, half):
    data, _ = contents.tensors[UP] = gguf_files.random_blocks(np.random.default_rng(0), (512, 256), kind, 0.1)
    data.view(np.float16)[-1, -1 if kind == "Q6_K" else half] = np.nan if half else np.inf
    with refused(BAD, UP, "a.gguf", "a scale that is an infinity or a NaN"):
        Lab(contents.write(tmp_path / "a.gguf"), device)


def test_a_decay_that_would_grow(originals, tmp_path):
    changed = gguf_files.Contents(originals["qwen"].keys, originals["qwen"].tensors | {"blk.0.ssm_a": encode([1] * 6)})
    with refused(BAD, "blk.0.ssm_a", "out of its range"):
        Lab(changed.write(tmp_path / "a.gguf"))


def test_a_path_that_names_no_one_file(contents, tmp_path):
    assert_refused(tmp_path / "absent.gguf", BAD, "cannot read")
    contents.write(tmp_path / "a-Q4_K_M.gguf")
    assert_refused(tmp_path, BAD, "name one", "a-Q4_K_M.gguf")


def test_only_the_named_file_is_fetched_from_the_hub(monkeypatch, tmp_path):
    asked = []

    def download(name, revision, allow_patterns):
        asked.append((name, allow_patterns))
        return str(tmp_path)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my/models").mkdir(parents=True)
    for local in ("absent/a.gguf", "my/models/absent.gguf"):
        assert checkpoint_folder(local) == local
    for file in ("a.gguf", "Q8_0/a-00001-of-00002.gguf"):
        assert checkpoint_folder(f"owner/model/{file}") == str(tmp_path / file)
    assert asked == [("owner/model", ["a.gguf"]), ("owner/model", ["Q8_0/a-?????-of-00002.gguf"])]
