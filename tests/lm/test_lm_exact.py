"""Whatever its drafts, windows and neighbours, a sequence has the bits that plain decoding gives it alone."""

import itertools
import shutil
from dataclasses import dataclass, replace

import numpy as np
import pytest

from tests.client import BACKENDS, CPU, GPU_MEMORY, Backend
from tests.lm import checkpoints, gguf_files, published
from tests.lm.labs import Lab
from tests.lm.slot_calls import copy, save
from tests.lm.verify_calls import MOST_ROWS, Verifier
from tests.support import cases

VOCABULARY, LONGEST_WINDOW = checkpoints.COMMON["vocab_size"], 16
LONG_RUNS = {"llama": ("f16", True), "qwen": ("bf16", False), "granite": ("bf16", True), "mamba2": ("f16", False)}
SETTINGS = [
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "presence_penalty": 1.5},
    {},
    {"temperature": 1, "repetition_penalty": 1.3},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5},
    {"temperature": 1.2, "top_p": 0.9, "min_p": 0.02},
]


@dataclass
class Script:
    """What plain decoding has made of one prompt, whose slot stays in the pool."""

    prompt_slot: int
    past: int
    settings: dict
    end_ids: list
    max_length: int
    # The first one is the last of the prompt.
    tokens: list
    token_logits: np.ndarray
    hidden_states: np.ndarray
    saved: bytes


def write_script(verifier, rng, slot, past, steps):
    """Those in odd slots stop at an end id, and the others at their limit."""
    lab, scratch = verifier.lab, verifier.lab.slots - 1
    *prompt, first = rng.integers(VOCABULARY, size=past + 1).tolist()
    for start in range(0, past, lab.config.max_tokens):
        assert lab.prefill([prompt[start : start + lab.config.max_tokens]], [slot], outputs=[]).status == 0
    settings = SETTINGS[slot % len(SETTINGS)] | {"seed": int(rng.integers(1 << 62)), "reply_start": past + 3}

    def decode(steps):
        assert copy(lab, [slot], [scratch]) == 0
        return verifier.decode_alone(first, scratch, settings, steps)

    (tokens, *rows), end_ids = decode(steps), []
    if slot % 2:
        end_ids = [max(tokens, key=tokens.index)]
        tokens, *rows = decode(tokens.index(end_ids[0]) + 1)
    assert all(np.isfinite(values).all() for values in rows)
    return Script(slot, past, settings, end_ids, past + steps, [first, *tokens], *rows, save(lab, scratch))


class Speaker:
    """Goes through a script in a slot of its own, again and again."""

    def __init__(self, lab, script, slot):
        self.lab, self.script, self.slot, self.rounds = lab, script, slot, 0
        self.start()

    def start(self):
        assert copy(self.lab, [self.script.prompt_slot], [self.slot]) == 0
        self.position = 0

    def draft(self, rng, most):
        """Returns drafts, and the tokens that they must yield. Past the script's end, drafts are random."""
        truth = self.script.tokens[self.position + 1 :][: most + 1]
        count = most if rng.random() < 0.7 else rng.integers(most + 1)
        drafts = [*truth, *rng.integers(VOCABULARY, size=most).tolist()][:count]
        wrong = np.flatnonzero(rng.random(count) < rng.choice([0, 0, 0.2, 1]))
        for index in wrong:
            drafts[index] = (drafts[index] + int(rng.integers(1, VOCABULARY))) % VOCABULARY
        return drafts, truth[: 1 + min([count, *wrong])]

    def hear(self, results, index, expected, is_plain):
        script, rows = self.script, slice(self.position, self.position + len(expected))
        assert results.emitted[index] == expected
        for name in ("token_logits", "hidden_states"):
            if (given := getattr(results, name)) is not None:
                assert given[index, : len(expected)].tobytes() == getattr(script, name)[rows].tobytes()
        assert results.token_ids[index] == (-1 if expected[-1] in script.end_ids and not is_plain else expected[-1])
        self.position = rows.stop
        if self.position == len(script.tokens) - 1:
            assert save(self.lab, self.slot) == script.saved
            self.rounds += 1
            self.start()


