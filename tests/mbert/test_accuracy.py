"""Token and pooled embeddings against transformers and sentence-transformers in FP32."""

import functools
import itertools

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

from inlay import _native as native
from tests.client import CPU, CUDA, Backend, Host, least_cosine, random_ids, relative_error
from tests.conftest import cases
from tests.mbert import checkpoints

# Around the first effect of the window, and the edges of tiles.
LENGTHS = [2, 33, 65, 66, 129, 130]
LEAST_COSINE = {"f32": 0.999999, "tf32": 0.99998, "f16": 0.99998, "bf16": 0.999}
# Bounded, since parallel workers share the GPU's memory.
oracle = functools.lru_cache(3)(checkpoints.Oracle)


def every_token(ids):
    return slice(None)


def stable_tokens(folder, precision, sequences):
    """In ModernBERT-base, a rare token tips over into another vector altogether in 8 bits, or does not, by a hair.

    The reference shows which tokens those are when its embeddings are nudged by less than f16 rounds them.
    """
    stable = {}
    for ids in sequences:
        exact = oracle(folder)(ids)
        nudged = np.stack([oracle(folder, precision).nudged(ids, seed) for seed in range(16)])
        errors = np.linalg.norm(nudged - exact, axis=2) / np.linalg.norm(exact, axis=1)
        stable[tuple(ids)] = errors.max(0) < 3 * np.median(errors)
        assert stable[tuple(ids)].mean() > 0.9
    return lambda ids: stable[tuple(ids)]


def assert_matches(host, folder, sequences, record=None, compared=every_token):
    results = host.forward(sequences, pooling=native.POOLINGS["mean"], normalize=0)
    expected = [oracle(folder)(ids) for ids in sequences]
    errors = [relative_error(results.sequence(index), tokens) for index, tokens in enumerate(expected)]
    cosine = least_cosine(results.pooled, np.stack([tokens.mean(0) for tokens in expected]))
    if record:
        record("error", [max(errors), cosine])
    assert results.status == 0
    ours = [results.sequence(index)[compared(ids)] for index, ids in enumerate(sequences)]
    exact = [tokens[compared(ids)] for tokens, ids in zip(expected, sequences, strict=True)]
    assert max(map(relative_error, ours, exact)) <= host.backend.tolerance, errors
    if host.backend.precision in LEAST_COSINE:
        assert cosine >= LEAST_COSINE[host.backend.precision]
    elif len(results.tokens) >= 48:
        # What 8 bits cost depends on the weights. Over enough tokens, it is what they cost the reference.
        rounded = [oracle(folder, host.backend.precision)(ids)[compared(ids)] for ids in sequences]
        ours, rounded, exact = map(np.concatenate, (ours, rounded, exact))
        assert relative_error(ours, exact) <= 1.3 * relative_error(rounded, exact)
    return cosine


def assert_matches_alone_and_mixed(host, folder, sequences, record=None, compared=every_token):
    """Returns the least pooled cosine."""
    batches = [*([ids] for ids in sequences), sequences[::-1]]
    return min(assert_matches(host, folder, batch, record, compared) for batch in batches)


@pytest.mark.parametrize("shape", checkpoints.SHAPES)
def test_small_shapes_at_every_size_of_batch(any_precision, small, shape):
    sequences = random_ids([1, *LENGTHS, 48, 49, 191, 192, 193, 257, 1024], checkpoints.VOCABULARY)
    with Host(small[shape], any_precision, max_tokens=4096) as host:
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


# One for each way in which the kernels hold a layer's values.
EACH_STORAGE = cases([CPU, CUDA, Backend("cuda", "f32"), Backend("cuda", "int8")])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("precision", [*EACH_STORAGE, *cases([Backend("cuda", "tf32"), Backend("cuda", "fp8", True)])])
def test_all_biases_with_yarn_in_shards(tmp_path, precision):
    config = {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "rope_scaling": YARN}
    folder = checkpoints.save_small(tmp_path, "head64", shard="1MB", hidden_activation="gelu_new", **config)
    assert len(list(folder.glob("model-*.safetensors"))) > 3
    with Host(folder, precision, max_tokens=2048) as host:
        assert_matches_alone_and_mixed(host, folder, random_ids([3, 130, 700, 1024], checkpoints.VOCABULARY))


