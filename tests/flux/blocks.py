"""The engine of ssb_engine_, weights in each format, and the error measure."""

import functools
from dataclasses import replace

import torch

from inlay import _native as native
from inlay.flux._block import arguments
from tests import tensors
from tests.oracles.flux import random_weights

# Neither product's width is a whole number of tiles.
SMALL = {"heads": 2, "mlp": 640}
DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.bfloat16}


@functools.lru_cache(3)
def weights_for(device, dtype=torch.bfloat16, form="half", heads=24, mlp=12288):
    if form == "half":
        return random_weights(device, dtype, heads, mlp)
    weights, per_row = weights_for(device, dtype, "half", heads, mlp), form == "fp8_per_row"
    return replace(weights.quantised(per_row), modulation=weights.modulation.quantised(per_row))


def small_weights(backend, form="half"):
    return weights_for(backend.device, DTYPES[backend.precision], form, **SMALL)


def tolerance(weights):
    return 0.02 if weights.linear1.scale is None and weights.linear2.scale is None else 0.06


def update_error(out, expected, x):
    """Of out - x, without the outliers, beside which bf16 has no room for an update."""
    ordinary = x.abs() < 100
    assert tensors.error(out[~ordinary], expected[~ordinary]) <= 2**-8
    return tensors.error((out.float() - x)[ordinary], (expected - x)[ordinary])


class Block(tensors.Engine):
    def __init__(self, backend, weights, **fields):
        hidden, joined = weights.linear2.weight.shape
        precision = native.PRECISIONS["f16" if weights.key_norm.dtype == torch.float16 else "bf16"]
        shape = {"heads": hidden // 128, "mlp_size": joined - hidden, "precision": precision}
        super().__init__("ssb_engine", native.ssb_config, backend, **shape, **fields)
        self.weights = weights

    def __call__(self, x, vec, positions, out=None, weights=None):
        out = self.memory.empty(x.shape, x.dtype) if out is None else out
        args, _ = arguments(weights or self.weights, x, vec, positions, out)
        self.call("ssb_engine_forward", args)
        return out
