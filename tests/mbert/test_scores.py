"""Reranking and classification, against sentence-transformers' CrossEncoder and transformers."""

import ctypes
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm
from transformers import ModernBertForSequenceClassification as SequenceClassifier
from transformers import ModernBertForTokenClassification as TokenClassifier

import inlay
from inlay import Status
from inlay._native import inlay_progress_callback, lib
from tests.client import BAD_INDEX, Host, open_model, random_ids, relative_error, text_args
from tests.mbert import checkpoints
from tests.mbert.checkpoints import AWKWARD_TEXTS, ORACLE_DEVICE, PASSAGES, VOCABULARY, edit_json, save_small
from tests.support import ROOT, build_c, refused, run

TEXTS = PASSAGES[:4] + AWKWARD_TEXTS
PAIRS = [(query, text) for query in ("Why are there tides?", "", PASSAGES[5]) for text in TEXTS]
LABELS = {0: "O", 1: "B-Größe", 2: "I-Größe"}


def cross_encoder(folder, **options):
    return CrossEncoder(str(folder), device=ORACLE_DEVICE, **options)


def assert_predicts_alike(folder, device, **options):
    with inlay.Reranker(folder, device.device, max_tokens=1024) as reranker:
        ours, raw = reranker.predict(PAIRS, **options), reranker.predict(PAIRS, raw=True, **options)
    reference = cross_encoder(folder)
    assert relative_error(ours, reference.predict(PAIRS, **options)) <= device.tolerance
    assert (
        relative_error(raw, reference.predict(PAIRS, activation_fn=torch.nn.Identity(), **options)) <= device.tolerance
    )


@pytest.fixture(scope="module")
def saved_reranker(tmp_path_factory):
    """The layout of gte-reranker."""
    return save_small(tmp_path_factory.mktemp("gte"), kind=SequenceClassifier, num_labels=1, classifier_pooling="mean")


@pytest.fixture
def reranker(saved_reranker, tmp_path):
    return shutil.copytree(saved_reranker, tmp_path / "model")


@pytest.fixture(scope="module")
def ettin(tiny, tmp_path_factory):
    steps = [
        Dense(128, 128, False, torch.nn.GELU()),
        LayerNorm(128),
        Dense(128, 1, True, None, module_output_name="scores"),
    ]
    options = {"kind": "CrossEncoder", "activation_fn": torch.nn.Identity(), "max_seq_length": 70}
    return checkpoints.save_sentence(tmp_path_factory.mktemp("ettin"), tiny, "cls", steps=steps, **options)


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("tagger"), kind=TokenClassifier, id2label=LABELS, classifier_bias=True)


def test_a_reranker_with_the_head_of_transformers(device, saved_reranker):
    assert_predicts_alike(saved_reranker, device)


def test_a_reranker_made_of_modules(device, ettin):
    assert_predicts_alike(ettin, device)
    assert_predicts_alike(ettin, device, prompt="Question: ")


def test_a_reranker_that_cross_encoder_saved(device, saved_reranker, tmp_path):
    options = {"activation_fn": torch.nn.Tanh(), "prompts": {"ask": "Q: "}, "default_prompt_name": "ask"}
    cross_encoder(saved_reranker, max_length=41, **options).save(str(tmp_path), create_model_card=False)
    assert_predicts_alike(tmp_path, device)


