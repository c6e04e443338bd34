"""The header, the library's exports and the ctypes declarations agree."""

import ctypes
import re

import pytest

import host
import inlay
from header import EXPORTS, HEADER, STRUCTS
from inlay import _native as native
from support import LIBRARY, ROOT, SONAME, STRICT, build_c, run


@pytest.mark.parametrize("compiler", [("cc", "-xc", "-std=c99"), ("c++", "-xc++", "-std=c++11")], ids=["c", "c++"])
def test_header_compiles_alone(compiler):
    assert run(*compiler, "-pedantic", *STRICT, "-fsyntax-only", ROOT / "include/inlay.h") == ""


def test_exports_are_the_headers_functions():
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).splitlines()}
    assert exported == set(EXPORTS) == set(native.SIGNATURES)


def test_ctypes_signatures_have_the_headers_arity():
    for name, parameters in EXPORTS.items():
        assert len(native.SIGNATURES[name]) - 1 == len(parameters), name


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
    assert constants("INLAY_MISSING") == native.MISSING
    assert constants("INLAY_DEVICE") == native.DEVICES
    assert constants("INLAY_PRECISION") == {"default": 0, **native.PRECISIONS}
    assert constants("SSB_WEIGHT_FORMAT") == native.WEIGHT_FORMATS
    assert constants("M3_ACTIVATION") == native.ACTIVATIONS
    assert constants("M3_NO_DECAY") == native.NO_DECAY
    assert list(constants("MBERT_POOLING").values()) == [0, *native.POOLINGS.values()]
    assert list(constants("INLAY_FAULT").values()) == [host.BAD_INDEX, host.BAD_OFFSET, host.NON_FINITE]


def test_versions():
    assert f"#define INLAY_ABI_VERSION {native.lib.inlay_abi_version()}\n" in HEADER
    assert f'version = "{inlay.__version__}"' in (ROOT / "Cargo.toml").read_text()
