"""Patching diffusers."""

import copy
import gc
import io

import accelerate
import pytest
import torch
from diffusers import FirstBlockCacheConfig, FluxTransformer2DModel
from safetensors.torch import load, load_file, save

from inlay import flux
from tests.flux.patched import Model, fuse_a_lora
from tests.tensors import error, same_bits

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_patched_transformer_matches_and_can_be_restored(device, dtype, fp8, tmp_path):
    model = Model(device.device, dtype)
    before, names = model(), list(model.net.state_dict())
    flux.patch(model.net, fp8=not fp8), flux.patch(model.net, fp8=fp8)
    assert model.error(fp8) <= (0.06 if fp8 else 0.02) and not same_bits(model(), before)
    with torch.inference_mode():
        assert same_bits(model(), copy.deepcopy(model)())
    model.net.save_pretrained(tmp_path)
    flux.unpatch(model.net)
    assert same_bits(model(), before) and list(model.net.state_dict()) == names
    model.net = FluxTransformer2DModel.from_pretrained(tmp_path, torch_dtype=dtype).to(device.device)
    assert same_bits(model(), before)
    flux.patch(model.net, fp8=fp8)
    assert model.error(fp8) <= (0.06 if fp8 else 0.02)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("fp8", [False, True])
def test_a_patched_transformer_of_flux_1s_width(fp8):
    model = Model("cuda", heads=24)
    flux.patch(model.net, fp8=fp8)
    assert model.error(fp8) <= (0.06 if fp8 else 0.02)


@pytest.mark.parametrize("fp8", [False, True])
def test_changed_moved_and_fused_parameters_are_followed(device, fp8):
    model = Model(device.device)
    flux.patch(model.net, fp8=fp8)
    first, blocks = model(), model.net.single_transformer_blocks
    blocks[0].proj_mlp.weight.neg_()
    blocks[1].attn.to_v.weight = torch.nn.Parameter(3 * blocks[1].attn.to_v.weight)
    assert model.error(fp8) <= 0.06 < error(model(), first)
    second = model()
    model.net.float().cpu().to(device.device, torch.bfloat16)
    assert same_bits(model(), second)
    for block in model.blocks():
        block.attn.fuse_projections()
    assert same_bits(model(), second)


@pytest.mark.parametrize("case", ["attention_mask", "gradients", "hooks", "bfloat16"])
def test_a_call_that_cannot_be_honoured_runs_the_original_and_warns_once(case):
    model, more = Model("cpu", torch.float32 if case == "bfloat16" else torch.bfloat16), {}
    if case == "attention_mask":
        more["joint_attention_kwargs"] = {"attention_mask": (torch.arange(79) % 3 > 0).view(1, 1, 1, 79)}
    for block in model.net.single_transformer_blocks if case == "hooks" else []:
        block.proj_out.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    for block in model.net.transformer_blocks if case == "hooks" else []:
        block.ff_context.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    with torch.set_grad_enabled(case == "gradients"):
        expected = model(**more)
        flux.patch(model.net)
        with pytest.warns(UserWarning, match=case) as caught:
            assert same_bits(model(**more), expected) and same_bits(model(**more), expected)
    assert sum("Inlay" in str(warning.message) for warning in caught) == 1


def test_another_model_is_refused():
    with pytest.raises(TypeError, match="Linear has no blocks of FLUX"):
        flux.patch(torch.nn.Linear(1, 1))


@pytest.mark.parametrize("fp8", [False, True])
def test_every_way_of_saving_gives_the_original_tensors(device, fp8, tmp_path):
    model = Model(device.device)
    original = {name: tensor.cpu().clone() for name, tensor in model.net.state_dict().items()}
    places = [parameter.data_ptr() for parameter in model.net.parameters()]
    flux.patch(model.net, fp8=fp8)
    for then in (lambda _: None, flux.unpatch):
        model(), then(model.net)
        accelerate.Accelerator(cpu=True).save_model(model.net, tmp_path)
        torch.save(model.net, pickled := io.BytesIO())
        whole = torch.load(io.BytesIO(pickled.getvalue()), "cpu", weights_only=False).state_dict()
        for saved in (load_file(tmp_path / "model.safetensors"), load(save(model.net.state_dict())), whole):
            assert saved.keys() == original.keys() and all(same_bits(saved[name], original[name]) for name in saved)
    assert places == [parameter.data_ptr() for parameter in model.net.parameters()]


