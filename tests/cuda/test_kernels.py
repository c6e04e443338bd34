"""Kernel compilation and its cache, through mbert_precompile, which needs no GPU."""

import json
import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

from inlay import Status
from inlay import _native as native
from inlay._device import create_runtime, library_path
from inlay._native import lib
from tests.client import CUDA, Backend, open_model
from tests.mbert import checkpoints
from tests.support import CAPABILITIES, assert_no_warning_and_few_spills, every_capability, refused, run_python

# Prints the log and any error. Finds NVRTC by the environment alone.
CHILD = """
import json, locale, sys
from tests.client import CUDA, lib, native, open_model
locale.setlocale(locale.LC_ALL, "")
lines = []
log = native.inlay_log_callback(lambda _, level, message: lines.append(message.decode()))
runtime = lib.inlay_runtime_create(native.make(native.inlay_runtime_config, log=log))
model = open_model(sys.argv[1], CUDA)
config = native.make(native.mbert_config, model=model, runtime=runtime, max_tokens=int(sys.argv[2]))
try:
    lib.mbert_precompile(config, 90)
except native.InlayError as error:
    lines.append(f"{error.status.name}: {error}")
print(json.dumps(lines))
"""
NO_NVRTC = dict.fromkeys(["INLAY_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"])


def precompile(folder, cache, capability, backend=CUDA, **config):
    with ExitStack() as cleanup:
        model = open_model(folder, backend, load_tokenizer=0)
        cleanup.callback(lib.mbert_model_destroy, model)
        config = native.make(native.mbert_config, model=model, runtime=create_runtime(cache, cleanup), **config)
        lib.mbert_precompile(config, capability)


def in_child(folder, cache, max_tokens=16, **environment):
    return json.loads(run_python(CHILD, folder, max_tokens, INLAY_CACHE_DIR=cache, **environment))


def compiled(messages):
    return [message for message in messages if message.startswith("compiled ")]


def entries(cache):
    return {path.name: path.read_bytes() for path in cache.iterdir()}


def assert_compiled_well(messages, hopper):
    """A plan that exceeds the architecture's shared memory is refused, and so never gets here."""
    assert any("attention_global_192x128" in message for message in messages) == hopper
    assert len(assert_no_warning_and_few_spills(messages)) >= 20


