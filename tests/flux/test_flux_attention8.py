"""8-bit attention, against diffusers' block in FP32 and beside attention in FP8 with plain casts."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from inlay.flux import Linear
from tests.client import CPU, Backend
from tests.flux.blocks import Block, small_weights, tolerance, update_error, weights_for
from tests.oracles.flux import random_inputs, reference
from tests.tensors import same_bits

HIDDEN = 256
Q, K, V = (slice(part * HIDDEN, (part + 1) * HIDDEN) for part in range(3))
# A pair that RoPE leaves alone, one that it turns fast, and one that it turns slowly.
OUTLIERS = [5, 72, 126]


def plain_casts(query, key, value, **_):
    """The numbers of FlashAttention-3 in FP8 without scales, except that its sums are less exact."""

    def cast(values):
        return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()

    scores = cast(query) @ cast(key).mT / 128**0.5
    weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
    return cast(weights) @ cast(value) / weights.sum(-1, keepdim=True)


def errors(block, weights, x, vec, positions):
    """Ours and the peer's."""
    expected = reference(weights, x, vec, positions)
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", plain_casts):
        peer = reference(weights, x, vec, positions)
    return update_error(block(x, vec, positions, weights=weights), expected, x), update_error(peer, expected, x)


def attention_alone(weights):
    """Without the MLP, and without the shift and biases that give all values a common part, which hides errors."""
    modulation, first, second = (
        Linear(layer.weight.clone(), 0 * layer.bias) for layer in (weights.modulation, weights.linear1, weights.linear2)
    )
    modulation.weight[:HIDDEN] = 0
    second.weight[:, HIDDEN:] = 0
    second.weight.mul_(32)
    gains = {"query_norm": weights.query_norm.clone(), "key_norm": weights.key_norm.clone()}
    return replace(weights, modulation=modulation, linear1=first, linear2=second, **gains)


def sharp_scores(weights):
    weights.query_norm.mul_(4)


def keys_with_an_offset(weights):
    """The norm shrinks what differs between keys to a twentieth, and the gain restores it."""
    weights.linear1.bias[K] = 25 * torch.randn(HIDDEN, generator=torch.Generator().manual_seed(0))
    weights.key_norm.mul_(20)


def keys_with_an_offset_in_few_channels(weights):
    weights.linear1.bias[K].view(-1, 128)[:, [5, 126]] = 100
    weights.key_norm.mul_(10)


def keys_with_outliers(weights):
    weights.key_norm[OUTLIERS] *= 30


def outliers_that_the_queries_undo(weights):
    """Without balancing, the channels that carry most of a score would be rounded to zero."""
    pairs = [channel ^ other for channel in OUTLIERS for other in (0, 1)]
    weights.key_norm[pairs] *= 100
    weights.query_norm[pairs] /= 100


def outliers_in_both(weights):
    weights.key_norm[OUTLIERS] *= 6
    weights.query_norm[OUTLIERS] *= 6


def values_with_outliers(weights):
    """They lie beyond e4m3, and the second product ignores them, so the error is that of the other channels."""
    weights.linear1.weight[V][OUTLIERS] *= 500
    weights.linear2.weight[:, OUTLIERS] = 0


HAZARDS = [
    sharp_scores,
    keys_with_an_offset,
    keys_with_an_offset_in_few_channels,
    keys_with_outliers,
    outliers_that_the_queries_undo,
    outliers_in_both,
    values_with_outliers,
]


def test_attention_alone_at_every_size(backend):
    weights = attention_alone(small_weights(backend))
    with Block(backend, weights, attention_8bit=1, max_tokens=1300, max_batch=9) as block:
        for batch, length in [(1, 1), (2, 7), (9, 65), (1, 128), (3, 129), (2, 385), (1, 1280)]:
            ours, peer = errors(block, weights, *random_inputs(weights, batch, length))
            assert ours <= min(0.06, 1.1 * peer if length == 1 else peer), (batch, length)


