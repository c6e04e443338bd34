"""The contract of lm_verify: where it stops, its masks, its faults and its limits."""

import contextlib

import numpy as np
import pytest

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests.client import BACKENDS, BAD_INDEX, CPU, random_ids
from tests.cuda import driver
from tests.lm.labs import CONTEXT_FULL, Lab
from tests.lm.slot_calls import BAD_SAMPLING, copy, save, tokens_of
from tests.lm.verify_calls import Verifier
from tests.support import cases, refused

CONTEXT, FIRST, PROMPT_SLOT, SCRATCH = 24, 5, 4, 5
SAMPLED = {"temperature": 1, "presence_penalty": 1000, "seed": 3}


class Scene(Verifier):
    """Slots 0 to 3 hold one prompt, whose plain continuation is `truth`. No token comes twice in that."""

    def __init__(self, lab, past=9):
        super().__init__(lab)
        self.past = past
        lab.prefill(random_ids([past], 301), [PROMPT_SLOT], outputs=[])
        assert copy(lab, [PROMPT_SLOT] * 5, [0, 1, 2, 3, SCRATCH]) == 0
        self.truth = self.decode_alone(FIRST, SCRATCH, SAMPLED, CONTEXT - past)[0]

    def saved_after(self, steps):
        assert copy(self.lab, [PROMPT_SLOT], [SCRATCH]) == 0
        self.decode_alone(FIRST, SCRATCH, SAMPLED, steps)
        return save(self.lab, SCRATCH)


@pytest.fixture(scope="module")
def lab(tiny_lm, device):
    with Lab(tiny_lm("qwen"), device, slots=6, max_context=CONTEXT, max_window=8) as lab:
        yield lab


@pytest.fixture
def scene(lab):
    lab.empty_slots(), lab.workspace.fill()
    scene = Scene(lab)
    yield scene
    scene.check_guards()


def test_it_stops_at_a_limit_or_an_end_id_and_then_rests(scene):
    truth, past = scene.truth, scene.past
    limits = {"max_lengths": [past + 2, 99, 99, -(2**31)], "end_ids": [[], [truth[5], truth[2]], [FIRST], []]}
    first = scene.run([FIRST] * 4, [truth[:4]] * 4, range(4), [SAMPLED] * 4, **limits)
    assert first.emitted == [truth[:2], truth[:3], truth[:5], []]
    assert first.token_ids == [truth[1], -1, truth[4], FIRST]
    second = scene.run(first.token_ids, [truth[5:7]] * 4, range(4), [SAMPLED] * 4, **limits)
    assert second.emitted == [[], [], truth[5:8], []] and first.status == second.status == 0
    assert [save(scene.lab, slot) for slot in range(4)] == [scene.saved_after(steps) for steps in (2, 3, 8, 0)]


def test_a_window_is_cut_at_the_end_of_the_context(scene):
    truth = scene.truth
    assert scene.run([FIRST], [truth[:7]], [0], [SAMPLED]).emitted == [truth[:8]]
    assert scene.run([truth[7]], [truth[8:11]], [0], [SAMPLED]).emitted == [truth[8:12]]
    last = scene.run([truth[11]], [[*truth[12:], 1, 2, 3]], [0], [SAMPLED], outputs=scene.widths)
    assert last.emitted == [truth[12:]] and last.status == 0
    for rows in (last.token_logits[0], last.hidden_states[0]):
        assert np.isfinite(rows[:3]).all() and np.isnan(rows[3:]).all()
    full = scene.run(last.token_ids, [[1]], [0], [SAMPLED])
    assert (full.status, full.emitted, full.token_ids) == (CONTEXT_FULL, [[]], last.token_ids)
    assert scene.run(last.token_ids, [[1]], [0], [SAMPLED], max_lengths=[CONTEXT]).status == 0
    assert save(scene.lab, 0) == scene.saved_after(len(truth))


def test_each_position_has_a_mask_of_its_own(scene):
    allowed, tokens = np.random.default_rng(0).random((2, 4, 301)) < 0.1, [FIRST]
    for mask in allowed[1]:
        tokens += scene.run_plainly(tokens[-1:], [2], [SAMPLED], allowed=mask).token_ids
    results = scene.run([FIRST] * 2, [[], tokens[1:4]], [0, 1], [SAMPLED] * 2, allowed=allowed)
    assert results.emitted[1] == tokens[1:] != scene.truth[:4] and allowed[0, 0, results.emitted[0]].all()
    assert save(scene.lab, 1) == save(scene.lab, 2)


