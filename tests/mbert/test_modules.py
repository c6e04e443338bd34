"""What sentence-transformers does after the encoder, against that library: pooling, modules, prompts and cuts."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, LayerNorm, Normalize

import inlay
from inlay import Status
from inlay import _native as native
from tests.client import BAD_INDEX, Host, least_cosine, open_model, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import AWKWARD_TEXTS, PASSAGES, edit_json, save_sentence, sentence_oracle
from tests.support import refused

TEXTS = PASSAGES[:3] + AWKWARD_TEXTS
# More rows than the products for a few take.
MANY = TEXTS + [text[:length] for text in PASSAGES for length in (5, 9, 14, 20)]
PROMPTS = {"query": "search_query: ", "document": "A much longer prompt, for documents. " * 2}


def assert_encodes_alike(folder, device, texts=TEXTS, **options):
    with inlay.Encoder(folder, device.device, max_tokens=1024) as encoder:
        ours, expected = encoder.encode(texts, **options), sentence_oracle(folder).encode(texts, **options)
        assert encoder.dimension == expected.shape[1]
    assert max(map(relative_error, ours, expected)) <= device.tolerance


CHAINS = {
    "dense": lambda: [Dense(128, 50)],
    "two": lambda: [Dense(128, 200, False, torch.nn.GELU()), Dropout(), Dense(200, 7, True, None)],
    "norms": lambda: [Normalize(), Dense(128, 70, True, torch.nn.ReLU()), LayerNorm(70), Normalize()],
    "residual": lambda: [
        Dense(128, 128, True, torch.nn.SiLU(), use_residual=True),
        Dense(128, 65, True, torch.nn.Sigmoid(), use_residual=True),
    ],
    "renamed": lambda: [
        Dense(128, 50, module_output_name="x"),
        Dense(50, 7, module_input_name="x", module_output_name="sentence_embedding"),
    ],
}


@pytest.mark.parametrize("chain", CHAINS)
def test_chains_of_modules(device, tiny, tmp_path, chain):
    folder = save_sentence(tmp_path, tiny, steps=CHAINS[chain]())
    assert_encodes_alike(folder, device)
    assert_encodes_alike(folder, device, MANY)


@pytest.fixture(scope="module")
def saved_dense(tiny, tmp_path_factory):
    return save_sentence(tmp_path_factory.mktemp("dense"), tiny, steps=[Dense(128, 50), LayerNorm(50)], normalize=True)


@pytest.fixture
def dense(saved_dense, tmp_path):
    return shutil.copytree(saved_dense, tmp_path / "model")


def test_an_old_dense_config_means_tanh_and_a_bias(dense):
    (dense / "2_Dense/config.json").write_text('{"in_features": 128, "out_features": 50}')
    shutil.rmtree(dense / "4_Normalize")
    with Host(dense, max_tokens=512) as host:
        assert relative_error(host.embed(TEXTS), sentence_oracle(dense).encode(TEXTS)) <= host.backend.tolerance


def test_skipped_and_empty_sequences_pass_through_modules(device, saved_dense):
    with Host(saved_dense, device, max_tokens=40) as host:
        results = host.forward([[5, 6], [], [7, -1], [5, 6]])
    assert results.status == BAD_INDEX and np.isnan(results.pooled[2]).all() and not results.pooled[1].any()
    assert (results.pooled[0] == results.pooled[3]).all() and np.linalg.norm(results.pooled[0]) == pytest.approx(1)


def test_an_overflow_in_a_module_is_an_error(device, dense):
    checkpoints.replace_tensor(dense / "3_LayerNorm", "norm.weight", lambda gain: gain * 1e30)
    with Host(dense, device, max_tokens=40) as host, refused(Status.NON_FINITE, "texts[0]"):
        host.embed(["text"])


@pytest.mark.parametrize(
    ("name", "changes", "status", "word"),
    [
        ("2_Dense", {"activation_function": "torch.nn.modules.activation.Mish"}, Status.UNSUPPORTED, "Mish"),
        ("2_Dense", {"activation_function": "mine.Tanh"}, Status.UNSUPPORTED, "mine.Tanh"),
        ("2_Dense", {"module_input_name": "token_embeddings"}, Status.UNSUPPORTED, "module_input_name"),
        ("2_Dense", {"out_features": 10**6}, Status.UNSUPPORTED, "16384"),
        ("2_Dense", {"in_features": 64}, Status.BAD_FILE, "in_features is 64"),
        ("2_Dense", {"use_residual": True}, Status.BAD_FILE, "residual.weight"),
        ("3_LayerNorm", {"dimension": 128}, Status.BAD_FILE, "dimension is 128"),
        ("4_Normalize", {"module_output_name": "elsewhere"}, Status.UNSUPPORTED, "module_output_name"),
    ],
)
def test_a_module_that_cannot_run_is_named(dense, name, changes, status, word):
    edit_json(dense / name / "config.json", **changes)
    with refused(status, name, word):
        open_model(dense)


@pytest.mark.parametrize("include_prompt", [True, False])
def test_all_pooling_modes_at_once_with_prompts(device, tiny, tmp_path, include_prompt):
    modes = list(native.POOLINGS)[::-1]
    folder = save_sentence(tmp_path, tiny, modes, include_prompt=include_prompt, prompts=PROMPTS)
    reference = sentence_oracle(folder)
    with inlay.Encoder(folder, device.device, max_tokens=1024) as encoder:
        for method in ("encode", "encode_query", "encode_document"):
            ours, expected = (getattr(some, method)(TEXTS).reshape(-1, 128) for some in (encoder, reference))
            assert max(map(relative_error, ours, expected)) <= device.tolerance
        with refused(Status.INVALID_ARGUMENT, "args.pooling is Max", "joins"):
            encoder.encode(TEXTS, pooling="max")


def test_old_flags_join_modes_in_their_fixed_order(tiny, tmp_path):
    folder = save_sentence(tmp_path, tiny, ["cls", "mean"], steps=[Dense(256, 20)])
    flags = {"word_embedding_dimension": 128, "pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": True}
    (folder / "1_Pooling/config.json").write_text(json.dumps(flags))
    with Host(folder, max_tokens=512) as host:
        assert relative_error(host.embed(TEXTS), sentence_oracle(folder).encode(TEXTS)) <= host.backend.tolerance


def test_forward_leaves_out_prompt_tokens_only_if_the_checkpoint_does(device, tiny, tmp_path):
    sequences = random_ids([100, 40, 3], checkpoints.VOCABULARY)
    with Host(save_sentence(tmp_path, tiny, include_prompt=False), device, max_tokens=192) as host:
        results = host.forward(sequences, prompt_tokens=40)
        assert host.info.include_prompt == 0 and results.status == 0 and not results.pooled[1:].any()
        assert relative_error(results.pooled[0], results.sequence(0)[40:].mean(0)) < 1e-5
    with Host(tiny, device, max_tokens=192) as host:
        assert host.forward(sequences, prompt_tokens=40).same_bits(host.forward(sequences))


@pytest.mark.parametrize(("prompts", "used"), [({"passage": "p ", "corpus": "c "}, "p "), ({"corpus": "c "}, "c ")])
def test_documents_take_the_first_prompt_that_is_meant_for_them(dense, prompts, used):
    edit_json(dense / "config_sentence_transformers.json", prompts=prompts)
    with inlay.Encoder(dense) as encoder:
        assert (encoder.encode_document(TEXTS) == encoder.encode(TEXTS, prompt=used)).all()
        assert (encoder.encode_query(TEXTS, prompt=used) == encoder.encode(TEXTS, prompt=used)).all()


def test_matryoshka_cuts(device, tiny, tmp_path):
    folder = save_sentence(tmp_path, tiny, normalize=True, truncate_dim=48)
    reference = sentence_oracle(folder)
    with inlay.Encoder(folder, device.device, max_tokens=1024) as encoder:
        assert encoder.dimension == 48
        for dimension, normalize in [(None, None), (None, True), (7, True), (100, None)]:
            expected = reference.encode(TEXTS, truncate_dim=dimension, normalize_embeddings=bool(normalize))
            ours = encoder.encode(TEXTS, dimension=dimension, normalize=normalize)
            assert relative_error(ours, expected) <= device.tolerance
        with pytest.raises(ValueError, match="dimension is 129; it must be from 1 to 128"):
            encoder.encode(TEXTS, dimension=129)


@pytest.mark.full
def test_the_similarities_that_nomic_publishes(device):
    document = "search_document: TSNE is a dimensionality reduction algorithm created by Laurens van Der Maaten"
    texts = [document, "search_query: What is TSNE?", "search_query: Who is Laurens van der Maaten?"]
    with inlay.Encoder(checkpoints.published_or_skip("nomic-ai/modernbert-embed-base"), device.device) as encoder:
        for dimension, published in [(None, [0.7214, 0.3260]), (256, [0.7759, 0.3419])]:
            vectors = encoder.encode(texts, dimension=dimension, normalize=True)
            assert vectors[1:] @ vectors[0] == pytest.approx(published, abs=5e-4)


LANGUAGES = [
    "Warum gibt es Ebbe und Flut?",
    "潮の満ち引きはなぜ起こるのですか。" * 40,
    "Почему бывают приливы? " * 300,
    "ज्वार क्यों आते हैं?",
]


@pytest.mark.full
def test_a_published_multilingual_checkpoint(device):
    folder, texts = (
        checkpoints.published_or_skip("ibm-granite/granite-embedding-97m-multilingual-r2"),
        LANGUAGES + TEXTS,
    )
    with inlay.Encoder(folder, device.device) as encoder:
        assert least_cosine(encoder.encode(texts), sentence_oracle(folder).encode(texts)) >= 0.9999


def test_a_vocabulary_like_gemmas_is_framed_by_its_own_file(device, tmp_path):
    """As in mmBERT: byte fallback, no splitting into words, and a config.json that names other special tokens."""
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<bos>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=500, special_tokens=special, show_progress=False)
    tokenizer.train_from_iterator(PASSAGES, trainer)
    framing = [("<bos>", 2), ("<eos>", 1)]
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<bos> $A <eos>", special_tokens=framing)
    folder = checkpoints.save_small(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(folder)
    assert_encodes_alike(folder, device, LANGUAGES + TEXTS)