@pytest.mark.parametrize(
    "config",
    [
        {"norm_bias": True},
        {"attention_bias": True},
        {"mlp_bias": True},
        {"rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        {"rope_scaling": {**YARN, "beta_fast": 8, "beta_slow": 2, "attention_factor": 0.7}},
        {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_parameters": {"full_attention": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 300.0}}},
        {"vocab_size": 262_152, "num_hidden_layers": 1},
    ],
    ids=["norm", "attention", "mlp", "linear", "yarn-betas", "yarn-mscale", "yarn-global", "vocabulary"],
)
def test_each_bias_and_rope_scaling(device, tmp_path, config):
    folder, vocabulary = checkpoints.save_small(tmp_path, **config), config.get("vocab_size", checkpoints.VOCABULARY)
    with Host(folder, device, max_tokens=192) as host:
        assert_matches(host, folder, [[vocabulary - 1], *random_ids([180], vocabulary)])


def rope_bases(factor):
    bases = {"full_attention": 160_000.0, "sliding_attention": 10_000.0}
    return {"rope_parameters": {kind: {"rope_theta": factor * base} for kind, base in bases.items()}}


@pytest.mark.parametrize("miss", [{"hidden_activation": "gelu_new"}, rope_bases(1.01)], ids=["gelu", "rope"])
def test_rounding_hides_no_near_miss(backend, tmp_path, miss):
    """Rounding errors point every way, so on the line from the right result to a wrong one they all but cancel."""
    folder = checkpoints.save_small(tmp_path, dtype=torch.bfloat16, **rope_bases(1))
    sequences = random_ids([100] * 30, checkpoints.VOCABULARY)
    with Host(folder, backend, max_tokens=3000) as host:
        ours, exact = host.forward(sequences).tokens, np.concatenate([*map(oracle(folder), sequences)])
    checkpoints.edit_json(folder / "config.json", **miss)
    wrong = np.concatenate([*map(checkpoints.Oracle(folder), sequences)]) - exact
    assert abs(((ours - exact) * wrong).sum() / (wrong**2).sum()) < 0.5


@pytest.mark.parametrize("precision", cases([CPU, Backend("cuda", "f32")]))
@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "swish"])
def test_each_activation_is_itself_and_not_a_near_one(tmp_path, precision, name):
    folder, [ids] = checkpoints.save_small(tmp_path, hidden_activation=name), random_ids([40], checkpoints.VOCABULARY)
    with Host(folder, precision, max_tokens=40) as host:
        ours, expected = host.forward([ids]).tokens, oracle(folder)(ids)
    checkpoints.edit_json(folder / "config.json", hidden_activation="gelu_new" if name == "gelu" else "gelu")
    assert relative_error(ours, expected) < 0.1 * relative_error(checkpoints.Oracle(folder)(ids), expected)


@pytest.mark.parametrize(
    "precision", cases([Backend("cuda", "int8"), Backend("cuda", "fp8"), Backend("cuda", "int8", True)])
)
@pytest.mark.parametrize("heavy", [0, -1], ids=["first", "last"])
def test_8_bit_scales_belong_to_weight_rows_and_whole_tokens(tmp_path, precision, heavy):
    """Rows of very different sizes in matrices that are not square, and tokens whose largest value lies at one end."""
    folder, generator = checkpoints.save_small(tmp_path, "head64"), torch.Generator().manual_seed(0)

    def uneven(matrix):
        sizes = 0.02 ** torch.rand(len(matrix), 1, generator=generator)
        sizes[heavy] = 8
        return matrix * sizes

    for layer, name in itertools.product(range(4), ["attn.Wqkv", "attn.Wo", "mlp.Wi", "mlp.Wo"]):
        checkpoints.replace_tensor(folder, f"layers.{layer}.{name}.weight", uneven)
    with Host(folder, precision, max_tokens=4096) as host:
        assert_matches_alone_and_mixed(host, folder, random_ids([48, 130, 700, 1024], checkpoints.VOCABULARY))


