"""Opens, loads and runs checkpoints and saved states on the CPU, under a cap on the process's memory.

Usage: readers.py READER FOLDER [SEED COUNT]. With a seed, it reads that many mutations of the folder's files.
"""

import contextlib
import ctypes
import logging
import os
import random
import resource
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from inlay import InlayError, Status
from inlay import _native as native
from inlay._device import Device
from inlay._native import lib, make
from inlay.flux import Pipeline
from tests.checkpoint.mutations import mutate
from tests.client import Host
from tests.flux.decoders import Decoder, random_latent
from tests.flux.encoders import Encoder
from tests.flux.opened import Opened
from tests.lm import fixed_model, slot_calls
from tests.lm.chats import Chat
from tests.lm.labs import Lab
from tests.watch import announce, finish

# Beyond what the process has before it reads anything.
MEMORY_CAP = 512 << 20
TEXTS = ["The tide [SEP] comes in,  and goes out. " * 6, "", "Größe, 東京 🙂\tcafe\u0301"]
CAPACITY = {"max_tokens": 4, "max_sequences": 1, "max_threads": 1}


def modernbert(folder):
    with Host(folder, max_tokens=48, max_sequences=4, max_threads=1) as host:
        for index in range(host.info.labels):
            lib.mbert_model_label(host.model, index)
        host.forward([[0, 1, 2]])
        if host.info.dimension:
            assert np.isfinite(host.embed(TEXTS)).all()
        if host.info.labels:
            assert np.isfinite(host.score(TEXTS, TEXTS[::-1])).all()
        spans = np.empty((len(TEXTS), 48, 2), np.int64)
        host.tokenize(TEXTS, TEXTS[::-1], token_spans=spans.ctypes.data)


class Mamba3(ExitStack):
    """A model, and the arguments of four tokens of one sequence."""

    def open(self, path):
        self.device = Device("cpu", self)
        self.model = lib.m3_model_open(make(native.m3_model_config, path=str(path), device=self.device.kind))
        self.callback(lib.m3_model_destroy, self.model)
        self.info = native.get_info(native.m3_model_info, lib.m3_model_get_info, self.model)
        self.shape = shape = native.get_info(native.m3_shape, lib.m3_model_get_shape, self.model)
        inputs = self.zeros(16 * max(shape.input_size, shape.hidden_size))
        self.batch = {"sequences": 1, "tokens": 4, "token_ids" if shape.vocabulary_size else "features": inputs}

    def zeros(self, size):
        return ctypes.memset(self.device.allocate(size), 0, size)

    def create(self, prefix, config):
        size = getattr(lib, f"{prefix}_workspace_size")(config)
        engine = getattr(lib, f"{prefix}_create")(config, self.zeros(size), size)
        self.callback(getattr(lib, f"{prefix}_destroy"), engine)
        return engine

    def infer(self, saved=None):
        size, slot = lib.m3_model_weights_size(self.model), self.zeros(self.info.slot_size)
        lib.m3_model_load(self.model, self.zeros(size), size, None)
        if saved is not None:
            lib.m3_state_load(self.model, slot, saved, len(saved), None)
        engine = self.create("m3_engine", make(native.m3_engine_config, model=self.model, **CAPACITY))
        hidden = self.zeros(16 * self.shape.hidden_size)
        lib.m3_prefill(engine, make(native.m3_args, states=slot, hidden=hidden, **self.batch), None)

    def resume(self, path):
        config = make(native.m3_trainer_config, model=self.model, **CAPACITY)
        for name in ("parameters", "gradients", "activations"):
            size = getattr(lib, f"m3_trainer_{name}_size")(config)
            setattr(config, name, self.zeros(size))
            setattr(config, f"{name}_size", size)
        trainer, report = self.create("m3_trainer", config), native.m3_trainer_report()
        lib.m3_trainer_resume(trainer, bytes(path), None)
        lib.m3_trainer_forward(trainer, make(native.m3_forward_args, **self.batch), None)
        lib.m3_trainer_backward(trainer, make(native.m3_backward_args, target_ids=self.zeros(16)), None)
        lib.m3_trainer_update(trainer, make(native.m3_update_args), None)
        lib.m3_trainer_get_report(trainer, report, ctypes.sizeof(report), None)
        assert min(report.steps, report.skipped_steps) >= 0 and report.steps + report.skipped_steps > 0


def mamba3(folder):
    with Mamba3() as host:
        host.open(folder)
        host.infer()


def resume(folder):
    with Mamba3() as host:
        host.open(Path(__file__).parents[1] / "states/mamba3-model-1.safetensors")
        host.resume(folder / "model.safetensors")


def state(folder):
    with Mamba3() as host:
        host.open(Path(__file__).parents[1] / "mamba3/mamba-rs-model.safetensors")
        host.infer((folder / "state.safetensors").read_bytes())


def _write_on(lab):
    logits = lab.prefill([[0, 0, 0]]).logits
    lab.decode(slot_calls.sample(lab, logits, [{"temperature": 1, "top_k": 2, "repetition_penalty": 2}])[0])
    slot_calls.load(lab, 1, slot_calls.save(lab, 0))


def lm(folder):
    with Lab(folder, slots=2, max_context=-1, **CAPACITY) as lab:
        _write_on(lab)


def lm_text(folder):
    messages = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant", "user"], TEXTS, strict=True)
    ]
    with Chat(folder, max_sequences=1, max_context=512, max_threads=1) as chat:
        chat.detokenize(chat.tokenize(TEXTS[2]))
        chat.tokenize(messages, variables={"tools": [{"name": "tide"}]})
        chat.ask(0, messages[1:], max_new_tokens=3, stop="\n")


