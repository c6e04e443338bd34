"""The block of ssb_engine_forward against diffusers' in FP32."""

import itertools
from dataclasses import replace

import pytest
import torch

import flux_peer
from inlay._native import WEIGHT_FORMATS
from inlay.flux import Linear
from tests.client import CPU, Backend
from tests.flux.blocks import DTYPES, SMALL, Block, small_weights, tolerance, update_error, weights_for
from tests.oracles.flux import random_inputs, reference
from tests.tensors import error, same_bits

# Their references take gigabytes each, so parallel workers run them one at a time.
LARGE = pytest.mark.xdist_group("large blocks")


def add_hazards(x):
    """Outliers as FLUX.1-dev has them, in a few channels of a few tokens, and a row of zeros."""
    x[:, 3::97, 5], x[:, 3::194, 130] = 90_000, -60_000
    x[0, 2:3] = 0
    return x


def checked(block, x, vec, positions, weights=None):
    weights = weights or block.weights
    measured = update_error(block(x, vec, positions, weights=weights), reference(weights, x, vec, positions), x)
    assert measured <= tolerance(weights)
    return measured


@pytest.mark.parametrize("form", WEIGHT_FORMATS)
def test_a_small_shape_at_every_size(backend, form):
    with Block(backend, small_weights(backend, form), max_tokens=9000, max_batch=9) as block:
        for batch, length in [(1, 1), (2, 7), (9, 65), (1, 128), (3, 193), (2, 385), (1, 1280), (9, 999)]:
            x, vec, positions = random_inputs(block.weights, batch, length)
            checked(block, add_hazards(x), vec, positions)


@pytest.mark.parametrize(
    ("heads", "mlp"), [(1, 128), (3, 1536), pytest.param(64, 32768, marks=[pytest.mark.full, LARGE])]
)
@pytest.mark.parametrize("form", ["half", "fp8"])
def test_other_shapes(device, heads, mlp, form):
    with Block(device, weights_for(device.device, torch.bfloat16, form, heads, mlp), max_tokens=140) as block:
        checked(block, *random_inputs(block.weights, 2, 70))


def test_attention_alone(backend):
    """The MLP is most of the update, and could hide a fault of the norms, RoPE or attention. Here it is off."""
    weights = small_weights(backend)
    matrix = weights.linear2.weight * 8
    matrix[:, 256:] = 0
    with Block(backend, replace(weights, linear2=Linear(matrix, 0 * weights.linear2.bias))) as block:
        for length in (7, 129, 1000):
            checked(block, *random_inputs(weights, 2, length))


@pytest.mark.parametrize(("size", "outlier"), [(1e-5, 0), (0.02, 1), (0.2, 0), (1, 3000), (20, 0), (1e5, 0)])
def test_fp8_keeps_its_accuracy_at_any_size_of_the_mlp(backend, size, outlier):
    """The first product rounds each strip of a row before the row's scale is known. Attention is off, and the second
    product ignores the outlier, so the error is that of the ordinary columns.
    """
    weights = weights_for(backend.device, DTYPES[backend.precision], "fp8_per_row", **SMALL)
    first, second = (replace(layer, bias=0 * layer.bias) for layer in (weights.linear1, weights.linear2))
    sizes = torch.ones_like(first.scale)
    sizes[512:768], sizes[768:] = 0, size
    first.bias[768 + 200] = outlier
    matrix = second.weight.clone()
    matrix.view(torch.uint8)[:, 256 + 200] = 0
    first, second = replace(first, scale=first.scale * sizes), Linear(matrix, second.bias, second.scale / size)
    with Block(backend, replace(weights, linear1=first, linear2=second), max_tokens=140) as block:
        assert checked(block, *random_inputs(weights, 2, 70)) <= 0.045


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_fp8_hides_no_bad_value_of_the_mlp(backend, poison):
    weights = small_weights(backend, "fp8")
    first = replace(weights.linear1, bias=weights.linear1.bias.clone())
    first.bias[-1] = poison
    with Block(backend, replace(weights, linear1=first), max_tokens=20) as block:
        assert not block(*random_inputs(weights, 1, 20)).isfinite().any()


def test_each_matrix_has_a_format_of_its_own(device):
    forms = [small_weights(device, form) for form in WEIGHT_FORMATS]
    with Block(device, forms[0]) as block:
        inputs = random_inputs(forms[0], 2, 33)
        for first, second, third in itertools.product(forms, repeat=3):
            checked(block, *inputs, replace(first, linear1=second.linear1, linear2=third.linear2))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["fp8", "fp8_per_row"])
