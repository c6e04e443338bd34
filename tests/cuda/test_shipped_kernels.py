"""Kernels that were compiled for one card, on the others.

The stand-in driver refuses code that its card cannot run, too much shared memory, and an early start of older code.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import inlay
from inlay import _native as native
from inlay._native import lib
from tests.client import CUDA, Host, random_ids, relative_error
from tests.cuda.test_cuda_surroundings import altered_nvrtc
from tests.mbert import checkpoints
from tests.python.test_commands import DIAGNOSE, ENGINES
from tests.support import run, run_python
from tests.tensors import precompile

native_hosts = pytest.mark.xdist_group("native hosts")
SSD = ["ssd", "heads=2"]
# What CUDA-in-graphics leaves on an RTX 5070.
IN_GRAPHICS = {"FAKE_CUDA_GRAPHICS_SHARED_BYTES": 84_992}
# Of 130, the library knows nothing.
CARDS = ["80", "86", "87", "89", "90", "100", "120", "121", "130"]


def ship(folder, capability, *engine):
    run(sys.executable, "-m", "inlay", "precompile", *engine, "max_tokens=40", "--cache", folder, "--for", capability)
    return folder


@pytest.fixture(scope="module")
def for_80(tmp_path_factory):
    return ship(tmp_path_factory.mktemp("für 80"), 80, *SSD)


@pytest.fixture
def create(programs):
    """Returns the log, which ends with the choice or the error. There is no cache or NVRTC unless a test gives one."""

    def create(card, *arguments, nvrtc=False, **environment):
        machine = programs.fake_cuda(card, nvrtc=nvrtc) | {"INLAY_CACHE_DIR": ""} | environment
        lines, left_open = json.loads(
            run(sys.executable, Path(__file__).with_name("shipping_host.py"), *arguments, **machine)
        )
        assert left_open == 0
        return lines

    return create


def using(target):
    return f"using the portable kernels for {target}"


@native_hosts
@pytest.mark.parametrize(("card", "target"), [("89", "sm_80"), ("90", "sm_80 as PTX")])
def test_an_older_cards_kernels_serve_from_either_folder(create, for_80, card, target):
    assert create(card, for_80, nvrtc=True) == create(card, INLAY_CACHE_DIR=for_80) == [using(target)]


@native_hosts
def test_a_graphics_context_gets_kernels_within_its_limit(programs, for_80, tiny, tmp_path):
    def largest_launch(name, **context):
        machine = programs.fake_cuda("80", nvrtc=False) | context | {"FAKE_CUDA_LAUNCHES": tmp_path / name}
        run(*programs.lifecycle, "cuda", tiny, "threads", 1, "ssd", INLAY_CACHE_DIR=for_80, **machine)
        words = (tmp_path / name).read_text().split()
        return max(int(word.removeprefix("shared=")) for word in words if word.startswith("shared="))

    assert largest_launch("graphics", **IN_GRAPHICS) <= 84_992 < largest_launch("ordinary")


@native_hosts
def test_the_hosts_callbacks_serve_them(create, for_80):
    assert create("86", for_80, "whole") == [using("sm_80")]
    for behaviour in ("short", "failing"):
        [error] = create("80", for_80, behaviour)
        assert error.startswith("BAD_FILE: cannot read res://kernels/") and ".cubin: read_file returned" in error


@native_hosts
def test_a_damaged_or_incomplete_set_is_named(create, for_80, tmp_path):
    folder = shutil.copytree(for_80, tmp_path / "kernels")
    for path in folder.glob("*.ptx"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    [error] = create("120", folder)
    assert error.startswith(f"BAD_FILE: {folder}/") and ".ptx is damaged" in error and "binary" in error
    for path in folder.glob("ssd_scan-*"):
        path.unlink()
    [error] = create("86", folder)
    assert error.startswith("UNAVAILABLE: no shipped or cached kernels of this config run on sm_86")
    assert "pip install nvidia-cuda-nvrtc" in error


@native_hosts
@pytest.mark.full
def test_the_newest_that_a_card_runs_is_chosen(create, for_80, tmp_path):
    folder = ship(ship(shutil.copytree(for_80, tmp_path / "kernels"), 86, *SSD), 120, *SSD)
    expected = ["80", "86", "86 as PTX", "86", "86 as PTX", "86 as PTX", "120", "120", "120 as PTX"]
    assert [create(card, folder) for card in CARDS] == [[using(f"sm_{target}")] for target in expected]


@native_hosts
@pytest.mark.full
def test_the_cache_of_another_card_does_not_stand_in_for_nvrtc(create, for_80, tmp_path):
    cache = shutil.copytree(for_80, tmp_path / "cache")
    *_, warning, choice = create("89", tmp_path, nvrtc=True, INLAY_CACHE_DIR=cache)
    assert (warning, choice) == (f"{tmp_path} lacks kernels of this config for sm_89", using("sm_89"))


KNOWS_ONLY_80 = """
int nvrtcGetNumSupportedArchs(int* count) { return *count = 1, 0; }
int nvrtcGetSupportedArchs(int* list) { return *list = 80, 0; }
"""


@native_hosts
@pytest.mark.full
@pytest.mark.parametrize(("card", "target"), [("89", "sm_80"), ("120", "sm_80 as PTX")])
def test_an_old_nvrtc_compiles_for_an_older_card(create, programs, tmp_path, card, target):
    old = {"INLAY_LIBRARY_PATH": altered_nvrtc(KNOWS_ONLY_80, tmp_path), "INLAY_CACHE_DIR": tmp_path / "cache"}
    *_, warning, choice = create(card, **old)
    assert (warning, choice) == (f"NVRTC is too old for sm_{card}, and has compiled for {target}", using(target))
    assert create(card, **old) == [using(target)]
    missing, report = json.loads(run_python(DIAGNOSE, **programs.fake_cuda(card) | old))
    assert "nvrtc" not in missing and f"which compiles for {target}\n" in report


# The package would offer its interpreter's NVRTC.
LM_HOST = """
import sys
import inlay._device
from tests.client import Backend
from tests.lm.labs import Lab
inlay._device.library_path = lambda: ""
with Lab(sys.argv[1], Backend("cuda", "bf16"), max_tokens=40, max_sequences=2, max_context=100) as lab:
    lab.prefill([[1] * 30])
    lab.decode([2])
