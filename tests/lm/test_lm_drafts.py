"""lm_draft: the lookup against its rule, and the multi-token head against its equations in float64."""

import contextlib
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests.client import BAD_INDEX, CPU, CUDA, Buffer, random_ids, relative_error
from tests.cuda import driver
from tests.lm import checkpoints, gguf_files
from tests.lm.draft_calls import draft
from tests.lm.labs import Lab, open_model
from tests.lm.multi_token import Head, add_head
from tests.lm.slot_calls import SAMPLING, copy, load, put_tokens, reset, sample, samplings, save, tokens_of
from tests.lm.verify_calls import Verifier
from tests.support import refused

WITH_HEAD = {"multi_token_head": 1, "max_window": 4}
# Of the relative L2 error of a draft's logits, which holds that of the model's hidden states.
TOLERANCES = {"f32": 1e-5, "f16": 0.009, "bf16": 0.1, "int8": 0.2}


@pytest.fixture(scope="module")
def assert_drafts(headed):
    head = Head(headed)

    def assert_drafts(lab, slots, tokens, count=3):
        drafts, logits, status = draft(lab, tokens, count, slots, with_logits=True)
        assert status == 0 and drafts == logits.argmax(2).tolist()
        for slot, token, own, rows in zip(slots, tokens, drafts, logits, strict=True):
            held = tokens_of(lab, slot)
            expected = head.logits(held, head.hidden_states(held), [token, *own[:-1]])
            assert max(map(relative_error, rows, expected)) < TOLERANCES[lab.backend.precision]

    return assert_drafts


def looked_up(text, count, context):
    ends = [
        (size, end) for size in range(2, 33) for end in range(size, len(text)) if text[end - size : end] == text[-size:]
    ]
    if not ends:
        return [-1] * count
    copied, (_, end) = list(text), max(ends)
    for position in range(end, end + count):
        copied.append(copied[position])
    return [token if len(text) + index < context else -1 for index, token in enumerate(copied[len(text) :])]


def test_the_lookup_copies_what_followed_the_longest_and_latest_match(tiny_lm, device):
    rng, found = random.Random(0), 0
    with Lab(tiny_lm("llama"), device, max_window=16, max_context=1100) as lab:
        for _ in range(25 if device == CPU else 8):
            texts, count = [], rng.choice([1, 3, 15])
            for slot in range(4):
                length, kinds = rng.choice([1, 2, 3, 9, 90, 1097, 1100, 1101]), rng.choice([1, 2, 5, 300])
                text = rng.choices(range(kinds), k=length)
                if length > 80 and rng.random() < 0.3:
                    # The longer match is the earlier one, but both are too long for that to count.
                    text[:40], text[41:76] = text[-40:], text[-35:]
                put_tokens(lab, 3 - slot, text[:-1])
                texts.append(text)
            drafts, _, status = draft(lab, [text[-1] for text in texts], count, [3, 2, 1, 0])
            assert status == 0 and drafts == [looked_up(text, count, 1100) for text in texts]
            found += sum(row[0] >= 0 for row in drafts)
    assert found > 5


def test_the_heads_logits_after_any_mix_of_calls(headed, backend, assert_drafts):
    first, second = random_ids([80, 12], 301)
    with Lab(headed, backend, **WITH_HEAD) as lab:
        lab.prefill([first[:1], [], second[:4]], [2, 1, 0])
        assert_drafts(lab, [2, 0], [first[1], second[4]])
        lab.prefill([second[4:5], first[1:70], [301]], [0, 2, 1])
        lab.decode([first[70], second[5], 7], [2, 0, 1])
        assert_drafts(lab, [0, 1, 2], [3, 4, 5])
        lab.prefill([first[71:]], [2])
        lab.decode([8], [1])
        assert_drafts(lab, [2, 1], [9, 9], 2)


