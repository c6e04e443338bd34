"""The Linux library of `make flux-dll`, on machines that have only a driver. test_cross.py has the Windows one."""

import re
import sys

import pytest

from tests.client import SIMULATED
from tests.packaging.packages import FLUX_DLL, FLUX_DLL_EXPORTS, make
from tests.support import CAPABILITIES, ROOT, require, run, run_python

LIBRARY = FLUX_DLL / "libssb.so"

# Prints whether NVRTC was loaded.
HOST = """
import ctypes, sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
dll, cuda, context = ctypes.CDLL(sys.argv[1]), ctypes.CDLL("libcuda.so.1"), c_void_p()
dll.ssb_workspace_size.restype, dll.ssb_create.restype, dll.ssb_last_error.restype = c_size_t, c_void_p, c_char_p
cuda.cuCtxCreate_v2(byref(context), 0, 0)
buffers = [c_void_p() for _ in range(8)]
for buffer, megabytes in zip(buffers, [128, 64, *[16] * 6]):
    cuda.cuMemAlloc_v2(byref(buffer), c_size_t(megabytes << 20))
given, workspace, out, *parts = buffers
assert not dll.ssb_create(1, 7, None, c_size_t(1 << 30)) and b"workspace_buf" in dll.ssb_last_error()
for batch, length in [(1, 1), (3, 199)]:
    engine = c_void_p(dll.ssb_create(batch, length, workspace, c_size_t(dll.ssb_workspace_size(batch, length))))
    assert engine, dll.ssb_last_error()
    for mask in range(8):
        assert dll.ssb_prepare(engine, *[given] * 11, mask, *parts, None) == 0, dll.ssb_last_error()
        assert dll.ssb_finish(engine, *[given] * 4, out, *[given] * 3, mask, None) == 0, dll.ssb_last_error()
        assert dll.ssb_forward(engine, given, given, out, *[given] * 12, mask, None) == 0, dll.ssb_last_error()
    assert dll.ssb_destroy(engine) == 0
for buffer in buffers:
    cuda.cuMemFree_v2(buffer)
cuda.cuCtxDestroy_v2(context)
print("nvrtc" in open("/proc/self/maps").read())
"""


@pytest.fixture(scope="module")
def library():
    require("cargo")
    make("flux-dll-linux", silent=False, timeout=3600)
    return LIBRARY


@pytest.mark.full
@pytest.mark.xdist_group("cross")
def test_it_exports_seven_functions_and_needs_only_the_c_library(library):
    exports = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    assert set(exports.split()) == FLUX_DLL_EXPORTS
    needed = re.findall(r"NEEDED +(\S+)", run("objdump", "-p", library))
    assert {name.split(".")[0] for name in needed} <= {"libc", "libm", "libdl", "libpthread", "ld-linux-x86-64"}


@pytest.mark.full
@pytest.mark.xdist_group("cross")
@pytest.mark.parametrize(
    ("card", "graphics_limit"), [*((card, None) for card in [*CAPABILITIES, 87, 130]), (90, 84_992), (120, 84_992)]
)
def test_every_card_runs_it_without_nvrtc_or_a_cache(library, programs, tmp_path, card, graphics_limit):
    """An NVRTC and a cache are on offer, to show that it takes neither."""
    machine = programs.fake_cuda(card) | {"FAKE_CUDA_GRAPHICS_SHARED_BYTES": graphics_limit}
    places = {"INLAY_CACHE_DIR": tmp_path / "cache", "FAKE_CUDA_LAUNCHES": tmp_path / "launches"}
    assert run_python(HOST, library, **machine, **places) == "False\n"
    assert not (tmp_path / "cache").exists()
    uses_clusters = "cluster=2" in (tmp_path / "launches").read_text()
    assert uses_clusters == (card == 90 and not graphics_limit)


@pytest.mark.gpu
def test_it_computes_on_this_gpu(tmp_path):
    if not LIBRARY.exists() or SIMULATED:
        pytest.skip("needs the library of `make flux-dll-linux`, and a real GPU")
    output = run(sys.executable, ROOT / "examples_python/flux_dll_host.py", LIBRARY, INLAY_CACHE_DIR=tmp_path)
    assert float(output.split()[-1]) < 0.03 and not list(tmp_path.iterdir())
