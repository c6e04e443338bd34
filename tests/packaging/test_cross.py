"""The Windows build under Wine and the aarch64 build under QEMU, on the CPU device, beside this machine's build."""

import re
import shutil
import sys
from contextlib import ExitStack
from importlib.metadata import version

import numpy as np
import pytest

from inlay import _native as native
from inlay._device import create_runtime
from tests.flux import tiny_pipeline
from tests.lm import talkers
from tests.packaging.packages import (
    FLUX_DLL,
    FLUX_DLL_EXPORTS,
    assert_embeds,
    cmake_build,
    make,
    pkg_config,
    snippet,
    write_project,
)
from tests.support import ROOT, STRICT, WARNINGS, attempt, build_c, require, run

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("cross")]

MINGW = "x86_64-w64-mingw32-gcc"
EXAMPLES = ROOT / "examples_c"
# No single ANSI code page holds these.
AWKWARD = "modèle 東京 Ελληνικά 🙂"
RANKING = ["Où est la marée? 潮", "Größe und 東京", "The Moon pulls on the oceans 🌊", "plain"]
NUMBER = r"-?\d+\.\d+(?:e[-+]?\d+)?"


def assert_same_as_here(output, name, folder, *arguments):
    """The same words as from the example built for this machine, and numbers that differ only by rounding."""
    expected = run(build_c(EXAMPLES / f"{name}.c", folder), *arguments)
    assert re.sub(NUMBER, "#", output) == re.sub(NUMBER, "#", expected)
    theirs, ours = (np.array(re.findall(NUMBER, text), float) for text in (output, expected))
    assert theirs == pytest.approx(ours, rel=0.02, abs=2e-3)


@pytest.fixture(scope="module")
def windows():
    require("cargo", MINGW, "gendef", "lld-link")
    make("windows", silent=False, timeout=3600)
    return ROOT / "build/windows"


@pytest.fixture(scope="module")
def wine(windows, tmp_path_factory):
    """Runs a Windows program that must end with `status`. Returns its stdout, or after a failure its stderr."""
    require("wine", "wineserver")
    folder = tmp_path_factory.mktemp("wine")
    run(MINGW, "-shared", ROOT / "tests/packaging/process_prng.c", "-o", folder / "bcryptprimitives.dll")
    settings = {"WINEPREFIX": folder / "prefix", "WINEPATH": f"{windows / 'bin'};{folder}", "WINEDEBUG": "-all"}
    settings |= {"WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=", "LC_ALL": "C.UTF-8", "DISPLAY": None}
    settings |= {"INLAY_LIBRARY_PATH": None}
    # Debian's launcher remarks on stderr that 32-bit Wine is missing.
    run("wine", "wineboot", silent=False, **settings)

    def launch(program, *arguments, status=0, **environment):
        done = attempt("wine", program, *arguments, **settings, **environment)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stderr if status else done.stdout

    yield launch
    attempt("wineserver", "--kill", **settings)


def build_exe(windows, name, folder):
    program = folder / f"{name}.exe"
    flags = pkg_config(windows / "lib", "--cflags", "--libs")
    run(MINGW, "-std=c99", *WARNINGS, EXAMPLES / f"{name}.c", *flags, "-o", program)
    return program


def assert_exports_and_imports_only_windows(dll, names):
    tables = run("x86_64-w64-mingw32-objdump", "-p", dll)
    exports = tables.partition("[Ordinal/Name Pointer] Table")[2].partition("\n\n")[0]
    assert {line.split()[-1] for line in exports.strip().splitlines() if "[" in line} == names
    imports = [name.lower() for name in re.findall(r"DLL Name: (\S+)", tables)]
    assert "kernel32.dll" in imports and not [name for name in imports if name.startswith(("lib", "nv", "cu"))]


def test_the_dll_exports_the_header_and_imports_only_windows(windows):
    assert_exports_and_imports_only_windows(windows / "bin/inlay.dll", set(native.SIGNATURES))


