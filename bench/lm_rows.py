"""Whole language models on random weights in published shapes, in bf16 or Q4_K_M. Times are by wall clock."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from floors import BYTES_PER_US, OPERATIONS_PER_US
from inlay import _native as native
from inlay._native import lib
from tests.client import Backend, Buffer, random_ids
from tests.lm import published
from tests.lm.labs import Forward, Lab, open_model
from tests.lm.verify_calls import Verifier
from timing import REPLAYS, REST_SECONDS, Row, Rows, checked_error, current_stream, wall_us

PAST, PROMPT, CHECKED = 512, 2048, 4
HOPPER, PORTABLE = Backend("cuda", "bf16"), Backend("cuda", "bf16", portable=True)
DRAFTS = 3
# For each checkpoint, its kinds of call, with their sequences or a prefill's tokens.
CALLS = {
    "135m": ["decode-1", "decode-64", "prefill-2048"],
    "0.8b": ["decode-1", "decode-3", "prefill-2048"],
    "4b": ["decode-1", "verify-1", "decode-16", "decode-64", "prefill-2048", "prefill-1777"],
    "q4-0.8b": ["decode-1", "prefill-2048"],
    "q4-4b": ["decode-1", "verify-1", "decode-16", "decode-64", "prefill-2048"],
}


def replay_us(enqueue: Callable[[int], None]) -> float:
    """From the launch of a graph until the host has waited for it."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        enqueue(current_stream())

    def replay() -> None:
        graph.replay()
        torch.cuda.synchronize()

    replay()
    time.sleep(REST_SECONDS)
    replay()
    return wall_us(replay, REPLAYS)


def advised_sampling(lab: Lab, count: int) -> Buffer:
    fields = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5, "repetition_penalty": 1.0}
    each = b"".join(bytes(native.lm_sampling(seed=seed, reply_start=PAST, **fields)) for seed in range(count))
    return Buffer(lab.device, len(each), np.uint8, np.frombuffer(each, np.uint8))


def decode_step(lab: Lab, call: Forward) -> Callable[[int], None]:
    """It draws as Qwen's authors advise, and the next step takes what it drew."""
    sampling = advised_sampling(lab, call.args.sequences)
    shared = ["slots", "slot_count", "slot_ids", "sequences", "logits", "token_ids", "status"]
    args = native.make(
        native.lm_sample_args, sampling=sampling.address, **{name: getattr(call.args, name) for name in shared}
    )

    def step(stream: int) -> None:
        call.enqueue(stream)
        lib.lm_sample(lab.engine, args, stream)

    return step


