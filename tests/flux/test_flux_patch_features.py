"""The patch beside torch.compile, offloading, caches, ControlNets and adapters."""

import warnings

import accelerate
import diffusers
import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor
from torch._dynamo.testing import CompileCounterWithBackend

from inlay import _native as native
from inlay import flux
from inlay.flux import _block, _diffusers, _layers
from tests.client import SIMULATED
from tests.flux.patched import Model, add_a_lora
from tests.tensors import GuardedEngines, error, same_bits

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")
in_either_form = pytest.mark.parametrize("quantised", [False, pytest.param(True, marks=pytest.mark.full)])


def patched(device, quantised=False, **sizes):
    model = Model(device, **{"single_blocks": 1} | sizes)
    if quantised:
        flux.quantise(model.net)
    flux.patch(model.net)
    return model


@pytest.mark.parametrize("form", ["bf16", "f16", "quantised", "fused"])
def test_each_stream_of_a_double_block_matches_in_guarded_memory(device, form, monkeypatch):
    """The error is that of the update, since the streams themselves would hide a wrong one."""
    dtype = torch.float16 if form == "f16" else torch.bfloat16
    model, is_fp8 = Model(device.device, dtype, single_blocks=1), form in ("quantised", "fused")
    if form == "fused":
        model.net.fuse_qkv_projections(), model.twin.fuse_qkv_projections()
    if is_fp8:
        flux.quantise(model.net)
    model.twin.load_state_dict(model.net.state_dict())
    flux.patch(model.net)
    image, text, vec = (torch.randn(2, *rows, 256, device=device.device).to(dtype) for rows in ([21], [6], []))
    rotary = model.net.pos_embed(torch.randint(30, (27, 3), device=device.device))
    with (
        GuardedEngines("flux_blocks", native.flux_blocks_config, device) as doubles,
        GuardedEngines("ssb_engine", native.ssb_config, device) as singles,
    ):
        monkeypatch.setattr(_layers, "_engines", doubles), monkeypatch.setattr(_block, "_engines", singles)
        if SIMULATED:
            monkeypatch.setattr(_layers, "_stream_type", lambda _device: torch.bfloat16)
        for ours, theirs in zip(
            model.blocks(), [*model.twin.transformer_blocks, *model.twin.single_transformer_blocks], strict=True
        ):
            before = text.clone(), image.clone()
            results, expected = ours(image, text, vec, rotary), theirs(image.float(), text.float(), vec.float(), rotary)
            for x, kept, result, reference in zip((text, image), before, results, expected, strict=True):
                assert error(result.float() - x, reference - x) <= (
                    0.1 if is_fp8 and device.engine_device == "cuda" else 0.02
                )
                assert same_bits(x, kept) and result.dtype == dtype
            text, image = results


def test_a_step_makes_one_position_table_and_never_joins_the_streams(monkeypatch):
    model, tables, joins, cat = patched("cpu", double_blocks=2, single_blocks=2), [], [], torch.cat
    monkeypatch.setattr(_diffusers, "position_table", lambda *rotary: tables.append(1) or flux.position_table(*rotary))
    monkeypatch.setattr(
        torch, "cat", lambda parts, *axis, **named: joins.append(parts[0].ndim) or cat(parts, *axis, **named)
    )
    model()
    assert len(tables) == 1 and 3 not in joins and _diffusers._positions.last is None


def test_a_table_that_changes_between_blocks_is_followed():
    model = patched("cpu")
    (first, second), rotary = model.blocks(), model.net.pos_embed(torch.randint(30, (8, 3)))
    inputs = [torch.randn(1, *rows, 256).bfloat16() for rows in ([5], [3], [])]
    first(*inputs, rotary), rotary[1].neg_()
    assert same_bits(second(*inputs, rotary)[1], second(*inputs, [part.clone() for part in rotary])[1])


@pytest.fixture
def compiler():
    torch.compiler.reset()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


def operators(compiler):
    targets = [str(node.target) for graph in compiler.graphs for node in graph.graph.nodes]
    return [target.split(".")[1] for target in targets if target.startswith("inlay.")]


def test_repeated_blocks_compile_once_for_each_kind(device, compiler):
    model = patched(device.device, quantised=True, double_blocks=1, single_blocks=2)
    expected = model()
    model.net.compile_repeated_blocks(fullgraph=True, backend=compiler)
    assert same_bits(model(), expected) and operators(compiler) == ["flux_double_stream", "flux_single_stream"]


@pytest.mark.full
@in_either_form
def test_a_whole_graph_follows_weights_sizes_and_unpatching(quantised, compiler):
    model = patched("cpu", quantised)
    compiled = torch.compile(model.net, fullgraph=True, backend=compiler)
    assert same_bits(compiled(**model.inputs).sample, model())
    assert operators(compiler) == ["flux_double_stream", "flux_single_stream"]
    model.blocks()[0].attn.to_v.bias.data.add_(1)
    assert same_bits(compiled(**model.inputs).sample, model()) and compiler.frame_count == 1
    for tokens in (33, 20):
        model.inputs["hidden_states"] = model.inputs["hidden_states"][:, :tokens].contiguous()
        model.inputs["img_ids"] = model.inputs["img_ids"][:tokens]
        assert same_bits(compiled(**model.inputs).sample, model()) and compiler.frame_count == 2
    ours = model()
    flux.unpatch(model.net)
    assert same_bits(compiled(**model.inputs).sample, model()) and not same_bits(model(), ours)


