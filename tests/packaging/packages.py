"""What the tests of installed packages share: make, CMake and pkg-config as a user runs them, and the README's code."""

import os
import re
import shlex
import sys
from pathlib import Path

import numpy as np

import inlay
from tests.client import relative_error
from tests.support import ROOT, require, run

# No setting of the test run may help a user's command. The test tools hold CMake.
CLEAN = {
    **dict.fromkeys(["PYTHONPATH", "INLAY_LIBRARY_PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "MAKEFLAGS", "MAKELEVEL"]),
    "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
}
FLUX_DLL = ROOT / "build/flux-dll"
FLUX_DLL_EXPORTS = {
    f"ssb_{name}" for name in ("workspace_size", "create", "destroy", "prepare", "finish", "forward", "last_error")
}


def make(*arguments, **options):
    return run("make", "-C", ROOT, *arguments, **CLEAN, **options)


def snippet(page, language, word):
    """The one block of a page that holds the word."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    (block,) = (block for block in blocks if word in block)
    return block


def write_project(folder):
    """The README's C program and its CMake project."""
    folder.mkdir(exist_ok=True)
    (folder / "embed.c").write_text(snippet("README.md", "c", "main"))
    (folder / "CMakeLists.txt").write_text(snippet("README.md", "cmake", "find_package"))
    return folder


def pkg_config(libdir, *options):
    require("pkg-config")
    return shlex.split(run("pkg-config", *options, "inlay", PKG_CONFIG_PATH=libdir / "pkgconfig"))


def cmake_build(project, prefix, *options):
    run("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={prefix}", *options, **CLEAN)
    run("cmake", "--build", project / "build", **CLEAN)
    return project / "build"


def assert_embeds(output, checkpoint):
    """Checks the last line of the README's program against the Python package."""
    text = re.search(r'text = "(.*)"', snippet("README.md", "c", "main"))[1]
    width, values = re.fullmatch(r"(\d+) values: (.*) \.\.\.", output.splitlines()[-1]).groups()
    with inlay.Encoder(checkpoint) as encoder:
        expected = encoder.encode(text)
    assert int(width) == len(expected)
    assert relative_error(np.array(values.split(), float), expected[:2]) <= 1e-3
