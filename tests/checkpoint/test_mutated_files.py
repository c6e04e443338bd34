"""Every reader, under a memory cap, on seeded mutations and on files that would exhaust memory or stack."""

import json
import os
import shutil
import struct
import sys
from pathlib import Path

import pytest

from inlay import Status
from tests.checkpoint import originals
from tests.checkpoint.mutations import Safetensors, fields_of_gguf
from tests.mbert.checkpoints import edit_json
from tests.support import run
from tests.watch import results_in

# The reader of each original, and how many mutations a short run makes.
RUNS = {
    ("modernbert", "classifier"): 400,
    ("modernbert", "tagger"): 400,
    ("modernbert", "sentence"): 600,
    ("mamba3", "official"): 300,
    ("mamba3", "mamba_rs"): 300,
    ("mamba3", "trained"): 200,
    ("resume", "trained"): 300,
    ("state", "saved_state"): 300,
    ("lm", "llama"): 200,
    ("lm", "qwen"): 200,
    ("lm", "granite"): 200,
    ("lm", "mamba2"): 200,
    ("lm_text", "talker"): 400,
    ("gguf", "qwen_gguf"): 200,
    ("gguf", "granite_gguf"): 200,
    ("lm_slot", "saved_slot"): 300,
    ("flux", "flux_block"): 300,
    ("flux_model", "flux_fp8"): 80,
    ("flux_model", "flux_gguf"): 80,
    ("flux_pipeline", "flux_pipeline"): 120,
    ("t5", "t5_scaled"): 80,
    ("t5", "t5_gguf"): 80,
    ("flux_vae", "vae_file"): 80,
    ("flux_vae", "vae_folder"): 60,
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return tmp_path_factory.mktemp("originals")


@pytest.fixture
def copy_of(made, tmp_path):
    def copy_of(original):
        if not (made / original).exists():
            (made / original).mkdir()
            getattr(originals, original)(made / original)
        return shutil.copytree(made / original, tmp_path / original)

    return copy_of


def read(reader, folder, *seed_and_count):
    script = Path(__file__).with_name("readers.py")
    return results_in(run(sys.executable, script, reader, folder, *seed_and_count, OMP_NUM_THREADS=1))


def assert_refused(reader, folder, status, *words):
    results = read(reader, folder)
    assert results["status"] == status and all(word in results["message"] for word in words), results


@pytest.mark.parametrize(
    ("seed", "scale"), [(1, 1), pytest.param(2, 12, marks=pytest.mark.full)], ids=["short", "long"]
)
@pytest.mark.parametrize(("reader", "original"), RUNS)
def test_mutated_files_run_or_are_refused(copy_of, reader, original, seed, scale):
    count = scale * RUNS[reader, original]
    results = read(reader, copy_of(original), seed, count)
    print(results["statuses"])
    assert results["status"] == Status.OK, results["message"]
    # Otherwise the mutations would be reaching only the first check, or none.
    assert min(results["statuses"]["OK"], results["statuses"]["BAD_FILE"]) > count // 20


def many_objects(count):
    """Seven bytes of JSON that take over 600 in memory."""
    return "[" + ",".join(['{"":0}'] * count) + "]"


@pytest.mark.parametrize(
    ("reader", "original", "name", "count", "status", "words"),
    [
        ("modernbert", "classifier", "config.json", 2_000_000, Status.BAD_FILE, "holds so much"),
        ("modernbert", "classifier", "tokenizer.json", 500_000, Status.OUT_OF_MEMORY, "cannot be allocated"),
        ("mamba3", "official", "model.safetensors", 2_000_000, Status.BAD_FILE, "holds so much"),
        ("lm", "granite", "config.json", 2_000_000, Status.BAD_FILE, "holds so much"),
        ("lm_slot", "saved_slot", "slot.safetensors", 2_000_000, Status.BAD_FILE, "holds so much"),
        ("state", "saved_state", "state.safetensors", 2_000_000, Status.BAD_FILE, "holds so much"),
    ],
)
def test_json_that_would_not_fit_in_memory(copy_of, reader, original, name, count, status, words):
    path = copy_of(original) / name
    file = Safetensors.parse(path.read_bytes()) if name.endswith("safetensors") else None
    text = json.dumps(file.header if file else json.loads(path.read_bytes()))
    start = '"model": {' if name == "tokenizer.json" else "{"
    text = text.replace(start, f'{start}"more": {many_objects(count)}, ', 1)
    path.write_bytes(file.join(text) if file else text.encode())
    source = {"state": "the saved state", "lm_slot": "the saved slot"}.get(reader, name)
    assert_refused(reader, path.parent, status, source, words)


# Which field of what, and its value. The file is as long as that implies, but sparse.
GGUF_COUNTS = {
    "tensors": ("counts", 0, 2**40, "the count of tensors as 1099511627776"),
    "keys": ("counts", 1, 2**63, "the count of keys"),
    "name": ("general.architecture", 0, 2**33, "the length of a key"),
    "text": ("general.architecture", 3, 2**33, "the length of a text in general.architecture"),
    "list": ("tokenizer.ggml.tokens", 4, 2**33, "the length of tokenizer.ggml.tokens"),
    "header": ("tokenizer.ggml.token_type", 4, 2**26, "a header beyond the limit"),
    "axes": ("token_embd.weight", 2, 2**31, "token_embd.weight 2147483648 axes"),
    "size": ("token_embd.weight", 4, 2**62, "a size of token_embd.weight"),
    "offset": ("token_embd.weight", 6, 2**64 - 32, "is truncated"),
}


@pytest.mark.parametrize("case", GGUF_COUNTS)
def test_an_absurd_count_in_a_gguf_file(copy_of, case):
    path, (owner, index, value, words) = copy_of("qwen_gguf") / "model.gguf", GGUF_COUNTS[case]
    content = path.read_bytes()
    at, size = fields_of_gguf(content)[0][owner][index]
    path.write_bytes(content[:at] + value.to_bytes(size, "little") + content[at + size :])
    os.truncate(path, 1 << 36)
    assert_refused("gguf", path.parent, Status.BAD_FILE, "model.gguf", words)


def template(single, pair="AB", ids=(1,)):
    """A and B are the texts, and any other letter is a special token, of which only S is defined."""

    def pieces(letters):
        return [{"Sequence" if id in "AB" else "SpecialToken": {"id": id, "type_id": 0}} for id in letters]

    special = {"S": {"id": "S", "ids": ids, "tokens": ["S"] * len(ids)}}
    return {"type": "TemplateProcessing", "single": pieces(single), "pair": pieces(pair), "special_tokens": special}


def normalizers(*steps):
    return {"normalizer": {"type": "Sequence", "normalizers": steps}}


DOUBLING = {"type": "Replace", "pattern": {"String": "e"}, "content": "ee"}
REPEATS = "".join(rf"(?=\w{{{count}}})" for count in range(100, 200))
TOKENIZERS = {
    "replacements": (normalizers(*[DOUBLING] * 40), Status.UNSUPPORTED, "times longer"),
    "byte-levels": (normalizers(*[{"type": "ByteLevel"}] * 40), Status.UNSUPPORTED, "times longer"),
    "character-map": ({"normalizer": originals.precompiled(trie_bytes=2**32 - 4)}, Status.BAD_FILE, "charsmap"),
    "large-steps": (normalizers(*[{"type": "NFC"}] * 10_000), Status.BAD_FILE, "would take more than"),
    "repeats": (normalizers(DOUBLING | {"pattern": {"Regex": REPEATS}}), Status.BAD_FILE, "holds so much"),
    "long-piece": (
        {"model": {"type": "Unigram", "unk_id": 0, "vocab": [["x" * 300_000, -1.0]]}},
        Status.UNSUPPORTED,
        "a token of 300000 bytes",
    ),
    "framing": ({"post_processor": template("SSA", ids=[1] * 500)}, Status.UNSUPPORTED, "1000 special tokens"),
    "text-twice": ({"post_processor": template("AA")}, Status.BAD_FILE, "gives 96 tokens of 48"),
    "undefined-token": ({"post_processor": template("TA")}, Status.BAD_FILE, "its parts disagree"),
    "empty-pieces": ({"pre_tokenizer": {"type": "FixedLength", "length": 0}}, Status.BAD_FILE, "its parts disagree"),
}


@pytest.mark.parametrize("case", TOKENIZERS)
def test_a_tokenizer_that_would_exhaust_the_host_or_panic(copy_of, case):
    folder, (changes, status, words) = copy_of("classifier"), TOKENIZERS[case]
    edit_json(folder / "tokenizer.json", **changes)
    assert_refused("modernbert", folder, status, "tokenizer.json", words)


@pytest.mark.parametrize(("field", "value"), [("steps", -1), ("skipped_steps", 2**63 - 1), ("clean_steps", -1)])
def test_a_count_that_would_spoil_the_next_update(copy_of, field, value):
    path = copy_of("trained") / "model.safetensors"
    file = Safetensors.parse(path.read_bytes())
    label = json.loads(file.notes["inlay"])
    label["content"]["optimizer"][field] = value
    path.write_bytes(file.seal(json.dumps(label)))
    assert_refused("resume", path.parent, Status.BAD_FILE, f"has {field} as {value}")


def test_a_negative_second_moment(copy_of):
    path, name = copy_of("trained") / "model.safetensors", "optimizer.exp_avg_sq.backbone.norm_f.weight"
    file = Safetensors.parse(path.read_bytes())
    struct.pack_into("<f", file.data, file.header[name]["data_offsets"][0], -1.0)
    path.write_bytes(file.seal())
    assert_refused("resume", path.parent, Status.BAD_FILE, name, "negative")