def test_the_flux_dll_needs_only_a_driver(wine, tmp_path):
    make("flux-dll-windows", silent=False, timeout=3600)
    dll, host = shutil.copy(FLUX_DLL / "ssb.dll", tmp_path), tmp_path / "host.exe"
    assert_exports_and_imports_only_windows(dll, FLUX_DLL_EXPORTS)
    run(MINGW, *STRICT, ROOT / "tests/packaging/flux_dll_host.c", dll, "-o", host)
    assert "install NVIDIA's driver" in wine(host, status=1)
    run(MINGW, *WARNINGS, "-shared", ROOT / "tests/packaging/windows_driver.c", "-o", tmp_path / "nvcuda.dll")
    for card, kind in [(86, "cubin"), (89, "cubin"), (130, "PTX")]:
        assert set(wine(host, FAKE_CUDA_GPUS=card).split()) == {kind}


def test_an_msvc_style_linker_takes_the_import_library(windows, wine, tmp_path):
    run(MINGW, *STRICT, "-c", ROOT / "tests/packaging/no_runtime.c", "-o", tmp_path / "host.obj")
    options = ["/nodefaultlib", "/entry:start", "/subsystem:console", "/opt:ref", "/WX"]
    run("lld-link", *options, "host.obj", windows / "lib/inlay.lib", cwd=tmp_path)
    wine(tmp_path / "host.exe", status=42)


def test_a_packs_paths_stay_as_they_are_on_windows(windows, wine, tiny, tmp_path):
    """The example finds a file only under "res://model/"."""
    archive = shutil.make_archive(tmp_path / "model", "tar", tiny)
    there = wine(build_exe(windows, "packed", tmp_path), "--cpu", "Z:" + archive.replace("/", "\\"))
    here = run(build_c(EXAMPLES / "packed.c", tmp_path), "--cpu", archive)
    assert list(map(float, there.split()[-4:])) == pytest.approx(list(map(float, here.split()[-4:])), abs=1e-4)


def test_ranking_on_windows_with_a_non_ascii_path(windows, wine, tiny, tmp_path):
    program, checkpoint = build_exe(windows, "rank", tmp_path), shutil.copytree(tiny, tmp_path / AWKWARD)
    path = "Z:" + str(checkpoint).replace("/", "\\")
    assert_same_as_here(wine(program, "--cpu", path, *RANKING), "rank", tmp_path, "--cpu", tiny, *RANKING)
    assert f"{AWKWARD}é is not a folder" in wine(program, "--cpu", path + "é", status=1)
    assert re.match("No GPU: .*NVIDIA.*\nDevice: CPU\n", wine(program, path))


@pytest.mark.parametrize("name", ["flux_block", "gdn_speculate", "ssd_generate", "m3_agents"])
def test_the_other_families_on_windows(windows, wine, tmp_path, name):
    assert_same_as_here(wine(build_exe(windows, name, tmp_path), "--cpu"), name, tmp_path, "--cpu")


def test_chatting_on_windows(windows, wine, tmp_path):
    arguments = ["--cpu", talkers.save(tmp_path / AWKWARD, "qwen")]
    assert_same_as_here(wine(build_exe(windows, "village", tmp_path), *arguments), "village", tmp_path, *arguments)


def test_making_an_image_on_windows(windows, wine, tmp_path):
    arguments = ["--cpu", tiny_pipeline.save(tmp_path / AWKWARD), RANKING[0], 16]
    wine(build_exe(windows, "flux_image", tmp_path), *arguments, tmp_path / "there.bmp")
    run(build_c(EXAMPLES / "flux_image.c", tmp_path), *arguments, tmp_path / "here.bmp")
    there, here = (np.fromfile(tmp_path / f"{name}.bmp", np.uint8).astype(int) for name in ("there", "here"))
    assert abs(there - here).max() <= 1 < here[54:].std()


def test_training_on_windows_replaces_a_file_with_a_non_ascii_name(windows, wine, tmp_path):
    text = shutil.copy(ROOT / "tests/mbert/passages.txt", tmp_path / f"{AWKWARD}.txt")
    saved = tmp_path / f"{AWKWARD}.safetensors"
    saved.write_text("an earlier checkpoint")
    losses = re.findall(r"loss (\S+)", wine(build_exe(windows, "m3_train", tmp_path), "--cpu", text, saved))
    assert float(losses[0]) > 5 and float(losses[-1]) < 1
    prompt = ["--cpu", saved, *b"The "]
    assert_same_as_here(wine(build_exe(windows, "m3_generate", tmp_path), *prompt), "m3_generate", tmp_path, *prompt)


