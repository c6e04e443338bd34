"""The CUDA driver, for tests that act as a host with contexts and graphs of its own."""

import contextlib
import ctypes
import functools
import subprocess
import tempfile
from ctypes import byref, c_size_t, c_ulonglong, c_void_p
from pathlib import Path

library = functools.cache(lambda: ctypes.CDLL("libcuda.so.1"))


def path():
    """Of the driver's own file."""
    library()
    mapped = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return next(file for file in mapped if "/libcuda.so" in file)


def allow_fewer_multiprocessors():
    """Call it before Inlay looks for the driver, which it first does by a name that PyTorch does not use."""
    try:
        real = path()
    except OSError:
        return
    with tempfile.TemporaryDirectory() as folder:
        source, shim = Path(__file__).with_name("fewer_multiprocessors.c"), f"{folder}/libcuda.so"
        flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so,--no-as-needed", real, "-ldl"]
        subprocess.run(["cc", source, "-o", shim, *flags], check=True)
        ctypes.CDLL(shim)


def call(name, *arguments):
    assert getattr(library(), name)(*arguments) == 0, name


def get(name, *arguments):
    result = c_void_p()
    call(name, byref(result), *arguments)
    return result.value


def current_context():
    call("cuInit", 0)
    return get("cuCtxGetCurrent")


@contextlib.contextmanager
def entered(context):
    call("cuCtxPushCurrent_v2", c_void_p(context))
    try:
        yield
    finally:
        get("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def own_context():
    """A context that is not the primary one, and not current."""
    call("cuInit", 0)
    context = get("cuCtxCreate_v2", 0, 0)
    get("cuCtxPopCurrent_v2")
    try:
        yield context
    finally:
        call("cuCtxDestroy_v2", c_void_p(context))


class Graph:
    """What `work` enqueues on `stream`, captured in the global mode, which forbids allocating and waiting."""

    def __init__(self, stream, work):
        self.stream, graph, count = c_void_p(stream), c_void_p(), c_size_t()
        call("cuStreamBeginCapture_v2", self.stream, 0)
        try:
            work()
        finally:
            call("cuStreamEndCapture", self.stream, byref(graph))
        call("cuGraphGetNodes", graph, None, byref(count))
        self.nodes = count.value
        self.executable = c_void_p(get("cuGraphInstantiateWithFlags", graph, c_ulonglong(0)))
        call("cuGraphDestroy", graph)

    def replay(self):
        call("cuGraphLaunch", self.executable, self.stream)

    def close(self):
        call("cuGraphExecDestroy", self.executable)
