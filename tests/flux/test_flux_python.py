"""inlay.flux: checkpoints, and calls on tensors."""

import json

import pytest
import torch
from safetensors.torch import save_file

from inlay import flux
from tests.flux.blocks import SMALL, update_error, weights_for
from tests.oracles.flux import random_inputs, reference, reference_block
from tests.tensors import error, same_bits

FP8 = torch.float8_e4m3fn
LINEARS = {"modulation": "modulation.lin", "linear1": "linear1", "linear2": "linear2"}

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")


def small(form="half"):
    return weights_for("cpu", torch.bfloat16, form, **SMALL)


def bfl_state(weights, prefix="", norm="scale", scale="scale_weight"):
    state = {f"norm.query_norm.{norm}": weights.query_norm, f"norm.key_norm.{norm}": weights.key_norm}
    for field, module in LINEARS.items():
        linear = getattr(weights, field)
        state |= {f"{module}.weight": linear.weight, f"{module}.bias": linear.bias}
        if linear.scale is not None:
            state |= {f"{module}.{scale}": linear.scale.reshape(()), f"{module}.input_scale": torch.tensor(7.0)}
    return {f"{prefix}single_blocks.3.{name}": tensor for name, tensor in state.items()}


def diffusers_state(weights):
    state = reference_block(weights).state_dict()
    return {f"single_transformer_blocks.3.{name}": tensor.bfloat16() for name, tensor in state.items()}


def saved_and_loaded(state, folder, metadata=None):
    save_file(state, folder / "model.safetensors", metadata)
    return flux.load(folder / "model.safetensors", 3)


def assert_same(loaded, weights, in_fp8):
    for field in LINEARS:
        ours, expected = getattr(loaded, field), getattr(weights, field)
        assert (ours.weight.dtype == FP8) == in_fp8 and torch.equal(ours.bias, expected.bias)
        assert error(ours.dequantised(), expected.dequantised()) <= (0 if in_fp8 else 2**-9)
    assert torch.equal(loaded.query_norm, weights.query_norm) and torch.equal(loaded.key_norm, weights.key_norm)
    inputs = random_inputs(weights, 1, 9)
    assert update_error(flux.forward(loaded, *inputs), reference(weights, *inputs), inputs[0]) <= 0.02


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model."])
@pytest.mark.parametrize("norm", ["scale", "weight"])
def test_bfl_and_comfyui_names(tmp_path, prefix, norm):
    assert_same(saved_and_loaded(bfl_state(small(), prefix, norm), tmp_path), small(), in_fp8=False)


def test_diffusers_names_in_shards(tmp_path):
    items = list(diffusers_state(small()).items())
    for shard in range(2):
        save_file(dict(items[shard::2]), tmp_path / f"diffusion_pytorch_model-0000{shard}.safetensors")
    assert_same(flux.load(tmp_path, 3), small(), in_fp8=False)
    with pytest.raises(KeyError, match="give its whole folder"):
        flux.load(tmp_path / "diffusion_pytorch_model-00000.safetensors", 3)
    save_file(dict(items), tmp_path / "another.safetensors")
    with pytest.raises(ValueError, match="two files"):
        flux.load(tmp_path, 3)


@pytest.mark.parametrize("dtype", [FP8, torch.float8_e5m2])
def test_plain_fp8_files_have_no_scales_and_may_have_fp8_biases(tmp_path, dtype):
    state = {name: tensor.to(dtype) for name, tensor in bfl_state(small()).items()}
    expected = flux.from_state_dict({name: tensor.float() for name, tensor in state.items()}, 3)
    assert_same(saved_and_loaded(state, tmp_path), expected, in_fp8=dtype == FP8)


@pytest.mark.parametrize("marker", [0, 2])
def test_scaled_fp8_files_and_their_marker(tmp_path, marker):
    prefix = "model.diffusion_model."
    state = bfl_state(small("fp8"), prefix) | {f"{prefix}scaled_fp8": torch.zeros(marker).to(FP8)}
    assert_same(saved_and_loaded(state, tmp_path), small("fp8"), in_fp8=marker != 2)


def test_quantisation_metadata(tmp_path):
    def load(**settings):
        layers = {f"single_blocks.3.{module}": {"format": "float8_e4m3fn", **settings} for module in LINEARS.values()}
        metadata = {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}
        return saved_and_loaded(bfl_state(small("fp8"), scale="weight_scale"), tmp_path, metadata)

    assert_same(load(), small("fp8"), in_fp8=True)
    assert_same(load(full_precision_matrix_mult=True), small("fp8"), in_fp8=False)
    with pytest.raises(ValueError, match="has the format 'nvfp4'"):
        load(format="nvfp4")


