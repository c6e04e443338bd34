"""Against llama.cpp: its reading of the tests' files, its quantiser, its splitter, its tokenizer and its logits."""

import dataclasses
import functools
import unicodedata

import pytest
import tokenizers
import transformers

import inlay
from tests.client import CPU, relative_error
from tests.lm import checkpoints, gguf_files, llama_cpp, talkers
from tests.lm.chats import Words
from tests.lm.checkpoints import logits_of
from tests.lm.labs import Lab
from tests.lm.talkers import user
from tests.lm.test_lm_accuracy import LLAMA3, assert_close
from tests.lm.test_lm_gguf_text import PARTS, random_texts
from tests.mbert.checkpoints import AWKWARD_TEXTS, PASSAGES, published_or_skip

pytestmark = pytest.mark.full

# llama.cpp leaves out NFC.
TEXT = unicodedata.normalize("NFC", "".join([*AWKWARD_TEXTS, *PASSAGES, *random_texts(400, PARTS)]))
STORY = " ".join(PASSAGES)[:700]
EXACT = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
# From 32 rows on, this build leaves its own products, which round their inputs as ours do, for BLAS in f32.
ROUNDING = ["-ub", 16]
# It wants Qwen's keys and values of one size, and reads no Mamba-2 this small.
SHAPES = {
    "llama": gguf_files.WIDE["llama"] | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}},
    "qwen": gguf_files.WIDE["qwen"] | {"linear_key_head_dim": 128},
    "granite": gguf_files.WIDE["granite"],
}


def logits(path, ids, backend=CPU):
    with Lab(path, backend, slots=1) as lab:
        return lab.feed(ids, [len(ids) - 8])


@pytest.mark.parametrize("name", SHAPES)
def test_it_reads_our_files_as_we_do(tmp_path, name):
    """This holds the tests' converter to llama.cpp's layout."""
    path = gguf_files.convert(talkers.save(tmp_path / "folder", name, **SHAPES[name]), tmp_path / "a.gguf")
    ids, theirs = llama_cpp.results(path, STORY[:200], tmp_path, *EXACT)
    assert relative_error(logits(path, ids), theirs) < 1e-5


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q5_0", "Q4_K_M", "Q5_K_M", "Q6_K"])
@pytest.mark.parametrize("name", SHAPES)
def test_what_it_quantises_and_splits(tmp_path, name, kind):
    folder, ids = talkers.save(tmp_path / "folder", name, **SHAPES[name]), list(range(30, 90))
    path = llama_cpp.quantise(gguf_files.convert(folder, tmp_path / "plain.gguf"), tmp_path / "a.gguf", kind)
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 10, path, tmp_path / "part")
    expected = logits_of(gguf_files.oracle(path, transformers.AutoConfig.from_pretrained(folder)), ids)
    assert_close(logits(min(tmp_path.glob("part-*")), ids), expected, name, CPU)


@functools.cache
def tokenizer_without_word_limits():
    """Its tokens run across the edges of words, so that each rule for those gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": talkers.SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    tokenizer.train_from_iterator(random_texts(5000, PARTS), tokenizers.trainers.BpeTrainer(vocab_size=2000, **options))
    return tokenizer


@pytest.mark.parametrize(
    "pre", ["qwen35", "qwen2", "dbrx", "llama-bpe", "smollm", "starcoder", "refact", "gpt-2", "olmo", "mpt", None]
)
def test_every_rule_gives_its_ids(tmp_path, pre):
    tokenizer = tokenizer_without_word_limits() if pre else talkers.sentence_piece_tokenizer()
    contents = gguf_files.contents_of(talkers.save(tmp_path, tokenizer=tokenizer, vocab_size=2000), pre=pre)
    contents.keys["tokenizer.ggml.add_bos_token"] = False
    with Words(contents.write(tmp_path / "a.gguf")) as words:
        assert words.tokenize(TEXT) == llama_cpp.tokenize(tmp_path / "a.gguf", TEXT)


@pytest.fixture(scope="module")
def smollm(tmp_path_factory):
    """Gives the file of a kind."""
    folder = tmp_path_factory.mktemp("smollm")
    plain = gguf_files.convert(published_or_skip(checkpoints.SMOLLM), folder / "F16.gguf", "F16", pre="smollm")
    return functools.cache(lambda kind: plain if kind == "F16" else llama_cpp.quantise(plain, folder / kind, kind))


def test_smollms_ids_are_its_own_and_the_folders(smollm):
    path, messages = smollm("Q4_K_M"), [user("What is the capital of France?")]
    with Words(path) as ours, Words(published_or_skip(checkpoints.SMOLLM)) as folder:
        assert ours.tokenize(TEXT) == folder.tokenize(TEXT) == llama_cpp.tokenize(path, TEXT)
        prompt = ours.tokenize(messages)
        assert prompt == folder.tokenize(messages) == llama_cpp.tokenize(path, ours.detokenize(prompt))
    with inlay.LanguageModel(path, max_context=128) as model:
        assert "Paris" in "".join(model.chat(messages, 20))


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q4_K_M"])
def test_smollms_logits_are_exact_in_f32_and_by_default_as_close_as_its_own(smollm, tmp_path, kind):
    path, config = smollm(kind), transformers.AutoConfig.from_pretrained(published_or_skip(checkpoints.SMOLLM))
    ids, theirs = llama_cpp.results(path, STORY, tmp_path, *ROUNDING)
    expected = logits_of(gguf_files.oracle(path, config), ids)
    exact, default = (logits(path, ids, dataclasses.replace(CPU, precision=precision)) for precision in ("f32", None))
    errors = [relative_error(each, expected) for each in (exact, default, theirs)]
    print(f"{kind}: relative errors in f32, by default and of llama.cpp: {errors}")
    assert errors[0] < 2e-5 and errors[1] <= errors[2]