def write_through_data(net):
    for block in net.single_transformer_blocks:
        block.proj_out.weight.data.neg_()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("change", [fuse_a_lora, write_through_data])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_change_that_pytorch_does_not_track_shows_in_the_next_call(device, fp8, change, mode):
    with mode():
        model = Model(device.device)
        flux.patch(model.net, fp8=fp8)
        before = model()
        change(model.net)
        assert model.error(fp8) <= (0.06 if fp8 else 0.02) and error(model(), before) > 0.12


def test_8_bit_attention_is_a_choice_of_its_own(device):
    model = Model(device.device)
    flux.patch(model.net)
    plain = model()
    flux.patch(model.net, attention_8bit=True)
    assert model.error(fp8=False) <= 0.02 and same_bits(model(), plain) == (device.device == "cpu")


def test_fp8_keeps_no_copy(device):
    def tensor_bytes():
        gc.collect()
        return sum(found.nbytes for found in gc.get_objects() if type(found) is torch.Tensor)

    model = Model(device.device)
    flux.patch(model.net), model()
    before = tensor_bytes()
    flux.patch(model.net, fp8=True), model()
    assert tensor_bytes() <= before


STEPS = {
    "patch": flux.patch,
    "unpatch": flux.unpatch,
    "enable": lambda net: net.enable_cache(FirstBlockCacheConfig(threshold=0)),
    "disable": lambda net: net.disable_cache(),
    "hook": lambda net: [
        accelerate.hooks.add_hook_to_module(m, accelerate.hooks.ModelHook()) for m in net.single_transformer_blocks
    ],
    "unhook": accelerate.hooks.remove_hook_from_submodules,
}


@pytest.mark.parametrize(
    "steps",
    [
        "enable disable patch",
        "enable patch disable",
        "patch enable disable",
        "enable patch",
        "patch enable patch",
        "patch enable unpatch disable",
        "patch enable unpatch disable patch",
        "hook patch",
        "hook patch unhook",
        "patch hook unpatch unhook",
    ],
)
def test_hooks_come_and_go_without_switching_the_patch(steps):
    model, is_patched = Model("cpu"), [step for step in steps.split() if "patch" in step][-1] == "patch"
    original = model()
    flux.patch(model.net)
    patched = model()
    flux.unpatch(model.net)
    for step in steps.split():
        STEPS[step](model.net)
    with model.net.cache_context("cond"):
        assert same_bits(model(), patched if is_patched else original) and not same_bits(patched, original)


@pytest.mark.parametrize("change", ["activation", "epsilon", "bias"])
def test_a_block_that_was_rebuilt_runs_the_original(change):
    model = Model("cpu")
    for block in model.net.single_transformer_blocks:
        if change == "activation":
            block.act_mlp = torch.nn.SiLU()
        elif change == "epsilon":
            block.attn.norm_k.eps = 0.1
        else:
            block.proj_mlp.bias = None
    for block in model.net.transformer_blocks:
        if change == "activation":
            block.ff_context.net[0].approximate = "none"
        elif change == "epsilon":
            block.norm2.eps = 0.1
        else:
            block.attn.add_v_proj.bias = None
    expected = model()
    flux.patch(model.net)
    with pytest.warns(UserWarning, match="not those of FLUX"):
        assert same_bits(model(), expected)


@pytest.mark.usefixtures("may_run_the_original")
@pytest.mark.parametrize(
    "shapes",
    [{"temb": [256]}, {"temb": [3, 256]}, {"text": [1, 3, 256]}, {"table": [8, 127]}, {"table": [2, 8, 128]}],
    ids=str,
)
def test_inputs_that_the_original_refuses_are_refused(shapes):
    model = Model("cpu")
    shapes = {"image": [2, 5, 256], "text": [2, 3, 256], "temb": [2, 256], "table": [8, 128]} | shapes
    *inputs, table = (torch.randn(shape).bfloat16() for shape in shapes.values())
    for change in (flux.unpatch, flux.patch):
        change(model.net)
        with pytest.raises((RuntimeError, IndexError)):
            model.net.single_transformer_blocks[0](*inputs, (table, table))
        # A double block broadcasts the text.
        if len(inputs[1]) == 2:
            with pytest.raises((RuntimeError, IndexError, ValueError)):
                model.net.transformer_blocks[0](*inputs, (table, table))
