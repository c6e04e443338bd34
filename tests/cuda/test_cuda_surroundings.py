"""CUDA where it is unusual: stubs, old compilers, virtual memory, green contexts and other threads' captures."""

import ctypes
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch

from inlay import Status, gdn, mamba3
from inlay._device import Device, library_path
from inlay._native import lib
from tests.client import CUDA, Host, random_ids
from tests.cuda import driver
from tests.host.native_hosts import SHARED
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer
from tests.python.test_commands import DIAGNOSE
from tests.support import attempt, refused, run, run_python
from tests.tensors import error, same_bits

native_hosts = pytest.mark.xdist_group("native hosts")


def build(source, library, *flags):
    library.parent.mkdir(exist_ok=True)
    library.with_suffix(".c").write_text(source)
    run("cc", *SHARED, library.with_suffix(".c"), "-o", library, *flags)
    return library.parent


def nvrtc_12():
    folders = filter(None, library_path().split(os.pathsep))
    [real] = (path for folder in folders for path in Path(folder).glob("libnvrtc.so.12"))
    return real


def altered_nvrtc(source, scratch):
    """The folder of an NVRTC 12 in which the functions of this source take the place of its own."""
    # It has the real one's soname, so it must name that by its path.
    by_path = build("", scratch / "link/real.so", f"-Wl,-soname,{nvrtc_12()}") / "real.so"
    return build(source, scratch / "old/libnvrtc.so.12", "-Wl,-soname,libnvrtc.so.12,--no-as-needed", by_path)


def doctor(**environment):
    return attempt(sys.executable, "-m", "inlay", "doctor", **environment).stdout


@native_hosts
def test_a_toolkits_stub_does_not_hide_the_driver(programs, tmp_path):
    source = "int cuInit(void) { return 34; }\nint cuDriverGetVersion(void) { return 34; }"
    stubs, machine = build(source, tmp_path / "stubs/libcuda.so", "-Wl,-soname,libcuda.so.1"), programs.fake_cuda()
    assert "GPU 0: Stand-in 0" in doctor(**machine | {"LD_LIBRARY_PATH": f"{stubs}:{machine['LD_LIBRARY_PATH']}"})
    (stubs / "libcuda.so.1").symlink_to("libcuda.so")
    assert "only a CUDA toolkit's stub" in doctor(LD_LIBRARY_PATH=stubs)


PRECOMPILE = """
import sys
from inlay._native import InlayError, lib, make, ssb_config, ssd_config
for call, kind in [(lib.ssb_engine_precompile, ssb_config), (lib.ssd_precompile, ssd_config)]:
    try:
        call(make(kind, device=2, heads=1), 89), print("compiled")
    except InlayError as error:
        print(error)
"""


@native_hosts
def test_an_nvrtc_without_fp8_products_is_passed_over_for_them(programs, tmp_path):
    """The copy is NVRTC 12 itself, but says that it is 12.3."""
    source = "int nvrtcVersion(int* major, int* minor) { return *major = 12, *minor = 3, 0; }"
    old, real = altered_nvrtc(source, tmp_path), nvrtc_12()
    machine = programs.fake_cuda("89", nvrtc=False) | {"INLAY_LIBRARY_PATH": old, "INLAY_CACHE_DIR": tmp_path / "cache"}
    reason = "version 12.3, but FP8 products on sm_89 need 12.4"
    report = json.loads(run_python(DIAGNOSE, **machine))[1]
    assert "NVRTC for sm_89: PROBLEM" in report and reason in report
    flux, scan = run_python(PRECOMPILE, **machine).splitlines()
    assert reason in flux and scan == "compiled"
    assert f"NVRTC for sm_89: libnvrtc.so.12 from {real.parent}" in doctor(
        **machine | {"INLAY_LIBRARY_PATH": f"{old}:{real.parent}"}
    )


PARTLY_MAPPED = """
import ctypes, json
from contextlib import ExitStack
from inlay._device import Device
from inlay._native import InlayError, lib
with ExitStack() as cleanup:
    device, values, errors = Device("cuda", cleanup), ctypes.create_string_buffer(1 << 16), []
    memory = device.allocate(1 << 16)
    for mapped in (512, 1 << 15):
        ctypes.CDLL("libcuda.so.1").fake_cuda_map_only(ctypes.c_void_p(memory), ctypes.c_size_t(mapped))
        lib.inlay_copy_to_device(device.handle, memory + 16, values, mapped - 16, None)
        try:
            lib.inlay_copy_to_device(device.handle, memory + 16, values, mapped - 15, None)
        except InlayError as error:
            errors.append(str(error))
print(json.dumps(errors))
"""


