"""Every family through many creates, reloads, threads and minutes, in a C++ host."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.flux import tiny_pipeline
from tests.host.native_hosts import FAMILIES, MOST_BYTES_A_LOAD, Place
from tests.lm import talkers
from tests.support import run

pytestmark = pytest.mark.xdist_group("native hosts")
without_a_gpu = pytest.mark.parametrize("place", ["cpu", pytest.param("fake", marks=pytest.mark.full)], indirect=True)

# Otherwise malloc keeps megabytes in its caches and arenas, which would hide as much growth.
EXACT_MALLOC = "glibc.malloc.tcache_count=0:glibc.malloc.trim_threshold=131072:glibc.malloc.arena_max=1"


@pytest.fixture
def wear(programs, tiny, tmp_path):
    program = programs.lifecycle

    def wear(place, mode, count, families=FAMILIES, checkpoint=tiny):
        command = [*program, place.device, checkpoint, mode, count, *families]
        output = run(*command, timeout=900, TMPDIR=tmp_path, GLIBC_TUNABLES=EXACT_MALLOC, **place.environment)
        lines = list(map(json.loads, output.splitlines()))
        assert lines[: len(families)] == [{"family": name, "wrote": place.computes} for name in families]
        return lines[len(families) :]

    return wear


def total(measurements):
    first = measurements[0]
    return first | {name: sum(figures[name] for figures in measurements) for name in first if name != "at"}


def assert_flat(first, *later, exact=False):
    """Resident memory may differ by the depth of stacks. Unless `exact`, the heap may differ by what a driver and
    ended threads hold."""
    assert later
    growths = {
        figures["at"]: {name: figures[name] - first[name] for name in first if name != "at"} for figures in later
    }
    print(*growths.items(), sep="\n")
    for growth in growths.values():
        assert growth.pop("heap") <= (4 if exact else 64) << 10 and growth.pop("resident") <= 4 << 20
        assert max(growth.values()) <= 0


def assert_flat_in_a_thousand_cycles(wear, place):
    """A process for each family, since threads would create one at a time. The bounds also hold for their sum."""
    with ThreadPoolExecutor(len(FAMILIES)) as pool:
        runs = list(pool.map(lambda family: wear(place, "cycles", 1000, [family]), FAMILIES))
    for figures in [*runs, map(total, zip(*runs, strict=True))]:
        assert_flat(*figures)


def assert_reloads_leave_little(wear, place, count):
    before, after = wear(place, "reloads", count, [*FAMILIES, "m3-saves"])
    print("bytes a reload:", (after["heap"] - before["heap"]) // count)
    for name in ("heap", "resident"):
        after[name] -= count * MOST_BYTES_A_LOAD
    assert_flat(before, after, exact=True)


def test_creates_and_destroys_leave_nothing(wear, place):
    assert_flat(*wear(place, "cycles", 50))


@pytest.mark.full
@without_a_gpu
def test_a_thousand_creates_and_destroys_leave_nothing(wear, place):
    assert_flat_in_a_thousand_cycles(wear, place)


@without_a_gpu
def test_loads_and_unloads_leave_little(wear, place, pytestconfig):
    assert_reloads_leave_little(wear, place, 100 if pytestconfig.getoption("--full") else 20)


def test_eight_threads_give_the_bits_of_one(wear, place):
    assert wear(place, "threads", 8) == []


@pytest.mark.full
@pytest.mark.xdist_group("whole models")
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("model", ["qwen", "flux"])
def test_whole_models_leave_nothing_and_give_threads_the_same_bits(wear, tmp_path_factory, model, place):
    folder = tmp_path_factory.mktemp(model)
    if model == "flux":
        jobs = [f"flux-{part}" for part in ("clip", "t5", "model", "vae", "pipeline")], tiny_pipeline.save(folder)
    else:
        jobs = ["lm", "chat"], talkers.save(folder, model)
    assert_flat(*wear(place, "cycles", 50, *jobs))
    assert wear(place, "threads", 8, *jobs) == []


@pytest.mark.parametrize(
    "seconds", [pytest.param(10, marks=pytest.mark.full), pytest.param(600, marks=pytest.mark.soak)]
)
def test_memory_stays_flat_in_a_soak(wear, seconds):
    assert_flat(*wear(Place("cpu"), "soak", seconds), exact=True)


@pytest.mark.gpu
@pytest.mark.every_family
@pytest.mark.xdist_group("soak")
def test_cycles_reloads_and_a_soak_leave_nothing_on_the_gpu(wear):
    """Side by side, since each process measures only its own memory."""
    place = Place("cuda")
    with ThreadPoolExecutor(2) as pool:
        cycles = pool.submit(assert_flat_in_a_thousand_cycles, wear, place)
        reloads = pool.submit(assert_reloads_leave_little, wear, place, 100)
        assert_flat(*wear(place, "soak", 60))
        cycles.result()
        reloads.result()


@pytest.mark.full
@pytest.mark.parametrize("capability", ["86", "90"])
def test_any_driver_call_may_fail(wear, programs, capability):
    # From a filled cache and without NVRTC, whose own memory would count as growth.
    wear(Place("cuda", programs.fake_cuda(capability), computes=False), "threads", 0)
    place = Place("cuda", programs.fake_cuda(capability, nvrtc=False), computes=False)
    before, *counts, after = wear(place, "faults", 0)
    assert len(counts) == len(FAMILIES) and all(count["refused"] > 30 for count in counts)
    assert_flat(before, after)
