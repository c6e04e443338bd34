"""The C++ hosts of the tests, and the places where they run."""

import functools
from dataclasses import dataclass, field

import pytest

from inlay._device import library_path
from tests.support import ROOT, STRICT, link_flags, run

HERE = ROOT / "tests/host"
# What stays on the heap, as docs/contract.md states it.
MOST_BYTES_A_LOAD = 512_000
FAMILIES = ["mbert", "flux", "gdn", "ssd", "m3", "m3-trainer"]
SHARED = ["-shared", "-fPIC"]


@dataclass(frozen=True)
class Place:
    device: str
    environment: dict = field(default_factory=dict)
    computes: bool = True


class Programs:
    """Each is built when it is first asked for."""

    def __init__(self, folder):
        self.folder, self.inlay = folder, link_flags(folder)

    def build(self, source, name, *flags):
        run("c++", "-std=c++17", "-pthread", *STRICT, source, "-o", self.folder / name, *flags, "-ldl")
        return self.folder / name

    @functools.cached_property
    def jobs(self):
        return self.build(HERE / "jobs.cpp", "jobs.so", *SHARED, "-fno-gnu-unique", *self.inlay)

    @functools.cached_property
    def lifecycle(self):
        return [self.build(HERE / "lifecycle.cpp", "lifecycle"), self.jobs]

    @functools.cached_property
    def surroundings(self):
        return self.build(HERE / "surroundings.cpp", "surroundings", self.jobs)

    @functools.cached_property
    def threads(self):
        return [self.build(HERE / "threads.cpp", "threads", "-rdynamic"), self.jobs]

    @functools.cached_property
    def game(self):
        sources = ROOT / "examples_c/plugin"
        exports = f"-Wl,--version-script={sources / 'exports.map'}"
        plugin = self.build(sources / "plugin.cpp", "plugin.so", *SHARED, exports, *self.inlay)
        return [self.build(sources / "game.cpp", "game"), plugin]

    @functools.cached_property
    def endings(self):
        return self.build(HERE / "endings.cpp", "endings")

    @functools.cached_property
    def owners(self):
        return self.build(HERE / "owners.cpp", "owners", *self.inlay)

    @functools.cached_property
    def _fake_folder(self):
        (self.folder / "fake").mkdir()
        library = self.build(ROOT / "tests/cuda/fake_cuda.cpp", "fake/libcuda.so.1", *SHARED, "-Wl,-z,nodelete")
        for name in ("libcuda.so", "libcublasLt.so.12", "libnvidia-ml.so.1"):
            library.with_name(name).symlink_to(library)
        return library.parent

    def fake_cuda(self, gpus="90", version=13000, nvrtc=True):
        """The environment in which a child process finds fake_cuda.cpp, and this interpreter's NVRTC."""
        folder = self._fake_folder
        return dict.fromkeys(["VIRTUAL_ENV", "CONDA_PREFIX", "CUDA_HOME", "CUDA_PATH"]) | {
            "LD_LIBRARY_PATH": folder,
            "INLAY_LIBRARY_PATH": f"{folder}:{library_path() if nvrtc else ''}",
            "FAKE_CUDA_GPUS": gpus,
            "FAKE_CUDA_VERSION": version,
        }


@pytest.fixture(scope="session")
def programs(tmp_path_factory):
    return Programs(tmp_path_factory.mktemp("programs"))


@pytest.fixture(
    params=["cpu", pytest.param("fake", marks=pytest.mark.full), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def place(request, programs):
    return Place("cuda", programs.fake_cuda(), computes=False) if request.param == "fake" else Place(request.param)
