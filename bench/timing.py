"""What every row shares: timing by graph replay, and the error measure."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence

import torch

REPLAYS = 15
# The card slows down as it heats up and reaches its power limit, so each side starts after the same rest.
REST_SECONDS = 0.5

Row = dict[str, float | str]
Rows = Iterator[tuple[str, Row]]


def current_stream() -> int:
    return torch.cuda.current_stream().cuda_stream


def graph_us(calls: Sequence[Callable[[], object]]) -> float:
    """The median time of one call. Give one for each set of inputs, with enough sets to overflow the L2 cache."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for call in [*calls, *calls]:
            call()
    with torch.cuda.graph(graph, stream=stream):
        for call in calls:
            call()
    time.sleep(REST_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    times = []
    for _ in range(1 + REPLAYS):
        marks[0].record()
        graph.replay()
        marks[1].record()
        marks[1].synchronize()
        times.append(1000 * marks[0].elapsed_time(marks[1]) / len(calls))
    return round(statistics.median(times[1:]), 1)


def wall_us(call: Callable[[], object], repeats: int) -> float:
    """The median time of a call that waits for its result. Warm it up first."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(1e6 * (time.perf_counter() - start))
    return round(statistics.median(times), 1)


def checked_error(result: torch.Tensor, reference: torch.Tensor, most: float) -> float:
    """The relative L2 error. A wrong result stops the benchmark."""
    error = float((result.double() - reference.double()).norm() / reference.double().norm())
    if not error <= most:
        raise ArithmeticError(f"the relative error is {error}; at most {most} is allowed")
    return float(f"{error:.3g}")
