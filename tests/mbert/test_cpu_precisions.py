"""bf16 and INT8 on the CPU, against transformers in FP32."""

import numpy as np
import pytest

import inlay
from inlay import _native as native
from inlay._native import lib
from tests.client import CPU, Backend, Host, least_cosine, open_model, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.test_accuracy import LENGTHS, oracle, real_ids
from tests.oracles.search import passages

BF16, INT8 = Backend("cpu", "bf16"), Backend("cpu", "int8")
# Of the worst sequence: the relative L2 error of its tokens, and one less the cosine of their mean.
TOLERANCES = {
    "random": {BF16: (0.04, 2e-4), INT8: (0.13, 2.4e-3)},
    checkpoints.GRANITE: {BF16: (0.013, 1.2e-5), INT8: (0.054, 4.3e-4)},
    checkpoints.BASE: {BF16: (0.048, 1.2e-4), INT8: (0.32, 9e-4)},
}
each_precision = pytest.mark.parametrize("precision", [BF16, INT8], ids=str)


def assert_close(folder, precision, sequences, weights):
    with Host(folder, precision, max_tokens=sum(map(len, sequences))) as host:
        results = host.forward(sequences, pooling=native.POOLINGS["mean"], normalize=0)
    expected, (most_error, most_distance) = [*map(oracle(folder), sequences)], TOLERANCES[weights][precision]
    assert results.status == 0
    assert max(relative_error(results.sequence(index), tokens) for index, tokens in enumerate(expected)) < most_error
    assert 1 - least_cosine(results.pooled, np.stack([tokens.mean(0) for tokens in expected])) < most_distance


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"norm_bias": True, "attention_bias": True, "mlp_bias": True, "hidden_activation": "gelu_new"},
        {"intermediate_size": 51, "hidden_activation": "silu"},
    ],
    ids=["plain", "biases", "odd"],
)
def test_random_weights(tmp_path, config):
    folder, sequences = (
        checkpoints.save_small(tmp_path, **config),
        random_ids([1, *LENGTHS, 400], checkpoints.VOCABULARY),
    )
    for precision in (BF16, INT8):
        assert_close(folder, precision, sequences, "random")


@each_precision
@pytest.mark.parametrize("name", [checkpoints.GRANITE, pytest.param(checkpoints.BASE, marks=pytest.mark.full)])
def test_trained_weights(precision, name):
    folder = checkpoints.published_or_skip(name)
    assert_close(folder, precision, real_ids(folder, LENGTHS), name)


def test_each_precision_has_its_own_bits_in_any_batch_and_on_any_threads(tiny):
    sequences, results = random_ids([700, 3, 130], checkpoints.VOCABULARY), set()
    for precision in (CPU, BF16, INT8):
        with Host(tiny, precision, max_tokens=833) as host, Host(tiny, precision, max_tokens=130, max_threads=1) as one:
            assert host.info.precision == native.PRECISIONS[precision.precision]
            alone = one.forward(sequences[2:]).tokens.tobytes()
            assert host.forward(sequences).sequence(2).tobytes() == alone
        results.add(alone)
    assert len(results) == 3


@pytest.mark.parametrize(("precision", "size"), [(CPU, 4), (BF16, 2), (INT8, 34 / 32)], ids=str)
def test_the_bytes_of_a_weight(tmp_path, precision, size):
    model = open_model(checkpoints.save_header(tmp_path, num_hidden_layers=2), precision, load_tokenizer=0)
    beside_the_table = lib.mbert_model_weights_size(model) - 4 * 50368 * 768
    lib.mbert_model_destroy(model)
    assert beside_the_table / (2 * 768 * (4 * 768 + 3 * 1152)) == pytest.approx(size, rel=0.01)


@pytest.mark.full
@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.99998), ("int8", 0.9996)])
def test_the_vectors_of_real_passages(precision, least):
    folder, texts = checkpoints.published_or_skip(checkpoints.GRANITE), passages(64)
    with inlay.Encoder(folder, "cpu") as exact, inlay.Encoder(folder, "cpu", precision) as encoder:
        assert least <= least_cosine(encoder.encode(texts), exact.encode(texts)) < 1 - 1e-6