def step(verifier, rng, speakers):
    """A verify, or at times a plain step, of some speakers in any order, among padding."""
    is_plain = rng.random() < 0.15
    window = 1 if is_plain else int(rng.choice([1, 2, 3, 4, 4, 5, 8, 11, LONGEST_WINDOW]))
    count = int(rng.choice([1, rng.integers(MOST_ROWS // window) + 1, MOST_ROWS // window], p=[0.4, 0.45, 0.15]))
    # The one that is furthest behind always takes part.
    behind = min(speakers, key=lambda speaker: speaker.rounds)
    others = [*(speaker for speaker in speakers if speaker is not behind), *[None] * max(count - len(speakers), 2)]
    batch = list(rng.permutation([behind, *rng.permutation(others)[: count - 1]]))

    def each(get, padding):
        return [get(speaker) if speaker else padding for speaker in batch]

    drafts, expected = zip(*each(lambda it: it.draft(rng, window - 1), ([], [])), strict=True)
    token_ids, slot_ids = each(lambda it: it.script.tokens[it.position], 0), each(lambda it: it.slot, -1)
    settings = each(lambda it: it.script.settings, {})
    if is_plain:
        results = verifier.run_plainly(token_ids, slot_ids, settings)
    else:
        limits = {
            "max_lengths": each(lambda it: it.script.max_length, 0),
            "end_ids": each(lambda it: it.script.end_ids, []),
        }
        outputs = [name for name in verifier.widths if rng.random() < 0.7]
        results = verifier.run(token_ids, drafts, slot_ids, settings, window=window, outputs=outputs, **limits)
    assert results.status == 0
    for index, speaker in enumerate(batch):
        if speaker:
            speaker.hear(results, index, expected[index], is_plain)


def converse(folder, backend, lengths, *, speakers, steps, seed=0):
    """`lengths` has each script's past and steps, and two speakers take the first. It goes on until all have been
    through theirs."""
    rng, context = np.random.default_rng(seed), max(map(sum, lengths))
    config = {"max_context": context, "max_sequences": MOST_ROWS, "max_window": LONGEST_WINDOW}
    with Lab(folder, backend, slots=len(lengths) + speakers + 1, **config) as lab:
        verifier = Verifier(lab)
        scripts = [write_script(verifier, rng, slot, *pair) for slot, pair in enumerate(lengths)]
        parts = itertools.chain(scripts[:1] * 2, itertools.cycle(scripts[1:]))
        everyone = [Speaker(lab, next(parts), len(scripts) + index) for index in range(speakers)]
        while steps > 0 or not all(speaker.rounds for speaker in everyone):
            step(verifier, rng, everyone)
            steps -= 1
        verifier.check_guards()


SHORT = [(0, 24), (7, 24), (29, 20), (1, 20), (12, 20)]


def test_a_few_steps(tiny_lm, architecture, backend):
    converse(tiny_lm(architecture), backend, SHORT, speakers=10, steps=25)


def test_quantised_weights(tmp_path, device):
    """In its default precision, the CPU quantises the products' inputs too."""
    config = checkpoints.config_of("qwen", **gguf_files.WIDE["qwen"])
    path = gguf_files.write_random(tmp_path / "a.gguf", config, gguf_files.mixed)
    converse(path, replace(device, precision=None), SHORT, speakers=10, steps=25)


def test_the_cpu_in_bf16(tiny_lm):
    converse(tiny_lm("granite"), replace(CPU, precision="bf16"), SHORT, speakers=10, steps=25)


@pytest.mark.full
def test_over_a_thousand_steps(tiny_lm, architecture, device):
    """On CUDA, two scripts pass the lengths from which attention divides its keys, without clusters and with them.
    Each architecture takes another path and precision there, since every step waits for a GPU that is shared."""
    backend = CPU if device == CPU else Backend(GPU_MEMORY, *LONG_RUNS[architecture])
    lengths = [(0, 1100), (7, 150), (490, 80), (1, 100), (60 if backend == CPU else 4070, 60)]
    converse(tiny_lm(architecture), backend, lengths, speakers=MOST_ROWS, steps=1100, seed=1)


WIDE = {
    "qwen": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 4},
    "mamba2": {"hidden_size": 128, "num_heads": 2, "head_dim": 128, "state_size": 144, "n_groups": 2},
}


@pytest.mark.full
@pytest.mark.parametrize("backend", cases([backend for backend in BACKENDS if backend.precision != "f16"]))
@pytest.mark.parametrize("name", WIDE)
def test_wide_heads(tmp_path, name, backend):
    """Qwen's are the published ones, and Mamba-2's take two blocks each."""
    lengths = [(0, 40), (120, 30), (60 if backend == CPU else 1525, 30)]
    converse(checkpoints.save_tiny(tmp_path, name, **WIDE[name]), backend, lengths, speakers=6, steps=30, seed=2)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("shape", [pytest.param("4b", marks=pytest.mark.xdist_group("large")), "h-350m"])
@pytest.mark.early
def test_published_shapes(tmp_path, shape):
    """The plans of the products and of attention depend on the shape."""
    published.save(tmp_path, shape, num_hidden_layers=4, vocab_size=32000)
    converse(tmp_path, Backend("cuda", "bf16"), [*SHORT, (1525, 30)], speakers=MOST_ROWS, steps=100, seed=3)
    shutil.rmtree(tmp_path)