def verify_step(lab: Lab, call: Forward, drafts: int = DRAFTS) -> Callable[[int], None]:
    """The same with drafts, for which the lab needs a `max_window`. To time the longest commit, a mask makes them all
    right. The last position has no draft to match, and draws from the whole vocabulary."""
    count, window, words = call.args.sequences, drafts + 1, -(-lab.info.vocabulary_size // 32)
    allowed = np.zeros((count, window, words), np.int32)
    allowed[:, :-1, 0], allowed[:, -1] = 1, -1
    buffers = {
        "sampling": advised_sampling(lab, count),
        "drafts": Buffer(lab.device, (count, drafts), np.int32, np.zeros((count, drafts))),
        "allowed": Buffer(lab.device, allowed.shape, np.int32, allowed),
        "emitted": Buffer(lab.device, (count, window), np.int32),
        "counts": Buffer(lab.device, count, np.int32),
    }
    shared = ["slots", "slot_count", "slot_ids", "sequences", "token_ids", "status"]
    fields = {name: getattr(call.args, name) for name in shared} | {name: it.address for name, it in buffers.items()}
    args = native.make(native.lm_verify_args, window=window, **fields)

    def step(stream: int) -> None:
        lib.lm_verify(lab.engine, args, stream)

    return step


def decode(lab: Lab, ids: np.ndarray, count: int) -> tuple[float, np.ndarray]:
    """The time of a step, and the last sequence's logits in the steps before it."""
    for slot in range(count):
        lab.set_length(slot, 0)
        lab.prefill([ids[: PAST - CHECKED]], [slot], outputs=[])
    logits = [lab.decode([token] * count, outputs=["logits"]).logits[-1] for token in ids[PAST - CHECKED : PAST]]
    call = Forward(lab, [ids[PAST]] * count, range(count), outputs=["logits"])
    us = replay_us(decode_step(lab, call))
    if call.results().status:
        raise ArithmeticError("a timed step had a fault")
    return us, np.stack(logits)


def verify(lab: Lab, ids: np.ndarray) -> tuple[float, np.ndarray]:
    """The same for one sequence with drafts."""
    lab.set_length(0, 0)
    lab.prefill([ids[: PAST - CHECKED]], [0], outputs=[])
    window, allowed = ids[PAST - CHECKED : PAST + 1], np.zeros((1, CHECKED, lab.info.vocabulary_size), bool)
    allowed[0, range(CHECKED), window[1:]] = True
    checked = Verifier(lab).run(window[:1], [window[1:-1]], [0], outputs=["token_logits"], allowed=allowed)
    call = Forward(lab, [ids[PAST]], [0], outputs=[])
    us = replay_us(verify_step(lab, call))
    if checked.status or call.results().status:
        raise ArithmeticError("a timed step had a fault")
    return us, checked.token_logits[0]


def prefill(lab: Lab, ids: np.ndarray) -> tuple[float, np.ndarray]:
    call = Forward(lab, ids, [0], [0, len(ids)], outputs=["logits"])
    reset = native.make(
        native.lm_slots_args, slots=lab.pool.address, slot_count=1, slot_ids=call.args.slot_ids, sequences=1
    )

    def prompt(stream: int) -> None:
        lib.lm_reset(lab.engine, reset, stream)
        call.enqueue(stream)

    return replay_us(prompt), call.results().logits


def load_us(checkpoint: Path, lab: Lab) -> float:
    """From a warm file, with the opening."""
    start = time.perf_counter()
    model = open_model(checkpoint, HOPPER)
    lib.lm_model_load(model, lab.weights.address, lab.weights.size, None)
    lib.lm_model_destroy(model)
    return round(1e6 * (time.perf_counter() - start))


def checkpoint_rows(folder: Path, name: str) -> dict[str, Row]:
    shape, [ids] = name.removeprefix("q4-"), random_ids([PROMPT], 49152)
    save, checkpoint = (published.save, folder) if name == shape else (published.save_q4, folder / "model.gguf")
    model, calls = save(checkpoint, shape), [(call.split("-")[0], int(call.split("-")[1])) for call in CALLS[name]]
    file_bytes = sum(file.stat().st_size for file in folder.iterdir())
    layer_weights = model.num_parameters(exclude_embeddings=True)
    cases = [(ids[:size], 1) if kind == "prefill" else (ids[:PAST], CHECKED) for kind, size in calls]
    oracles = published.last_logits_of_each(model, cases)
    del model
    torch.cuda.empty_cache()
    rows: dict[str, Row] = {call: {} for call in CALLS[name]}
    slots = max(size for kind, size in calls if kind == "decode")
    capacities = {"max_tokens": PROMPT, "max_sequences": slots, "max_context": PROMPT, "max_window": DRAFTS + 1}
    for path in (HOPPER, PORTABLE):
        with Lab(checkpoint, path, slots=slots, **capacities) as lab:
            slot_bytes = lib.lm_slot_size(native.make(native.lm_config, model=lab.model, max_context=PAST))
            for row, (kind, size), (theirs, expected) in zip(rows.values(), calls, oracles, strict=True):
                if kind == "prefill":
                    us, logits = prefill(lab, ids[:size])
                    floor = 2 * size * layer_weights / OPERATIONS_PER_US
                else:
                    us, logits = decode(lab, ids, size) if kind == "decode" else verify(lab, ids)
                    floor = (file_bytes + size * slot_bytes) / BYTES_PER_US
                peer_error = checked_error(torch.tensor(theirs), torch.tensor(expected), 1.0)
                # The errors of so few tokens scatter.
                error = checked_error(torch.tensor(logits), torch.tensor(expected), 2 * peer_error)
                if path == PORTABLE:
                    row |= {"portable_us": us, "portable_error": error}
                else:
                    row |= {"tokens": DRAFTS + 1 if kind == "verify" else size, "ours_us": us, "error": error}
                    row |= {"peer_error": peer_error, "floor_us": round(floor)}
            if path == HOPPER:
                sizes = {"weights_bytes": lab.weights.size, "file_bytes": file_bytes}
                rows["decode-1"] |= {"load_us": load_us(checkpoint, lab), **sizes}
    return rows


def rows(with_peer: bool) -> Rows:
    """The peer's times are always recorded ones."""
    for name in CALLS:
        with tempfile.TemporaryDirectory() as folder:
            yield from ((f"lm-{name}-{call}", row) for call, row in checkpoint_rows(Path(folder), name).items())
