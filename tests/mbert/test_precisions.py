"""What choosing a precision gives: itself, its memory, and the agreement of searches on real weights."""

import itertools

import pytest

import inlay
from inlay import _native as native
from inlay._native import lib
from tests.client import GPU_MEMORY, Backend, Host, open_model, random_ids
from tests.mbert import checkpoints
from tests.mbert.test_accuracy import assert_matches
from tests.oracles.search import search_agreement, search_texts
from tests.support import cases


@pytest.mark.parametrize("name", native.PRECISIONS)
def test_a_model_has_the_precision_that_was_asked_for(tiny, name):
    model = open_model(tiny, Backend("cuda", name))
    assert (
        native.get_info(native.mbert_model_info, lib.mbert_model_get_info, model).precision == native.PRECISIONS[name]
    )
    lib.mbert_model_destroy(model)


@pytest.mark.gpu
def test_no_precision_stands_in_for_another(tiny):
    results = []
    for name in native.PRECISIONS:
        with Host(tiny, Backend("cuda", name), max_tokens=40) as host:
            results.append(host.forward(random_ids([40], checkpoints.VOCABULARY)))
    assert not any(one.same_bits(other) for one, other in itertools.combinations(results, 2))


@pytest.mark.parametrize("name", ["int8", "fp8"])
@pytest.mark.parametrize(
    ("hidden", "heads", "intermediate"), [(768, 12, 1152), (384, 12, 1536), *checkpoints.PUBLISHED_WIDTHS]
)
def test_8_bit_layers_take_at_most_55_percent_of_16_bits(tmp_path, name, hidden, heads, intermediate):
    shape = {"hidden_size": hidden, "num_attention_heads": heads, "intermediate_size": intermediate}
    folder = checkpoints.save_header(tmp_path, num_hidden_layers=4, **shape)
    model = open_model(folder, Backend("cuda", name), load_tokenizer=0)
    beside_the_table = lib.mbert_model_weights_size(model) - 2 * 50368 * hidden
    lib.mbert_model_destroy(model)
    assert 0.5 < beside_the_table / (2 * 4 * hidden * (4 * hidden + 3 * intermediate)) <= 0.55


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.early
def test_searches_agree_with_fp32_on_real_weights(record_property):
    folder, texts = checkpoints.published_or_skip(checkpoints.GRANITE), search_texts()
    reference = checkpoints.sentence_oracle(folder).encode(texts)
    for name, least in {"f32": 0.9999999, "tf32": 0.99999, "int8": 0.997, "fp8": 0.997}.items():
        with inlay.Encoder(folder, "cuda", name) as encoder:
            cosine, shared = search_agreement(encoder.encode(texts), reference)
        record_property(name, [cosine, shared])
        assert cosine >= least and shared >= 9, name


@pytest.mark.parametrize("path", cases([Backend(GPU_MEMORY, name) for name in ("int8", "fp8")]))
def test_calls_on_both_sides_of_each_change_of_plan(tmp_path, path):
    """The MLP is wider than what a product that widens its weights holds at once."""
    folder = checkpoints.save_small(tmp_path, "head64", num_hidden_layers=2, intermediate_size=1250)
    with Host(folder, path, max_tokens=1025) as host:
        for tokens in (1025, 48, 449, 49, 1024, 192, 448, 193):
            assert_matches(host, folder, random_ids([tokens - 30, 30], checkpoints.VOCABULARY))
