"""Neither drafts nor other conversations change a reply."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest

import inlay
from inlay import Status
from tests.client import CPU, CUDA, SIMULATED, random_ids
from tests.lm import checkpoints, talkers
from tests.lm.chats import Chat
from tests.lm.labs import Lab
from tests.lm.multi_token import add_head
from tests.lm.talkers import TOKENS, user
from tests.mbert.checkpoints import published_or_skip
from tests.support import child_environment, refused

ENDLESS = {"ignore_end_tokens": True}
# Replies of these alone repeat themselves often, and 2 ends them.
FEW = [2, 80, 81, 82]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 6))]


@pytest.fixture(scope="module")
def faithful(tmp_path_factory):
    return add_head(talkers.save(tmp_path_factory.mktemp("head"), "qwen", tie_word_embeddings=False), is_faithful=True)


@pytest.fixture(params=[*checkpoints.TINY, "head"])
def folder(request, talker):
    return request.getfixturevalue("faithful") if request.param == "head" else talker(request.param)


def random_turn(rng, chat, prompt):
    """It may end at a token or a string that it would otherwise have gone on past."""
    turn = {"max_new_tokens": rng.choice([1, 2, 9, 20, None]), "seed": rng.randrange(99)}
    turn |= rng.choice(
        [{"allowed_ids": FEW[1:]}, {"allowed_ids": FEW[1:3], "temperature": 9}, {"temperature": 0.1}, {}]
    )
    if rng.random() < 0.3:
        return turn | {"allowed_ids": FEW, "temperature": 2}
    text = chat.ask(0, prompt, **{**turn, "max_new_tokens": 12}).text
    return turn | {"stop": [text[-rng.randint(2, 7) :].replace("\0", "a") or "a"][: rng.randrange(2)]}


@pytest.mark.parametrize("seed", SEEDS)
def test_turns_end_and_leave_their_slots_as_without_drafts(folder, device, seed):
    """Each prompt goes on from the reply before it, which only a slot that has taken no more than that can serve."""
    rng, accepted, verified, config = random.Random(seed), 0, 0, {"max_context": 90, "multi_token_head": -1}
    with (
        Chat(folder, device, **config) as scout,
        Chat(folder, device, **config) as plain,
        Chat(folder, device, max_window=6, **config) as drafting,
    ):
        prompts = [[], [], []]
        for _ in range(2 if SIMULATED else 8):
            for number, prompt in enumerate(prompts):
                prompt[:] = [*(prompt if len(prompt) < 70 else []), *rng.choices(FEW, k=rng.choice([1, 12]))]
                turn = random_turn(rng, scout, prompt)
                plain.begin(number, prompt, **turn)
                drafting.begin(number, prompt, drafts=rng.choice([None, None, 0, 1, 3]), **turn)
            plain.drain(64)
            assert max(drafting.drain(64)) <= 64
            for number, prompt in enumerate(prompts):
                expected, reply = plain.poll(number), drafting.poll(number)
                assert reply == expected and expected.drafted_tokens == 0
                accepted, verified = accepted + reply.accepted_tokens, verified + reply.drafted_tokens
                prompt += reply.ids
        assert [drafting.save(number) for number in range(3)] == [plain.save(number) for number in range(3)]
    assert 0 < accepted < verified


def test_drafts_get_only_what_is_left_of_a_budget(talker, device):
    turn = {"allowed_ids": [80], "max_new_tokens": 40}
    with Chat(talker("llama"), device, max_window=8, max_tokens=20) as chat:
        chat.begin(0, [80] * 3, **turn)
        chat.begin(1, [80] * 2, drafts=2, **turn)
        assert [chat.step(budget) for budget in (9, 1, 1, 3, 4, 9, 99)] == [5, 1, 1, 2, 4, 7, 11]
        assert [(len(reply.ids), reply.accepted_tokens) for reply in map(chat.poll, (0, 1))] == [(17, 11), (11, 5)]
        chat.begin(2, range(10, 60), max_new_tokens=0)
        assert [chat.step(99) for _ in range(2)] == [20, 20] and len(chat.poll(0).ids) == 19
        with refused(Status.INVALID_ARGUMENT, "turn.drafts", "max_window", "is 8"):
            chat.begin(3, [80], drafts=8)


def test_cancelling_drops_drafts_that_are_under_way(talker, architecture, device):
    turn = {"allowed_ids": [80], "max_new_tokens": 30}
    with Chat(talker(architecture), device, max_window=4) as chat:
        chat.begin(0, [80] * 20, **turn)
        assert chat.wait(0).ids == [80] and chat.step(8) == 4
        chat.cancel(0)
        saved, cancelled = chat.save(0), chat.poll(0)
        assert (cancelled.end, cancelled.ids, cancelled.accepted_tokens) == ("cancelled", [80], 0)
        chat.load(1, saved)
        chat.begin(0, [80] * 20, **turn)
        assert len(chat.wait(0).ids) == 1 and chat.step(8) == 4
        chat.cancel(0)
        asked, free = [*[80] * 24, 7], {"max_new_tokens": 4, **ENDLESS}
        replies = [chat.ask(0, asked, **free), chat.ask(2, asked, reuse=False, **free)]
        assert replies[0].reused_tokens == 24 and (device != CPU or replies[0].ids == replies[1].ids)


@pytest.mark.parametrize("budget", [64, pytest.param(128, marks=pytest.mark.full), 400])
def test_a_reply_has_the_same_bits_in_any_company(talker, architecture, device, budget):
    """The company is more than one call takes, and shares the starts of the prompts. A slot that has read a reply's
    last token shows the bits of all before it."""
    rng, count = random.Random(budget), 70
    long, short = rng.choices(range(TOKENS), k=150), rng.choices(range(TOKENS), k=5)
    turn = {"max_new_tokens": 4, "temperature": 1, **ENDLESS}

    def outcome(chat, number, prompt):
        ids = chat.poll(number).ids
        assert chat.ask(number, [*prompt, *ids], max_new_tokens=0).reused_tokens == len(prompt) + 3
        return ids, chat.save(number)

    with Chat(talker(architecture), device, max_sequences=count, max_tokens=400, max_window=3) as chat:
        prompts, alone = [long, [*long[:75], *short], short], []
        for prompt in prompts:
            chat.begin(0, prompt, reuse=False, drafts=0, **turn)
            chat.drain(budget)
            alone.append(outcome(chat, 0, prompt))
        if device == CPU:
            # There it does not even matter whether a token was drawn or read.
            chat.ask(0, [*short, *alone[-1][0]], max_new_tokens=0, reuse=False)
            assert chat.save(0) == alone[-1][1]
        chat.ask(0, [1], max_new_tokens=0)
        for number in range(3, count):
            chat.begin(number, rng.choices(FEW, k=37 if number == count - 1 else 1), max_new_tokens=9, **ENDLESS)
        chat.step(budget)
        for number, prompt in enumerate(prompts):
            chat.begin(number, prompt, **turn)
        chat.drain(budget)
        assert chat.poll(1).reused_tokens >= 64
        assert [outcome(chat, number, prompt) for number, prompt in enumerate(prompts)] == alone


def test_python_takes_drafts_for_the_model_or_for_a_call(faithful, talker):
    turn = {"max_new_tokens": 30, "temperature": 0, **ENDLESS}
    with inlay.LanguageModel(faithful, max_context=99) as plain, inlay.LanguageModel(faithful, drafts=9) as model:
        ids, text = list(plain.generate_ids([9], **turn)), "".join(plain.chat([user("Why?")], **turn))
        assert list(model.generate_ids([9], drafts=0, **turn)) == ids
        assert plain.draft_counts == model.draft_counts == (0, 0)
        assert list(model.generate_ids([9], **turn)) == ids and model.draft_counts.accepted > 15
        assert "".join(model.chat([user("Why?")], drafts=2, **turn)) == text
        assert list(plain.generate_ids([80] * 2, 9, allowed_ids=[80], drafts=7)) == [80] * 9
        assert plain.draft_counts == inlay.DraftCounts(verified=7, accepted=7)
        [reply] = plain.generate_batch([plain.detokenize([80]) * 3], max_new_tokens=4, allowed_ids=[80], drafts=3)
        assert reply.drafts == (2, 2) and plain.draft_counts == (9, 9)
        with pytest.raises(ValueError, match=r"drafts is 8.*LanguageModel\(drafts=8\)"):
            plain.generate("a", drafts=8)
        with pytest.raises(ValueError, match="drafts is -1"):
            plain.generate("a", drafts=-1)
    with pytest.raises(ValueError, match="drafts is 16"):
        inlay.LanguageModel(faithful, drafts=16)
    with inlay.LanguageModel(talker("mamba2"), drafts=3) as headless:
        assert list(headless.generate_ids([80] * 2, 5, allowed_ids=[80])) and headless.draft_counts == (3, 3)


def test_the_terminal_chat_counts_drafts(faithful):
    def talk(*more):
        command = [sys.executable, "-m", "inlay", "chat", "--max-new-tokens", "12", faithful, *more]
        return subprocess.run(command, input=b"Why?\n", capture_output=True, env=child_environment(), check=True)

    plain, drafting = talk(), talk("--drafts", "3")
    assert drafting.stdout == plain.stdout and not plain.stderr and drafting.stderr.endswith(b"drafts accepted)\n")


@pytest.mark.full
@pytest.mark.skipif(SIMULATED, reason="too large for the simulator")
def test_smollm_gives_the_same_text_with_drafts_and_in_a_batch(device):
    folder, line = published_or_skip(checkpoints.SMOLLM), "The ferry leaves the south quay every half hour until eight."
    asked = [[user(f"Repeat this {count} times: {line * count}")] for count in (2, 9, 3)]
    turn = {"max_new_tokens": 40, "temperature": 0.7}
    with inlay.LanguageModel(folder, device.engine_device, max_context=512) as model:
        together = model.chat_batch(asked, seed=0, drafts=4, **turn)
        alone = ["".join(model.chat(one, seed=seed, reuse=False, **turn)) for seed, one in enumerate(asked)]
        assert [reply.text for reply in together] == alone and model.draft_counts.accepted > 10


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("portable", [False, True])
def test_every_prefill_of_more_than_64_rows_gives_a_row_the_same_bits(tmp_path, portable):
    """A chat relies on that. The MLP is so wide that these counts of rows take different tiles."""
    folder = checkpoints.save_tiny(tmp_path, "llama", hidden_size=384, intermediate_size=4096, num_hidden_layers=1)
    counts, [ids] = (65, 300, 700) if SIMULATED else (65, 130, 300, 700, 2048, 6000), random_ids([6000], 301)
    with Lab(folder, replace(CUDA, portable=portable), max_tokens=6000, max_context=6000) as lab:
        first = lab.prefill([ids[:65]], outputs=["hidden_states"]).hidden_states
        for count in counts:
            lab.empty_slots()
            rows = lab.prefill([ids[65:count], ids[:65]], outputs=["hidden_states"]).hidden_states
            assert (rows[-65:] == first).all()
