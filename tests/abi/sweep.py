"""Makes a valid call of an export, and before it the same call with each argument and field at each extreme."""

import ctypes
import math
import re
import zlib
from contextlib import ExitStack
from ctypes import c_double, c_float, c_int32, c_int64, c_uint64, c_void_p

import numpy as np

from inlay import Status, gpus
from inlay import _native as native
from inlay._device import Device
from tests.abi.extremes import is_valid
from tests.abi.header import EXPORTS
from tests.client import Buffer
from tests.watch import announce

_FLOATS = {"0": 0.0, "-1": -1.0, "nan": math.nan, "inf": math.inf, "-inf": -math.inf}
EXTREMES = {
    c_void_p: {"NULL": None},
    c_int32: {"0": 0, "-1": -1, "max": 2**31 - 1, "min": -(2**31)},
    c_int64: {"0": 0, "-1": -1, "max": 2**63 - 1, "min": -(2**63)},
    # Without a sign, -1 is the maximum. The signed maximum is the most that is not too large for a slice.
    c_uint64: {"0": 0, "max": 2**64 - 1, "half": 2**63 - 1},
    c_float: {**_FLOATS, "max": float(np.finfo(np.float32).max)},
    c_double: {**_FLOATS, "max": float(np.finfo(np.float64).max)},
}
# Finite and above zero as f32, f16 and bf16.
FILLING = 0x3C

# Without the client's types and error check, so that every value gets through and every result comes back.
_library = ctypes.CDLL(native.PATH)


def _plain(kind):
    return kind if kind in EXTREMES else c_void_p


def _invoke(name, cells):
    function = getattr(_library, name)
    function.restype = native.SIGNATURES[name][0]
    # Some calls leave an earlier error in place.
    native.lib.inlay_runtime_destroy(None)
    result = function(*cells)
    return result, Status(native.lib.inlay_last_status()), (native.lib.inlay_last_error() or b"").decode()


def _names(message, export, path):
    """An init call names the type of its struct, and "workspace has 0 bytes" names `workspace_size`."""
    field = re.findall(r"[a-z]\w*", path)[-1]
    if export.endswith("_init") and field != "struct_size":
        field = export.removesuffix("_init")
    return re.search(rf"\b{field}\b|\b{field.removesuffix('_size')} has \d+ bytes", message)


