"""The frame loop: replies, budgets, reuse, stop strings, cancelling, saving and a full context."""

import ctypes
import logging
import random
import shutil

import numpy as np
import pytest
import safetensors.torch

from inlay import Status
from inlay._native import lib
from tests.client import CPU
from tests.lm import checkpoints, talkers
from tests.lm.chats import Chat, prompt_of
from tests.lm.talkers import TOKENS, assistant, system, user
from tests.mbert.checkpoints import PASSAGES
from tests.support import refused

LORE = system(PASSAGES[0][:90])
ENDLESS = {"ignore_end_tokens": True}


@pytest.fixture
def assert_greedy(device):
    """Each token is the oracle's best, or so close to it that the device's rounding could have made it that."""

    def assert_greedy(oracle, prompt, reply):
        logits = checkpoints.logits_of(oracle, [*prompt, *reply])[len(prompt) - 1 : -1, :TOKENS]
        slack = (4e-4 if device == CPU else 0.03) * logits.std()
        assert reply and (logits.max(1) - logits[range(len(reply)), reply] <= slack).all()

    return assert_greedy


@pytest.mark.parametrize("template", ["turns", "thinking"])
def test_later_turns_are_right_and_reuse_the_earlier_ones(talker, architecture, template, device, assert_greedy):
    """The second template leaves out of a reply what its generation prompt had put before it."""
    folder, messages, read_before = talker(architecture, template), [LORE], 0
    oracle, tokenizer = checkpoints.oracle(folder), talkers.oracle_tokenizer(folder)
    with Chat(folder, device) as chat:
        for question in ("Why?", "And then?", "Really?"):
            messages.append(user(question))
            chat.begin(1, messages, max_new_tokens=5, **ENDLESS)
            tokens, reply, prompt = sum(chat.drain()), chat.poll(1), talkers.prompt_ids(tokenizer, messages)
            assert_greedy(oracle, prompt, reply.ids)
            assert reply.text == tokenizer.decode(reply.ids, skip_special_tokens=True) and reply.end == "limit"
            assert reply.prompt_tokens == len(prompt) and reply.reused_tokens >= read_before
            assert tokens == len(prompt) - reply.reused_tokens + 4
            read_before = len(talkers.prompt_ids(tokenizer, messages, False))
            messages.append(assistant("So."))
        again = chat.ask(1, messages[:-1], max_new_tokens=5, **ENDLESS)
        assert_greedy(oracle, prompt, again.ids)
        assert again.reused_tokens >= read_before
        assert chat.ask(1, messages[:-1], max_new_tokens=1, reuse=False).reused_tokens == 0


def test_a_prompt_that_extends_the_reply_reads_only_what_is_new(talker, architecture, device, assert_greedy):
    with Chat(talker(architecture), device, load_tokenizer=0) as chat:
        options = {"max_new_tokens": 4, "allowed_ids": range(TOKENS), **ENDLESS}
        prompt = [*range(10, 30), *chat.ask(0, range(10, 30), **options).ids, 7, 8]
        reply = chat.ask(0, prompt, **options)
    assert (reply.reused_tokens, reply.text) == (23, "")
    assert_greedy(checkpoints.oracle(talker(architecture)), prompt, reply.ids)


def test_characters_share_the_work_on_a_prompt(talker, architecture, device, assert_greedy):
    folder = talker(architecture)
    oracle, prompts = checkpoints.oracle(folder), [[LORE, user(f"{number}?")] for number in range(5)]
    with Chat(folder, device, max_sequences=6) as chat:
        for number, prompt in enumerate(prompts[:4]):
            chat.begin(number, prompt, max_new_tokens=3, **ENDLESS)
        tokens, replies = sum(chat.drain(20)), [chat.poll(number) for number in range(4)]
        lore = len(chat.tokenize([LORE], add_generation_prompt=False))
        # On CUDA, a scan pauses for others only between its chunks.
        shared = lore if device == CPU or architecture == "llama" else lore // 32 * 32
        assert replies[0].reused_tokens == 0 and all(reply.reused_tokens >= shared > 0 for reply in replies[1:])
        assert tokens == sum(reply.prompt_tokens - reply.reused_tokens + 2 for reply in replies)

        # For one who comes later, a spare conversation holds the recurrent states.
        spare = chat.ask(5, prompt_of([LORE], add_generation_prompt=False), max_new_tokens=0)
        replies.append(chat.ask(4, prompts[4], max_new_tokens=3, **ENDLESS))
        assert (spare.end, spare.ids) == ("limit", []) and replies[4].reused_tokens >= lore
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_greedy(oracle, chat.tokenize(prompt), reply.ids)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 8))])
def test_any_traffic_keeps_its_budget_and_no_conversation_affects_another(
    talker, architecture, device, seed, assert_greedy
):
    """Prompts branch off each other's, while turns are begun, cancelled, saved and loaded at random."""
    rng, oracle = random.Random(seed), checkpoints.oracle(talker(architecture))
    known, saved, asked, checked, reused = [[9] * 30], [], {}, 0, 0
    with Chat(talker(architecture), device, max_tokens=24, max_context=96) as chat:
        for _ in range(250 if device == CPU else 120):
            number = rng.randrange(4)
            if number in asked and rng.random() < 0.1:
                chat.cancel(number)
            elif number not in asked and rng.random() < 0.2:
                saved.append(chat.save(number))
                chat.load(rng.choice([free for free in range(4) if free not in asked]), rng.choice(saved))
            elif number not in asked:
                start = rng.choice(known[-5:])
                start = start[: min(70, rng.choice([len(start), len(start), rng.randrange(len(start))]))]
                asked[number] = start + rng.choices(range(TOKENS), k=rng.choice([1, 2, 20]) - bool(start))
                known.append(asked[number])
                chat.begin(number, asked[number], max_new_tokens=rng.randrange(5), **ENDLESS)
            budget = rng.choice([0, 1, 2, 7, 30, 30])
            assert chat.step(budget) <= min(budget, 24)
            for number, reply in [(number, chat.poll(number)) for number in asked]:
                if reply.end != "not_yet":
                    known.append(asked.pop(number) + reply.ids)
                    if reply.ids:
                        assert_greedy(oracle, known[-1][: reply.prompt_tokens], reply.ids)
                        checked, reused = checked + 1, reused + bool(reply.reused_tokens)
    assert checked > 15 and reused > 5


