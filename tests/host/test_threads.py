"""Whose threads do the work, on which cores, and with how many allocations."""

import ctypes
from contextlib import ExitStack

import numpy as np
import pytest

from inlay import Status
from inlay._native import lib
from tests.client import Host, text_args
from tests.flux import tiny_pipeline
from tests.host.native_hosts import FAMILIES
from tests.job_system import JobSystem
from tests.lm import checkpoints
from tests.support import refused, run

pytestmark = pytest.mark.xdist_group("native hosts")


@pytest.fixture(scope="module")
def over_ids(tiny, tmp_path_factory):
    """The jobs that neither take text nor train, with a language model for each kind of layer."""
    language_models = [checkpoints.save_tiny(tmp_path_factory.mktemp(name), name) for name in ("qwen", "granite")]
    pipeline = tiny_pipeline.save(tmp_path_factory.mktemp("flux"))
    flux = [f"flux-{part}={pipeline}" for part in ("clip", "t5", "model", "vae")]
    own_weights = ["m3=", "gdn=", "ssd=", "flux="]
    return [*own_weights, f"mbert-ids={tiny}", *flux, *(f"lm={folder}" for folder in language_models)]


def test_only_a_first_call_may_allocate(programs, over_ids):
    assert run(*programs.threads, "no-allocations", *over_ids) == "done\n"


def test_the_hosts_threads_give_the_same_bits_and_keep_nothing(programs, over_ids, tiny):
    others = [f"{family}={tiny}" for family in FAMILIES if f"{family}=" not in over_ids]
    assert run(*programs.threads, "hosts-threads", *over_ids, *others) == "done\n"


@pytest.mark.parametrize("check", ["pinned-thread", "pinned-main-thread", "pinned-process", "idle-workers"])
def test_workers_have_the_cores_of_the_process_and_leave_them_when_idle(programs, check):
    assert run(*programs.threads, check, "ssd=") == "done\n"


def test_a_cancel_within_a_batch_ends_it_after_that_loop(tiny):
    flag, texts = ctypes.c_int32(), ["A text of some length. " * 8] * 4
    with ExitStack() as cleanup:
        jobs = JobSystem(cleanup)
        host = cleanup.enter_context(Host(tiny, runtime=jobs.runtime, max_tokens=512))
        whole, loops = host.embed(texts), jobs.loops
        for last in range(1, loops + 1, 3):
            jobs.loops, vectors = 0, np.zeros_like(whole)
            jobs.before_a_loop = lambda last=last: setattr(flag, "value", jobs.loops >= last)
            args = text_args(texts, cancel=ctypes.addressof(flag))
            with refused(Status.CANCELLED, "cancel flag"):
                lib.mbert_embed(host.engine, args, vectors.ctypes.data, vectors.size, None)
            # Those that are left of the step do nothing.
            assert jobs.loops <= last + 2 * len(texts) and not vectors.any()
            flag.value = 0
        assert loops > 20 and (host.embed(texts) == whole).all()