@pytest.mark.parametrize("hazard", HAZARDS, ids=lambda hazard: hazard.__name__)
def test_hard_inputs(backend, hazard):
    weights = attention_alone(small_weights(backend))
    hazard(weights)
    x, vec, positions = random_inputs(weights, 2, 300)
    if hazard is keys_with_an_offset:
        # Turned, the offset would not be common.
        positions = positions[-1:].repeat(300, 1, 1)
    with Block(backend, weights, attention_8bit=1, max_tokens=600) as block:
        ours, peer = errors(block, weights, x, vec, positions)
    assert ours <= min(0.06, peer)


@pytest.mark.parametrize("form", ["half", "fp8"])
def test_the_whole_block_and_its_bits(backend, form):
    with Block(backend, small_weights(backend, form), attention_8bit=1, max_tokens=600) as block:
        x, vec, positions = inputs = random_inputs(block.weights, 3, 200)
        out = block(*inputs)
        assert update_error(out, reference(block.weights, *inputs), x) <= tolerance(block.weights)
        for byte in (0, 0x7B):
            block.workspace.fill_(byte)
            assert same_bits(block(*inputs), out)
        x[::2] *= 50
        assert same_bits(block(x, vec, positions)[1], out[1])


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_stays_visible_and_in_its_item(backend, poison):
    with Block(backend, small_weights(backend), attention_8bit=1, max_tokens=420) as block:
        x, vec, positions = random_inputs(block.weights, 3, 140)
        clean = block(x, vec, positions)
        # The first token is one of those from which the keys' mean is estimated, and the last is not.
        for token in (0, -1):
            poisoned = x.clone()
            poisoned[1, token, 3] = poison
            out = block(poisoned, vec, positions)
            assert out[1].isnan().all() and same_bits(out[::2], clean[::2])
        for part in (Q, K, V):
            first = replace(block.weights.linear1, bias=block.weights.linear1.bias.clone())
            first.bias[part.start + 9] = poison
            assert not block(x[:1], vec[:1], positions, weights=replace(block.weights, linear1=first)).isfinite().any()


def test_zeros_give_no_scale_of_zero(backend):
    weights = attention_alone(small_weights(backend))
    with Block(backend, weights, attention_8bit=1, max_tokens=5) as block:
        x, vec, positions = random_inputs(weights, 1, 5)
        assert (block(0 * x, vec, positions) == 0).all()


def test_only_cuda_has_it_and_only_when_asked(device):
    weights = small_weights(device)
    inputs = random_inputs(weights, 1, 50)
    with (
        Block(device, weights, max_tokens=50) as plain,
        Block(device, weights, max_tokens=50, attention_8bit=1) as asked,
    ):
        assert same_bits(plain(*inputs), asked(*inputs)) == (device == CPU)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large blocks")
@pytest.mark.parametrize("portable", [False, True])
def test_flux_1_at_real_sizes(portable):
    weights = weights_for("cuda", torch.bfloat16, "fp8")
    with Block(Backend("cuda", "bf16", portable), weights, attention_8bit=1, max_tokens=16896) as block:
        for batch, length in [(1, 1536), (2, 4583), (1, 16896)]:
            x, _, _ = inputs = random_inputs(weights, batch, length)
            out = block(*inputs)
            assert update_error(out, reference(weights, *inputs), x) <= tolerance(weights)
            assert same_bits(block(*inputs), out)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True])
def test_a_long_sum_keeps_its_last_terms(portable):
    """Summed within Hopper's FP8 accumulators, the later half of these keys would hardly count."""
    backend = Backend("cuda", "bf16", portable)
    weights = attention_alone(small_weights(backend))
    weights.query_norm.mul_(0.1)
    x, vec, positions = random_inputs(weights, 1, 32768)
    x[:, :16384] += x[:, :1].clone()
    x[:, 16384:] += x[:, -1:].clone()
    with Block(backend, weights, attention_8bit=1, max_tokens=32768) as block:
        assert update_error(block(x, vec, positions), reference(weights, x, vec, positions), x) <= 0.015
