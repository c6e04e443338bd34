"""The header, the library's exports and the declarations for ctypes and C# agree."""

import ctypes
import re
import sys
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p

import pytest

import inlay
from inlay import _native as native
from tests import client
from tests.abi.header import EXPORTS, HEADER, STRUCTS
from tests.lm.labs import CONTEXT_FULL
from tests.lm.slot_calls import BAD_SAMPLING
from tests.support import LIBRARY, ROOT, SONAME, STRICT, build_c, run


@pytest.mark.parametrize("compiler", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")], ids=["c", "c++"])
def test_header_compiles_alone(compiler):
    assert run(*compiler, "-pedantic", *STRICT, "-fsyntax-only", ROOT / "include/inlay.h") == ""


def test_exports_are_the_headers_functions():
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).splitlines()}
    assert exported == set(EXPORTS) == set(native.SIGNATURES)


@pytest.mark.parametrize(
    ("language", "file"), [("python", "python/inlay/_header.py"), ("csharp", "csharp/Native.g.cs")]
)
def test_the_declarations_are_made_from_the_header(language, file):
    generated = run(sys.executable, ROOT / f"packaging/{language}_header.py", ROOT / "include/inlay.h")
    assert generated == (ROOT / file).read_text(), "it is stale: make header"


@pytest.mark.parametrize(
    ("name", "signature"),
    [
        ("inlay_version", [c_char_p]),
        ("inlay_alloc", [c_void_p, c_void_p, c_size_t]),
        ("inlay_stream_create", [c_int32, c_void_p, POINTER(c_void_p)]),
        ("ssd_config_init", [None, POINTER(native.ssd_config), c_size_t]),
        ("m3_mixer_activations_size", [c_size_t, POINTER(native.m3_mixer_config), c_int64]),
        ("m3_trainer_set_learning_rate", [c_int32, c_void_p, c_double, c_void_p]),
    ],
)
def test_each_form_of_type_is_translated(name, signature):
    assert native.SIGNATURES[name] == signature


def test_library_has_a_soname_and_links_no_cuda():
    dynamic = run("readelf", "-d", LIBRARY)
    assert f"soname: [{SONAME}]" in dynamic
    assert not re.search("cuda|nvrtc|cublas", dynamic)


def test_ctypes_structs_match_c_and_have_no_padding(tmp_path):
    checks = []
    for name, declared in STRUCTS.items():
        struct = getattr(native, name)
        fields = [field for field, _ in struct._fields_]
        assert fields == declared
        assert sum(getattr(struct, field).size for field in fields) == ctypes.sizeof(struct), name
        checks.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        checks += [f"offsetof({name}, {field}) == {getattr(struct, field).offset}" for field in fields]
    source = tmp_path / "layout.c"
    source.write_text(f"#include <inlay.h>\nint main(void) {{ return !({' && '.join(checks)}); }}\n")
    assert run(build_c(source, tmp_path)) == ""


def test_python_constants_match_the_header():
    def constants(prefix):
        return {name.lower(): int(value) for name, value in re.findall(rf"\b{prefix}_(\w+) = (\d+)", HEADER)}

    assert constants("INLAY_STATUS") == {status.name.lower(): status.value for status in inlay.Status}
    assert constants("INLAY_PRECISION") == {"default": 0, **native.PRECISIONS}
    assert list(constants("MBERT_POOLING").values()) == [0, *native.POOLINGS.values()]
    faults = [client.BAD_INDEX, client.BAD_OFFSET, client.NON_FINITE, CONTEXT_FULL, BAD_SAMPLING]
    assert list(constants("INLAY_FAULT").values()) == faults


def test_versions():
    assert f"#define INLAY_ABI_VERSION {native.lib.inlay_abi_version()}\n" in HEADER
    assert f'version = "{inlay.__version__}"' in (ROOT / "Cargo.toml").read_text()