@pytest.mark.parametrize(
    "changes",
    [
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.activation.Tanh"}},
        {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"},
    ],
    ids=["new", "old"],
)
def test_the_score_activation_of_config_json(device, reranker, changes):
    edit_json(reranker / "config.json", **changes)
    assert_predicts_alike(reranker, device)


def test_sequence_classification(device, tmp_path):
    config = {"id2label": LABELS, "classifier_activation": "silu", "classifier_bias": True, "norm_bias": True}
    folder = save_small(tmp_path, kind=SequenceClassifier, **config)
    assert_predicts_alike(folder, device)
    with torch.no_grad():
        inputs = checkpoints.small_tokenizer()(TEXTS, padding=True, return_tensors="pt")
        expected = SequenceClassifier.from_pretrained(folder)(**inputs).logits.numpy()
    with inlay.Reranker(folder, device.device, max_tokens=1024) as classifier:
        assert classifier.labels == list(LABELS.values())
        assert relative_error(classifier.classify(TEXTS), expected) <= device.tolerance
        assert classifier.classify("one").shape == classifier.predict(PAIRS[0]).shape == (3,)
        with pytest.raises(ValueError, match="has 3 labels"):
            classifier.rank("a", ["b"])


@pytest.mark.parametrize("kind", [SequenceClassifier, TokenClassifier], ids=["sequences", "tokens"])
def test_one_forward_gives_logits_beside_embeddings_in_any_precision(any_precision, saved_reranker, tagger, kind):
    folder = tagger if kind is TokenClassifier else saved_reranker
    reference = kind.from_pretrained(folder).to(ORACLE_DEVICE)
    with Host(folder, any_precision, max_tokens=4096) as host:
        for lengths in ([9, 20, 3, 2, 11], [9, 20, *range(1, 60), 700]):
            sequences = random_ids(lengths, VOCABULARY)
            sequences[1][0] = -1
            results = host.forward(sequences)
            assert results.status == BAD_INDEX
            skipped = np.s_[9:29] if kind is TokenClassifier else np.s_[1:2]
            assert np.isnan(results.logits[skipped]).all()
            # The head works in f32, so it is checked on our own token embeddings, and tightly.
            tokens = [results.sequence(index) for index in range(len(lengths)) if index != 1]
            pooled = np.stack([some.mean(0) for some in tokens])
            inputs = torch.from_numpy(np.concatenate(tokens) if kind is TokenClassifier else pooled).to(ORACLE_DEVICE)
            expected = reference.classifier(reference.head(inputs)).detach().cpu().numpy()
            assert relative_error(np.delete(results.logits, skipped, 0), expected) < 2e-5
            assert relative_error(np.delete(results.pooled, 1, 0), pooled) < 1e-5
            alone = host.forward(sequences, pooled=0, token_embeddings=0)
            assert alone.logits.tobytes() == results.logits.tobytes()


def test_token_classification(device, tagger):
    tokenizer, reference = checkpoints.small_tokenizer(), TokenClassifier.from_pretrained(tagger)
    with inlay.Reranker(tagger, device.device, max_tokens=192) as classifier:
        assert classifier.classifies_tokens and classifier.classify_tokens([]) == []
        for text, ours in zip(TEXTS, classifier.classify_tokens(TEXTS), strict=True):
            tokens = tokenizer(text, return_offsets_mapping=True, return_tensors="pt")
            assert ours.ids.tolist() == tokens.input_ids[0].tolist()
            assert ours.spans.tolist() == tokens.offset_mapping[0].tolist()
            assert (
                relative_error(ours.logits, reference(tokens.input_ids).logits[0].detach().numpy()) <= device.tolerance
            )
        [prompted] = classifier.classify_tokens(["Größe zählt"], prompt="Tag:")
        assert "".join(dict.fromkeys("Größe zählt"[start:end] for start, end in prompted.spans)).startswith("Größe")
        with pytest.raises(ValueError, match="use classify_tokens"):
            classifier.classify(TEXTS)


def test_a_short_buffer_for_token_scores_is_refused_untouched(tagger):
    scores = np.zeros(20, np.float32)
    with Host(tagger, max_tokens=8) as host, refused(Status.INVALID_ARGUMENT, "capacity is 20 floats", "need 27"):
        lib.mbert_score(host.engine, text_args(["a", "b", "c"]), scores.ctypes.data, scores.size, None)
    assert not scores.any()


def test_a_cancelled_call_leaves_no_logits_among_its_scores(device, saved_reranker):
    flag, reported, texts, scores = ctypes.c_int32(), [], ["a"] * 8, np.full((8, 1), np.nan, np.float32)
    cancel = inlay_progress_callback(lambda _, done, _total: reported.append(done) or setattr(flag, "value", 1) or 0)
    args = text_args(texts, progress=cancel, cancel=ctypes.addressof(flag))
    with Host(saved_reranker, device, max_tokens=40, max_sequences=2) as host:
        with refused(Status.CANCELLED, "cancel flag"):
            lib.mbert_score(host.engine, args, scores.ctypes.data, scores.size, None)
        done = reported[-1]
        assert (scores[:done] == host.score(texts[:done])).all() and np.isnan(scores[done:]).all()


def test_rank_and_the_shapes_of_predict(ettin):
    expected = cross_encoder(ettin).rank("tides", PASSAGES, top_k=5)
    with inlay.Reranker(ettin) as reranker:
        hits = reranker.rank("tides", iter(PASSAGES), top_k=5)
        assert [hit.position for hit in hits] == [hit["corpus_id"] for hit in expected]
        assert [hit.score for hit in hits] == pytest.approx([hit["score"] for hit in expected], abs=1e-4)
        assert reranker.rank("tides", []) == [] and reranker.predict([]).shape == (0,)
        assert reranker.predict(["a", "b"]) == reranker.predict(np.array([["a", "b"]]))[0]
        for wrong in (["a", "b", "c"], [("a", "b"), "cd"], "ab", [("a", "b"), None]):
            with pytest.raises(TypeError, match="is not two texts"):
                reranker.predict(wrong)
        with pytest.raises(TypeError, match=r"second_texts\[0\] is of type int"):
            reranker.rank("a", [1])


def test_documents_and_pairs_are_never_made_of_characters_or_keys(ettin):
    reranker = inlay.Reranker(ettin)
    for documents in ("one document", {"first": "a", "second": "b"}):
        with pytest.raises(TypeError, match="documents is of type"):
            reranker.rank("query", documents)
    for pairs in ("ab", [{"query": "a", "document": "b"}], {"a": "b", "c": "d"}):
        with pytest.raises(TypeError, match="pairs"):
            reranker.predict(pairs)
    reranker.labels.clear()
    assert len(reranker.labels) == 1


def test_a_checkpoint_without_the_head_that_is_asked_for_says_so(tiny, ettin):
    with refused(Status.UNSUPPORTED, "no classifier.weight"):
        inlay.Reranker(tiny)
    with refused(Status.UNSUPPORTED, "inlay.Reranker"):
        inlay.Encoder(ettin)
    with Host(ettin, max_tokens=8) as host:
        assert (host.info.dimension, host.info.labels, lib.mbert_model_label(host.model, 0)) == (0, 1, b"LABEL_0")
        with refused(Status.UNSUPPORTED, "is a reranker"):
            host.embed(["a"])
        with refused(Status.INVALID_ARGUMENT, "index is 1"):
            lib.mbert_model_label(host.model, 1)
    with Host(tiny, max_tokens=8) as host, refused(Status.UNSUPPORTED, "no classifier.weight"):
        host.forward([[1]], logits=4096)


@pytest.mark.parametrize(
    ("changes", "word"),
    [
        ({"classifier_pooling": "max"}, "classifier_pooling"),
        ({"classifier_activation": "mish"}, "classifier_activation"),
        ({"architectures": ["ModernBertForMultipleChoice"]}, "MultipleChoice"),
        ({"sbert_ce_default_activation_function": "torch.nn.Softmax"}, "Softmax"),
    ],
)
def test_an_unsupported_classifier_is_refused_by_name_and_still_embeds(reranker, changes, word):
    expected = inlay.Encoder(reranker).encode(TEXTS)
    edit_json(reranker / "config.json", **changes)
    with refused(Status.UNSUPPORTED, "config.json", word):
        inlay.Reranker(reranker)
    assert (inlay.Encoder(reranker).encode(TEXTS) == expected).all()
    (reranker / "modules.json").write_text('[{"path": "", "type": "sentence_transformers.models.Transformer"}]')
    with refused(Status.UNSUPPORTED, "config.json", word):
        open_model(reranker)


def test_the_c_example_scores_as_the_reference_does(device, saved_reranker, tmp_path):
    program, query = build_c(ROOT / "examples_c/rerank.c", tmp_path), "Why are there tides?"
    _, *lines = run(program, *["--cpu"] * (device.device == "cpu"), saved_reranker, query, *PASSAGES[:4]).splitlines()
    expected = cross_encoder(saved_reranker).predict([(query, passage) for passage in PASSAGES[:4]])
    assert [float(line.split()[0]) for line in lines] == pytest.approx(expected, abs=2e-3)
