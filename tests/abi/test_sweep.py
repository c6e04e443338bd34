"""Every export with each argument and field at its extremes, also where CUDA, NVRTC or the cache is missing.

A new export needs a line in valid_calls.py, and one in extremes.py if it takes NULL, 0 or the like.
"""

import ctypes.util
import sys
from pathlib import Path

import pytest

from inlay import Status
from tests.abi.header import EXPORTS
from tests.checkpoint import originals
from tests.cuda.test_kernels import NO_NVRTC
from tests.lm import talkers
from tests.support import run
from tests.watch import results_in

PRECOMPILES = {name for name in EXPORTS if name.endswith("_precompile")}
# An engine on a model needs its weights first, so it is the model's load that meets the missing driver.
NEED_A_DRIVER = {name for name in EXPORTS if name.endswith(("_create", "_model_load")) or name.startswith("inlay_gpu_")}
NEED_A_DRIVER -= {"inlay_runtime_create", "inlay_stream_create", "mbert_create", "m3_engine_create"}
NEED_A_DRIVER -= {"lm_create", "lm_chat_create", "flux_engine_create", "flux_text_create", "flux_vae_create"}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    originals.classifier(folder)
    talkers.save(folder / "talker")
    return folder


@pytest.fixture
def sweep(classifier, tmp_path):
    """Returns how each export's valid call ended."""

    def sweep(device, presence, **environment):
        script = Path(__file__).with_name("valid_calls.py")
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if presence == "absent" else {}
        results = results_in(
            run(sys.executable, script, device, presence, classifier, tmp_path, **hidden, **environment)
        )
        print(results["counts"])
        assert not results["faults"], "\n".join(results["faults"])
        assert set(results["outcomes"]) == set(EXPORTS), "valid_calls.py must call every export"
        assert results["counts"]["refused"] > 5000
        return results["outcomes"]

    return sweep


def assert_refused(outcomes, names, status, *words):
    for name in names:
        assert outcomes[name][0] == status and all(word in outcomes[name][1] for word in words), (name, outcomes[name])


@pytest.mark.early
def test_every_wrong_extreme_is_refused_by_name(sweep, device):
    # So that the Flux DLL's calls, which name no device, take the same way on every machine.
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device.device == "cpu" else {}
    outcomes = sweep(device.device, "present", **hidden)
    if device.device == "cpu":
        assert_refused(outcomes, PRECOMPILES - {"ssb_precompile"}, Status.INVALID_ARGUMENT, "choose CUDA")


@pytest.mark.full
@pytest.mark.xdist_group("native hosts")
def test_the_same_on_cuda_with_a_stand_in_driver(sweep, programs):
    sweep("cuda", "present", **programs.fake_cuda())


def test_without_nvrtc(sweep, tmp_path):
    if list(Path("/usr/local/cuda").glob("lib*/libnvrtc.so.*")) or ctypes.util.find_library("nvrtc"):
        pytest.skip("NVRTC is installed system-wide")
    outcomes = sweep("cuda", "absent", **NO_NVRTC, INLAY_CACHE_DIR=tmp_path / "cache")
    assert_refused(outcomes, PRECOMPILES, Status.UNAVAILABLE, "NVRTC", "pip install")


def test_without_a_driver_and_with_an_unwritable_cache(sweep, tmp_path):
    # Not even root can make a folder in a file.
    (tmp_path / "file").touch()
    outcomes = sweep("cuda", "absent", INLAY_CACHE_DIR=tmp_path / "file/cache")
    assert_refused(outcomes, NEED_A_DRIVER, Status.UNAVAILABLE, "NVIDIA", "version 525 or later", "CPU device")
    assert_refused(outcomes, PRECOMPILES, Status.BAD_FILE, f"{tmp_path}/file/cache", "Not a directory", "cache_dir")
