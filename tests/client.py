"""A host of the C ABI, as the tests need one: guarded buffers on either device, and ModernBERT on top of them.

Imports neither PyTorch nor pytest, so that it also runs quickly under compute-sanitizer.
"""

import itertools
import os
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.portable_path import PORTABLE

BAD_INDEX, BAD_OFFSET, NON_FINITE = 1, 2, 4
GUARD_BYTE = 0xA5
# Whether CUDA is the stand-in of tests/cuda/simulator, whose memory is the host's.
SIMULATED = "INLAY_TEST_SIMULATED" in os.environ
# Whether that stand-in runs no kernel and assertions are off, as in `make launches`.
REHEARSAL = SIMULATED and not __debug__


@dataclass(frozen=True)
class Backend:
    device: str
    precision: str
    portable: bool = False
    shared_kib: int | None = None

    def __str__(self):
        return f"{self.engine_device}-{self.precision}" + "-portable" * self.portable

    @property
    def engine_device(self):
        """`device` is that of the tensors."""
        return "cuda" if SIMULATED else self.device

    @property
    def limits(self):
        """Fields of any engine's config."""
        return PORTABLE if self.portable else {"max_shared_bytes": self.shared_kib << 10} if self.shared_kib else {}

    @property
    def tolerance(self):
        """The largest relative L2 error of one sequence's token embeddings."""
        return {"f32": 2e-5, "tf32": 0.007, "f16": 0.007, "bf16": 0.055, "int8": 0.2, "fp8": 0.3}[self.precision]


GPU_MEMORY = "cpu" if SIMULATED else "cuda"
CPU = Backend("cpu", "f32")
CUDA = Backend(GPU_MEMORY, "f16")
DEVICES = [CUDA] if SIMULATED else [CPU, CUDA]
BACKENDS = [
    *DEVICES[:-1],
    *(Backend(GPU_MEMORY, kind, portable) for portable in (False, True) for kind in ("f16", "bf16")),
]

# Strict f32 has only portable kernels.
MORE_PRECISIONS = [
    Backend(GPU_MEMORY, "f32"),
    *(Backend(GPU_MEMORY, kind, portable) for portable in (False, True) for kind in ("tf32", "int8", "fp8")),
]


class Buffer:
    """Memory between guard bytes. It starts as all ones, which is NaN in every float type."""

    guard = 256

    def __init__(self, device, shape, dtype=np.uint8, values=None):
        self.device, self.shape, self.dtype = device, shape, np.dtype(dtype)
        self.size = int(np.prod(shape)) * self.dtype.itemsize
        self.base = device.allocate(max(self.size + 2 * self.guard, 1))
        self.address = self.base + self.guard
        for start in (self.base, self.address + self.size):
            self._put(start, np.full(self.guard, GUARD_BYTE, np.uint8))
        self.fill() if values is None else self.write(values)

    def fill(self, byte=0xFF):
        piece = np.full(min(self.size, 1 << 26), byte, np.uint8)
        for start in range(0, self.size, 1 << 26):
            self._put(self.address + start, piece[: self.size - start])

    def write(self, values):
        values = np.ascontiguousarray(values, self.dtype)
        assert values.nbytes <= self.size
        self._put(self.address, values)

    def read(self):
        self.check_guards()
        return self._get(self.address, np.empty(self.shape, self.dtype))

    def read_rows(self, rows):
        row = self.size // self.shape[0]
        return self._get(self.address + rows.start * row, np.empty((len(rows), *self.shape[1:]), self.dtype))

    def check_guards(self):
        for start in (self.base, self.address + self.size):
            assert (self._get(start, np.empty(self.guard, np.uint8)) == GUARD_BYTE).all(), "a guard was overwritten"

    def free(self):
        lib.inlay_free(self.device.handle, self.base)

    def _put(self, address, values):
        lib.inlay_copy_to_device(self.device.handle, address, values.ctypes.data, values.nbytes, None)

    def _get(self, address, values):
        lib.inlay_copy_to_host(self.device.handle, values.ctypes.data, address, values.nbytes, None)
        return values


class Call:
    """The buffers and arguments of one mbert_forward."""

    def __init__(self, host, sequences, offsets=None, **fields):
        ids = np.concatenate([np.zeros(0), *sequences])
        offsets = [0, *itertools.accumulate(map(len, sequences))] if offsets is None else offsets
        self.host, info = host, host.info
        rows = len(ids) if info.classifies_tokens else len(offsets) - 1
        self.buffers = {
            "token_ids": Buffer(host.device, len(ids), np.int32, ids),
            "offsets": Buffer(host.device, len(offsets), np.int64, offsets),
            "token_embeddings": Buffer(host.device, (len(ids), info.hidden_size), np.float32),
            "pooled": Buffer(host.device, (len(offsets) - 1, fields.get("dimension", info.dimension)), np.float32),
            "logits": Buffer(host.device, (rows, info.labels), np.float32),
            "status": Buffer(host.device, 1, np.uint32, [0]),
        }
        addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        addresses |= {name: None for name, width in [("pooled", info.dimension), ("logits", info.labels)] if not width}
        fields = {**addresses, "tokens": len(ids), "sequences": len(offsets) - 1, **fields}
        self.args = native.make(native.mbert_forward_args, **fields)

    def enqueue(self, stream=None):
        lib.mbert_forward(self.host.engine, self.args, stream)

    def results(self, stream=None):
        lib.inlay_stream_wait(self.host.device.handle, stream)
        self.host.workspace.check_guards()
        read = {name: buffer.read() for name, buffer in self.buffers.items()}
        return Results(
            read["token_embeddings"], read["pooled"], int(read["status"][0]), read["offsets"], read["logits"]
        )

    def free(self):
        for buffer in self.buffers.values():
            buffer.free()


