"""lm_verify for a Lab, and the plain decoding that it must equal. Like that, it imports neither PyTorch nor pytest."""

from dataclasses import dataclass

import numpy as np

from inlay import _native as native
from inlay._native import lib
from tests.client import Buffer
from tests.lm.slot_calls import SAMPLING, samplings

MOST_ROWS = 64


def pack_masks(allowed):
    """From a boolean for each token, along the last axis."""
    spare = [(0, 0)] * (allowed.ndim - 1) + [(0, -allowed.shape[-1] % 32)]
    return np.packbits(np.pad(allowed, spare), -1, bitorder="little").view(np.uint32)


def padded(rows, width):
    return [[*row, *[-1] * (width - len(row))] for row in rows]


@dataclass
class Verified:
    status: int
    # A list for each sequence.
    emitted: list
    token_ids: list
    token_logits: np.ndarray | None = None
    hidden_states: np.ndarray | None = None


class Verifier:
    """Buffers for calls of any shape, which last as long as the Lab."""

    def __init__(self, lab):
        self.lab, self.widths = lab, {"token_logits": lab.info.vocabulary_size, "hidden_states": lab.info.hidden_size}
        numbers = ["slot_ids", "token_ids", "drafts", "max_lengths", "end_ids", "emitted", "counts", "status"]
        self.buffers = {name: Buffer(lab.device, (4 * MOST_ROWS,), np.int32) for name in numbers}
        self.buffers |= {
            name: Buffer(lab.device, (MOST_ROWS, width), np.float32) for name, width in self.widths.items()
        }
        self.buffers["sampling"] = Buffer(lab.device, (MOST_ROWS,), SAMPLING)
        self.buffers["allowed"] = Buffer(lab.device, (MOST_ROWS, lab.info.vocabulary_size // 32 + 1), np.uint32)

    def prepare(self, token_ids, drafts, slot_ids, settings=None, *, window=None, outputs=(), fields=None, **options):
        """`drafts` and `end_ids` have a list for each sequence. Other `options` are `max_lengths` and `allowed`."""
        count, window = len(slot_ids), window or 1 + max(map(len, drafts))
        given = {"slot_ids": slot_ids, "token_ids": token_ids, "drafts": padded(drafts, window - 1), "status": [0]}
        given |= {"sampling": samplings(settings or [{}] * count), **options}
        sizes = {"slots": self.lab.pool.address, "slot_count": self.lab.slots, "sequences": count, "window": window}
        if "end_ids" in given:
            sizes["end_count"] = max(map(len, given["end_ids"]))
            given["end_ids"] = padded(given["end_ids"], sizes["end_count"])
        if "allowed" in given:
            given["allowed"] = pack_masks(given["allowed"])
        for name, values in given.items():
            self.buffers[name].write(values)
        addresses = {name: self.buffers[name].address for name in [*given, "emitted", "counts", *outputs]}
        self.args = native.make(native.lm_verify_args, **(sizes | addresses | (fields or {})))
        return self

    def enqueue(self, stream=None):
        lib.lm_verify(self.lab.engine, self.args, stream)

    def results(self, stream=None):
        lib.inlay_stream_wait(self.lab.device.handle, stream)
        count, window = self.args.sequences, self.args.window

        def read(name, rows):
            return self.buffers[name].read_rows(range(rows))

        rows, counts = read("emitted", count * window).reshape(count, window).tolist(), read("counts", count)
        emitted = [row[:kept] for row, kept in zip(rows, counts, strict=True)]
        assert rows == padded(emitted, window) and min(counts) >= 0
        outputs = {
            name: read(name, count * window).reshape(count, window, -1)
            for name in self.widths
            if getattr(self.args, name)
        }
        return Verified(int(read("status", 1)[0]), emitted, read("token_ids", count).tolist(), **outputs)

    def run(self, *arguments, **options):
        self.prepare(*arguments, **options).enqueue()
        return self.results()

    def check_guards(self):
        for buffer in [self.lab.workspace, self.lab.pool, *self.buffers.values()]:
            buffer.check_guards()

    def enqueue_plainly(self, stream=None):
        """lm_decode and lm_sample, for the sequences of a prepared window of one."""
        shared = {name: getattr(self.args, name) for name in ["slots", "slot_count", "slot_ids", "sequences", "status"]}
        shared |= {"token_ids": self.args.token_ids, "logits": self.args.token_logits}
        forward = native.make(native.lm_forward_args, hidden_states=self.args.hidden_states, **shared)
        lib.lm_decode(self.lab.engine, forward, stream)
        draws = native.make(native.lm_sample_args, sampling=self.args.sampling, allowed=self.args.allowed, **shared)
        lib.lm_sample(self.lab.engine, draws, stream)

    def run_plainly(self, token_ids, slot_ids, settings=None, **options):
        """One step, whose results look like those of a verify."""
        count = len(slot_ids)
        self.prepare(token_ids, [[]] * count, slot_ids, settings, outputs=self.widths, **options).enqueue_plainly()
        read = {name: self.buffers[name].read_rows(range(count)) for name in [*self.widths, "token_ids", "status"]}
        tokens, outputs = read["token_ids"].tolist(), {name: read[name][:, None] for name in self.widths}
        return Verified(int(read["status"][0]), [[token] for token in tokens], tokens, **outputs)

    def decode_alone(self, token, slot, settings, steps):
        """The tokens, logits and hidden states of so many plain steps."""
        tokens, logits, hidden_states = [], [], []
        for _ in range(steps):
            step = self.run_plainly([token], [slot], [settings])
            assert step.status == 0
            [token] = step.token_ids
            tokens.append(token), logits.append(step.token_logits[0, 0]), hidden_states.append(step.hidden_states[0, 0])
        return tokens, np.array(logits), np.array(hidden_states)
