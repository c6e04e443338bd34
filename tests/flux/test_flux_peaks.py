"""Attention weighs later keys against the first tile's largest score, until one is too far above it."""

from dataclasses import replace

import pytest
import torch

from inlay.flux import Linear
from tests.flux.blocks import Block, small_weights, update_error
from tests.oracles.flux import random_inputs, reference


@pytest.mark.parametrize("gain", [2, 5])
def test_scores_that_rise_from_tile_to_tile(backend, gain):
    """All tokens are nearly the same, and RoPE turns each by more. So a late query's scores rise by up to 22·gain²."""
    weights, length = small_weights(backend), 700
    first, second = weights.linear1.weight.clone(), weights.linear2.weight * 8
    first[256:512], second[:, 256:] = first[:256], 0
    norms = {name: torch.full_like(weights.key_norm, gain) for name in ("query_norm", "key_norm")}
    linears = {"linear1": Linear(first, 0 * weights.linear1.bias), "linear2": Linear(second, 0 * weights.linear2.bias)}
    weights = replace(weights, **norms, **linears)
    x, vec, positions = random_inputs(weights, 1, length)
    x = (x[:, :1] + 0.02 * x).to(x.dtype)
    angles = torch.linspace(0, torch.pi, length, device=x.device)[:, None].expand(-1, 64)
    positions = torch.stack([angles.cos(), angles.sin()], -1)
    with Block(backend, weights) as block:
        assert update_error(block(x, vec, positions), reference(weights, x, vec, positions), x) <= 0.012
