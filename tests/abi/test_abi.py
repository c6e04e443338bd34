"""The ABI only grows: the header keeps all that was released, and a program from before a field existed still runs."""

import re
import shutil
import sys

import numpy as np
import pytest

import inlay
from inlay import _native as native
from tests.client import relative_error
from tests.support import ROOT, attempt, build_c, run

CHECKER, RECORD, HEADER = ROOT / "packaging/abi.py", ROOT / "packaging/abi.txt", ROOT / "include/inlay.h"


def test_the_header_keeps_the_released_abi():
    assert run(sys.executable, CHECKER, HEADER, RECORD) == ""


def test_recording_lists_every_export_and_struct(tmp_path):
    record = tmp_path / "abi.txt"
    record.touch()
    run(sys.executable, CHECKER, HEADER, record, "--record")
    assert set(re.findall(r"(?m)^function (\w+)", record.read_text())) == set(native.SIGNATURES)
    assert set(re.findall(r"(?m)^struct (\w+)", record.read_text())) == {
        name for name, kind in vars(native).items() if hasattr(kind, "_fields_")
    }


@pytest.fixture
def record_changed(tmp_path):
    """Runs `make abi`'s command on the header with one change. Returns the run and the record after it."""

    def record(pattern, replacement):
        header, count = re.subn(pattern, replacement, HEADER.read_text(), count=1, flags=re.DOTALL)
        assert count == 1
        (tmp_path / "inlay.h").write_text(header)
        done = attempt(sys.executable, CHECKER, tmp_path / "inlay.h", shutil.copy(RECORD, tmp_path), "--record")
        return done, (tmp_path / RECORD.name).read_text()

    return record


BREAKS = {
    "function removed": (r"int32_t ssd_decode\(.*?;", "", "function ssd_decode was removed"),
    "result": (r"size_t (ssd_workspace_size)", r"uint32_t \1", "function ssd_workspace_size was `size_t("),
    "parameter type": (r"(ssd_precompile\([^)]*)int32_t", r"\1int64_t", "function ssd_precompile was"),
    "parameter added": (r"(ssd_destroy\(struct[^)]*)", r"\1, int32_t wait", "function ssd_destroy was"),
    "parameters swapped": (r"int batch, int seq_len\)", "int seq_len, int batch)", "function ssb_workspace_size was"),
    "callback": (r"int64_t done", "int32_t done", "callback inlay_progress_callback was"),
    "field type": (
        r"(struct ssb_config \{.*?)int32_t mlp_size",
        r"\1float mlp_size",
        "has `float mlp_size` where `int32_t mlp_size` was",
    ),
    "field inserted": (r"(uint64_t memory_bytes;)", r"uint64_t a; \1", "inlay_gpu_info has `uint64_t a` where"),
    "fields swapped": (r"beta1(;.*?)beta2;", r"beta2\1beta1;", "m3_trainer_config has `double beta2` where"),
    "last field removed": (r"[^\n]*;(\n\} inlay_device_config)", r"\1", "inlay_device_config has `nothing` where"),
    "array length": (r"name\[96\]", "name[128]", "m3_tensor_info has `char name[128]`"),
    "struct removed": (r"typedef struct m3_shape \{.*?\} m3_shape;", "", "struct m3_shape was removed"),
    "enum value": (r"BUSY = 3", "BUSY = 30", "constant INLAY_STATUS_BUSY was `3` and is `30`"),
    "enum member removed": (r"INLAY_DEVICE_CPU = 1,", "", "constant INLAY_DEVICE_CPU was removed"),
    "macro": (r"(define SSB_FP8_L2_W) 4", r"\1 8", "constant SSB_FP8_L2_W was `4` and is `8`"),
    "version lowered": (r"(define INLAY_ABI_VERSION) \d+", r"\1 0", "constant INLAY_ABI_VERSION was"),
    "packing": (r"(#include <stdint.h>)", r"\1\n#pragma pack(1)", "cannot tell what this does"),
    "alignment": (r"\} (ssd_config;)", r"} __attribute__((aligned(64))) \1", "cannot tell what this does"),
}
ADDITIONS = {
    "function": (r"(int32_t ssd_decode\()", r"void ssd_new(void);\n\1", "function ssd_new: void(void)\n"),
    "last field": (r"(\} ssd_config;)", r"int64_t added;\n\1", "; int64_t added;\n"),
    "enum member": (r"(\} inlay_status;)", r"INLAY_STATUS_NEW = 99,\n\1", "constant INLAY_STATUS_NEW: 99\n"),
    "version raised": (r"(define INLAY_ABI_VERSION) \d+", r"\1 999", "constant INLAY_ABI_VERSION: 999\n"),
}


@pytest.mark.parametrize("change", BREAKS)
def test_a_break_fails_and_is_not_recorded(record_changed, change):
    *edit, message = BREAKS[change]
    done, record = record_changed(*edit)
    assert done.returncode == 1 and message in done.stderr
    assert record == RECORD.read_text()


@pytest.mark.parametrize("change", ADDITIONS)
def test_an_addition_passes_and_is_recorded(record_changed, change):
    *edit, line = ADDITIONS[change]
    done, record = record_changed(*edit)
    assert (done.returncode, done.stderr) == (0, "")
    assert line in record


def test_a_program_with_shorter_structs_gets_the_defaults(device, tiny, tmp_path):
    program = build_c(ROOT / "tests/abi/short_structs.c", tmp_path)
    printed = run(program, tiny, native.DEVICES[device.device], "Some text")
    with inlay.Encoder(tiny) as encoder:
        assert relative_error(np.array(printed.split(), float), encoder.encode("Some text")) <= device.tolerance
