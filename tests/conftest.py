"""Options and fixtures. The tests run from the built library, so a GPU machine needs no Rust."""

import gc
import os
import re
import shutil
import warnings
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parent.parent
os.environ.setdefault("INLAY_LIBRARY", str(ROOT / "target/release/libinlay.so"))
os.environ.setdefault("INLAY_CACHE_DIR", str(ROOT / "build/kernel-cache"))
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

import inlay  # noqa: E402
from tests.client import BACKENDS, DEVICES, MORE_PRECISIONS, SIMULATED  # noqa: E402
from tests.cuda import driver  # noqa: E402
from tests.host.native_hosts import place, programs  # noqa: E402, F401
from tests.mamba3.labs import any_lab, lab  # noqa: E402, F401
from tests.ops.recurrent import bench, every  # noqa: E402, F401
from tests.support import cases  # noqa: E402

FAMILIES = {
    "mbert": "mbert",
    "flux": "flux",
    "gdn": "gdn|qwen",
    "ssd": "ssd|mamba_?2",
    "m3": "m3|mamba3",
    "lm": r"(\b|_)lm(\b|_)",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow cases")
    parser.addoption("--soak", action="store_true", help="also run the ten-minute soak")
    parser.addoption("--require-gpu", action="store_true", help="stop if there is no GPU or no compute-sanitizer")
    parser.addoption("--family", choices=FAMILIES, help="leave out the tests of the other families")


def pytest_configure(config):
    if not SIMULATED:
        driver.allow_fewer_multiprocessors()
    if config.getoption("--require-gpu") and not inlay.gpus():
        pytest.exit("there is no usable GPU", 1)
    if config.getoption("--require-gpu") and not shutil.which("compute-sanitizer"):
        pytest.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit", 1)


def families_of(item):
    """By the words of its path and name. One that names none may concern any."""
    if item.get_closest_marker("every_family"):
        return set()
    named = {family for family, words in FAMILIES.items() if re.search(words, item.nodeid.lower())}
    # A language model's cases are named after its architecture, which may be Qwen or Mamba-2.
    return {"lm"} if "lm" in named else named or set(FAMILIES)


def pytest_collection_modifyitems(config, items):
    has_gpu, family = bool(inlay.gpus()), config.getoption("--family")
    items[:] = [item for item in items if not family or family in families_of(item)]
    # Processes take turns on a GPU, so the test that keeps it busy runs beside those that seldom wait for it.
    if config.getoption("--require-gpu"):
        items.sort(key=lambda item: [not item.get_closest_marker(name) for name in ("every_family", "early")])
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("full") and not config.getoption("--full"):
            item.add_marker(pytest.mark.skip(reason="slow: make test-full"))
        elif item.get_closest_marker("soak") and not config.getoption("--soak"):
            item.add_marker(pytest.mark.skip(reason="ten minutes: make soak"))


@pytest.fixture(scope="session", params=cases(BACKENDS))
def backend(request):
    """Every device, precision and path."""
    return request.param


@pytest.fixture(scope="session", params=cases(BACKENDS + MORE_PRECISIONS))
def any_precision(request):
    """The same, with those that only ModernBERT has."""
    return request.param


@pytest.fixture(scope="session", params=cases(DEVICES))
def device(request):
    """Each device in its default form, for what does not depend on the kernels."""
    return request.param


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Small checkpoints, by shape."""
    from tests.mbert import checkpoints

    return {shape: checkpoints.save_small(tmp_path_factory.mktemp(shape), shape) for shape in checkpoints.SHAPES}


@pytest.fixture(scope="session")
def tiny(small):
    return small["head32"]


@pytest.fixture(scope="session", params=["random", "published"])
def granite_weights(request):
    return request.param


@pytest.fixture(scope="session")
def granite(granite_weights, tmp_path_factory):
    """For what holds whatever the weights are, and so also runs where the published ones cannot be had."""
    from tests.mbert import checkpoints

    if granite_weights == "published":
        return checkpoints.published_or_skip(checkpoints.GRANITE)
    return checkpoints.save_like_granite(tmp_path_factory.mktemp("random"))


@pytest.fixture(autouse=True)
def give_gpu_memory_back(request):
    """Parallel workers share the GPU."""
    yield
    if request.node.get_closest_marker("gpu") and not SIMULATED and torch.cuda.memory_reserved() > 2 << 30:
        gc.collect()
        torch.cuda.empty_cache()


@pytest.fixture
def no_gradients_and_no_surprises():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", "Inlay")
        yield


@pytest.fixture
def may_run_the_original(no_gradients_and_no_surprises):
    warnings.filterwarnings("ignore", "Inlay")
