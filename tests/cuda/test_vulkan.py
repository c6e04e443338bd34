"""examples_c/vulkan, which shares a buffer and a semaphore between a renderer and an engine."""

import ctypes.util
import re
import sysconfig
from pathlib import Path

import pytest

from tests.client import SIMULATED
from tests.cuda import driver
from tests.support import ROOT, STRICT, attempt, link_flags, run


@pytest.fixture
def compiler():
    vulkan, cuda = ROOT / "build/vulkan/include", Path(sysconfig.get_path("purelib")) / "nvidia/cu13/include"
    if not vulkan.exists():
        pytest.skip("needs Vulkan's headers: see `make build/vulkan`")
    headers = [f"-isystem{folder}" for folder in (vulkan, cuda, "/usr/local/cuda/include")]
    warnings = [*STRICT, "-Wno-missing-field-initializers"]
    return ["c++", "-std=c++20", *warnings, *headers, ROOT / "examples_c/vulkan/agents.cpp"]


@pytest.mark.full
def test_the_vulkan_example_of_m3_compiles(compiler):
    run(*compiler, "-fsyntax-only")


@pytest.mark.gpu
def test_the_vulkan_example_of_m3_matches_the_cpu(compiler, tmp_path):
    if not ctypes.util.find_library("vulkan") or SIMULATED:
        pytest.skip("needs Vulkan's loader, libvulkan1, and a real GPU")
    run(*compiler, "-O1", "-o", tmp_path / "agents", *link_flags(tmp_path), "-l:libvulkan.so.1", driver.path())
    done = attempt(tmp_path / "agents")
    if "Vulkan shows no NVIDIA GPU" in done.stderr:
        pytest.skip("needs NVIDIA's Vulkan driver")
    print(done.stdout)
    assert done.returncode == 0 and "20 frames match the CPU's" in done.stdout, done.stdout + done.stderr
    in_graphics = bool(re.search("^CU_LIMIT_CIG_ENABLED: [1-9]", done.stdout, re.MULTILINE))
    assert ("Context: CUDA-in-graphics\n" if in_graphics else "Context: ordinary, since ") in done.stdout