@every_capability
def test_every_kernel_compiles(small, tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    precompile(small["head64"], tmp_path, capability)
    assert_compiled_well(caplog.messages, hopper=capability == 90)


def other_precisions():
    """`make test` takes each kind of operand on one architecture."""
    quick = [("f32", 86), ("tf32", 90), ("int8", 80), ("fp8", 90)]
    pairs = [
        (name, capability) for name, _ in quick for capability in CAPABILITIES if name != "fp8" or capability >= 89
    ]
    return [pytest.param(*pair, marks=[] if pair in quick else [pytest.mark.full]) for pair in pairs]


@pytest.mark.parametrize(("precision", "capability"), other_precisions())
def test_other_precisions_compile_with_biases_and_a_classifier(tmp_path, caplog, precision, capability):
    from transformers import ModernBertForTokenClassification as Classifier

    folder = checkpoints.save_small(tmp_path / "model", "head64", Classifier, norm_bias=True)
    caplog.set_level(logging.INFO, "inlay")
    precompile(folder, tmp_path / "cache", capability, Backend("cuda", precision))
    assert {"mbert_dense_16x32", "mbert_dense_64x64"} < set(assert_no_warning_and_few_spills(caplog.messages))


@pytest.mark.parametrize("capability", [80, 86])
def test_a_gpu_without_fp8_is_offered_int8(tiny, tmp_path, capability):
    with refused(Status.UNSUPPORTED, "precision is Fp8", f"has 8.{capability % 10}", "use Int8"):
        precompile(tiny, tmp_path, capability, Backend("cuda", "fp8"))


@pytest.mark.full
@pytest.mark.parametrize("capability", [80, 89, 90, 120])
@pytest.mark.parametrize(("hidden", "heads", "intermediate"), [(384, 12, 1536), (1024, 16, 2624), (1792, 28, 3840)])
def test_published_widths_compile_in_bf16(tmp_path, caplog, capability, hidden, heads, intermediate):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": intermediate}
    folder = checkpoints.save_small(tmp_path / "model", num_hidden_layers=2, hidden_activation="silu", **shape)
    caplog.set_level(logging.INFO, "inlay")
    precompile(folder, tmp_path / "cache", capability, Backend("cuda", "bf16"))
    assert_compiled_well(caplog.messages, hopper=capability == 90)


def test_a_shared_memory_cap_picks_the_portable_path_or_is_refused(tiny, tmp_path, caplog):
    caplog.set_level(logging.INFO, "inlay")
    precompile(tiny, tmp_path, 90, max_shared_bytes=83 << 10)
    assert_compiled_well(caplog.messages, hopper=False)
    with refused(Status.UNSUPPORTED, "but 16384 are allowed", "max_shared_bytes"):
        precompile(tiny, tmp_path, 90, max_shared_bytes=16 << 10)
    with refused(Status.INVALID_ARGUMENT, "compute_capability is 75"):
        precompile(tiny, tmp_path, 75)


@pytest.mark.parametrize(("major", "layout"), [(12, "cuda_nvrtc/lib"), (13, "cu13/lib")])
def test_both_major_versions_of_nvrtc_serve(tiny, tmp_path, major, layout):
    folders = [folder for folder in library_path().split(os.pathsep) if folder.endswith(layout)]
    if not folders:
        pytest.skip(f"the NVRTC {major} wheel is not installed")
    messages = in_child(tiny, tmp_path, 4096, INLAY_LIBRARY_PATH=folders[0])
    assert messages[0] == f"using libnvrtc.so.{major} from {folders[0]}"
    assert_compiled_well(messages, hopper=True)


def test_a_hit_needs_no_nvrtc_and_a_damaged_entry_is_replaced(tiny, tmp_path):
    messages, good = in_child(tiny, tmp_path), entries(tmp_path)
    assert len(compiled(messages)) == len(good)
    assert in_child(tiny, tmp_path, **NO_NVRTC) == []

    flipped, cut, emptied, swapped, other, *_ = sorted(good)
    (tmp_path / flipped).write_bytes(good[flipped][:99] + bytes([good[flipped][99] ^ 1]) + good[flipped][100:])
    (tmp_path / cut).write_bytes(good[cut][:1000])
    (tmp_path / emptied).write_bytes(b"")
    (tmp_path / swapped).write_bytes(good[other])
    assert len(compiled(in_child(tiny, tmp_path))) == 4
    assert entries(tmp_path) == good


def test_the_key_covers_constants_and_architecture(tiny, tmp_path):
    counts = []
    for backend, capability in [(CUDA, 80), (CUDA, 80), (Backend("cuda", "bf16"), 80), (CUDA, 86)]:
        precompile(tiny, tmp_path, capability, backend, max_tokens=16)
        counts.append(len(list(tmp_path.glob("*.cubin"))))
    # Only the kernels that cut sequences into tiles and that write pooled rows are the same in both precisions.
    assert counts == [counts[0], counts[0], 2 * counts[0] - 2, 3 * counts[0] - 2]


def test_two_cold_processes_share_a_cache(tiny, tmp_path):
    with ThreadPoolExecutor(2) as pool:
        logs = list(pool.map(lambda _: in_child(tiny, tmp_path / "new/cache"), range(2)))
    assert all(line.startswith(("using", "compiled")) for log in logs for line in log)
    assert all(name.endswith(".cubin") for name in entries(tmp_path / "new/cache"))
    assert in_child(tiny, tmp_path / "new/cache") == []


def test_an_unwritable_cache_cannot_be_filled(tiny, caplog):
    # Not even root can write here. An engine only warns: see tests/mbert/test_cuda.py.
    caplog.set_level(logging.INFO, "inlay")
    with refused(Status.BAD_FILE, "cannot write to the kernel cache /proc/inlay"):
        precompile(tiny, "/proc/inlay", 80, max_tokens=16)
    assert not compiled(caplog.messages)


def test_a_pipe_in_an_entrys_place_is_replaced_and_a_folder_is_named(tiny, tmp_path):
    in_child(tiny, tmp_path)
    pipe, folder, *_ = sorted(tmp_path.iterdir())
    good = pipe.read_bytes()
    for path, replace in [(pipe, os.mkfifo), (folder, os.mkdir)]:
        path.unlink()
        replace(path)
    *_, warning, error = in_child(tiny, tmp_path, timeout=120)
    assert warning.startswith(f"cannot write {folder}")
    assert error.startswith(f"BAD_FILE: cannot write to the kernel cache {tmp_path}")
    assert pipe.read_bytes() == good


def test_missing_nvrtc_lists_what_was_tried(tiny, tmp_path):
    (tmp_path / "libnvrtc.so.12").write_text("not a library")
    first, *_ = in_child(tiny, tmp_path / "cache", **{**NO_NVRTC, "INLAY_LIBRARY_PATH": tmp_path})
    if first.startswith("using"):
        pytest.skip("NVRTC is installed system-wide")
    assert first.startswith("UNAVAILABLE: NVRTC")
    for words in ("pip install nvidia-cuda-nvrtc", "libnvrtc.so.13", f"{tmp_path} (libnvrtc.so.12: ", "system loader"):
        assert words in first


def test_an_empty_variable_does_not_name_the_working_directory(tiny, tmp_path):
    [first, *_] = in_child(tiny, tmp_path, **dict.fromkeys(NO_NVRTC, ""))
    if first.startswith("using"):
        pytest.skip("NVRTC is installed system-wide")
    places = first.partition(" in: ")[2].split("; ")
    assert [place for place in places if place[0] != "/"] == ["the libraries already loaded", "the system loader"]


def test_nvrtc_is_found_in_the_active_virtual_environment(tiny, tmp_path):
    if not list(Path(sys.prefix).glob("lib/python3*/site-packages/nvidia/*/lib/libnvrtc.so.*")):
        pytest.skip("this environment has no NVRTC wheel")
    assert sys.prefix in in_child(tiny, tmp_path, **{**NO_NVRTC, "VIRTUAL_ENV": sys.prefix})[0]


def test_a_decimal_comma_locale_gives_the_same_kernels(tiny, tmp_path):
    (tmp_path / "source").write_text('LC_NUMERIC\ndecimal_point ","\nthousands_sep ""\ngrouping -1\nEND LC_NUMERIC\n')
    subprocess.run(["localedef", "-c", "-i", tmp_path / "source", tmp_path / "comma"], capture_output=True, check=False)
    if not (tmp_path / "comma/LC_NUMERIC").exists():
        pytest.skip("localedef cannot build a locale here")
    comma = {"LOCPATH": tmp_path, "LC_NUMERIC": "comma", "LC_ALL": None, "LANG": "C", "LC_CTYPE": "C"}
    assert run_python("import locale; locale.setlocale(locale.LC_ALL, ''); print(locale.str(0.5))", **comma) == "0,5\n"
    in_child(tiny, tmp_path / "plain")
    in_child(tiny, tmp_path / "localised", **comma)
    assert entries(tmp_path / "plain") == entries(tmp_path / "localised")