def test_the_heads_logits_after_verifies_that_accept_some_drafts(headed, backend, assert_drafts):
    """Slots 2 and 3 decode the same tokens, and end with the same bytes."""
    with Lab(headed, backend, **WITH_HEAD) as lab:
        lab.prefill(random_ids([9], 301), [0])
        copy(lab, [0, 1], [2, 3])
        tokens, verifier = [5, 6], Verifier(lab)
        for wrong in ([1, 2], [3, 0]):
            coming = [[token] for token in tokens]
            for row, count in enumerate(wrong):
                for _ in range(count + 1):
                    logits = lab.decode(coming[row][-1:], [2 + row], outputs=["logits"]).logits
                    coming[row] += sample(lab, logits, [{}], [2 + row])[0]
            drafts = [[*row[1:-1], (row[-1] + 1) % 301, 1, 1][:3] for row in coming]
            verified = verifier.run(tokens, drafts, [0, 1])
            assert verified.emitted == [row[1:] for row in coming]
            tokens = verified.token_ids
            assert_drafts(lab, [0, 1], tokens)
        assert [save(lab, slot) for slot in (0, 1)] == [save(lab, slot) for slot in (2, 3)]


def test_the_head_goes_with_its_slot_and_changes_nothing_else(headed, device, assert_drafts, tmp_path):
    [ids] = random_ids([20], 301)
    with Lab(headed, device, **WITH_HEAD) as lab, Lab(headed, device) as plain:
        assert plain.weights.size < lab.weights.size and plain.slot_size < lab.slot_size
        assert (lab.feed(ids, [17]) == plain.feed(ids, [17])).all()
        saved, (_, logits, _) = save(lab, 0), draft(lab, [4], 3, with_logits=True)
        assert save(lab, 0) == saved and copy(lab, [0], [1]) == 0
        load(lab, 2, saved)
        assert (draft(lab, [4, 4], 3, [1, 2], with_logits=True)[1] == logits).all()
        reset(lab, [0, 1])
        load(lab, 2, save(lab, 1))
        lab.prefill([ids[5:8], ids[:1]], [0, 2])
        load(lab, 1, save(lab, 2))
        assert_drafts(lab, [0, 1], [4, 4])

        load(plain, 1, saved)
        assert save(plain, 1) == save(plain, 0)
        with refused(Status.BAD_FILE, "without this model's multi-token head"):
            load(lab, 3, save(plain, 0))
    if device == CPU:
        other = add_head(shutil.copytree(headed, tmp_path / "other"), seed=2)
        with Lab(other, **WITH_HEAD) as lab, refused(Status.BAD_FILE, "multi-token head"):
            load(lab, 0, saved)


def test_the_head_of_a_gguf_file(headed, device, assert_drafts, tmp_path):
    with Lab(gguf_files.convert(headed, tmp_path / "model.gguf"), device, **WITH_HEAD) as lab:
        lab.prefill(random_ids([20], 301))
        assert_drafts(lab, [0], [4])


def test_the_head_in_8_bits_stays_near_its_weights(headed, device, assert_drafts):
    with Lab(headed, replace(device, precision="int8"), max_tokens=70, max_sequences=1, **WITH_HEAD) as lab:
        lab.prefill(random_ids([70], 301))
        lab.decode([3])
        assert_drafts(lab, [0], [4])


@pytest.mark.parametrize("from_head", [0, 1])
def test_a_sequence_without_room_or_with_a_fault_gets_no_drafts(headed, device, from_head):
    with Lab(headed, device, slots=8, max_context=12, **WITH_HEAD) as lab:
        lab.prefill([[1] * length for length in (4, 9, 11, 12, 0, 4, 4)])
        lab.set_length(6, 13)

        def counts(tokens, slots):
            drafts, logits, status = draft(lab, tokens, 3, slots, with_logits=from_head, from_head=from_head)
            assert not from_head or (np.isnan(logits).all(2) == (np.array(drafts) == -1)).all()
            return [[*row, -1].index(-1) for row in drafts], status

        assert counts([1, 1, 1, 1, 1, -1, 1], [0, 1, 2, 3, 4, 5, -1]) == ([3, 2, 0, 0, 0, 0, 0], 0)
        for token, slot in [(301, 5), (-2, 5), (1, 6), (1, 8), (1, -2)]:
            assert counts([token, 1], [slot, 0]) == ([0, 3], BAD_INDEX)
        assert counts([1, 1, 1], [5, 0, 5]) == ([0, 3, 0], BAD_INDEX)