"""


@native_hosts
@pytest.mark.full
@pytest.mark.parametrize("engine", [*ENGINES, "lm"])
def test_every_family_runs_on_later_cards_from_the_kernels_of_sm_80(programs, tiny, tmp_path, engine):
    if engine == "lm":
        from tests.lm.checkpoints import save_tiny

        model, limits = save_tiny(tmp_path / "model", "qwen"), ["max_sequences=2", "max_context=100"]
        settings, host = [f"model={model}", "precision=bf16", *limits], [sys.executable, "-c", LM_HOST, model]
    else:
        settings = [setting.format(tiny=tiny) for setting in ENGINES[engine].split()]
        host = [*programs.lifecycle, "cuda", tiny, "threads", 1, engine]
    folder = ship(tmp_path / "kernels", 80, engine, *settings)
    shipped, laptop = set(folder.iterdir()), IN_GRAPHICS | {"FAKE_CUDA_MULTIPROCESSORS": 16}
    for card, limits in [("86", {}), ("89", laptop), ("90", {}), ("130", {})]:
        machine, launches = programs.fake_cuda(card, nvrtc=False) | limits, tmp_path / f"launches on {card}"
        run(*host, INLAY_CACHE_DIR=folder, FAKE_CUDA_LAUNCHES=launches, **machine)
        assert "grid=" in launches.read_text() and set(folder.iterdir()) == shipped


@pytest.mark.gpu
def test_the_kernels_of_sm_80_are_right_on_this_gpu(tiny, tmp_path):
    """On Hopper and later they run as PTX, and must not overlap as that GPU's own do."""
    lines, oracle = [], checkpoints.Oracle(tiny)
    log = native.inlay_log_callback(lambda _user, _level, message: lines.append(message.decode()))
    with Host(tiny, CUDA, max_tokens=16) as host:
        precompile("mbert", native.mbert_config, tmp_path, 80, model=host.model, max_tokens=16)
        settings = native.make(native.inlay_runtime_config, cache_dir="", shipped_kernels=str(tmp_path), log=log)
        host.config.runtime = lib.inlay_runtime_create(settings)
        host.callback(lib.inlay_runtime_destroy, host.config.runtime)
        lib.mbert_destroy(host.engine)
        host.engine = lib.mbert_create(host.config, host.workspace.address, host.workspace.size)
        assert lines == [using("sm_80 as PTX" if inlay.gpus()[0].compute_capability >= 90 else "sm_80")]
        for lengths in ([16], [3, 9], [1, 2, 13]):
            results = host.forward(sequences := random_ids(lengths, checkpoints.VOCABULARY))
            errors = [relative_error(results.sequence(index), oracle(ids)) for index, ids in enumerate(sequences)]
            assert results.status == 0 and max(errors) <= CUDA.tolerance, errors
