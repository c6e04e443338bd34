"""Both headers beside the macros of Qt, Windows and Unreal: every field can be set, and every call named."""

import re

import pytest

from tests.abi.header import EXPORTS, STRUCTS
from tests.support import ROOT, STRICT, attempt, link_flags, require, run


def defining(empty, others):
    return "".join(f"#define {macro}\n" for macro in [*empty.split(), *others])


QT = defining("slots emit", ["signals public", "foreach(item, items) for (item : items)", "forever for (;;)"])
WINDOWS = defining(
    "near far pascal cdecl NEAR FAR IN OUT OPTIONAL CALLBACK",
    [
        *("min(a, b) ((a) < (b) ? (a) : (b))", "max(a, b) ((a) > (b) ? (a) : (b))", "small char", "hyper long long"),
        *("interface struct", "ERROR 0", "DELETE 0x10000", "IGNORE 0", "INFINITE 0xFFFFFFFF", "CONST const"),
    ],
)
UNREAL = defining(
    "",
    [
        *(f"{name}(condition) {{ if (!(condition)) __builtin_trap(); }}" for name in ("check", "verify", "checkSlow")),
        *("ensure(condition) (!!(condition))", "checkf(condition, ...) check(condition)", "TEXT(text) u##text"),
    ],
)
HEADERS = {"c": "#include <inlay.h>\n", "c++": "#include <inlay.hpp>\n"}


def setting_every_field(language, slots):
    """A program that compiles only if each field and export is still there under its name."""
    lines = ["#include <string.h>", "int main(void) {"]
    for struct, fields in STRUCTS.items():
        lines.append(f"static {struct} a_{struct};")
        named = (f"a_{struct}.{slots if field == 'slots' else field}" for field in fields)
        lines += [f"memset(&{field}, 1, sizeof({field}));" for field in named]
    lines += [f"(void)&{export};" for export in EXPORTS]
    if language == "c++":
        lines.append("inlay::Handle<lm_chat> chat = inlay::own(inlay::checked<lm_chat*>(nullptr));")
    return "\n".join([*lines, "return 0;", "}", ""])


def compiles(source, *command):
    assert run(*command, *STRICT, "-fsyntax-only", "-", typed=source) == ""


def test_c_after_the_macros_of_windows_and_unreal():
    source = WINDOWS + UNREAL + HEADERS["c"] + setting_every_field("c", "slots")
    compiles(source, "cc", "-xc", "-std=c99", "-pedantic")


@pytest.mark.parametrize("is_after", [True, False], ids=["after", "before"])
def test_cpp_beside_all_the_macros(is_after):
    parts = [QT + WINDOWS + UNREAL, HEADERS["c++"]]
    still_macros = "class Widget { public slots: void click() { check(true) } };\n"
    # libstdc++ needs `min` and `max` gone, and would remove them before our own code has met them.
    standard = "".join(re.findall(r"#include <.*\n", (ROOT / "include/inlay.hpp").read_text()))
    source = standard + "".join(parts if is_after else parts[::-1]) + still_macros
    compiles(source + setting_every_field("c++", "slots_"), "c++", "-xc++", "-std=c++11", "-pedantic")


def test_cpp_without_the_macros_keeps_the_names_and_the_layout_of_c(tmp_path):
    facts = [f"sizeof({struct})" for struct in STRUCTS]
    facts += [f"offsetof({struct}, {field})" for struct, fields in STRUCTS.items() for field in fields]
    in_c = tmp_path / "in_c.c"
    in_c.write_text(f"{HEADERS['c']}size_t in_c[] = {{{', '.join(facts)}}};\n")
    aliases = [f"offsetof({it}, slots) == offsetof({it}, slots_)" for it in STRUCTS if "slots" in STRUCTS[it]]
    in_cpp = tmp_path / "in_cpp.cpp"
    in_cpp.write_text(f"""
        #include <cstring>
        {HEADERS["c++"]}
        extern "C" size_t in_c[];
        size_t in_cpp[] = {{{", ".join(facts)}}};
        static_assert({" && ".join(aliases)});
        int main() {{
            int32_t slot = 0;
            lm_slots_args listed = {{sizeof listed, &slot}}, designated = {{.slots = &slot, .slot_count = 1}};
            ssd_args args = inlay::check(inlay::defaults<ssd_args>());
            args.slots = &slot;
            const bool are_set = listed.slots == &slot && designated.slots == &slot && args.slots_ == &slot;
            return !are_set || std::memcmp(in_c, in_cpp, sizeof in_cpp);
        }}""")
    run("cc", "-std=c99", *STRICT, "-c", in_c, "-o", tmp_path / "in_c.o")
    options = ["-std=c++20", *STRICT, "-Wno-missing-field-initializers", "-o", tmp_path / "program"]
    run("c++", *options, in_cpp, tmp_path / "in_c.o", *link_flags(tmp_path))
    assert run(tmp_path / "program") == ""


@pytest.mark.full
def test_after_qt_itself():
    require("pkg-config")
    found = attempt("pkg-config", "--cflags", "Qt6Core")
    if found.returncode:
        pytest.skip("needs qt6-base-dev: see `make debian-packages`")
    source = "#include <QObject>\n" + HEADERS["c++"] + "class Widget : QObject { public slots: void click(); };\n"
    compiles(
        source + setting_every_field("c++", "slots_"), "c++", "-xc++", "-std=c++17", "-fPIC", *found.stdout.split()
    )


@pytest.mark.full
@pytest.mark.parametrize(("language", "driver", "standard"), [("c", "gcc", "c99"), ("c++", "g++", "c++11")])
def test_after_windows_h_itself(language, driver, standard):
    require(compiler := f"x86_64-w64-mingw32-{driver}")
    source = "#include <windows.h>\n" + HEADERS[language] + setting_every_field(language, "slots")
    compiles(source, compiler, f"-x{language}", f"-std={standard}")
