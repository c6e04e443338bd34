"""The ComfyUI node, as `make comfyui` packs it. INLAY_TEST_COMFYUI names a real source tree to use for the stand-in."""

import importlib.util
import os
import runpy
import sys
from collections import Counter
from functools import partial

import pytest
import torch

from tests.integrations import comfyui_hosts as hosts
from tests.integrations.comfyui_hosts import BATCH, DEPTH, FP8, IMAGE, TEXT, WIDTH, normal
from tests.support import ROOT
from tests.tensors import error, same_bits

TREE = os.environ.get("INLAY_TEST_COMFYUI")
TOLERANCE = 0.04
EVERY_BLOCK = {"double_stream": DEPTH, "single_stream": DEPTH}
STORAGES = [torch.bfloat16, torch.float16, FP8, torch.float8_e5m2, "scaled"]


@pytest.fixture(scope="module")
def host():
    with pytest.MonkeyPatch.context() as monkeypatch:
        yield hosts.SourceTree(monkeypatch, TREE) if TREE else hosts.StandIn(monkeypatch)


@pytest.fixture(scope="module")
def package(host, tmp_path_factory):
    """Imported as ComfyUI does, by its path, and with no library but its own."""
    folder = tmp_path_factory.mktemp("custom_nodes") / "inlay_flux"
    runpy.run_path(ROOT / "integrations/comfyui/make_folder.py")["package"](folder)
    spec = importlib.util.spec_from_file_location(str(folder), folder / "__init__.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.delenv("INLAY_LIBRARY")
        spec.loader.exec_module(module)
    assert module.inlay._native.PATH.startswith(str(folder))
    yield module
    module.blocks._layers.release()


@pytest.fixture
def node(package):
    kind = package.NODE_CLASS_MAPPINGS["InlayFlux"]
    defaults = {name: form[1]["default"] for name, form in kind.INPUT_TYPES()["required"].items() if form[1:]}
    return lambda model, **options: getattr(kind(), kind.FUNCTION)(model=model, **defaults | options)[0]


@pytest.fixture
def ran(package, monkeypatch):
    """How many blocks of each kind ran on Inlay, in each pass. The real tree's sampler makes two."""
    counts, layers = Counter(), package.blocks._layers

    def counted(name, block, *arguments, **options):
        counts[name] += 0.5 if TREE else 1
        return block(*arguments, **options)

    for name in EVERY_BLOCK:
        monkeypatch.setattr(layers, name, partial(counted, name, getattr(layers, name)))
    with torch.inference_mode():
        yield counts


def lora(model):
    """On every matrix of the blocks."""
    layers = model.get_model_object("diffusion_model").named_modules()
    shapes = {
        name: layer.weight.shape
        for name, layer in layers
        if "blocks" in name and hasattr(layer, "weight_function") and layer.weight is not None
    }
    return {
        name: (normal(seed, 4, inputs) / inputs**0.5, 0.3 * normal(seed + 99, outputs, 4))
        for seed, (name, (outputs, inputs)) in enumerate(shapes.items())
    }


@pytest.mark.parametrize("fp8_products", [True, False])
@pytest.mark.parametrize("storage", STORAGES, ids=str)
def test_both_kinds_of_block_are_replaced_in_a_clone(host, node, ran, storage, fp8_products):
    model = host.model(storage)
    expected, ours = host.sample(model), host.sample(node(node(model), fp8_products=fp8_products))
    assert error(ours, expected) <= TOLERANCE and ours.dtype == expected.dtype
    assert same_bits(host.sample(model), expected) and ran == EVERY_BLOCK


@pytest.mark.parametrize("low_memory", [False, True])
@pytest.mark.parametrize("storage", [torch.bfloat16, FP8, "scaled"], ids=str)
def test_a_lora_applies_before_or_after_the_node_and_goes_again(host, node, ran, storage, low_memory):
    model = host.model(storage)
    patched, styled = node(model), host.with_lora(model, lora(model))
    plain = host.sample(patched, low_memory)
    expected, ours = host.sample(styled, low_memory), host.sample(node(styled), low_memory)
    assert error(ours, expected) <= TOLERANCE < error(plain, expected) / 4
    assert same_bits(host.sample(host.with_lora(patched, lora(model)), low_memory), ours)
    assert same_bits(host.sample(patched, low_memory), plain) and ran == dict.fromkeys(EVERY_BLOCK, 4 * DEPTH)


@pytest.mark.skipif(bool(TREE), reason="gives the stand-in the calls of later versions")
def test_what_later_versions_lend_is_given_back(host, node, ran, monkeypatch):
    import comfy.ops

    model, lent, cast = host.model(torch.bfloat16), [], comfy.ops.cast_bias_weight
    styled = host.with_lora(model, lora(model))
    expected = host.sample(node(styled), low_memory=True)

    def lend(layer, offloadable, **wanted):
        assert offloadable and not lent
        lent.append(layer)
        return *cast(layer, **wanted), "receipt"

    def take_back(layer, _weight, _bias, receipt):
        assert (lent.pop(), receipt) == (layer, "receipt")
        comfy.ops.TRANSFER.fill_(0xFF)

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lend)
    monkeypatch.setattr(comfy.ops, "uncast_bias_weight", take_back, raising=False)
    assert same_bits(host.sample(node(styled), low_memory=True), expected) and not lent


