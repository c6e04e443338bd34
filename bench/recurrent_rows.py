"""What the rows of the two recurrent families share."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

import torch

from inlay._pools import Pool
from inlay._torch import Engines
from tests.portable_path import PORTABLE
from timing import graph_us

# Rotating through this much leaves nothing in the L2 cache for the next use.
ROTATED_BYTES = 200 << 20


def numbers(*values: int) -> torch.Tensor:
    return torch.tensor(values, dtype=torch.int32, device="cuda")


def copies(size: int) -> int:
    return max(-(-ROTATED_BYTES // size), 2)


def rotation_us(calls: Sequence[Callable[[], object]]) -> float:
    """With at least eight calls in the graph, so that the 10 µs that it takes to start one count for little."""
    return graph_us([*calls] * -(-8 // len(calls)))


def cycle_us(calls: Sequence[Callable[[], object]], steps: int) -> float:
    """The mean over a whole write interval of `steps` steps, its write included."""
    return rotation_us([*calls] * steps)


def host_us(call: Callable[[], object]) -> float:
    """What an uncaptured call costs its thread, while the GPU keeps up."""
    times = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(100):
            call()
        times.append(1e4 * (time.perf_counter() - start))
    return round(statistics.median(times), 1)


def randomised(pool: Pool) -> Pool:
    pool.states.normal_(std=0.1)
    if pool.conv_states is not None:
        pool.conv_states.normal_()
    return pool


def rotated(pool: Pool, used_bytes: int) -> list[Pool]:
    return [copy.deepcopy(pool) for _ in range(copies(used_bytes))]


@contextlib.contextmanager
def portable(module: ModuleType) -> Iterator[None]:
    """Makes a family's Python calls use the portable settings."""
    engines: Engines = vars(module)["_engines"]

    def call(function: Any, args: Any, device: Any, settings: Any, capacities: Any) -> None:
        Engines.call(engines, function, args, device, settings | PORTABLE, capacities)

    vars(engines)["call"] = call
    try:
        yield
    finally:
        del vars(engines)["call"]
