"""Every family through many creates, reloads, threads and minutes, in a C++ host."""

import json

import pytest

from tests.host.native_hosts import FAMILIES, MOST_BYTES_A_LOAD, Place
from tests.support import run

pytestmark = pytest.mark.xdist_group("native hosts")

# Otherwise malloc keeps megabytes in its caches and arenas, which would hide as much growth.
EXACT_MALLOC = "glibc.malloc.tcache_count=0:glibc.malloc.trim_threshold=131072:glibc.malloc.arena_max=1"


@pytest.fixture
def wear(programs, tiny, tmp_path):
    def wear(place, mode, count, families=FAMILIES):
        command = [*programs.lifecycle, place.device, tiny, mode, count, *families]
        output = run(*command, timeout=900, TMPDIR=tmp_path, GLIBC_TUNABLES=EXACT_MALLOC, **place.environment)
        lines = list(map(json.loads, output.splitlines()))
        assert lines[: len(families)] == [{"family": name, "wrote": place.computes} for name in families]
        return lines[len(families) :]

    return wear


def assert_flat(first, *later, exact=False):
    """Resident memory may differ by the depth of stacks. Unless `exact`, the heap may differ by what a driver holds
    and by what ended threads have left for the thread pool to collect."""
    growths = {
        figures["at"]: {name: figures[name] - first[name] for name in first if name != "at"} for figures in later
    }
    print(*growths.items(), sep="\n")
    for growth in growths.values():
        assert growth.pop("heap") <= (4 if exact else 64) << 10 and growth.pop("resident") <= 4 << 20
        assert max(growth.values()) <= 0


@pytest.mark.alone
def test_creates_and_destroys_leave_nothing(wear, place, pytestconfig):
    assert_flat(*wear(place, "cycles", 1000 if pytestconfig.getoption("--full") else 50))


@pytest.mark.alone
def test_loads_and_unloads_leave_little(wear, place, pytestconfig):
    count = 100 if pytestconfig.getoption("--full") else 20
    before, after = wear(place, "reloads", count, [*FAMILIES, "m3-saves"])
    print("bytes a reload:", (after["heap"] - before["heap"]) // count)
    for name in ("heap", "resident"):
        after[name] -= count * MOST_BYTES_A_LOAD
    assert_flat(before, after, exact=True)


def test_eight_threads_give_the_bits_of_one(wear, place):
    assert wear(place, "threads", 8) == []


@pytest.mark.alone
@pytest.mark.parametrize(
    ("device", "seconds"),
    [
        pytest.param("cpu", 10, marks=pytest.mark.full),
        pytest.param("cpu", 600, marks=pytest.mark.soak),
        pytest.param("cuda", 60, marks=pytest.mark.gpu),
    ],
)
def test_memory_stays_flat_in_a_soak(wear, device, seconds):
    assert_flat(*wear(Place(device), "soak", seconds), exact=device == "cpu")


@pytest.mark.full
@pytest.mark.parametrize("capability", ["86", "90"])
def test_any_driver_call_may_fail(wear, programs, capability):
    # From a filled cache and without NVRTC, whose own memory would count as growth.
    wear(Place("cuda", programs.fake_cuda(capability), computes=False), "threads", 0)
    place = Place("cuda", programs.fake_cuda(capability, nvrtc=False), computes=False)
    before, *counts, after = wear(place, "faults", 0)
    assert len(counts) == len(FAMILIES) and all(count["refused"] > 30 for count in counts)
    assert_flat(before, after)