class Sweep(ExitStack):
    """Its configs name `device`. Where that is absent, a valid call may fail, and later ones get its NULL handle."""

    def __init__(self, device, is_present):
        super().__init__()
        self.kind, self.is_present = native.DEVICES[device], is_present
        self.on_gpu = is_present and device == "cuda"
        self.device = Device(device if is_present else "cpu", self)
        self.buffers, self.structs = [], {}
        # How each export's valid call ended, how many variations were refused and accepted, and what was wrong.
        self.outcomes, self.counts, self.faults = {}, {"refused": 0, "accepted": 0}, []

    def memory(self, size, byte=FILLING):
        """The address of that many guarded bytes of the device."""
        return self.values(np.full(size, byte, np.uint8), np.uint8)

    def values(self, values, dtype=np.int32):
        self.buffers.append(Buffer(self.device, len(values), dtype, values))
        return self.buffers[-1].address

    def free_memory(self):
        while self.buffers:
            self.buffers.pop().free()

    def make(self, name, **fields):
        """A struct, whose init call is swept the first time. A field may be another struct."""
        kind = getattr(native, name)
        if f"{name}_init" not in self.outcomes:
            self.call(f"{name}_init", kind(), ctypes.sizeof(kind))
        pointers = {field for field, its_kind in kind._fields_ if its_kind is c_void_p}
        inner = {
            f: ctypes.addressof(it) for f, it in fields.items() if isinstance(it, ctypes.Structure) and f in pointers
        }
        struct = native.make(kind, **fields | inner)
        self.structs[ctypes.addressof(struct)] = struct
        return struct

    def fill(self, name, *before, struct, after=()):
        """Sweeps a call that fills a struct, and returns that."""
        filled = getattr(native, struct)()
        self.call(name, *before, filled, ctypes.sizeof(filled), *after)
        return filled

    def call(self, name, *arguments, undo=None, renew=None, may_fail=False):
        """Returns the result of the valid call.

        `undo` gets the result of each variation that succeeds. `renew` then gives a new first argument.
        """
        kinds = map(_plain, native.SIGNATURES[name][1:])
        cells = [self._cell(kind, argument) for kind, argument in zip(kinds, arguments, strict=True)]
        variations = list(self._variations(name, cells))
        ends, before = {}, self._contents()
        for valid in (False, True):
            for path, cell, word in variations:
                if is_valid(name, path, word) != valid:
                    continue
                result, status, message = self._vary(name, cells, path, cell, word)
                ends[path, word] = valid, status, message
                if status == Status.OK and undo:
                    undo(result)
                if status == Status.OK and renew:
                    cells[0].value = renew()
            if self._contents() != before and not valid:
                self.faults.append(f"{name}: a wrong call changed a buffer")

        announce(name)
        result, *outcome = _invoke(name, cells)
        outcome = self.outcomes[name] = tuple(outcome)
        if outcome[0] == Status.INTERNAL or (outcome[0] and self.is_present and not may_fail):
            self.faults.append(f"{name}: the valid call failed: {outcome[1]}")
        for (path, word), (valid, status, message) in ends.items():
            self.counts["refused" if status else "accepted"] += 1
            # A valid value can be at odds with another argument, and a call that fails anyway may not get to this one.
            is_explained = _names(message, name, path) or (message and (valid or (status, message) == outcome))
            if status == Status.INTERNAL or (status and not is_explained):
                self.faults.append(f"{name}, {path} = {word}: {status.name}: {message}")
            elif not status and not valid:
                self.faults.append(f"{name}, {path} = {word}: accepted")
        return result

    def engine(self, prefix, config):
        """Sweeps the calls that all engines have. Returns one."""
        size = self.call(f"{prefix}_workspace_size", config)
        capability = gpus()[0].compute_capability if self.on_gpu else 80
        self.call(f"{prefix}_precompile", config, capability, may_fail=not self.on_gpu)
        return self.create(f"{prefix}_create", config, self.memory(size), size)

    def create(self, name, *arguments, **options):
        destroy = getattr(native.lib, re.sub("(create|create_with_runtime|open)$", "destroy", name))
        return self.call(name, *arguments, undo=destroy, **options)

    def _contents(self):
        """Also checks the guards."""
        return [zlib.crc32(buffer.read()) for buffer in self.buffers]

    def _vary(self, name, cells, path, cell, word):
        announce(f"{name}, {path} = {word}")
        kept, cell.value = cell.value, EXTREMES[type(cell)][word]
        result, status, message = _invoke(name, cells)
        cell.value = kept
        returned = native.SIGNATURES[name][0]
        failure = {c_int32: -1, c_int64: -1, c_uint64: 0}.get(returned)
        if (status and result != failure) or (not status and result == -1):
            self.faults.append(f"{name}, {path} = {word}: returned {result} with {status.name}")
        return result, status, message

    @staticmethod
    def _cell(kind, argument):
        if isinstance(argument, bytes):
            return ctypes.cast(argument, c_void_p)
        if isinstance(argument, np.ndarray):
            return c_void_p(argument.ctypes.data)
        return kind(argument if isinstance(argument, int | float | None) else ctypes.addressof(argument))

    def _variations(self, name, cells):
        for parameter, argument in zip(EXPORTS[name], cells, strict=True):
            for path, cell in self._places(parameter, argument):
                yield from ((path, cell, word) for word, it in EXTREMES[type(cell)].items() if it != cell.value)

    def _places(self, path, cell):
        """The cell, then the fields of a struct of `make` that it leads to. Of a host array, the first entry."""
        yield path, cell
        struct = self.structs.get(cell.value) if isinstance(cell, c_void_p) else None
        yield from self._fields(path, struct) if struct else ()

    def _fields(self, path, struct):
        for field, kind in struct._fields_:
            address = ctypes.addressof(struct) + getattr(type(struct), field).offset
            if issubclass(kind, ctypes.Structure):
                yield from self._fields(f"{path}.{field}", kind.from_address(address))
                continue
            if issubclass(kind, ctypes.Array):
                yield f"{path}.{field}[0]", _at(address, kind._type_)
                continue
            yield from self._places(f"{path}.{field}", _at(address, kind))
            if issubclass(kind, ctypes._Pointer) and _at(address, kind).value:
                yield f"{path}.{field}[0]", _at(_at(address, kind).value, kind._type_)


def _at(address, kind):
    return _plain(kind).from_address(address)
