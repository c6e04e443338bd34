"""A host of the `lm_` calls. It imports neither PyTorch nor pytest, so it also runs quickly under compute-sanitizer."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass

import numpy as np

from inlay import _native as native
from inlay._device import Device, create_runtime
from inlay._native import lib
from tests.client import CPU, Buffer

CONTEXT_FULL = 8
OUTPUTS = ("logits", "token_logits", "hidden_states")


def open_model(folder, backend=CPU, **fields):
    """A backend whose precision is None gets the default."""
    device, precision = (
        native.DEVICES[backend.engine_device],
        backend.precision and native.PRECISIONS[backend.precision],
    )
    fields = {"folder": str(folder), "device": device, "precision": precision, "load_tokenizer": 0, **fields}
    return lib.lm_model_open(native.make(native.lm_model_config, **fields))


@dataclass
class Results:
    status: int
    logits: np.ndarray | None = None
    token_logits: np.ndarray | None = None
    hidden_states: np.ndarray | None = None


class Forward:
    """The buffers and arguments of one prefill, or without `offsets` of one decode."""

    def __init__(self, lab, ids, slot_ids, offsets=None, outputs=OUTPUTS, **fields):
        self.lab, self.export = lab, lib.lm_decode if offsets is None else lib.lm_prefill
        vocabulary, width = lab.info.vocabulary_size, lab.info.hidden_size
        shapes = zip(OUTPUTS, [(len(slot_ids), vocabulary), (len(ids), vocabulary), (len(ids), width)], strict=True)
        self.buffers = {name: Buffer(lab.device, shape, np.float32) for name, shape in shapes if name in outputs}
        for name, values in {"token_ids": ids, "slot_ids": slot_ids, "offsets": offsets, "status": [0]}.items():
            if values is not None:
                self.buffers[name] = Buffer(lab.device, len(values), np.int32, values)
        addresses = {name: buffer.address for name, buffer in self.buffers.items()}
        sizes = {"slots": lab.pool.address, "slot_count": lab.slots, "tokens": len(ids), "sequences": len(slot_ids)}
        self.args = native.make(native.lm_forward_args, **(addresses | sizes | fields))

    def enqueue(self, stream=None):
        self.export(self.lab.engine, self.args, stream)

    def results(self, stream=None):
        lib.inlay_stream_wait(self.lab.device.handle, stream)
        self.lab.workspace.check_guards()
        self.lab.pool.check_guards()
        read = {name: self.buffers[name].read() for name in OUTPUTS if name in self.buffers}
        return Results(int(self.buffers["status"].read()[0]), **read)

    def free(self):
        for buffer in self.buffers.values():
            buffer.free()

    def run(self):
        try:
            self.enqueue()
            return self.results()
        finally:
            self.free()


class Lab(ExitStack):
    """A loaded model, one engine, and a pool of empty slots that are otherwise NaN. `config` is for lm_config."""

    def __init__(self, folder, backend=CPU, *, slots=4, load_tokenizer=0, multi_token_head=0, cache_dir=None, **config):
        super().__init__()
        with ExitStack() as cleanup:
            self.backend, self.device, self.slots = backend, Device(backend.engine_device, cleanup), slots
            self.model = open_model(folder, backend, load_tokenizer=load_tokenizer, multi_token_head=multi_token_head)
            cleanup.callback(lambda: lib.lm_model_destroy(self.model))
            self.info = native.get_info(native.lm_model_info, lib.lm_model_get_info, self.model)
            self.weights = Buffer(self.device, lib.lm_model_weights_size(self.model))
            lib.lm_model_load(self.model, self.weights.address, self.weights.size, None)
            self.weights.check_guards()
            config = {"max_tokens": 256, "max_sequences": 32, "max_context": 512, **backend.limits, **config}
            runtime = create_runtime(cache_dir, cleanup)
            self.config = native.make(native.lm_config, model=self.model, runtime=runtime, **config)
            self.workspace = Buffer(self.device, lib.lm_workspace_size(self.config))
            self.engine = lib.lm_create(self.config, self.workspace.address, self.workspace.size)
            cleanup.callback(lambda: lib.lm_destroy(self.engine))
            self.slot_size = lib.lm_slot_size(self.config)
            self.pool = Buffer(self.device, (slots, self.slot_size))
            self.empty_slots()
            self.push(cleanup.pop_all())

    def set_length(self, slot, length):
        """A slot starts with its length."""
        value = np.array([length], np.int32)
        lib.inlay_copy_to_device(
            self.device.handle, self.pool.address + slot * self.slot_size, value.ctypes.data, 4, None
        )

    def empty_slots(self):
        self.pool.fill()
        for slot in range(self.slots):
            self.set_length(slot, 0)

    def prefill(self, sequences, slot_ids=None, offsets=None, **fields):
        offsets = [0, *itertools.accumulate(map(len, sequences))] if offsets is None else offsets
        slot_ids = range(len(offsets) - 1) if slot_ids is None else slot_ids
        return Forward(self, np.concatenate([np.zeros(0), *sequences]), slot_ids, offsets, **fields).run()

    def decode(self, ids, slot_ids=None, **fields):
        return Forward(self, ids, range(len(ids)) if slot_ids is None else slot_ids, **fields).run()

    def feed(self, ids, pieces, slot=0):
        """The logits of every token: prefilled in pieces of these lengths, and the rest decoded."""
        rows, ends = [], [0, *itertools.accumulate(pieces)]
        for start, end in itertools.pairwise(ends):
            results = self.prefill([ids[start:end]], [slot], outputs=["token_logits"])
            assert results.status == 0
            rows.append(results.token_logits)
        for token in ids[ends[-1] :]:
            results = self.decode([token], [slot], outputs=["logits"])
            assert results.status == 0
            rows.append(results.logits)
        return np.concatenate(rows)
