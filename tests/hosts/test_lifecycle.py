"""Every family through many creates, reloads, threads and minutes, in a C++ host."""

import json

import pytest

from native_hosts import Place
from support import run

pytestmark = pytest.mark.xdist_group("native hosts")

FAMILIES = ["mbert", "flux", "gdn", "ssd", "m3", "m3-trainer"]


@pytest.fixture
def wear(programs, tiny, tmp_path):
    def wear(place, mode, count, families=FAMILIES):
        command = [*programs.lifecycle, place.device, tiny, mode, count, *families]
        lines = list(map(json.loads, run(*command, timeout=900, TMPDIR=tmp_path, **place.environment).splitlines()))
        assert lines[: len(families)] == [{"family": name, "wrote": place.computes} for name in families]
        return lines[len(families) :]

    return wear


def assert_flat(first, *later):
    """malloc's own caches hold a little more or less from one moment to the next."""
    for figures in later:
        growth = {name: figures[name] - first[name] for name in first if name != "at"}
        print(figures["at"], growth)
        assert growth.pop("heap") <= 128 << 10 and growth.pop("resident") <= 4 << 20
        assert max(growth.values()) <= 0


@pytest.mark.alone
def test_a_thousand_creates_and_destroys(wear, place):
    assert_flat(*wear(place, "cycles", 1000))


@pytest.mark.alone
def test_a_hundred_loads_and_unloads(wear, place):
    assert_flat(*wear(place, "reloads", 100, [*FAMILIES, "m3-saves"]))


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
    assert_flat(*wear(Place(device), "soak", seconds))


@pytest.mark.full
@pytest.mark.parametrize("capability", ["86", "90"])
def test_any_driver_call_may_fail(wear, programs, capability):
    place = Place("cuda", programs.fake_cuda(capability), computes=False)
    before, *counts, after = wear(place, "faults", 0)
    assert len(counts) == len(FAMILIES) and all(count["refused"] > 30 for count in counts)
    assert_flat(before, after)