def test_separately_scaled_matrices_are_not_quantised_again():
    state, true = diffusers_state(small()), {}
    for name in [name for name, tensor in state.items() if tensor.ndim == 2]:
        linear = flux.Linear(state[name], state[name][:, 0]).quantised(per_row=False)
        state[name], state[f"{name}_scale"], true[name] = linear.weight, linear.scale, linear.dequantised()
    stacked = [
        true[f"single_transformer_blocks.3.{name}.weight"]
        for name in ("attn.to_q", "attn.to_k", "attn.to_v", "proj_mlp")
    ]
    loaded = flux.from_state_dict(state, 3).linear1
    assert loaded.weight.dtype == FP8 and torch.equal(loaded.dequantised(), torch.cat(stacked))


def test_bad_checkpoints_and_tensors_are_named(tmp_path):
    state, (x, vec, positions) = bfl_state(small()), random_inputs(small(), 2, 5)
    with pytest.raises(KeyError, match=r"neither single_blocks\.4"):
        flux.from_state_dict(state, 4)
    with pytest.raises(ValueError, match=r"linear2\.weight is torch\.uint8"):
        flux.from_state_dict(state | {"single_blocks.3.linear2.weight": torch.zeros(2, 2, dtype=torch.uint8)}, 3)
    (tmp_path / "cut.safetensors").write_bytes(b"\x10\0\0\0\0\0\0\0{")
    with pytest.raises(ValueError, match=r"cut\.safetensors is damaged"):
        flux.load(tmp_path / "cut.safetensors", 3)
    for inputs, words in [
        ((x.float(), vec, positions), "x is torch.float32"),
        ((x, vec[:1], positions), r"\[2, 256\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            flux.forward(small(), *inputs)
    assert flux.forward(small(), x[:, :0], vec, positions[:0]).shape == (2, 0, 256)


@pytest.mark.parametrize(
    "name",
    [
        "single_blocks.3.linear2.weight_scale_inv",
        "single_blocks.3.linear1.lora_A.weight",
        "single_blocks.3.norm.query_norm.bias",
        "lora_unet_single_blocks_3_linear1.lora_down.weight",
        "transformer.single_transformer_blocks.3.attn.to_q.lora_B.weight",
    ],
)
def test_an_unknown_tensor_of_the_block_is_refused_by_name(name):
    state = bfl_state(small())
    with pytest.raises(ValueError, match=f"has {name}, which would not be applied"):
        flux.from_state_dict(state | {name: torch.ones(1)}, 3)
    assert_same(flux.from_state_dict(state | {name.replace("3", "30"): torch.ones(1)}, 3), small(), in_fp8=False)


def test_fused_projections_must_agree_with_their_parts():
    state, block = diffusers_state(small()), "single_transformer_blocks.3.attn"
    for part in ("weight", "bias"):
        state[f"{block}.to_qkv.{part}"] = torch.cat([state[f"{block}.to_{name}.{part}"] for name in "qkv"])
    assert_same(flux.from_state_dict(state, 3), small(), in_fp8=False)
    state[f"{block}.to_qkv.weight"][-1] += 1
    with pytest.raises(ValueError, match=r"to_qkv\.weight"):
        flux.from_state_dict(state, 3)


@pytest.mark.gpu
def test_forward_follows_pytorchs_stream_and_a_graph_outlives_growth_and_release():
    weights, graph = weights_for("cuda", torch.bfloat16, "fp8", **SMALL), torch.cuda.CUDAGraph()
    x, vec, positions = random_inputs(weights, 1, 200)
    expected, stream, late = flux.forward(weights, x, vec, positions), torch.cuda.Stream(), torch.zeros_like(x)
    with torch.cuda.graph(graph, stream=stream):
        out = flux.forward(weights, late, vec, positions)
    with torch.cuda.stream(stream):
        flux.forward(weights, *random_inputs(weights, 2, 900))
        torch.cuda._sleep(100_000_000)
        direct = flux.forward(weights, late.copy_(x), vec, positions)
        assert not stream.query()
    flux.release()
    graph.replay()
    assert same_bits(out, expected) and same_bits(direct, expected)
