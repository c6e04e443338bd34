"""A step of many Mamba-3 agents on the CPU, beside nothing but its matrix products in a BLAS."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import threadpoolctl
import torch

from inlay import _native as native
from inlay._device import Device
from inlay._native import lib
from inlay.mamba3 import Shape
from tests.oracles import mamba3 as reference
from timing import Row, Rows, checked_error, wall_us

# That of docs/mamba3.md.
SHAPE, AGENTS = Shape(hidden_size=128, layers=4, head_size=16, state_size=16, input_size=24), 500
ROUNDS, REPEATS, CHECKED_STEPS = 5, 41, 3
# A BLAS's threads spin for a while after their last product.
REST_SECONDS = 0.2
Call = Callable[[], object]


def stepper(held: ExitStack, path: Path, threads: int, features: torch.Tensor, hidden: torch.Tensor) -> Call:
    allocate = Device("cpu", held).allocate
    model = lib.m3_model_open(native.make(native.m3_model_config, path=bytes(path), device=native.DEVICES["cpu"]))
    held.callback(lib.m3_model_destroy, model)
    size = lib.m3_model_weights_size(model)
    lib.m3_model_load(model, allocate(size), size, None)
    sizes = {"max_tokens": AGENTS, "max_sequences": AGENTS, "max_threads": threads}
    config = native.make(native.m3_engine_config, model=model, **sizes)
    size = lib.m3_engine_workspace_size(config)
    engine = lib.m3_engine_create(config, allocate(size), size)
    held.callback(lib.m3_engine_destroy, engine)
    states = torch.zeros(AGENTS, SHAPE.slot_values)
    held.callback(id, states)
    buffers = {"states": states.data_ptr(), "features": features.data_ptr(), "hidden": hidden.data_ptr()}
    args = native.make(native.m3_args, sequences=AGENTS, tokens=AGENTS, slot_count=AGENTS, **buffers)
    return partial(lib.m3_step, engine, args, None)


def products(weights: reference.Weights) -> dict[str, Call]:
    """In each library and either layout of the weights. Matrices of one shape share their input and their result."""
    matrices = [matrix for name, matrix in weights.items() if name.endswith("proj.weight")]
    rows = {each.shape: (torch.randn(AGENTS, each.shape[1]), torch.empty(AGENTS, len(each))) for each in matrices}

    def in_turn(calls: list[Call]) -> Call:
        return lambda: [call() for call in calls]

    ways = {}
    for layout, rights in {"": [m.T for m in matrices], ", transposed": [m.T.contiguous() for m in matrices]}.items():
        operands = [(*rows[matrix.shape], right) for matrix, right in zip(matrices, rights, strict=True)]
        ways[f"PyTorch{layout}"] = in_turn([partial(torch.mm, x, right, out=out) for x, out, right in operands])
        arrays = [[each.numpy() for each in three] for three in operands]
        ways[f"NumPy{layout}"] = in_turn([partial(np.matmul, x, right, out=out) for x, out, right in arrays])
    return ways


def in_rounds(calls: dict[str, Call]) -> dict[str, float]:
    """They take turns, since the machine's speed drifts."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            time.sleep(REST_SECONDS)
            times[name].append(wall_us(call, REPEATS))
    return {name: statistics.median(each) for name, each in times.items()}


def agents_row(threads: int, with_peer: bool) -> Row:
    weights, inputs = reference.random_weights(SHAPE), torch.randn(AGENTS, CHECKED_STEPS, SHAPE.input_size)
    features, hidden = torch.empty(AGENTS, SHAPE.input_size), torch.empty(AGENTS, SHAPE.hidden_size)
    expected = reference.model(SHAPE, reference.in_float64(weights, "cpu"), inputs.double())[0][:, -1]
    torch.set_num_threads(threads)
    with ExitStack() as held, tempfile.TemporaryDirectory() as folder, threadpoolctl.threadpool_limits(threads):
        step = stepper(held, reference.save_labelled(Path(folder, "model"), SHAPE, weights), threads, features, hidden)
        for token in inputs.unbind(1):
            features.copy_(token)
            step()
        row: Row = {"tokens": AGENTS, "threads": threads, "error": checked_error(hidden, expected, 1e-5)}
        times = in_rounds({"ours": step} | (products(weights) if with_peer else {}))
    row["ours_us"] = times.pop("ours")
    if with_peer:
        best = min(times, key=times.__getitem__)
        row |= {"peer": best, "peer_us": times[best]}
    return row


def rows(with_peer: bool) -> Rows:
    for threads in sorted({1, len(os.sched_getaffinity(0))}):
        yield f"agents-{AGENTS}-on-{threads}", agents_row(threads, with_peer)