def test_a_small_budget_is_shared_fairly(talker, device):
    with Chat(talker("llama"), device) as chat:
        for number in range(3):
            chat.begin(number, [10 + number], max_new_tokens=20, **ENDLESS)
        assert [chat.step(budget) for budget in (9, 9, 2, 2, 2)] == [3, 3, 2, 2, 2]
        assert [len(chat.poll(number).ids) for number in range(3)] == [4, 4, 4]
        chat.begin(3, range(20, 26), max_new_tokens=1)
        assert [chat.step(2) for _ in range(6)] == [2] * 6
        assert [len(chat.poll(number).ids) for number in range(4)] == [6, 6, 6, 1]


def test_each_turn_has_its_own_settings(talker, device):
    turns = [
        {"temperature": 1.5, "seed": 1},
        {"temperature": 1.5, "seed": 2},
        {"temperature": 1.5, "allowed_ids": [40, 41, 410]},
        {"presence_penalty": 1e3, "allowed_ids": range(50, 62)},
        *({"temperature": 1.5, **only_the_best} for only_the_best in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1})),
        {},
    ]
    with Chat(talker("llama"), device, max_sequences=len(turns)) as chat:

        def together():
            for number, turn in enumerate(turns):
                chat.begin(number, "tide", max_new_tokens=12, reuse=False, **turn, **ENDLESS)
            chat.drain()
            return [chat.poll(number).ids for number in range(len(turns))]

        first, second, masked, fresh, *greedy = replies = together()
        assert len({tuple(first), tuple(second), tuple(greedy[0])}) == 3 and greedy[1:] == greedy[:-1]
        assert set(masked) == {40, 41} and sorted(fresh) == list(range(50, 62)) and together() == replies
        with refused(Status.INVALID_ARGUMENT, "allows no token"):
            chat.begin(0, "tide", allowed_ids=[410])


def test_the_checkpoints_sampling_is_the_default(talker, tmp_path, caplog):
    folder = shutil.copytree(talker("llama"), tmp_path / "model")
    advised = {"temperature": 2.0, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "repetition_penalty": 1.3}
    talkers.edit(folder / "generation_config.json", do_sample=True, num_beams=4, typical_p=1.0, **advised)
    with caplog.at_level(logging.WARNING), Chat(folder) as chat, Chat(talker("llama")) as plain:
        ids = chat.ask(0, "tide", max_new_tokens=30).ids
        assert (
            ids == plain.ask(0, "tide", max_new_tokens=30, **advised).ids != plain.ask(0, "tide", max_new_tokens=30).ids
        )
    assert caplog.messages == ["the checkpoint's generation config sets num_beams, which is not applied"]


def test_either_end_token_ends_a_reply(talker, device):
    with Chat(talker("llama"), device) as chat:
        assert chat.poll(0).end == "no_turn"
        for token in (0, 2):
            reply = chat.ask(0, "tide", allowed_ids=[token])
            assert (reply.ids, reply.text, reply.end) == ([token], "", "token")