def gguf(folder):
    lm_text(min(folder.glob("*.gguf")))


def lm_slot(folder):
    with tempfile.TemporaryDirectory() as model, Lab(fixed_model.save(Path(model)), slots=2, **CAPACITY) as lab:
        before = lab.pool.read()
        try:
            slot_calls.load(lab, 0, (folder / "slot.safetensors").read_bytes())
        except InlayError:
            assert np.array_equal(lab.pool.read(), before), "a refused slot was written"
            raise
        _write_on(lab)


def flux(folder):
    """It refuses with Python's errors."""
    import torch

    from inlay import flux

    try:
        weights = flux.load(folder, 0)
        x = torch.zeros(1, 2, 128, dtype=torch.bfloat16)
        flux.forward(weights, x, x[:, 0], torch.zeros(2, 64, 2))
    except MemoryError as error:
        raise InlayError(str(error), Status.OUT_OF_MEMORY) from error
    except (KeyError, ValueError, FileNotFoundError) as error:
        # Each of the reader's own messages has a remedy, unlike those of a fault that it overlooked.
        if ";" not in str(error):
            raise
        raise InlayError(str(error), Status.BAD_FILE) from error


def flux_model(folder):
    """A folder's checkpoint, with its LoRA."""
    path = next((path for path in folder.glob("model.*")), folder)
    for precision in ("bf16", "fp8"):
        with Opened(path, [(folder / "lora.safetensors", 0.5)], precision=precision, max_threads=1) as host:
            host.load()
    with Opened(path, max_threads=1) as host:
        text, pooled = np.ones((2, host.info.text_size)), np.ones(host.info.pooled_size)
        host.start().sample(np.ones((16, 2, 2)), text, pooled, [1, 0], 3.5)


def flux_pipeline(folder):
    with Pipeline(folder, max_threads=1) as pipeline:
        pipeline.generate(TEXTS[2], 16, 16, 1, seed=0, text_length=8)


def t5(folder):
    with Encoder(next(folder.glob("t5.*"), folder), "t5", load_tokenizer=0) as encoder:
        encoder.start(max_tokens=3, max_threads=1)([0, 1, 2])


def flux_vae(folder):
    with Decoder(next(folder.glob("ae.*"), folder), max_latent_pixels=2, max_threads=1) as decoder:
        decoder(random_latent(1, 2, decoder.info.latent_channels))


def attempt(reader, folder, what):
    announce(what)
    try:
        reader(folder)
    except InlayError as error:
        assert error.status != Status.INTERNAL and str(error), error
        return error.status, str(error)
    return Status.OK, ""


def _sparse(path, content):
    path.write_bytes(content)
    os.truncate(path, 1 << 36)


# What may stand in a file's place, none of which is a checkpoint.
IMPOSTORS = {
    "a pipe": lambda path, _: os.mkfifo(path),
    "a folder": lambda path, _: path.mkdir(),
    "a link to itself": lambda path, _: path.symlink_to(path.name),
    "64 GiB of zeros": lambda path, _: _sparse(path, b""),
    "itself and 64 GiB of zeros": _sparse,
}


@contextlib.contextmanager
def vacated(path):
    """Gives the file's content, and puts it back afterwards."""
    content = path.read_bytes()
    path.unlink()
    try:
        yield content
    finally:
        path.rmdir() if path.is_dir() else path.unlink()
        path.write_bytes(content)


def mutated_run(reader, folder, seed, count):
    """How often each status came. A mutation depends only on the seed and its own number."""
    files, statuses = sorted(path for path in folder.rglob("*") if path.is_file()), Counter()
    # A saved state or slot is passed as bytes.
    for path in files if reader not in (state, lm_slot) else []:
        for what, put in IMPOSTORS.items():
            with vacated(path) as content:
                put(path, content)
                assert attempt(reader, folder, f"{path.relative_to(folder)} is {what}")[0], "it was accepted"
    # The largest readers get the most.
    shares = {"tokenizer.json": 8, "chat_template.jinja": 8, "config.json": 3, "model.safetensors": 3}
    weights = [(shares | {"generation_config.json": 3}).get(path.name, 1) for path in files]
    for number in range(count):
        rng = random.Random(f"{seed} {number}")
        [path] = rng.choices(files, weights)
        with vacated(path) as content:
            damaged, what = mutate(rng, path.name, content)
            path.write_bytes(damaged)
            statuses[attempt(reader, folder, f"{number}, {path.relative_to(folder)}: {what}")[0].name] += 1
    return statuses


def main(name, folder, seed=None, count=0):
    readers = (
        modernbert,
        mamba3,
        resume,
        state,
        lm,
        lm_text,
        gguf,
        lm_slot,
        flux,
        flux_model,
        flux_vae,
        flux_pipeline,
        t5,
    )
    reader = {reader.__name__: reader for reader in readers}[name]
    # The warning about texts that are cut would go to stderr.
    logging.disable()
    if reader is flux:
        from inlay.flux import load  # noqa: F401
    cap = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() + MEMORY_CAP
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    status, message = attempt(reader, Path(folder), "the files as they are")
    statuses = mutated_run(reader, Path(folder), seed, int(count)) if seed and not status else {}
    finish(status=status, message=message, statuses=statuses)


if __name__ == "__main__":
    main(*sys.argv[1:])
