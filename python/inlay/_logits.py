"""The logits after every token of a sequence, through an engine and a slot of their own."""

import ctypes
from contextlib import ExitStack

import numpy as np

from . import _native as native
from ._device import Device
from ._native import InlayError, Status, lib
from ._prompts import Ids
from ._text_engine import Floats

# Of a piece. Its logits take 1 MiB a token in the largest vocabularies.
_TOKENS = 256
# The staged words, which a piece's ids follow.
_SLOT_ID, _STATUS, _OFFSETS, _TOKEN_IDS = 0, 4, 8, 16


class LogitsEngine(ExitStack):
    def __init__(self, config: native.lm_config, context: int, vocabulary_size: int, device: Device) -> None:
        super().__init__()
        self.context, self._device, self._vocabulary_size = context, device, vocabulary_size
        config = native.lm_config.from_buffer_copy(config)
        config.max_tokens, config.max_sequences, config.max_context = _TOKENS, 1, context
        config.max_window = 1
        with ExitStack() as cleanup:

            def allocate(size: int) -> int:
                address = device.allocate(size)
                cleanup.callback(lib.inlay_free, device.handle, address)
                return address

            self._staging, self._logits = allocate(_TOKEN_IDS + 4 * _TOKENS), allocate(4 * _TOKENS * vocabulary_size)
            self._slot, size = allocate(lib.lm_slot_size(config)), lib.lm_workspace_size(config)
            self._engine = lib.lm_create(config, allocate(size), size)
            cleanup.callback(lib.lm_destroy, self._engine)
            self.push(cleanup.pop_all())

    def run(self, ids: Ids, stream: int | None) -> Floats:
        device, staging, status = self._device.handle, self._staging, ctypes.c_uint32()
        slot = {"slots": self._slot, "slot_count": 1, "slot_ids": staging + _SLOT_ID, "sequences": 1}
        places = {"status": staging + _STATUS, "offsets": staging + _OFFSETS, "token_ids": staging + _TOKEN_IDS}
        logits = np.empty((len(ids), self._vocabulary_size), np.float32)
        for start in range(0, len(ids), _TOKENS):
            piece, rows = ids[start : start + _TOKENS], logits[start : start + _TOKENS]
            words = np.array([0, 0, 0, len(piece), *piece], np.int32)
            lib.inlay_copy_to_device(device, staging, words.ctypes.data, words.nbytes, stream)
            if start == 0:
                lib.lm_reset(self._engine, native.make(native.lm_slots_args, **slot), stream)
            args = native.make(native.lm_forward_args, **slot, **places, tokens=len(piece), token_logits=self._logits)
            lib.lm_prefill(self._engine, args, stream)
            lib.inlay_copy_to_host(device, rows.ctypes.data, self._logits, rows.nbytes, stream)
            lib.inlay_copy_to_host(device, ctypes.byref(status), staging + _STATUS, ctypes.sizeof(status), stream)
            if status.value or not np.isfinite(rows).all():
                message = f"the model overflowed within {start + len(piece)} tokens; try a precision with more range"
                raise InlayError(message, Status.NON_FINITE)
        return logits
