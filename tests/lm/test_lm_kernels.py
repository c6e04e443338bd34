"""The language models' kernels compile for every architecture, can be shipped, and are clean under the sanitizers."""

import logging
import sys
from pathlib import Path

import pytest

import inlay
from inlay import _native as native
from inlay._native import lib
from tests.client import Backend
from tests.lm import checkpoints
from tests.lm.labs import open_model
from tests.support import assert_no_warning_and_few_spills, every_capability, run, run_python, sanitize
from tests.tensors import precompile

SHARED = {"sample_score", "sample_choose", "reset_contexts", "copy_contexts", "accept_drafts", "commit_trace"}
START = """
import sys
from tests.client import Backend
from tests.lm.labs import Lab
Lab(sys.argv[1], Backend("cuda", "bf16"), max_tokens=40, max_sequences=2, max_context=100).close()
"""


def compile_for(folder, cache, capability, precision, **config):
    model = open_model(folder, Backend("cuda", precision), multi_token_head=-1)
    try:
        precompile("lm", native.lm_config, cache, capability, model=model, **config)
    finally:
        lib.lm_model_destroy(model)


@every_capability
def test_every_kernel_compiles(tiny_lm, headed, tmp_path, caplog, capability):
    """Between them, these two have every operation."""
    caplog.set_level(logging.INFO, "inlay")
    for folder in (headed, tiny_lm("granite")):
        compile_for(folder, tmp_path, capability, "bf16", max_window=4)
    assert set(assert_no_warning_and_few_spills(caplog.messages)) > {*SHARED, "look_up_drafts", "choose_draft"}


@pytest.mark.full
@pytest.mark.parametrize(("capability", "portable"), [(80, 0), (90, 0), (90, 1), (120, 0)])
@pytest.mark.parametrize("head_size", [128, 256])
def test_the_other_head_sizes_compile_in_f16(tmp_path, caplog, head_size, capability, portable):
    sizes = {"head_dim": head_size, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = checkpoints.save_tiny(tmp_path / "model", "qwen", **sizes)
    caplog.set_level(logging.INFO, "inlay")
    compile_for(folder, tmp_path / "cache", capability, "f16", portable=portable, max_window=16)
    assert set(assert_no_warning_and_few_spills(caplog.messages)) > SHARED


@pytest.mark.xdist_group("native hosts")
@pytest.mark.parametrize(
    "gpu",
    [pytest.param("90", marks=pytest.mark.full), pytest.param(None, marks=pytest.mark.gpu)],
    ids=["90", "present"],
)
def test_an_engine_starts_from_a_filled_cache_and_compiles_nothing(programs, tiny_lm, tmp_path, gpu):
    """The command takes NVRTC 12, whose assembler can crash on code that 13 takes."""
    folder, capability = tiny_lm("qwen"), gpu or inlay.gpus()[0].compute_capability
    settings = [f"model={folder}", "precision=bf16", "max_tokens=40", "max_sequences=2", "max_context=100"]
    output = run(sys.executable, "-m", "inlay", "precompile", "lm", *settings, "--cache", tmp_path, "--for", capability)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}
    assert output.startswith(f"sm_{capability}: compiled {len(list(tmp_path.glob('*.cubin')))} kernels")
    run_python(START, folder, INLAY_CACHE_DIR=tmp_path, **(programs.fake_cuda(gpu, nvrtc=False) if gpu else {}))
    assert {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()} == written


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("path", ["native", "portable"])
@pytest.mark.parametrize("name", ["qwen", "granite"])
def test_compute_sanitizer_is_clean(tiny_lm, headed, name, path, tool):
    """In CUDA 13.0, racecheck can lose a barrier of 256 threads while half of them meet at another, even in a kernel
    that does nothing else. `ssd_scan` does that with heads of 64, so tests/ops checks its races with heads of 32."""
    except_kernel = "ssd_scan" if tool == "racecheck" else None
    folder = headed if name == "qwen" else tiny_lm(name)
    sanitize(tool, Path(__file__).with_name("sanitizer_run.py"), folder, path, except_kernel=except_kernel)