@pytest.mark.full
@pytest.mark.early
def test_inductor_compiles_a_whole_graph(device):
    torch.compiler.reset()
    model = patched(device.device, quantised=True, single_blocks=2)
    assert error(torch.compile(model.net, fullgraph=True)(**model.inputs).sample, model()) <= 0.06


@pytest.mark.full
@in_either_form
def test_a_whole_graph_may_hold_original_blocks(quantised, compiler):
    model = patched("cpu", quantised)
    add_a_lora(model.net)
    with pytest.warns(UserWarning, match="adapters"):
        ours = torch.compile(model.net, fullgraph=True, backend=compiler)(**model.inputs).sample
    flux.unpatch(model.net)
    assert same_bits(ours, model()) and not operators(compiler)


@pytest.mark.gpu
@pytest.mark.skipif(SIMULATED, reason="needs PyTorch's CUDA")
def test_a_patched_step_can_be_captured():
    model, graph, stream = patched("cuda", quantised=True), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        model()
    with torch.cuda.graph(graph, stream=stream):
        out = model()
    model.inputs["img_ids"].add_(1), model.inputs["hidden_states"].neg_()
    graph.replay()
    assert same_bits(out, model())


def in_groups(kind, **options):
    def offload(net, device):
        net.enable_group_offload(device, offload_type=kind, use_stream=device.type == "cuda", **options)

    return offload


OFFLOADS = {
    "model": accelerate.cpu_offload_with_hook,
    "sequential": accelerate.cpu_offload,
    "blocks": in_groups("block_level", num_blocks_per_group=1),
    "leaves": in_groups("leaf_level"),
}


@in_either_form
@pytest.mark.parametrize("offload", OFFLOADS)
def test_an_offloaded_model_runs_on_inlay(device, offload, quantised):
    model = patched(device.device, quantised)
    expected = model()
    if quantised:
        flux.unpatch(model.net)
    OFFLOADS[offload](model.net.cpu(), torch.device(device.device))
    if quantised:
        flux.patch(model.net)
    # Sequential offload works from the state dict, which is 16-bit.
    most = 0.06 if quantised and offload == "sequential" else 0
    assert error(model(), expected) <= most and error(model(), expected) <= most
    assert offload != "sequential" or all(parameter.is_meta for parameter in model.net.parameters())


CACHES = {
    "first block": lambda: diffusers.FirstBlockCacheConfig(threshold=1e9),
    "magnitude": lambda: diffusers.MagCacheConfig(
        threshold=1e9, num_inference_steps=4, retention_ratio=0.25, mag_ratios=torch.ones(4)
    ),
    "taylor": lambda: diffusers.TaylorSeerCacheConfig(cache_interval=5, disable_cache_before_step=1),
    "broadcast": lambda: diffusers.PyramidAttentionBroadcastConfig(2, current_timestep_callback=lambda: 500),
}


@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_skips_what_it_would_without_the_patch(cache):
    def second_step(change):
        model = Model("cpu", single_blocks=2)
        change(model.net), model.net.enable_cache(CACHES[cache]())
        with model.net.cache_context("cond"):
            model()
            model.inputs["hidden_states"] = model.inputs["hidden_states"].flip(1)
            return model(), model.expected()

    (expected, uncached), is_within_blocks = second_step(flux.unpatch), cache in ("taylor", "broadcast")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, _ = second_step(flux.patch)
    assert error(ours, expected) <= 0.02 < error(expected, uncached) / 4
    assert any("Inlay" in str(warning.message) for warning in caught) == is_within_blocks


def test_a_controlnets_residuals_are_added():
    model, residuals = patched("cpu", single_blocks=2), torch.randn(2, 1, 2, 70, 256).bfloat16()
    given = {"controlnet_block_samples": [*residuals[0]], "controlnet_single_block_samples": [*residuals[1]]}
    assert error(model(**given), model.expected(**given)) <= 0.02 < error(model(), model.expected(**given)) / 4


def test_an_ip_adapters_blocks_are_the_originals_and_the_others_ours():
    model, embeddings = Model("cpu", single_blocks=1), torch.randn(2, 4, 32).bfloat16()
    model.blocks()[0].attn.set_processor(FluxIPAdapterAttnProcessor(256, 32, scale=9.0, dtype=torch.bfloat16))
    given = {"joint_attention_kwargs": {"ip_hidden_states": [embeddings]}}
    expected = model(**given)
    flux.patch(model.net)
    with pytest.warns(UserWarning, match="original FluxTransformerBlock.*IPAdapter") as caught:
        assert 0 < error(model(**given), expected) <= 0.02 and len(caught) == 1
    assert error(model(joint_attention_kwargs={"ip_hidden_states": [-embeddings]}), expected) > 0.08
