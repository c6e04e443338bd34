"""Token and pooled embeddings against transformers and sentence-transformers in FP32."""

import functools

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import checkpoints
from host import Host, least_cosine, random_ids, relative_error
from inlay import _native as native

# Around the first effect of the window, and the edges of tiles.
LENGTHS = [2, 33, 65, 66, 129, 130]
LEAST_COSINE = {"f32": 0.999999, "f16": 0.9999, "bf16": 0.999}
oracle = functools.cache(checkpoints.Oracle)


def assert_matches(host, folder, sequences, record=None):
    results = host.forward(sequences, pooling=native.POOLINGS["mean"], normalize=0)
    expected = [oracle(folder)(ids) for ids in sequences]
    errors = [relative_error(results.sequence(index), tokens) for index, tokens in enumerate(expected)]
    cosine = least_cosine(results.pooled, np.stack([tokens.mean(0) for tokens in expected]))
    if record:
        record("error", [max(errors), cosine])
    assert results.status == 0
    assert all(error <= host.backend.tolerance for error in errors), errors
    assert cosine >= LEAST_COSINE[host.backend.precision]


def assert_matches_alone_and_mixed(host, folder, sequences, record=None):
    for ids in sequences:
        assert_matches(host, folder, [ids], record)
    assert_matches(host, folder, sequences[::-1], record)


@pytest.mark.parametrize("shape", checkpoints.SHAPES)
def test_small_shapes_at_every_size_of_batch(backend, small, shape):
    sequences = random_ids([1, *LENGTHS, 48, 49, 191, 192, 193, 257, 1024], checkpoints.VOCABULARY)
    with Host(small[shape], backend, max_tokens=4096) as host:
        assert_matches_alone_and_mixed(host, small[shape], sequences)
        assert_matches(host, small[shape], sequences[:3])
        assert_matches(host, small[shape], sequences[:3] * 110)


@pytest.mark.parametrize(
    "config",
    [
        {"local_attention": 1},
        {"local_attention": 7, "hidden_activation": "silu"},
        {"local_attention": 300, "norm_eps": 0.1, "intermediate_size": 50},
        {"layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]},
    ],
    ids=lambda config: "-".join(config),
)
def test_other_windows_and_layer_orders(device, tmp_path, config):
    folder = checkpoints.save_small(tmp_path, "head64", **config)
    with Host(folder, device, max_tokens=2048) as host:
        assert_matches_alone_and_mixed(host, folder, random_ids([3, 130, 700, 1024], checkpoints.VOCABULARY))


@pytest.mark.parametrize("mode", native.POOLINGS)
@pytest.mark.parametrize("normalize", [0, 1])
def test_pooling_modes(device, tiny, mode, normalize):
    from sentence_transformers.sentence_transformer.modules import Pooling

    sequences = random_ids([1, 31, 32, 33, 200, 1000], checkpoints.VOCABULARY)
    with Host(tiny, device, max_tokens=2048) as host:
        tokens = host.forward(sequences)
        alone = host.forward(sequences, pooling=native.POOLINGS[mode], normalize=normalize, token_embeddings=0)
    assert np.isnan(alone.tokens).all()
    for index, ids in enumerate(sequences):
        features = {"token_embeddings": torch.from_numpy(tokens.sequence(index))[None]}
        features["attention_mask"] = torch.ones(1, len(ids), dtype=torch.long)
        expected = Pooling(tokens.tokens.shape[1], mode)(features)["sentence_embedding"][0].numpy()
        assert relative_error(alone.pooled[index], expected / (np.linalg.norm(expected) if normalize else 1)) < 1e-5


def real_ids(folder, lengths):
    tokenizer, passages = AutoTokenizer.from_pretrained(folder), checkpoints.PASSAGES
    texts = [" ".join((passages[index:] + passages * 20)[: 1 + length // 20]) for index, length in enumerate(lengths)]
    ids = [tokenizer(text, truncation=True, max_length=n).input_ids for text, n in zip(texts, lengths, strict=True)]
    assert list(map(len, ids)) == lengths
    return ids


@pytest.mark.parametrize(
    ("name", "longest"),
    [
        (checkpoints.GRANITE, 512),
        pytest.param(checkpoints.GRANITE, 8192, marks=pytest.mark.full),
        pytest.param(checkpoints.BASE, 8192, marks=pytest.mark.full),
    ],
)
def test_published_checkpoints(backend, name, longest, record_property):
    folder = checkpoints.published(name)
    if not folder.exists():
        pytest.skip(f"INLAY_TEST_MODELS has no {name}")
    with Host(folder, backend, max_tokens=longest + 512) as host:
        assert_matches_alone_and_mixed(host, folder, real_ids(folder, [*LENGTHS, longest]), record_property)


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return checkpoints.save_base_with_outliers(tmp_path_factory.mktemp("outliers"))


@pytest.mark.full
def test_base_shape_with_residual_outliers(backend, outliers, record_property):
    sequences = random_ids([*LENGTHS, 512, *[8192] * (backend.device == "cuda")], 50368)
    for ids in sequences:
        ids[1::20] = checkpoints.DELIMITER
    ids = torch.from_numpy(sequences[-1][:512])[None].to(checkpoints.ORACLE_DEVICE)
    with torch.no_grad():
        peak = oracle(outliers).model(ids, output_hidden_states=True).hidden_states[17].abs().max()
    assert peak > 50_000
    with Host(outliers, backend, max_tokens=10_000, load_tokenizer=0) as host:
        assert_matches_alone_and_mixed(host, outliers, sequences, record_property)


@pytest.mark.full
@pytest.mark.parametrize(("hidden", "heads", "intermediate"), [(256, 4, 384), (1024, 16, 2624), (1792, 28, 3840)])
def test_other_published_widths(device, tmp_path, hidden, heads, intermediate):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": intermediate}
    folder = checkpoints.save_small(tmp_path, num_hidden_layers=2, **shape)
    with Host(folder, device, max_tokens=2048) as host:
        assert_matches_alone_and_mixed(host, folder, random_ids([20, 130, 700, 1024], checkpoints.VOCABULARY))
