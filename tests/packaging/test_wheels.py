"""Each way of installing the Python package, into a clean environment."""

import shutil
import sys
import tarfile
import zipfile

import numpy as np
import pytest

import inlay
from tests.client import relative_error
from tests.mbert.checkpoints import GRANITE, require_hub
from tests.packaging.packages import CLEAN, snippet
from tests.support import ROOT, require, run

# One worker runs them all, since they share a build folder.
pytestmark = [pytest.mark.full, pytest.mark.xdist_group("wheels")]

# That folder is not the checkout's, whose library the other tests have loaded.
USER = {**CLEAN, "INLAY_LIBRARY": None, "CARGO_TARGET_DIR": ROOT / "build/wheel-target", "timeout": 3600}


def pip(python, *arguments, **options):
    run(python, "-m", "pip", "--quiet", *arguments, silent=False, **{**USER, **options})


def environment_with(folder, *requirements, **options):
    run(sys.executable, "-m", "venv", folder / "env")
    python = folder / "env/bin/python"
    pip(python, "install", "--no-compile", *requirements, **options)
    return python


def assert_embeds_from_its_own_library(python, checkpoint):
    code = "import sys, inlay; print(inlay._native.PATH, *inlay.Encoder(sys.argv[1]).encode('text'))"
    library, *values = run(python, "-c", code, checkpoint, cwd=python.parent, **USER).split()
    assert library.startswith(str(python.parent.parent))
    assert relative_error(np.array(values, float), inlay.Encoder(checkpoint).encode("text")) <= 1e-5


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the sdist, which must therefore hold all that the build needs."""
    require("cargo")
    folder = tmp_path_factory.mktemp("dist")
    # An sdist's files carry an old date, so cargo would take an earlier build for theirs.
    run("cargo", "clean", "--quiet", "--release", "--package", "inlay-gpu", cwd=ROOT, **USER)
    run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT, silent=False, **USER)
    (sdist,) = folder.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not {name.split("/")[1] for name in archive.getnames()} & {".venv", "build", "target"}
    pip(sys.executable, "wheel", "--no-deps", "--no-cache-dir", "--wheel-dir", folder, sdist)
    (wheel,) = folder.glob("*.whl")
    return wheel


def test_the_wheel_needs_no_compiler(wheel, tiny, tmp_path):
    assert wheel.name.startswith(f"inlay_gpu-{inlay.__version__}-py3-none-linux_")
    assert {"inlay/libinlay.so", "inlay/py.typed"} <= set(zipfile.ZipFile(wheel).namelist())
    assert_embeds_from_its_own_library(environment_with(tmp_path, wheel, PATH=""), tiny)


def test_installing_from_git(tiny, tmp_path):
    require("cargo", "git")
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    assert_embeds_from_its_own_library(environment_with(tmp_path, "--no-cache-dir", f"git+{ROOT.as_uri()}"), tiny)


def test_the_readmes_python_commands(tmp_path):
    require("cargo")
    require_hub(GRANITE)
    run(sys.executable, "-m", "venv", tmp_path)
    commands = f'. "{tmp_path}/bin/activate"\n{snippet("README.md", "sh", "pip install .")}'
    # In the checkout, the library is already built.
    run("sh", "-ec", commands, cwd=ROOT, silent=False, **{**USER, "CARGO_TARGET_DIR": None})
    code = snippet("README.md", "python", "Encoder")
    printed = run(tmp_path / "bin/python", "-c", code, cwd=tmp_path, silent=False, **USER)
    assert code.endswith(f"# {printed}")


WITH_THE_EXTRA = """
import contextlib, ctypes, importlib.util, logging, os, sys
from inlay import _device, _native as native

assert not importlib.util.find_spec("torch")
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
with contextlib.ExitStack() as cleanup:
    runtime = _device.create_runtime(sys.argv[1], cleanup)
    config = native.make(native.ssd_config, device=native.DEVICES["cuda"], runtime=runtime, heads=2, state_size=16)
    native.lib.ssd_precompile(config, 80)
# The library opens cuBLASLt only on a GPU, so this opens it from the folders that the library is given.
paths = (os.path.join(folder, "libcublasLt.so.12") for folder in _device.library_path().split(os.pathsep))
path = next(filter(os.path.exists, paths))
print("cuBLASLt", ctypes.CDLL(path).cublasLtGetVersion() // 10000, "from", path)
"""


def test_the_cuda_extra_brings_nvidias_libraries(wheel, tmp_path):
    python = environment_with(tmp_path, f"{wheel}[cuda]")
    output = run(python, "-c", WITH_THE_EXTRA, tmp_path / "cache", cwd=tmp_path, **USER)
    assert f"libnvrtc.so.12 from {tmp_path}/env/" in output and f"cuBLASLt 12 from {tmp_path}/env/" in output
    assert list((tmp_path / "cache").glob("*.cubin"))
    shutil.rmtree(tmp_path / "env")  # over a gigabyte
