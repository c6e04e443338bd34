"""The C examples and the plugin under Valgrind, on the CPU device: no bad access, and only statics left at the end."""

import re
import shutil

import pytest
from transformers import ModernBertForSequenceClassification

from tests.checkpoint import originals
from tests.flux import tiny_model, tiny_pipeline
from tests.host.native_hosts import MOST_BYTES_A_LOAD
from tests.lm import talkers
from tests.mbert import checkpoints
from tests.support import ROOT, build_c, require, run

pytestmark = pytest.mark.full

# Valgrind emulates each fused multiply-add, so the long examples run with less of the same work.
LESS = {
    "flux_block": {"TEXT": 1, "SIDE": 1},
    "flux_image": {"STEPS": 1, "TEXT": 2},
    "flux_sample": {"STEPS": 2, "TEXT": 2},
    "gdn_speculate": {"TOKENS": 12},
    "m3_agents": {"AGENTS": 50, "FRAMES": 12},
    "m3_train": {"STEPS": 3, "SAMPLED": 8},
    "ssd_generate": {"PROMPT": 40, "TOKENS": 44},
    "village": {"VILLAGERS": 3, "LONGEST_REPLY": 3},
}


def assert_clean(*command, loads=1, leaks="definite,indirect"):
    require("valgrind")
    options = ["--leak-check=full", f"--show-leak-kinds={leaks}", f"--errors-for-leak-kinds={leaks}", "--log-fd=1"]
    report = run("valgrind", "--error-exitcode=9", *options, *command, typed="Why?\nAnd then?\n")
    assert int(re.search(r"in use at exit: ([\d,]+)", report)[1].replace(",", "")) <= loads * MOST_BYTES_A_LOAD


def arguments(name, folder):
    if name == "flux_image":
        return [tiny_pipeline.save(folder / "pipeline"), "The tide", 16, folder / "image.bmp"]
    if name == "flux_sample":
        return [tiny_model.save(folder / "flux.safetensors"), 16]
    if name == "m3_train":
        return [ROOT / "tests/mbert/passages.txt", folder / "trained.safetensors"]
    if name == "m3_generate":
        originals.official(folder)
        return [folder, 3, 1, 4]
    if name in ("rank", "rerank"):
        checkpoints.save_small(folder, kind=ModernBertForSequenceClassification, num_labels=1)
        return [folder, "Why are there tides?", "The Moon pulls on the oceans.", "Größe: 12 km"]
    if name == "packed":
        return [shutil.make_archive(folder, "tar", checkpoints.save_small(folder))]
    if name in ("chat", "village"):
        # With a third of its tokens as end tokens, the model is brief.
        return [talkers.save(folder, "qwen", eos_token_id=list(range(0, 400, 3)))]
    return []


@pytest.mark.parametrize("name", sorted(path.stem for path in (ROOT / "examples_c").glob("*.c")))
def test_an_example(name, tmp_path):
    source = shutil.copytree(ROOT / "examples_c", tmp_path / "sources") / f"{name}.c"
    text = source.read_text()
    for constant, value in LESS.get(name, {}).items():
        text, count = re.subn(rf"\b{constant} = \d+", f"{constant} = {value}", text)
        assert count == 1, constant
    source.write_text(text)
    (tmp_path / "model").mkdir()
    assert_clean(build_c(source, tmp_path), "--cpu", *arguments(name, tmp_path / "model"))


def test_the_plugin(programs, tiny):
    # Unloading the library loses what its statics hold.
    assert_clean(*programs.game, tiny, "--cpu", loads=2, leaks="none")