@native_hosts
def test_a_buffer_must_be_mapped_to_its_last_byte(programs):
    few, many = json.loads(run_python(PARTLY_MAPPED, **programs.fake_cuda()))
    assert "mapped memory ends after 496" in few and "mapped memory ends after 32752" in many


@pytest.mark.gpu
def test_the_same_with_the_drivers_virtual_memory():
    block, values = 2 << 20, ctypes.create_string_buffer(8 << 20)
    with driver.own_context() as context, driver.entered(context), ExitStack() as cleanup:
        device = Device("cuda", cleanup)
        start = driver.get("cuMemAddressReserve", c_size_t(8 * block), c_size_t(0), c_uint64(0), c_uint64(0))
        cleanup.callback(driver.call, "cuMemAddressFree", c_uint64(start), c_size_t(8 * block))
        for address in (c_uint64(start + index * block) for index in (0, 1, 3)):
            # Pinned memory of GPU 0, for reading and writing.
            memory = c_uint64(driver.get("cuMemCreate", c_size_t(block), (c_uint * 8)(1, 0, 1, 0), c_uint64(0)))
            driver.call("cuMemMap", address, c_size_t(block), c_size_t(0), memory, c_uint64(0))
            driver.call("cuMemRelease", memory)
            driver.call("cuMemSetAccess", address, c_size_t(block), (c_uint * 3)(1, 0, 3), c_size_t(1))
            cleanup.callback(driver.call, "cuMemUnmap", address, c_size_t(block))
        lib.inlay_copy_to_device(device.handle, start, values, 2 * block, None)
        for size in (2 * block + 1, 4 * block):
            with refused(Status.INVALID_ARGUMENT, f"ends after {2 * block}"):
                lib.inlay_copy_to_device(device.handle, start, values, size, None)


@contextmanager
def green_context(multiprocessors):
    """Of multiprocessors from anywhere on the GPU, which run clusters of at most two blocks. Yields its stream too."""
    whole, part, ignore_coscheduling = (c_uint * 256)(), (c_uint * 256)(), 1
    torch.zeros(1, device="cuda")
    driver.call("cuDeviceGetDevResource", 0, whole, 1)
    driver.call(
        "cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, ignore_coscheduling, multiprocessors
    )
    green = c_void_p(driver.get("cuGreenCtxCreate", c_void_p(driver.get("cuDevResourceGenerateDesc", part, 1)), 0, 1))
    stream = driver.get("cuGreenCtxStreamCreate", green, 1, 0)
    yield driver.get("cuCtxFromGreenCtx", green), stream


@pytest.mark.gpu
def test_a_stream_of_a_green_context():
    layer, shape = gdn_layer("cuda", heads=(1, 4)), mamba3.Shape(256, 2, mlp_size=512)
    inputs, features = gdn_inputs(layer, 1), torch.randn(1, 1000, 256, device="cuda")

    def results():
        with mamba3.Model(shape, "cuda") as model, mamba3.Trainer(shape, "cuda", max_tokens=1000) as trainer:
            trainer.step(features, features)
            pool, hidden = layer.new_pool(1), model.prefill(model.new_states(1), features)
            return layer.decode(pool, *inputs), pool, hidden, trainer.gradients.clone()

    usual = results()
    with green_context(16) as (_, stream), torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        torch.cuda.synchronize()
        out, pool, hidden, gradients = results()
        torch.cuda.current_stream().synchronize()
    gdn.release()
    assert same_bits(out, usual[0]) and same_states(pool, usual[1])
    assert error(hidden, usual[2]) <= 0.01 and error(gradients, usual[3]) <= 0.01


@pytest.mark.gpu
def test_a_green_context_as_the_engines_own(tiny):
    ids = random_ids([5, 300], 512)
    with Host(tiny, CUDA) as host:
        usual = host.forward(ids)
    with green_context(8) as (context, _), driver.entered(context), Host(tiny, CUDA) as host:
        assert host.device.context == context and host.forward(ids).same_bits(usual)


@pytest.mark.gpu
def test_destroying_a_trainer_leaves_another_threads_capture_whole():
    trainer, graph = mamba3.Trainer(mamba3.Shape(256), "cuda", max_tokens=64), torch.cuda.CUDAGraph()
    count = torch.zeros(1, device="cuda")
    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph):
        count += 1
        thread.submit(lib.m3_trainer_destroy, trainer._trainer).result()
        count += 1
    graph.replay()
    assert int(count) == 2
    with refused(Status.INVALID_HANDLE, "destroyed"):
        trainer.close()