def test_pieces_are_whole_characters_and_stop_before_a_stop_string(talker, device):
    """The tokens are single bytes of a few characters, in any order."""
    tokenizer, rng, stopped = talkers.oracle_tokenizer(talker("llama")), random.Random(0), 0
    allowed = {*tokenizer.encode("é潮🌊\0"), *tokenizer.encode("a"), *tokenizer.encode(" the")}
    with Chat(talker("llama"), device) as chat:
        for seed in range(60 if device == CPU else 6):
            turn = {"temperature": 50, "seed": seed, "allowed_ids": allowed, "max_new_tokens": 30, "reuse": False}
            whole = tokenizer.decode(chat.ask(0, "tide", **turn).ids)
            cuts = (whole[start : start + rng.randint(1, 4)] for start in rng.choices(range(len(whole) - 4), k=2))
            stops = [cut.replace("\0", "a") + rng.choice(["", "a", "never"]) for cut in cuts][: seed % 3]
            found = [(whole.find(stop) + len(stop), whole.find(stop)) for stop in stops if stop in whole]
            expected = whole[: min(found)[1]] if found else whole

            chat.begin(0, "tide", stop=stops, **turn)
            polls = [chat.wait(0)]
            while polls[-1].end == "not_yet":
                assert expected.startswith(polls[-1].text) and len(polls[-1].ids) == len(polls)
                polls.append(chat.wait(0))
            assert "".join(poll.piece for poll in polls) == polls[-1].text == expected
            assert polls[-1].end == ("stop_string" if found else "limit") and chat.poll(0).piece == ""
            stopped += bool(found)
    assert stopped


def test_cancelling_drops_a_token_that_is_under_way(talker, architecture, device, assert_greedy):
    with Chat(talker(architecture), device) as chat:
        chat.begin(0, range(10, 20), **ENDLESS)
        before = chat.wait(0)
        with refused(Status.INVALID_ARGUMENT, "conversation 0 is still replying", "lm_chat_cancel"):
            chat.begin(0, [1])
        assert lib.lm_chat_step(chat.chat, 8, chat.stream) == 1
        chat.cancel(0)
        after = chat.wait(0)
        assert (after.end, after.ids) == ("cancelled", before.ids) and chat.drain() == []
        reply = chat.ask(0, range(10, 24), max_new_tokens=3, **ENDLESS)
    assert reply.reused_tokens >= 9
    assert_greedy(checkpoints.oracle(talker(architecture)), range(10, 24), reply.ids)


def test_a_full_context_is_named_and_leaves_the_conversation_as_it_was(talker, architecture, device):
    with Chat(talker(architecture), device, max_context=24) as chat:
        reply = chat.ask(0, range(10, 30), **ENDLESS)
        assert (reply.end, len(reply.ids)) == ("context_full", 4)
        before = chat.memory.read()
        for prompt in (range(10, 34), range(10, 99), [user("a long question " * 9)], "a" * (15 << 20)):
            with refused(Status.INVALID_ARGUMENT, "the context is full", "max_context, 24"):
                chat.begin(0, prompt)
        with refused(Status.INVALID_ARGUMENT, "no tokens"):
            chat.begin(0, "")
        with refused(Status.INVALID_ARGUMENT, "token_ids[1] is 413"):
            chat.begin(0, [1, 413])
        assert chat.drain() == [] and np.array_equal(chat.memory.read(), before) and chat.poll(0).ids == reply.ids
        assert chat.ask(0, range(10, 34), max_new_tokens=0).reused_tokens >= 19


def test_a_loaded_conversation_goes_on_with_the_same_bits(talker, architecture, device):
    folder, first = talker(architecture, "thinking"), [LORE, user("Why?")]
    second, turn = [*first, assistant("So."), user("And?")], {"max_new_tokens": 6, "temperature": 1, **ENDLESS}
    with Chat(folder, device) as chat, Chat(folder, device, max_context=200) as later:
        chat.ask(0, first, **turn)
        saved = chat.save(0)
        later.load(2, saved)
        with refused(Status.BAD_FILE, "damaged"):
            later.load(2, saved[:-1] + bytes([saved[-1] ^ 1]))
        with refused(Status.INVALID_ARGUMENT, "capacity is 9 bytes"):
            lib.lm_chat_save(chat.chat, 0, ctypes.create_string_buffer(9), 9, chat.stream)
        assert later.poll(2).end == "no_turn"
        reply = later.ask(2, second, **turn)
        assert reply == chat.ask(0, second, **turn) and later.save(2) == chat.save(0)
        assert reply.reused_tokens >= len(chat.tokenize(first, add_generation_prompt=False))


def test_an_overflow_fails_only_its_own_turn(talker, device, tmp_path, assert_greedy):
    folder = shutil.copytree(talker("llama"), tmp_path / "model")
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    # Only the token 77 has this channel, which the first layer's values magnify beyond any range.
    tensors["model.embed_tokens.weight"][:, 0] = 0
    tensors["model.embed_tokens.weight"][77, 0] = 1
    tensors["model.layers.0.input_layernorm.weight"][0] = 3e38 if device == CPU else 6e4
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    with Chat(folder, device) as chat:
        chat.begin(0, [10, 77, 11], max_new_tokens=3)
        reply = chat.ask(1, [10, 12, 11], max_new_tokens=1)
        with refused(Status.NON_FINITE, "overflowed"):
            chat.poll(0)
        assert_greedy(checkpoints.oracle(folder), [10, 12, 11], reply.ids)
        assert chat.ask(0, [10, 12, 11], max_new_tokens=1).ids == reply.ids
