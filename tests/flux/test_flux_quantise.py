"""Holding a model of diffusers in FP8 alone."""

import copy
import io

import accelerate
import pytest
import torch
from diffusers import FluxTransformer2DModel

from inlay import flux
from inlay.flux._fp8_linear import Fp8Linear
from tests.flux.patched import Model, add_a_lora, fuse_a_lora
from tests.tensors import error, same_bits

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")


def size(net):
    return sum(tensor.nbytes for tensor in [*net.parameters(), *net.buffers()])


def quantised(device="cpu", dtype=torch.bfloat16):
    model = Model(device, dtype, single_blocks=1)
    flux.quantise(model.net), flux.patch(model.net)
    return model


def fp8_layer(seed=0):
    torch.manual_seed(seed)
    layer = torch.nn.Linear(64, 32, dtype=torch.bfloat16)
    layer.weight.mul_(torch.logspace(-9, 9, 32)[:, None].bfloat16())[0] = 0
    before = layer.weight.clone()
    Fp8Linear.convert(layer, seed)
    return layer, before


def test_the_blocks_take_half_the_memory_and_keep_it_so(device):
    model = Model(device.device, single_blocks=1)
    before, expected = sum(map(size, model.blocks())), model.expected()
    flux.quantise(model.net), flux.patch(model.net)
    ours = model()
    assert error(ours, expected) <= 0.1 and model.error() <= (0.02 if device.device == "cpu" else 0.06)
    model.net.float().cpu().to(device.device, torch.bfloat16), flux.quantise(model.net)
    assert same_bits(model(), ours) and sum(map(size, model.blocks())) <= 0.52 * before


def test_the_blocks_are_nearly_all_of_flux_1():
    with torch.device("meta"):
        net = FluxTransformer2DModel(guidance_embeds=True)
    layers = [layer for name, layer in net.named_modules() if "blocks" in name and type(layer) is torch.nn.Linear]
    saved = sum(layer.weight.numel() - 4 * layer.out_features for layer in layers)
    assert 1 - saved / (2 * net.num_parameters()) <= 0.51


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_saving_copying_and_unpatching_keep_every_value(dtype, tmp_path):
    model = quantised(dtype=dtype)
    ours, held = model(), size(model.net)
    model.net.save_pretrained(tmp_path), torch.save(model.net, pickled := io.BytesIO())
    loaded = FluxTransformer2DModel.from_pretrained(tmp_path, torch_dtype=dtype)
    assert list(model.net.state_dict()) == list(model.twin.state_dict())
    for other in (copy.deepcopy(model.net), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)):
        assert same_bits(other(**model.inputs).sample, ours) and size(other) == held
    flux.unpatch(model.net)
    assert same_bits(model(), loaded(**model.inputs).sample) and size(model.net) == held
    flux.quantise(loaded), flux.patch(loaded)
    assert same_bits(loaded(**model.inputs).sample, ours)


def test_a_later_lora_applies_fused_or_not(device):
    model = quantised(device.device)
    model.twin.load_state_dict(model.net.state_dict())
    plain, held, most = model(), size(model.net), 0.02 if device.device == "cpu" else 0.06
    add_a_lora(model.net), add_a_lora(model.twin), model.twin.load_state_dict(model.net.state_dict())
    expected = model.expected()
    with pytest.warns(UserWarning, match="adapters"):
        assert error(model(), expected) <= most < error(plain, expected) / 3 and size(model.net) < 1.05 * held
    with pytest.warns(UserWarning, match="16 bits again"):
        model.net.fuse_lora(), model.net.unload_lora()
    assert error(model(), expected) <= most
    flux.quantise(model.net)
    assert error(model(), expected) <= 0.1 and size(model.net) == held


def test_a_change_below_fp8s_step_outlasts_the_next_rounding():
    model = quantised()
    before = model.blocks()[1].proj_mlp.weight.float()
    with pytest.warns(UserWarning, match="16 bits again"):
        fuse_a_lora(model.net, alpha=0.08)
    change = model.blocks()[1].proj_mlp.weight.float() - before
    flux.quantise(model.net)
    kept = model.blocks()[1].proj_mlp.weight.float() - before
    assert error(before + change, before) < 0.015 and 0.97 < (kept * change).sum() / change.square().sum() < 1.03