def test_a_controlnets_residuals_are_added(host, node, ran):
    model, residuals = host.model(torch.bfloat16), normal(7, 2, BATCH, IMAGE, WIDTH).bfloat16()
    control = {"input": [residuals[0], None], "output": [residuals[1], None]}
    expected = host.sample(model, control=control)
    assert error(host.sample(node(model), control=control), expected) <= TOLERANCE and ran == EVERY_BLOCK
    assert error(host.sample(model), expected) > 4 * TOLERANCE


@pytest.mark.parametrize("ours_first", [False, True])
def test_another_nodes_replacement_stays_and_may_call_ours(host, node, ran, ours_first):
    def other(model):
        model = model.clone()
        model.set_model_patch_replace(lambda inputs, _: inputs, "dit", "double_block", 0)
        model.set_model_patch_replace(
            lambda inputs, extras: {"img": -extras["original_block"](inputs)["img"]}, "dit", "single_block", 1
        )
        return model

    model = host.model(torch.bfloat16)
    ours = host.sample(other(node(model)) if ours_first else node(other(model)))
    assert error(ours, host.sample(other(model))) <= TOLERANCE and ran == EVERY_BLOCK | {"double_stream": DEPTH - 1}


@pytest.mark.parametrize(
    "case", ["mask", "replaces attention", "attn1_patch", "hooked", "quantised format", "bfloat16"]
)
def test_a_call_that_cannot_be_honoured_runs_comfyuis_block_and_says_why_once(host, node, ran, case, caplog):
    model, more = host.model(torch.float32 if case == "bfloat16" else torch.bfloat16), {}
    options, transformer = model.model_options["transformer_options"], model.get_model_object("diffusion_model")
    last_layers = [block.img_mlp[2] for block in transformer.double_blocks]
    last_layers += [block.linear2 for block in transformer.single_blocks]
    if case == "mask":
        more["mask"] = normal(3, 1, TEXT + IMAGE, TEXT + IMAGE).bfloat16()
    elif case == "replaces attention":
        options["optimized_attention_override"] = lambda attend, *arguments, **named: -attend(*arguments, **named)
    elif case == "attn1_patch":
        options["patches"] = {case: [lambda *_arguments, **_named: {}]}
    elif case == "hooked":
        for layer in last_layers:
            layer.register_forward_hook(lambda _layer, _inputs, result: 2 * result)
    elif case == "quantised format":
        for layer in last_layers:
            layer.__class__ = type("OfAnotherNode", (type(layer),), {"__module__": __name__})
    else:
        model.model.dtype = torch.float32
    assert same_bits(host.sample(node(model), **more), host.sample(model, **more)) and not ran
    [message] = [message for message in caplog.messages if "Inlay" in message]
    assert case in message


def test_a_model_with_other_blocks_is_refused(host, node):
    model = host.model(torch.bfloat16)
    for block in model.get_model_object("diffusion_model").single_blocks:
        block.mlp_act = torch.nn.SiLU()
    with pytest.raises(ValueError, match=r"not those of FLUX\.1"):
        node(model)
