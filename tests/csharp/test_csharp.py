"""The C# package on .NET and on Mono, against the Python package and the oracles."""

import numpy as np
import pytest
import torch
from transformers import ModernBertForSequenceClassification

import inlay
from tests.abi.header import STRUCTS
from tests.client import relative_error
from tests.csharp.hosts import Host, build_hosts, decoded, floats
from tests.lm import talkers
from tests.mamba3.labs import SHAPES, model_reference
from tests.mbert.checkpoints import AWKWARD_TEXTS, PASSAGES, save_small
from tests.support import build_c, run

pytestmark = [pytest.mark.full, pytest.mark.xdist_group("csharp")]

TEXTS = [*PASSAGES[:3], *AWKWARD_TEXTS, "before\0after"]
QUESTIONS = ["Why is the sea salty?", 'A "quote", a \\, a \0, <|im_end|> and 東京 🙂\r\n', ""]
# As in AgentScenes.cs.
AGENTS, FRAMES = 5, 4


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    return build_hosts(tmp_path_factory.mktemp("csharp"))


@pytest.fixture(params=["dotnet", "mono"])
def host(request, commands):
    return Host(commands[request.param])


@pytest.fixture(scope="module")
def chatty(tmp_path_factory):
    return talkers.save(tmp_path_factory.mktemp("llama"))


def test_the_declarations_match_c(host, tmp_path):
    conditions = host.play("declarations", "")
    expected = {f"sizeof({struct})" for struct in STRUCTS}
    expected |= {f"offsetof({struct}, {field})" for struct, fields in STRUCTS.items() for field in fields}
    assert {condition.split(" == ")[0] for condition in conditions} == expected
    source = tmp_path / "layout.c"
    source.write_text(f"#include <inlay.h>\nint main(void) {{ return !({' && '.join(conditions)}); }}\n")
    assert run(build_c(source, tmp_path, link=False)) == ""


def test_embedding(host, device, tiny):
    vectors, first, shortened, cut = host.play("embed", tiny, TEXTS, device.engine_device)
    with inlay.Encoder(tiny, device.engine_device) as encoder:
        assert np.array_equal(floats(vectors), encoder.encode(TEXTS).ravel())
        assert np.array_equal(floats(first), encoder.encode(TEXTS[0]))
        expected = encoder.encode(TEXTS, prompt="Größe: ", max_length=16, normalize=True, dimension=8)
        assert np.array_equal(floats(shortened), expected.ravel())
    lengths = map(len, talkers.oracle_tokenizer(tiny)([f"Größe: {text}" for text in TEXTS]).input_ids)
    assert 0 < int(cut) == sum(length > 16 for length in lengths) < len(TEXTS)


def test_ranking(host, device, tmp_path):
    folder = save_small(tmp_path, kind=ModernBertForSequenceClassification, num_labels=1, classifier_pooling="mean")
    order, scores = host.play("rank", folder, TEXTS, device.engine_device)
    with inlay.Reranker(folder, device.engine_device) as reranker:
        assert list(zip(floats(order), floats(scores), strict=True)) == reranker.rank(TEXTS[0], TEXTS[1:])


@pytest.mark.parametrize("scene", ["bad-texts", "streams", "progress", "parallel-for", "drop-embedder"])
def test_an_embedders_errors_callbacks_and_end(host, tiny, scene):
    assert host.play(scene, tiny, TEXTS) == []


def test_chatting(host, device, chatty):
    *replies, sampled = map(decoded, host.play("chat", chatty, QUESTIONS, device.engine_device))
    limits = {"max_new_tokens": 24, "ignore_end_tokens": True}
    sampling = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": 2**64 - 8}
    with inlay.LanguageModel(chatty, device.engine_device, max_context=512, max_conversations=3) as model:
        asked = ([talkers.system("Be brief."), talkers.user(question)] for question in QUESTIONS)
        assert replies == ["".join(model.chat(messages, temperature=0, **limits)) for messages in asked]
        pieces = model.generate(QUESTIONS[0], repetition_penalty=1.2, presence_penalty=0.5, **sampling, **limits)
        assert sampled == "".join(pieces)
    assert len(set(replies)) == len(QUESTIONS)


@pytest.mark.parametrize("scene", ["end-chat", "drop-chat"])
def test_a_reply_or_its_model_ends_early(host, chatty, scene):
    assert host.play(scene, chatty, QUESTIONS) == []


def assert_steps_follow(lines, lab, shape, weights, inputs):
    """`inputs` are [frames, agents, ...]. Returns the reference's outputs in that order."""
    expected = model_reference(shape, weights, inputs.transpose(0, 1))[0].transpose(0, 1).numpy()
    assert relative_error(np.stack(list(map(floats, lines))).reshape(expected.shape), expected) <= lab.tolerance
    return expected


def test_stepping_agents(host, lab):
    shape = SHAPES["agent"]
    path, weights = lab.file(shape)
    *frames, chosen = host.play("agents", path, device=lab.backend.engine_device)
    senses = torch.arange(FRAMES * AGENTS * shape.input_size).double().sin().float().view(FRAMES, AGENTS, -1)
    expected = assert_steps_follow(frames, lab, shape, weights, senses)
    assert relative_error(floats(chosen), np.concatenate([expected[0, 3], expected[1, 4]])) <= lab.tolerance


def test_stepping_agents_on_tokens(host, lab):
    path, weights = lab.file(SHAPES["language"])
    frames = host.play("token-agents", path, device=lab.backend.engine_device)
    assert_steps_follow(frames, lab, SHAPES["language"], weights, torch.arange(FRAMES * AGENTS).view(FRAMES, AGENTS))


def test_dropping_agents_that_another_thread_steps(host, lab):
    assert host.play("drop-agents", lab.file(SHAPES["agent"])[0], device=lab.backend.engine_device) == []