def test_rounding_in_each_call_warns_of_weights_that_were_in_fp8():
    model = Model("cpu", single_blocks=1)
    flux.patch(model.net, fp8=True)
    weight = model.blocks()[1].proj_mlp.weight
    weight.copy_(ROUNDINGS["by row"](weight)), fuse_a_lora(model.net, alpha=0.08)
    with pytest.warns(UserWarning, match="in FP8 before.*quantise"):
        flux.patch(model.net, fp8=True)
    flux.patch(model.net)
    flux.quantise(model.net), flux.patch(model.net, fp8=True)


def through_a_layer(weight):
    layer = torch.nn.Linear(*weight.shape[::-1], dtype=weight.dtype)
    layer.weight.copy_(weight), Fp8Linear.convert(layer, 0)
    return layer.weight.float()


ROUNDINGS = {
    "quantise": through_a_layer,
    "by row": lambda weight: flux.Linear(weight, weight[:, 0]).quantised().dequantised(),
    "as a whole": lambda weight: flux.Linear(weight, weight[:, 0]).quantised(per_row=False).dequantised(),
}


@pytest.mark.parametrize("share", [0.003, 0.01, 0.03, 0.1])
@pytest.mark.parametrize("name", ROUNDINGS)
def test_a_change_to_a_16_bit_copy_of_rounded_weights_outlasts_the_next_rounding(name, share):
    """Nothing but its values says that such a copy, saved and loaded, was in FP8."""
    torch.manual_seed(1)
    original = torch.randn(512, 1024).bfloat16()
    before = ROUNDINGS[name](original).bfloat16()
    changed = (before + share * torch.randn(before.shape)).bfloat16()
    kept, change = ROUNDINGS[name](changed) - before, changed.float() - before
    assert 0.95 < (kept * change).sum() / change.square().sum() < 1.05
    # Other weights go to the nearest value. At random, their error would be 0.037.
    assert error(ROUNDINGS[name](original), original) < 0.027


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_any_size_round_well_and_only_once(seed):
    layer, before = fp8_layer(seed)
    rounded = layer.weight.clone()
    assert not rounded[0].any() and max(map(error, rounded[1:], before[1:])) <= 0.04
    with pytest.warns(UserWarning, match="16 bits again"):
        layer.widen()
    Fp8Linear.convert(layer, seed)
    assert layer.is_fp8() and torch.equal(layer.weight, rounded)


def add_through_data(layer):
    layer.weight.data += 1


WRITES = {
    "in place": lambda layer: layer.weight.mul_(3),
    "through data": add_through_data,
    "a row": lambda layer: layer.weight.detach().T[3].fill_(2),
    "an item": lambda layer: layer.weight.__setitem__((1, 2), 5),
    "a chunk": lambda layer: layer.weight.chunk(2)[1].neg_(),
    "out": lambda layer: torch.neg(layer.weight, out=layer.weight.data),
    "new data": lambda layer: setattr(layer.weight, "data", -layer.weight),
    "state dict": lambda layer: layer.load_state_dict({name: -each for name, each in layer.state_dict().items()}),
    "type": lambda layer: layer.type(torch.float32),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_any_write_has_the_effect_that_it_has_on_a_plain_layer(write, mode):
    (layer, _), plain = fp8_layer(), torch.nn.Linear(64, 32, dtype=torch.bfloat16)
    plain.load_state_dict(layer.state_dict())
    with mode():
        x = torch.randn(3, 64).bfloat16()
        assert same_bits(layer(x), plain(x)) and layer.is_fp8()
        with pytest.warns(UserWarning, match="16 bits again"):
            WRITES[write](layer), WRITES[write](plain)
        assert same_bits(layer.weight, plain.weight)


@pytest.mark.parametrize("case", ["offloaded", "float32"])
def test_a_model_that_cannot_be_quantised_is_left_as_it_is(case):
    model = Model("cpu", single_blocks=1)
    accelerate.cpu_offload(model.net, "cpu") if case == "offloaded" else model.blocks()[-1].proj_out.float()
    with pytest.raises(ValueError, match=case):
        flux.quantise(model.net)
    assert not any(isinstance(layer, Fp8Linear) for layer in model.net.modules())
