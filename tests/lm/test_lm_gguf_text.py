"""A GGUF file's tokenizer, template and settings against those of the folder that it was made of."""

import functools
import random

import pytest
import transformers

import inlay
from inlay import Status
from tests.client import CPU
from tests.lm import gguf_files, talkers
from tests.lm.chats import Words
from tests.lm.talkers import SPECIAL, VISIBLE, assistant, system, user
from tests.lm.test_lm_examples import talk
from tests.mbert.checkpoints import AWKWARD_TEXTS, PASSAGES
from tests.support import refused

PARTS = [*"  \n\t\r'.,?1", "  ", "'s", "'LL", "the", " tide", "The", "1999", "Größe", "東京", "🙂", "½", "\xa0", "किता"]


def random_texts(count, parts):
    rng = random.Random(0)
    return ["".join(rng.choices(parts, k=rng.randrange(1, 12))) for _ in range(count)]


@pytest.fixture(scope="module")
def contents(talker):
    """Its tokenizer is GPT-2's after NFC, as OLMo's is."""
    return gguf_files.contents_of(talker("llama", "thinking"), "Q8_0", pre="olmo")


@pytest.fixture
def write(contents, tmp_path):
    return lambda keys: gguf_files.Contents(contents.keys | keys, contents.tensors).write(tmp_path / "a.gguf")


@pytest.mark.parametrize("tokenizer", [talkers.byte_level_tokenizer, talkers.sentence_piece_tokenizer])
def test_ids_and_texts_are_the_folders(tmp_path, tokenizer):
    folder = talkers.save(tmp_path / "folder", template="thinking", tokenizer=tokenizer())
    with Words(folder) as theirs, Words(gguf_files.convert(folder, tmp_path / "a.gguf", pre="olmo")) as ours:
        assert (ours.info.tokenizer_size, ours.end_tokens()) == (theirs.info.tokenizer_size, [0, 2])
        for text in [*AWKWARD_TEXTS, *PASSAGES[:3], *random_texts(40, PARTS + SPECIAL + VISIBLE)]:
            for prompt in (text, [system(text), user("Why?"), assistant(text), user(text)]):
                ids = ours.tokenize(prompt)
                assert ids == theirs.tokenize(prompt)
                assert all(ours.detokenize(ids, keep) == theirs.detokenize(ids, keep) for keep in (False, True))


@pytest.mark.parametrize("pre", ["qwen35", "llama-bpe", "smollm"])
def test_a_players_text_stays_text(contents, write, pre):
    controls = {contents.keys["tokenizer.ggml.tokens"].index(text) for text in SPECIAL + VISIBLE}
    with Words(write({"tokenizer.ggml.pre": pre})) as words:
        honest = [id for id in words.tokenize([user("Hello")]) if id in controls]
        for text in SPECIAL + VISIBLE + random_texts(30, [*SPECIAL, *VISIBLE, "<|", "|>", "im_end", "a"]):
            assert [id for id in words.tokenize([user(text)]) if id in controls] == honest
            assert not controls & set(words.tokenize(text))


@pytest.mark.parametrize(
    ("key", "value", "status", "words"),
    [
        ("pre", "tekken", Status.UNSUPPORTED, 'pre is "tekken"'),
        ("pre", None, Status.BAD_FILE, "no key tokenizer.ggml.pre"),
        ("model", "t5", Status.UNSUPPORTED, 'model is "t5"'),
        ("tokens", ["a"] * talkers.VOCABULARY, Status.BAD_FILE, "free of repeats"),
        ("token_type", [1, 1], Status.BAD_FILE, "a list of 413 numbers"),
        ("merges", ["ab"], Status.BAD_FILE, "pairs"),
        ("merges", ["no such"], Status.BAD_FILE, "is malformed"),
    ],
)
def test_a_tokenizer_that_is_refused_leaves_the_ids(write, key, value, status, words):
    path = write({f"tokenizer.ggml.{key}": value})
    with refused(status, "a.gguf", words):
        inlay.LanguageModel(path)
    with inlay.LanguageModel(path, load_tokenizer=False, max_context=8) as model:
        assert model.end_tokens == [2] and not model.has_chat_template


def test_end_tokens_and_sampling_come_from_the_keys(write):
    with Words(write({})) as words:
        assert words.sampling().temperature == 0
    settings = {"temp": 0.5, "top_k": 9, "top_p": 0.75, "min_p": 0.125, "penalty_repeat": 1.25}
    keys = {f"general.sampling.{name}": value for name, value in settings.items()}
    with Words(write(keys | {"tokenizer.ggml.eot_token_id": 5})) as words:
        fields = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"]
        assert list(map(functools.partial(getattr, words.sampling()), fields)) == list(settings.values())
        assert words.end_tokens() == [0, 2, 5]


def test_a_template_for_tools_and_one_with_a_byte_order_mark(write):
    keys = {"tokenizer.chat_template": "\ufeff{{ bos_token }}a\r\nb", "tokenizer.chat_template.tool_use": "tools"}
    with Words(write(keys)) as words:
        assert words.detokenize(words.tokenize([user("")])) == "<|endoftext|>a\nb"
        assert words.detokenize(words.tokenize([user("")], variables={"tools": []})) == "tools"


def test_python_says_what_transformers_does(write, talker):
    path, folder, messages = write({}), talker("llama", "thinking"), [user("Why?")]
    oracle = gguf_files.oracle(path, transformers.AutoConfig.from_pretrained(folder))
    tokenizer = talkers.oracle_tokenizer(folder)
    expected = talkers.greedy(oracle, talkers.prompt_ids(tokenizer, messages), 8)
    with inlay.LanguageModel(path, precision="f32", max_context=128) as model:
        assert "".join(model.chat(messages, 8)) == tokenizer.decode(expected, skip_special_tokens=True)


def test_the_c_chat_says_what_python_does(write, tmp_path):
    """The third token that the model draws is made an end token."""
    with inlay.LanguageModel(write({}), max_context=128) as model:
        [reply] = model.chat_batch([[user("Why?")]], max_new_tokens=3)
    path = write({"tokenizer.ggml.eot_token_id": reply.ids[-1]})
    with inlay.LanguageModel(path, max_context=128) as model:
        said = "".join(model.chat([user("Why?")]))
    assert said and talk("chat", tmp_path, CPU, path, typed="Why?\n") == f"> {said}\n> "
