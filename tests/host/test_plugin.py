"""The C++ header, the example of a game's plugin, and the end of a process."""

import re

import pytest

from inlay import _native as native
from tests.support import ROOT, STRICT, attempt, run

pytestmark = pytest.mark.xdist_group("native hosts")

HEADER = ROOT / "include/inlay.hpp"


@pytest.mark.parametrize("flags", [["-std=c++11"], ["-std=c++20", "-fno-exceptions", "-fno-rtti"]], ids=" ".join)
def test_the_header_compiles_alone(flags):
    assert run("c++", *flags, "-pedantic", *STRICT, "-fsyntax-only", "-xc++", HEADER) == ""


def test_the_header_knows_every_struct_and_handle():
    text = HEADER.read_text()
    inits = {name.removesuffix("_init") for name in native.SIGNATURES if name.endswith("_init")}
    assert set(re.findall(r"^INLAY_DEFAULTS\((\w+)\)", text, re.MULTILINE)) == inits
    # The Flux DLL's engine has no type of its own.
    destroys = {name for name in native.SIGNATURES if name.endswith("_destroy")} - {"ssb_destroy"}
    assert set(re.findall(r"\{ (\w+_destroy)\(", text)) == destroys


@pytest.mark.parametrize(
    "scene", ["drop-during-call", "drop-during-loop", "drop-shared", "retire-in-callback", "callbacks", "save"]
)
def test_the_headers_owners_and_callbacks(programs, tiny, scene):
    # glibc then overwrites what is freed, so that a call which still used it would give other results.
    assert run(programs.owners, scene, tiny, timeout=60, MALLOC_PERTURB_=255) == "done\n"


def test_the_plugin_plays_the_same_after_a_reload(programs, place, tiny):
    lines = run(*programs.game, tiny, *["--cpu"] * (place.device == "cpu"), **place.environment).splitlines()
    assert lines[:3] == lines[5:8] and lines[4] == lines[9] == "The plugin is unloaded"
    if place.computes:
        first, _, last = (line.split("  ")[1:] for line in lines[:3])
        # Two start by hearing the same. In the end all do, but each remembers another past.
        assert first[0] == first[1] != first[2] and len({first[0], *last}) == 5 and "nan" not in "".join(lines)


def test_the_plugin_reports_the_librarys_error(programs, tmp_path):
    done = attempt(*programs.game, tmp_path / "nowhere", "--cpu")
    assert done.returncode == 1 and done.stderr.startswith("error: ") and "nowhere" in done.stderr


@pytest.mark.parametrize(
    "ending",
    ["thread-after-unload", "exit-during-calls", "handle-after-exit", "call-after-exit", "handle-after-reload", "fork"],
)
def test_a_host_may_end_in_any_order(programs, ending):
    assert run(programs.endings, native.PATH, ending, timeout=60) == "survived\n"