def test_widening_gives_what_fp8_products_give(form):
    backend = Backend("cuda", "bf16", portable=True)
    weights = small_weights(backend, form)
    with Block(backend, weights) as native, Block(backend, weights, widen_fp8=1) as widened:
        x, vec, positions = random_inputs(weights, 2, 300)
        checked(widened, add_hazards(x), vec, positions)
        assert update_error(widened(x, vec, positions), native(x, vec, positions).float(), x) < 0.005
        broken = replace(weights.linear2, weight=weights.linear2.weight.clone())
        broken.weight.view(torch.uint8)[9, 700] = 0x7F
        assert widened(x, vec, positions, weights=replace(weights, linear2=broken))[..., 9].isnan().all()


@pytest.mark.parametrize("form", ["half", "fp8"])
def test_each_item_has_its_own_positions(device, form):
    with Block(device, small_weights(device, form)) as block:
        items = [random_inputs(block.weights, 1, 150, seed) for seed in range(3)]
        x, vec, positions = (torch.cat(parts) for parts in zip(*((x, v, p[None]) for x, v, p in items), strict=True))
        positions[1] = positions[1].flip(0)
        for out, item, table in zip(block(x, vec, positions), items, positions, strict=True):
            assert error(out, block(*item[:2], table)[0]) < 1e-3
            assert update_error(out[None], reference(block.weights, *item[:2], table), item[0]) <= tolerance(
                block.weights
            )


@pytest.mark.parametrize("form", ["half", "fp8"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_bad_value_stays_visible_and_in_its_item(backend, form, poison):
    with Block(backend, small_weights(backend, form)) as block:
        x, vec, positions = random_inputs(block.weights, 3, 77)
        clean = block(x, vec, positions)
        x[1, 0, 3] = x[1, -1, 3] = poison
        out = block(x, vec, positions)
    assert out[1].isnan().all() and same_bits(out[::2], clean[::2])


@pytest.mark.parametrize("form", ["half", "fp8"])
def test_a_large_nearly_constant_row_keeps_its_variance(device, form):
    """mean(x²) - mean² would give noise here. The row is the only key, so every error reaches the other token."""
    with Block(device, small_weights(device, form)) as block:
        x, vec, positions = random_inputs(block.weights, 1, 2)
        x[0, 0] = 65536
        x[0, 0, 7] = 65280
        checked(block, x, vec, positions)


def test_all_zeros_give_no_scale_of_zero(device):
    weights = small_weights(device, "fp8")
    unbiased = {
        name: replace(layer, bias=0 * layer.bias) for name, layer in vars(weights).items() if "norm" not in name
    }
    with Block(device, replace(weights, **unbiased)) as block:
        x, vec, positions = random_inputs(weights, 1, 5)
        assert (block(0 * x, 0 * vec, positions) == 0).all()


@pytest.mark.parametrize("form", ["half", "fp8"])
@pytest.mark.parametrize(("batch", "length"), [(2, 7), pytest.param(1, 1280, marks=pytest.mark.full)])
def test_flux_1_on_the_cpu(form, batch, length):
    with Block(CPU, weights_for("cpu", torch.bfloat16, form), max_tokens=batch * length) as block:
        x, vec, positions = random_inputs(block.weights, batch, length)
        checked(block, add_hazards(x), vec, positions)


@pytest.mark.gpu
@pytest.mark.full
@LARGE
@pytest.mark.parametrize("form", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    "path", [Backend("cuda", "bf16"), Backend("cuda", "f16"), Backend("cuda", "bf16", True)], ids=str
)
def test_flux_1_at_real_sizes(path, form, record_property):
    weights = weights_for("cuda", DTYPES[path.precision], form)
    if form == "fp8":
        weights = replace(weights, modulation=weights_for("cuda", DTYPES[path.precision]).modulation)
    with Block(path, weights, max_tokens=16896) as block:
        for batch, length in [(1, 1), (2, 1), (1, 7), (2, 7), (1, 1280), (2, 1280), (2, 4583), (1, 4608), (1, 16896)]:
            x, vec, positions = random_inputs(weights, batch, length)
            measured = checked(block, add_hazards(x), vec, positions)
            record_property("error", measured)
            if path.precision == "bf16" and form != "fp8_per_row":
                peer = flux_peer.block(weights, x, vec, positions)
                assert measured <= 1.25 * update_error(peer, reference(weights, x, vec, positions), x)