def test_a_position_that_cannot_be_drawn_is_a_fault_only_if_it_is_reached(scene):
    truth, allowed = scene.truth, np.ones((1, 4, 301), bool)
    allowed[0, 2] = False
    rejected = scene.run([FIRST], [[truth[0], truth[0], truth[2]]], [0], [SAMPLED], allowed=allowed)
    reached = scene.run([FIRST], [truth[:3]], [1], [SAMPLED], allowed=allowed)
    assert (rejected.status, reached.status) == (0, BAD_SAMPLING)
    assert rejected.emitted == reached.emitted == [truth[:2]] and reached.token_ids == [truth[1]]
    assert save(scene.lab, 0) == save(scene.lab, 1) == scene.saved_after(2)


# The bit, the token, the drafts, the slot and the settings.
FAULTS = {
    "id": (BAD_INDEX, 301, [], 1, {}),
    "negative id": (BAD_INDEX, -2, [], 1, {}),
    "draft": (BAD_INDEX, 5, [7, 301], 1, {}),
    "slot": (BAD_INDEX, 5, [7], 6, {}),
    "negative slot": (BAD_INDEX, 5, [7], -2, {}),
    "unreset slot": (BAD_INDEX, 5, [7], 3, {}),
    "full": (CONTEXT_FULL, 5, [7], SCRATCH, {}),
    "settings": (BAD_SAMPLING, 5, [7], 1, {"top_p": 0}),
    "padding": (0, 5, [7], -1, {}),
    "resting": (0, -1, [999], 1, {}),
}


def test_a_faulty_sequence_is_skipped_and_its_slot_is_as_it_was(scene):
    lab, truth = scene.lab, scene.truth
    lab.set_length(3, CONTEXT + 1)
    before = [save(lab, slot) for slot in (1, SCRATCH)]
    for name, (fault, token, drafts, slot, settings) in FAULTS.items():
        assert copy(lab, [PROMPT_SLOT], [0]) == 0
        results = scene.run([token, FIRST], [drafts, [*truth[:2], -1, 999]], [slot, 0], [settings, SAMPLED])
        assert (results.status, results.emitted, results.token_ids) == (fault, [[], truth[:3]], [token, truth[2]]), name
    shared = scene.run([FIRST] * 2, [[7], []], [1, 1])
    assert (shared.status, shared.emitted) == (BAD_INDEX, [[], []])
    assert [save(lab, slot) for slot in (1, SCRATCH)] == before


def test_sizes_past_the_limits_are_refused(scene, tiny_lm):
    for fields, words in [
        ({"window": 9}, "config.max_window"),
        ({"window": 0}, "args.window"),
        ({"window": 5, "sequences": 13}, "is 65"),
        ({"end_count": 257}, "args.end_count"),
        ({"drafts": None}, "args.drafts"),
    ]:
        with refused(Status.INVALID_ARGUMENT, words):
            scene.run([FIRST], [[7]], [0], fields=fields)
    with refused(Status.INVALID_ARGUMENT, "config.max_window", "17"):
        lib.lm_workspace_size(native.make(native.lm_config, model=scene.lab.model, max_window=17))
    assert scene.run([FIRST], [[]], [0], [SAMPLED], fields={"drafts": None}).emitted == [scene.truth[:1]]
    with Lab(tiny_lm("qwen"), scene.lab.backend) as plain, refused(Status.INVALID_ARGUMENT, "max_window is 1"):
        Verifier(plain).run([FIRST], [[]], [0])


@pytest.mark.parametrize("backend", cases([it for it in BACKENDS if it != CPU and it.precision == "bf16"]))
def test_a_graph_feeds_itself(tiny_lm, architecture, backend):
    """The host writes only drafts, and at times leaves the old ones."""
    with (
        Lab(tiny_lm(architecture), backend, slots=6, max_context=CONTEXT, max_window=8) as lab,
        driver.entered(lab.device.context),
    ):
        scene, stream = Scene(lab), lab.device.create_stream()
        truth, limits = scene.truth, {"max_lengths": [CONTEXT, 99], "end_ids": [[], [scene.truth[9]]]}
        scene.prepare([FIRST] * 2, [[]] * 2, [2, 0], [SAMPLED] * 2, window=4, **limits)
        with contextlib.closing(driver.Graph(stream, lambda: scene.enqueue(stream))) as graph:
            assert len(tokens_of(lab, 0)) == scene.past
            heard = [[], []]
            for replay in range(8):
                if replay % 3 != 1:
                    scene.buffers["drafts"].write([[*truth[len(own) :], 0, 0, 0][:3] for own in heard])
                lab.workspace.fill()
                graph.replay()
                results = scene.results(stream)
                heard = [own + new for own, new in zip(heard, results.emitted, strict=True)]
        assert results.status == 0 and heard == [truth, truth[:10]]
        assert [save(lab, 2), save(lab, 0)] == [scene.saved_after(len(truth)), scene.saved_after(10)]
