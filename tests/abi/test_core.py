"""The `inlay_` calls, and the rules for errors, handles and structs."""

import ctypes
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

import inlay
from inlay import InlayError, Status
from inlay import _native as native
from inlay._device import Device
from inlay._native import lib, make
from tests.client import Buffer
from tests.support import LIBRARY, ROOT, build_c, refused, run


@pytest.fixture
def memory(device):
    with ExitStack() as cleanup:
        yield Device(device.device, cleanup)


def test_last_error_belongs_to_the_thread_and_lasts_until_the_next_call():
    with refused(Status.INVALID_ARGUMENT, "config is NULL"):
        lib.inlay_runtime_create(None)
    assert lib.mbert_last_error() == lib.inlay_last_error() == b"config is NULL; pass a struct"
    with ThreadPoolExecutor(1) as other:
        assert other.submit(lambda: (lib.inlay_last_error(), lib.inlay_last_status())).result() == (None, 0)
    assert lib.inlay_last_status() == Status.INVALID_ARGUMENT
    lib.inlay_runtime_destroy(None)
    assert (lib.inlay_last_error(), lib.inlay_last_status()) == (None, 0)


@pytest.mark.parametrize("name", [name for name, types in native.SIGNATURES.items() if len(types) > 1])
def test_every_export_survives_nulls_and_zeros(name):
    arguments = [kind() for kind in native.SIGNATURES[name][1:]]
    if name.endswith(("_destroy", "_retire")) and len(arguments) == 1:
        assert getattr(lib, name)(*arguments) == 0
    else:
        with pytest.raises(InlayError) as caught:
            getattr(lib, name)(*arguments)
        assert caught.value.status != Status.INTERNAL


def test_destroyed_foreign_and_invented_handles_are_errors():
    runtime = lib.inlay_runtime_create(make(native.inlay_runtime_config))
    with refused(Status.INVALID_HANDLE, "engine is a live inlay_runtime", "mbert_engine"):
        lib.mbert_destroy(runtime)
    lib.inlay_runtime_destroy(runtime)
    successor = lib.inlay_runtime_create(make(native.inlay_runtime_config))
    for stale in (runtime, 1, id(runtime)):
        with refused(Status.INVALID_HANDLE, "destroyed or never created"):
            lib.inlay_runtime_destroy(stale)
    lib.inlay_runtime_destroy(successor)


def test_the_device_has_no_default():
    for number in (None, 3, -1):
        with refused(Status.INVALID_ARGUMENT, f"config.device is {number or 0}", "Cpu", "Cuda"):
            lib.inlay_device_create(make(native.inlay_device_config, device=number))


def test_a_shorter_struct_takes_defaults_and_is_not_overrun():
    config = native.inlay_device_config()
    ctypes.memset(ctypes.byref(config), 0x77, ctypes.sizeof(config))
    lib.inlay_device_config_init(config, 16)
    assert bytes(config) == (16).to_bytes(8, "little") + bytes(8) + b"\x77" * (ctypes.sizeof(config) - 16)
    config.device = native.DEVICES["cpu"]
    assert lib.inlay_device_destroy(lib.inlay_device_create(config)) == 0


def test_a_longer_struct_is_accepted_only_with_zeros_beyond():
    size = ctypes.sizeof(native.inlay_runtime_config) + 16
    raw = bytearray(b"\x77" * size)
    config = native.inlay_runtime_config.from_buffer(raw)
    lib.inlay_runtime_config_init(config, size)
    assert raw[8:] == bytes(size - 8)
    lib.inlay_runtime_destroy(lib.inlay_runtime_create(config))
    raw[-1] = 1
    with refused(Status.UNSUPPORTED, "beyond", "newer library"):
        lib.inlay_runtime_create(config)


@pytest.mark.parametrize("size", [0, 4, 12, 1 << 40])
def test_a_struct_that_was_not_initialised_is_refused(size):
    with refused(Status.INVALID_ARGUMENT, f"struct_size of config is {size}", "init"):
        lib.inlay_runtime_create(native.inlay_runtime_config(struct_size=size))


def test_memory_round_trip(memory):
    values, back = np.arange(1000, dtype=np.int32), np.zeros(1000, np.int32)
    buffer, stream = Buffer(memory, 1000, np.int32), memory.create_stream()
    assert buffer.base % 256 == 0
    lib.inlay_copy_to_device(memory.handle, buffer.address, values.ctypes.data, values.nbytes, stream)
    lib.inlay_copy_to_host(memory.handle, back.ctypes.data, buffer.address, back.nbytes, stream)
    lib.inlay_stream_wait(memory.handle, stream)
    lib.inlay_stream_destroy(memory.handle, stream)
    assert (back == values).all() and (buffer.read() == values).all()


def test_bad_allocations_and_frees_are_errors(memory):
    address = memory.allocate(100)
    with refused(Status.INVALID_ARGUMENT, "not from this device"):
        lib.inlay_free(memory.handle, address + 8)
    lib.inlay_free(memory.handle, address)
    with refused(Status.INVALID_ARGUMENT, "already freed"):
        lib.inlay_free(memory.handle, address)
    with refused(Status.INVALID_ARGUMENT, "not this device's"):
        lib.inlay_stream_destroy(memory.handle, 12345)
    with refused(Status.INVALID_ARGUMENT, "size is 0"):
        memory.allocate(0)
    with refused(Status.OUT_OF_MEMORY):
        memory.allocate(1 << 46)


@pytest.mark.skipif(bool(inlay.gpus()), reason="needs a machine without a GPU")
def test_a_missing_driver_says_what_to_install():
    with refused(Status.UNAVAILABLE, "NVIDIA", "version 525 or later", "CPU device"):
        lib.inlay_device_create(make(native.inlay_device_config, device=native.DEVICES["cuda"]))


@pytest.mark.gpu
def test_gpu_facts():
    import torch

    gpu, theirs = inlay.gpus()[0], torch.cuda.get_device_properties(0)
    assert (gpu.name, gpu.compute_capability) == (theirs.name, 10 * theirs.major + theirs.minor)
    with refused(Status.INVALID_ARGUMENT, "device_index is 99"):
        native.get_info(native.inlay_gpu_info, lib.inlay_gpu_get_info, 99)


def test_the_library_unloads_and_leaves_no_thread(device, tiny, tmp_path):
    program = build_c(ROOT / "tests/abi/plugin_host.c", tmp_path, link=False)
    output = run(program, LIBRARY, tiny, native.DEVICES[device.device], INLAY_CACHE_DIR=tmp_path)
    first, second = map(json.loads, output.splitlines())
    assert first == second
    assert first.pop("started") <= 1 and first.pop("value") != 0
    assert first == {"cuda_at_load": 0, "refused": -1, "left": 0, "mapped": 0}
