"""The host's process is its own: its forks, signals, floating-point mode, stack and limit on memory."""

import ctypes
import json
import shutil
import sys

import pytest

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests.host.native_hosts import FAMILIES, HERE
from tests.support import refused, run, run_python

pytestmark = pytest.mark.xdist_group("native hosts")


@pytest.fixture
def host_with(programs, tiny, tmp_path):
    def host_with(habit, device="cpu", **environment):
        families = [*FAMILIES, "m3-saves"] if "fork" not in habit and habit != "busy-stream" else FAMILIES
        return run(programs.surroundings, device, tiny, habit, *families, TMPDIR=tmp_path, **environment)

    return host_with


@pytest.mark.parametrize("habit", ["float-modes", "small-stack"])
def test_a_threads_settings_change_nothing(host_with, device, habit):
    # Without a cache, the compiler meets them too.
    assert host_with(habit, device.device, INLAY_CACHE_DIR="") == "done\n"


@pytest.mark.parametrize("habit", ["signals", "fork-handlers", "forks-during-first-calls"])
def test_signals_and_forks_stay_the_hosts(host_with, habit):
    assert host_with(habit) == "done\n"


def test_cuda_is_refused_in_a_forked_child(programs, tiny):
    assert run(programs.surroundings, "cuda", tiny, "cuda-in-a-child", "ssd", **programs.fake_cuda()) == "done\n"


@pytest.mark.gpu
def test_no_first_call_waits_for_another_stream(host_with):
    assert host_with("busy-stream", "cuda") == "done\n"


def test_a_handle_of_another_copy_of_the_library_is_refused(tmp_path):
    copies = [ctypes.CDLL(shutil.copy(native.PATH, tmp_path / f"{name}.so")) for name in ("first", "second")]
    for copy in copies:
        copy.inlay_runtime_create.restype = ctypes.c_void_p
    config = native.make(native.inlay_runtime_config)
    first, second = (ctypes.c_void_p(copy.inlay_runtime_create(ctypes.byref(config))) for copy in copies)
    with refused(Status.INVALID_HANDLE, "this load of the library"):
        lib.inlay_runtime_destroy(first)
    assert [copies[1].inlay_runtime_destroy(handle) for handle in (first, second)] == [-1, 0]
    assert copies[0].inlay_runtime_destroy(first) == 0


LOADS_IN_CHILDREN = """
import os, sys
import numpy as np
from tests.client import lib, open_model

def load(model):
    size = lib.mbert_model_weights_size(model)
    room = np.zeros(size + 256, np.uint8)
    weights = room[-room.ctypes.data % 256 :][:size]
    lib.mbert_model_load(model, weights.ctypes.data, size, None)
    return weights.tobytes()

shared, expected = open_model(sys.argv[1]), load(open_model(sys.argv[1]))
for _ in range(40):
    gate, opener = os.pipe()
    for _ in range(4):
        if not os.fork():
            os.close(opener), os.read(gate, 1)
            os._exit(load(shared) != expected)
    os.close(gate), os.close(opener)
    assert [os.wait()[1] for _ in range(4)] == [0] * 4
print("done")
"""


def test_children_load_one_opened_model_at_once(tiny):
    assert run_python(LOADS_IN_CHILDREN, tiny, OPENBLAS_NUM_THREADS=1) == "done\n"


DAEMON = """
import inlay, logging, sys, threading, time
logging.getLogger("inlay").setLevel(logging.ERROR)
encoder = inlay.Encoder(sys.argv[1], max_tokens=16)
def work():
    while True:
        encoder.encode("A text that is cut, of which the library warns. " * 4)
threading.Thread(target=work, daemon=True).start()
time.sleep(0.1)
"""


def test_python_may_end_while_a_daemon_thread_is_in_a_call(tiny):
    assert [run_python(DAEMON, tiny) for _ in range(10)] == [""] * 10


TORCH_THREADS = """
import atexit, os, signal, threading, time, warnings
# PyTorch aborts if Python ends while a thread is in one of its own calls, so they stop after all other exit handlers.
ending, threads = threading.Event(), []
atexit.register(lambda: [ending.set(), *(thread.join() for thread in threads)])
import torch
from inlay import mamba3, ssd
warnings.simplefilter("ignore", DeprecationWarning)
torch.set_num_threads(1)
shape, features = mamba3.Shape(64, 2, head_size=16, state_size=16), torch.randn(2, 300, 64)
model, trainer = mamba3.Model(shape, "cpu"), mamba3.Trainer(shape, "cpu", max_tokens=600)
layer, inputs = ssd.Layer(torch.zeros(4)), [torch.randn(1, 500, width).bfloat16() for width in (256, 4, 128, 128)]
calls = [lambda: model.prefill(model.new_states(2), features), lambda: layer.prefill(layer.new_pool(1), *inputs)]
expected = [call() for call in calls]
def repeat(call):
    while not ending.is_set():
        call()
for call in [*calls, lambda: trainer.step(features, features)]:
    threads.append(threading.Thread(target=repeat, args=[call], daemon=True))
    threads[-1].start()
for _ in range(5):
    time.sleep(0.05)
    if not os.fork():
        signal.alarm(60)
        os._exit(not all(torch.equal(call(), result) for call, result in zip(calls, expected)))
    assert os.wait()[1] == 0
print("done")
"""


def test_python_may_fork_and_end_while_threads_run_models():
    assert run_python(TORCH_THREADS) == "done\n"


@pytest.mark.parametrize(
    ("call", "least_kib"),
    [
        *((call, 1024) for call in ("open", "load", "initialize", "create", "save-state")),
        *((f"tokenize-{texts}", 1024) for texts in ("many", "long")),
        *((f"{verb}-deep", 1024) for verb in ("save", "resume")),
        # Less than one piece of a tensor.
        *((f"{verb}-wide", 512) for verb in ("save", "resume")),
        # It takes some of the fixed heap that docs/contract.md states.
        ("backward", 16 << 10),
    ],
)
def test_memory_that_runs_out_is_an_error(tiny, tmp_path, call, least_kib):
    # Otherwise malloc has reserves, which a limit does not take away.
    tunables = "glibc.malloc.arena_max=1:glibc.malloc.mmap_threshold=65536:glibc.malloc.trim_threshold=65536"
    command = [sys.executable, HERE / "scarce_memory.py", call, tiny, tmp_path, least_kib]
    *refusals, last = json.loads(run(*command, GLIBC_TUNABLES=tunables, OPENBLAS_NUM_THREADS=1))
    assert set(refusals) == {Status.OUT_OF_MEMORY} and last == 0