def real_ids(folder, lengths):
    tokenizer, passages = AutoTokenizer.from_pretrained(folder), checkpoints.PASSAGES
    texts = [" ".join((passages[index:] + passages * 20)[: 1 + length // 20]) for index, length in enumerate(lengths)]
    ids = [tokenizer(text, truncation=True, max_length=n).input_ids for text, n in zip(texts, lengths, strict=True)]
    assert list(map(len, ids)) == lengths
    return ids


@pytest.mark.parametrize("longest", [512, pytest.param(8192, marks=pytest.mark.full)])
def test_granite(any_precision, longest, record_property):
    folder = checkpoints.published_or_skip(checkpoints.GRANITE)
    with Host(folder, any_precision, max_tokens=longest + 512) as host:
        assert_matches_alone_and_mixed(host, folder, real_ids(folder, [*LENGTHS, longest]), record_property)


@pytest.mark.full
@pytest.mark.early
def test_modernbert_base(any_precision, record_property):
    folder = checkpoints.published_or_skip(checkpoints.BASE)
    sequences, precision = real_ids(folder, [*LENGTHS, 8192]), any_precision.precision
    compared = every_token if precision in LEAST_COSINE else stable_tokens(folder, precision, sequences)
    with Host(folder, any_precision, max_tokens=8192 + 512) as host:
        cosine = assert_matches_alone_and_mixed(host, folder, sequences, record_property, compared)
    least = LEAST_COSINE | {"f16": 0.999999, "int8": 0.9974, "fp8": 0.996}
    assert cosine >= least[precision]


@pytest.fixture(scope="module")
def outliers(tmp_path_factory):
    return checkpoints.save_base_with_outliers(tmp_path_factory.mktemp("outliers"))


@pytest.mark.full
@pytest.mark.early
def test_base_shape_with_residual_outliers(any_precision, outliers, record_property):
    sequences = random_ids([*LENGTHS, 512, *[8192] * (any_precision.device == "cuda")], 50368)
    for ids in sequences:
        ids[1::20] = checkpoints.DELIMITER
    ids = torch.from_numpy(sequences[-1][:512])[None].to(checkpoints.ORACLE_DEVICE)
    with torch.no_grad():
        peak = oracle(outliers).model(ids, output_hidden_states=True).hidden_states[17].abs().max()
    assert peak > 50_000
    with Host(outliers, any_precision, max_tokens=10_000, load_tokenizer=0) as host:
        assert_matches_alone_and_mixed(host, outliers, sequences, record_property)


@pytest.mark.full
@pytest.mark.parametrize("precision", [*EACH_STORAGE[:2], *cases([Backend("cuda", "tf32"), Backend("cuda", "fp8")])])
@pytest.mark.parametrize(("hidden", "heads", "intermediate"), checkpoints.PUBLISHED_WIDTHS)
def test_other_published_widths(precision, tmp_path, hidden, heads, intermediate):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": intermediate}
    folder = checkpoints.save_small(tmp_path, num_hidden_layers=2, **shape)
    with Host(folder, precision, max_tokens=2048) as host:
        assert_matches_alone_and_mixed(host, folder, random_ids([20, 130, 700, 1024], checkpoints.VOCABULARY))


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("precision", ["f16", "tf32", "int8"])
def test_32768_positions(tmp_path, precision):
    """The oracle's masks take about 16 GB."""
    folder = checkpoints.save_small(tmp_path, max_position_embeddings=32768, num_hidden_layers=2)
    with Host(folder, Backend("cuda", precision), max_tokens=32768) as host:
        assert_matches(host, folder, random_ids([32768], checkpoints.VOCABULARY))
