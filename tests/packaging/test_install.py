"""`make install`, used from outside the checkout."""

import os
import shutil

import pytest

import inlay
from tests.packaging.packages import CLEAN, assert_embeds, cmake_build, make, pkg_config, snippet, write_project
from tests.support import ROOT, SONAME, WARNINGS, attempt, require, run

VERSION = inlay.__version__


def files(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_symlink() or path.is_file()}


@pytest.fixture(scope="module")
def moved(tmp_path_factory):
    """A prefix that is no longer where it was installed."""
    folder = tmp_path_factory.mktemp("install")
    make("install", "BUILD=0", f"PREFIX={folder}/Jo's first place")
    return (folder / "Jo's first place").rename(folder / "second place")


def test_a_staged_install_and_its_removal(tmp_path):
    stage, libdir = tmp_path / "a stage", "lib/x86_64-linux-gnu"
    settings = [f"DESTDIR={stage}", "PREFIX=/opt/in lay", f"LIBDIR={libdir}"]
    prefix = stage / "opt/in lay"
    (prefix / libdir).mkdir(parents=True)
    (prefix / libdir / "libother.so").touch()
    run("sh", "-c", 'umask 077 && make "$@"', "sh", "install", "BUILD=0", *settings, cwd=ROOT, **CLEAN)
    in_libdir = ["libinlay.so", SONAME, f"libinlay.so.{VERSION}", "libother.so", "pkgconfig/inlay.pc"]
    in_libdir += ["cmake/Inlay/InlayConfig.cmake", "cmake/Inlay/InlayConfigVersion.cmake"]
    headers = {f"include/{name}" for name in os.listdir(ROOT / "include")}
    assert files(prefix) == headers | {f"{libdir}/{name}" for name in in_libdir}
    assert all(path.stat().st_mode & 0o004 for path in prefix.rglob("*[Ii]nlay*"))
    (include,) = pkg_config(prefix / libdir, "--cflags")
    assert os.path.samefile(include.removeprefix("-I"), prefix / "include")
    make("uninstall", *settings)
    assert files(stage) == {f"opt/in lay/{libdir}/libother.so"}


def test_an_absolute_libdir_is_refused(tmp_path):
    done = attempt("make", "install", "BUILD=0", f"PREFIX={tmp_path}", f"LIBDIR={tmp_path}/lib", cwd=ROOT, **CLEAN)
    assert done.returncode != 0 and "relative to PREFIX" in done.stderr
    assert not files(tmp_path)


def test_pkg_config_after_a_move(moved, tiny, tmp_path):
    assert pkg_config(moved / "lib", "--modversion") == [VERSION]
    flags = pkg_config(moved / "lib", "--cflags", "--libs")
    run("cc", "-std=c99", *WARNINGS, "embed.c", *flags, "-o", "embed", cwd=write_project(tmp_path))
    # What a plugin ships: the library under its soname, and nothing else.
    shutil.copy(moved / "lib" / SONAME, tmp_path)
    assert_embeds(run(tmp_path / "embed", tiny, **{**CLEAN, "LD_LIBRARY_PATH": tmp_path}), tiny)
    failed = attempt(tmp_path / "embed", "nowhere", **{**CLEAN, "LD_LIBRARY_PATH": tmp_path})
    assert failed.returncode == 1 and "nowhere is not a folder" in failed.stderr


def test_cmake_after_a_move(moved, tiny, tmp_path):
    assert_embeds(run(cmake_build(write_project(tmp_path), moved) / "embed", tiny, **CLEAN), tiny)


def test_cmake_checks_the_version(moved, tmp_path):
    major, minor, _ = map(int, VERSION.split("."))
    served = ["", f"{major}", f"{major}.{minor}", f"{VERSION} EXACT", f"0...{VERSION}", f"0...<{major + 1}"]
    refused = [f"{major}.{minor + 1}", f"{major + 1}", "0.0.1 EXACT", f"0...<{VERSION}", "98...99"]
    lines = ["cmake_minimum_required(VERSION 3.19)", "project(versions NONE)"]
    for request in served + refused:
        lines.append(f'find_package(Inlay {request} QUIET PATHS "{moved}" NO_DEFAULT_PATH)')
        lines.append(f'message(STATUS "[{request}] ${{Inlay_FOUND}}")')
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    answers = [line for line in run("cmake", ".", cwd=tmp_path, **CLEAN).splitlines() if line.startswith("-- [")]
    assert answers == [f"-- [{request}] {int(request in served)}" for request in served + refused]


def test_the_readmes_commands(granite, granite_weights, tmp_path, pytestconfig):
    require("pkg-config")
    home, project = tmp_path / "home", write_project(tmp_path / "project")
    from_the_hub = granite_weights == "published" and "INLAY_TEST_MODELS" not in os.environ

    def follow(word, folder=project, **changes):
        commands = snippet("README.md", "sh", word)
        return run("sh", "-ec", commands, cwd=folder, **CLEAN, **changes)

    follow("make install", ROOT, HOME=home, BUILD=0)
    if from_the_hub and pytestconfig.getoption("--full"):
        follow("hf download", silent=False)
    else:
        (project / "granite").symlink_to(granite)
    assert_embeds(follow("pkg-config", HOME=home), granite)
    assert_embeds(follow("cmake --build", HOME=home), granite)
