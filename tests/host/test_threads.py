"""Whose threads do the work, on which cores, and with how many allocations."""

import pytest

from tests.flux import tiny_model
from tests.host.native_hosts import FAMILIES
from tests.lm import checkpoints
from tests.support import run

pytestmark = pytest.mark.xdist_group("native hosts")


@pytest.fixture(scope="module")
def over_ids(tiny, tmp_path_factory):
    """The jobs that neither take text nor train, with a language model for each kind of layer."""
    language_models = [checkpoints.save_tiny(tmp_path_factory.mktemp(name), name) for name in ("qwen", "granite")]
    flux = tiny_model.save(tmp_path_factory.mktemp("flux") / "flux.safetensors")
    own_weights = ["m3=", "gdn=", "ssd=", "flux="]
    return [*own_weights, f"mbert-ids={tiny}", f"flux-model={flux}", *(f"lm={folder}" for folder in language_models)]


def test_only_a_first_call_may_allocate(programs, over_ids):
    assert run(*programs.threads, "no-allocations", *over_ids) == "done\n"


def test_the_hosts_threads_give_the_same_bits_and_keep_nothing(programs, over_ids, tiny):
    others = [f"{family}={tiny}" for family in FAMILIES if f"{family}=" not in over_ids]
    assert run(*programs.threads, "hosts-threads", *over_ids, *others) == "done\n"


@pytest.mark.parametrize("check", ["pinned-thread", "pinned-main-thread", "pinned-process", "idle-workers"])
def test_workers_have_the_cores_of_the_process_and_leave_them_when_idle(programs, check):
    assert run(*programs.threads, check, "ssd=") == "done\n"
