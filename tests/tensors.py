"""A host of the C ABI for the families whose inputs are tensors: guarded memory from PyTorch, and an engine in it."""

import contextlib
import functools
import math
from contextlib import ExitStack

import torch

from inlay import _native as native
from inlay._device import create_runtime
from inlay._native import lib
from tests.client import GUARD_BYTE

GUARD = 256


class Memory:
    """Hands out tensors between guard bytes. They start as all ones, which is NaN in every float type."""

    def __init__(self, device):
        self.device, self.blocks = torch.device(device), []

    def empty(self, shape, dtype=torch.uint8):
        size = math.prod(shape) * dtype.itemsize
        block = torch.full([size + 3 * GUARD], GUARD_BYTE, dtype=torch.uint8, device=self.device)
        start = GUARD + -block.data_ptr() % GUARD
        self.blocks.append((block[:start], block[start + size :]))
        return block[start : start + size].fill_(0xFF).view(dtype).view(shape)

    def copy(self, tensor):
        return self.empty(tensor.shape, tensor.dtype).copy_(tensor)

    def check(self):
        guards = [guard for pair in self.blocks for guard in pair]
        assert not guards or (torch.cat(guards) == GUARD_BYTE).all(), "a guard was overwritten"


def stream_of(device):
    return torch.cuda.current_stream().cuda_stream if torch.device(device).type == "cuda" else None


class Engine(ExitStack):
    """`fields` are those of the family's config."""

    def __init__(self, prefix, kind, backend, **fields):
        super().__init__()
        self.memory = Memory(backend.device)
        fields = backend.limits | fields
        runtime = create_runtime(None, self)
        place = {} if "model" in fields else {"device": native.DEVICES[backend.engine_device]}
        self.config = native.make(kind, runtime=runtime, **place, **fields)
        self.workspace = self.memory.empty([getattr(lib, f"{prefix}_workspace_size")(self.config)])
        self.handle = getattr(lib, f"{prefix}_create")(self.config, self.workspace.data_ptr(), len(self.workspace))
        self.callback(getattr(lib, f"{prefix}_destroy"), self.handle)
        self.callback(self.memory.check)

    def call(self, name, args):
        getattr(lib, name)(self.handle, args, stream_of(self.memory.device))


class GuardedEngines(ExitStack):
    """Takes the place of a Python module's engines. Each is about as large as its call, and starts it with NaN."""

    def __init__(self, prefix, kind, backend):
        super().__init__()
        self.engine = functools.cache(lambda **fields: self.enter_context(Engine(prefix, kind, backend, **fields)))

    def call(self, function, args, _device, settings, capacities):
        sizes = {name: max(getattr(args, name.removeprefix("max_"), size), 1) for name, size in capacities.items()}
        # Sizes that vary at random would need an engine each.
        engine = self.engine(
            **settings, **{name: size if size > 500 else 1 << size.bit_length() for name, size in sizes.items()}
        )
        engine.workspace.fill_(0xFF)
        engine.call(function.__name__, args)


@contextlib.contextmanager
def behind_a_slow_kernel(side=None):
    """Makes a busy side stream current, and checks that the body did not wait for it."""
    side = side or torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(2_000_000_000)
        yield
    assert not side.query()
    side.synchronize()


def error(ours, reference):
    """Relative L2. NaN anywhere gives NaN, which fails every comparison."""
    assert ours.shape == reference.shape
    reference = reference.to(ours.device).double()
    return float((ours.double() - reference).norm() / reference.norm().clamp(min=1e-30))


def same_bits(first, second):
    return torch.equal(first.contiguous().view(torch.uint8), second.contiguous().view(torch.uint8))


def precompile(prefix, kind, cache, capability, **fields):
    with ExitStack() as cleanup:
        place = {} if "model" in fields else {"device": native.DEVICES["cuda"]}
        config = native.make(kind, runtime=create_runtime(cache, cleanup), **place, **fields)
        getattr(lib, f"{prefix}_precompile")(config, capability)