@dataclass
class Results:
    tokens: np.ndarray
    pooled: np.ndarray
    status: int
    offsets: np.ndarray
    logits: np.ndarray

    def sequence(self, index):
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def same_bits(self, other):
        return all(
            getattr(self, name).tobytes() == getattr(other, name).tobytes() for name in ("tokens", "pooled", "logits")
        )


def open_model(folder, backend=CPU, **fields):
    device, precision = native.DEVICES[backend.engine_device], native.PRECISIONS[backend.precision]
    fields = {"folder": str(folder), "device": device, "precision": precision, **fields}
    return lib.mbert_model_open(native.make(native.mbert_model_config, **fields))


class Host(ExitStack):
    """A loaded model and one engine. `config` holds fields of mbert_config."""

    def __init__(self, folder, backend=CPU, *, cache_dir=None, load_tokenizer=None, **config):
        super().__init__()
        with ExitStack() as cleanup:
            self.backend, self.device = backend, Device(backend.engine_device, cleanup)
            self.model = open_model(folder, backend, load_tokenizer=load_tokenizer)
            cleanup.callback(lambda: lib.mbert_model_destroy(self.model))
            self.info = native.get_info(native.mbert_model_info, lib.mbert_model_get_info, self.model)
            self.weights = Buffer(self.device, lib.mbert_model_weights_size(self.model))
            lib.mbert_model_load(self.model, self.weights.address, self.weights.size, None)
            self.weights.check_guards()
            config = backend.limits | {"runtime": create_runtime(cache_dir, cleanup)} | config
            self.config = native.make(native.mbert_config, model=self.model, **config)
            self.workspace = Buffer(self.device, lib.mbert_workspace_size(self.config))
            self.engine = lib.mbert_create(self.config, self.workspace.address, self.workspace.size)
            cleanup.callback(lambda: lib.mbert_destroy(self.engine))
            self.push(cleanup.pop_all())

    def forward(self, sequences, offsets=None, **fields):
        call = Call(self, sequences, offsets, **fields)
        try:
            call.enqueue()
            return call.results()
        finally:
            call.free()

    def embed(self, texts, **fields):
        vectors = np.full((len(texts), fields.get("dimension", self.info.dimension)), np.nan, np.float32)
        lib.mbert_embed(self.engine, text_args(texts, **fields), vectors.ctypes.data, vectors.size, None)
        self.workspace.check_guards()
        return vectors

    def score(self, texts, seconds=None, **fields):
        args = text_args(texts, seconds, **fields)
        rows = lib.mbert_tokenize(self.engine, args, None, 0, None) if self.info.classifies_tokens else len(texts)
        scores = np.full((rows, self.info.labels), np.nan, np.float32)
        lib.mbert_score(self.engine, args, scores.ctypes.data, scores.size, None)
        self.workspace.check_guards()
        return scores

    def tokenize(self, texts, seconds=None, **fields):
        args = text_args(texts, seconds, **fields)
        ids = np.empty(lib.mbert_tokenize(self.engine, args, None, 0, None), np.int32)
        offsets = np.empty(len(texts) + 1, np.int64)
        lib.mbert_tokenize(self.engine, args, ids.ctypes.data, ids.size, offsets.ctypes.data)
        return [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)]


def text_args(texts, seconds=None, **fields):
    def array(some):
        return (native.c_char_p * len(some))(*(text.encode() if isinstance(text, str) else text for text in some))

    fields = {"texts": array(texts), "second_texts": seconds and array(seconds), "count": len(texts), **fields}
    return native.make(native.mbert_text_args, **fields)


def random_ids(lengths, vocabulary, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(0, vocabulary, length) for length in lengths]


def relative_error(ours, reference):
    """NaN anywhere gives NaN, which fails every comparison."""
    assert ours.shape == reference.shape
    return float(np.linalg.norm(ours.astype(np.float64) - reference) / max(np.linalg.norm(reference), 1e-30))


def least_cosine(ours, reference):
    assert ours.shape == reference.shape
    ours, reference = ours.astype(np.float64), reference.astype(np.float64)
    return float(
        ((ours * reference).sum(-1) / np.linalg.norm(ours, axis=-1) / np.linalg.norm(reference, axis=-1)).min()
    )