def test_compiling_with_the_windows_wheel_of_nvrtc_and_unloading(wine, tmp_path):
    environment, cache, program = tmp_path / "env", tmp_path / AWKWARD, tmp_path / "host.exe"
    run(MINGW, "-municode", *STRICT, ROOT / "tests/packaging/windows_plugin.c", "-o", program)
    assert "NVRTC" in wine(program, cache, status=1, VIRTUAL_ENV=environment)
    options = ["--quiet", "--platform", "win_amd64", "--no-deps", "--target", environment / "Lib/site-packages"]
    wheel = "nvidia-cuda-nvrtc-cu12"
    run(sys.executable, "-m", "pip", "install", *options, f"{wheel}=={version(wheel)}", silent=False)
    first, second, rest = wine(program, cache, VIRTUAL_ENV=environment).split("unloaded\n")
    assert "using nvrtc64_120_0.dll" in first and "compiled " in first and "compiled " not in second and not rest
    # The keys are the same here, so a cache filled on Linux serves Windows.
    with ExitStack() as cleanup:
        fields = {"device": native.DEVICES["cuda"], "runtime": create_runtime(tmp_path / "here", cleanup)}
        native.lib.ssd_precompile(native.make(native.ssd_config, heads=2, state_size=16, **fields), 80)
    assert {path.name for path in cache.iterdir()} == {path.name for path in (tmp_path / "here").iterdir()}


def test_the_cmake_package_for_windows(windows, wine, tiny, tmp_path):
    build = cmake_build(write_project(tmp_path), windows, "-DCMAKE_SYSTEM_NAME=Windows", f"-DCMAKE_C_COMPILER={MINGW}")
    assert_embeds(wine(build / "embed.exe", tiny), tiny)


def test_the_manuals_windows_commands(windows, wine, tiny, tmp_path):
    for folder in ("examples_c", "build"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    run("sh", "-ec", snippet("docs/install.md", "sh", MINGW), cwd=tmp_path)
    assert_same_as_here(wine(tmp_path / "rank.exe", "--cpu", tiny), "rank", tmp_path, "--cpu", tiny)


@pytest.fixture(scope="module")
def aarch64():
    require("cargo", "aarch64-linux-gnu-gcc")
    make("aarch64", silent=False, timeout=3600)
    return ROOT / "build/aarch64"


@pytest.mark.parametrize("name", ["rank", "gdn_speculate", "ssd_generate"])
def test_examples_on_aarch64(aarch64, tiny, tmp_path, name):
    require("qemu-aarch64")
    program, flags = tmp_path / "for-arm", pkg_config(aarch64 / "lib", "--cflags", "--libs")
    flags += ["-lm", f"-Wl,-rpath,{aarch64 / 'lib'}"]
    run("aarch64-linux-gnu-gcc", "-std=c99", *WARNINGS, EXAMPLES / f"{name}.c", *flags, "-o", program)
    arguments = ["--cpu", *[tiny, *RANKING] * (name == "rank")]
    assert_same_as_here(
        run("qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", program, *arguments), name, tmp_path, *arguments
    )


def test_the_products_in_neon():
    """The Rust tests try every instruction set that their CPU has, and QEMU's has the dot product."""
    require("cargo", "aarch64-linux-gnu-gcc", "qemu-aarch64")
    make("test-aarch64", silent=False, timeout=3600)


@pytest.mark.parametrize("cpu", ["Nehalem", "Haswell"])
def test_ranking_on_a_cpu_with_fewer_instructions(tiny, tmp_path, cpu):
    """One has no AVX at all, and the other AVX2."""
    require("qemu-x86_64")
    arguments = ["--cpu", tiny, *RANKING]
    output = run("qemu-x86_64", "-cpu", cpu, build_c(EXAMPLES / "rank.c", tmp_path), *arguments, silent=False)
    assert_same_as_here(output, "rank", tmp_path, *arguments)