def test_what_is_missing_is_named(tiny_lm, headed, tmp_path):
    for name in ("qwen", "llama"):
        with refused(Status.UNSUPPORTED, "multi_token_head", "no multi-token head"):
            open_model(tiny_lm(name), multi_token_head=1)
    with Lab(tiny_lm("qwen"), multi_token_head=-1, max_window=4) as lab, Lab(headed, multi_token_head=-1) as narrow:
        assert (lab.info.has_multi_token_head, narrow.info.has_multi_token_head) == (0, 1)
        for fields, words in [({"from_head": 1}, "from_head"), ({"with_logits": True}, "only the multi-token head")]:
            with refused(Status.INVALID_ARGUMENT, words):
                draft(lab, [1], 3, **fields)
        for engine, tokens, count, words in [(lab, 1, 4, "window"), (lab, 17, 3, "is 68"), (narrow, 1, 1, "is 1")]:
            with refused(Status.INVALID_ARGUMENT, words):
                draft(engine, [1] * tokens, count)
    folder, tensors = shutil.copytree(headed, tmp_path / "model"), load_file(headed / "model.safetensors")
    tensors["mtp.layers.1.norm.weight"] = tensors["mtp.norm.weight"].clone()
    for status, name in [(Status.UNSUPPORTED, "mtp.layers.1.norm"), (Status.BAD_FILE, "mtp.fc")]:
        save_file(
            {key: it for key, it in tensors.items() if key != f"{name}.weight" or "layers" in key},
            folder / "model.safetensors",
        )
        lib.lm_model_destroy(open_model(folder))
        with refused(status, name):
            open_model(folder, multi_token_head=1)


@pytest.mark.gpu
@pytest.mark.parametrize("from_head", [0, 1])
def test_one_graph_drafts_verifies_and_feeds_itself(tmp_path, from_head):
    folder = add_head(
        checkpoints.save_tiny(tmp_path, "qwen", tie_word_embeddings=False, vocab_size=8), is_faithful=True
    )
    prompts, tokens, replays = random_ids([9, 3], 8), [5, 6], 12
    with Lab(folder, CUDA, **WITH_HEAD) as lab, driver.entered(lab.device.context):
        lab.prefill(prompts * 2)
        arrays = {"slot_ids": [0, 1], "token_ids": tokens, "drafts": [0] * 6, "status": [0]}
        buffers = {name: Buffer(lab.device, len(values), np.int32, values) for name, values in arrays.items()}
        shared = {"slots": lab.pool.address, "slot_count": lab.slots, "sequences": 2, "window": 4}
        shared |= {name: buffer.address for name, buffer in buffers.items()}
        own = {name: Buffer(lab.device, size, np.int32).address for name, size in {"emitted": 8, "counts": 2}.items()}
        own["sampling"] = Buffer(lab.device, 2, SAMPLING, samplings([{}, {}])).address
        drafting = native.make(native.lm_draft_args, **shared, from_head=from_head)
        verifying, stream = native.make(native.lm_verify_args, **shared, **own), lab.device.create_stream()

        def step():
            lib.lm_draft(lab.engine, drafting, stream)
            lib.lm_verify(lab.engine, verifying, stream)

        with contextlib.closing(driver.Graph(stream, step)) as graph:
            for _ in range(replays):
                graph.replay()
            lib.inlay_stream_wait(lab.device.handle, stream)
        gained = [len(tokens_of(lab, row)) - len(prompt) for row, prompt in enumerate(prompts)]
        assert buffers["status"].read() == 0 and sum(gained) > 2 * replays
        for row, token in enumerate(tokens):
            drawn = [token]
            for _ in range(gained[row]):
                drawn, _ = sample(lab, lab.decode(drawn, [2 + row], outputs=["logits"]).logits, [{}], [2 + row])
            assert save(lab, row) == save(lab, 2 + row) and drawn == [buffers["token_ids"].read()[row]]
