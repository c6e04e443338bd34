"""How the CUDA kernels hold values between them: the residual's remainder, FP8's bounds, and 8 bits at every size."""

import pytest
import torch
from transformers import ModernBertModel

from tests.client import GPU_MEMORY, Backend, Host, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import VOCABULARY
from tests.mbert.test_accuracy import assert_matches
from tests.support import cases

# One call for each class of kernels. Only in the last does Hopper's path store INT8 activations.
BATCHES = [[5, 30], [70, 31], [300], [151] * 13, [151] * 38]
MOST_TOKENS = sum(BATCHES[-1])


def on_both_paths(*precisions):
    backends = [Backend(GPU_MEMORY, precision, portable) for precision in precisions for portable in (False, True)]
    return pytest.mark.parametrize("path", cases(backends))


def batches(classes=BATCHES):
    """Long batches repeat one sequence, which spares the oracle."""
    return [[random_ids([length], VOCABULARY)[0] for length in lengths] for lengths in classes]


@torch.no_grad()
def save_changed(folder, change, dtype=torch.float32, **config):
    checkpoints.save_small(folder, "head64", dtype=dtype, **{"num_hidden_layers": 2, **config})
    model = ModernBertModel.from_pretrained(folder, dtype=dtype)
    change(model)
    model.save_pretrained(folder)
    return folder


@on_both_paths("f16", "bf16", "tf32")
def test_the_residual_keeps_updates_below_the_step_of_its_type(tmp_path, path):
    """Rounding the residual once would cost 2e-4, or 2e-3 in bf16."""

    def weaken(model):
        for layer in model.layers:
            layer.attn.Wo.weight /= 512
            layer.mlp.Wo.weight /= 512

    folder = save_changed(tmp_path, weaken, torch.bfloat16)
    oracle, bound = checkpoints.Oracle(folder), {"f16": 9e-6, "bf16": 7e-5, "tf32": 7e-6}[path.precision]
    with Host(folder, path, max_tokens=2048) as host:
        for sequences in batches(BATCHES[:-1]):
            assert relative_error(host.forward(sequences).sequence(len(sequences) - 1), oracle(sequences[-1])) <= bound


@on_both_paths("int8", "fp8")
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
def test_8_bits_in_every_class_of_kernels(tmp_path, path, biases):
    config = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], biases)
    folder = checkpoints.save_small(tmp_path, "head64", num_hidden_layers=2, **config)
    with Host(folder, path, max_tokens=MOST_TOKENS) as host:
        for sequences in batches():
            assert_matches(host, folder, sequences)


@on_both_paths("fp8")
@pytest.mark.parametrize("biases", [False, True], ids=["plain", "biases"])
def test_fp8_holds_values_that_reach_their_bounds(tmp_path, path, biases):
    """One token's input is parallel to a row of v and to both rows of a gated channel, and beside those lie empty rows.

    Each of the two makes most of one channel of the residual, so a value that was cut would show there.
    """
    token, [others] = 7, random_ids([150], VOCABULARY)

    def align(model):
        layer, hidden, inner = model.layers[0], model.config.hidden_size, model.config.intermediate_size
        normalised = torch.nn.functional.layer_norm(model.embeddings.tok_embeddings.weight[token], [hidden])
        layer.attn.Wqkv.weight[2 * hidden] = normalised / model.embeddings.norm.weight / 16
        layer.attn.Wqkv.weight[2 * hidden + 1] = 0
        layer.attn.Wo.weight[3, 0] = 1
        seen = []
        hook = layer.mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0]))
        model(torch.tensor([[token]]))
        hook.remove()
        layer.mlp.Wi.weight[0] = layer.mlp.Wi.weight[inner] = seen[0] / 16
        layer.mlp.Wi.weight[1] = layer.mlp.Wi.weight[inner + 2] = 0
        layer.mlp.Wo.weight[5, 0] = 0.1

    config = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], biases)
    folder = save_changed(tmp_path, align, num_hidden_layers=1, **config)
    with Host(folder, path, max_tokens=MOST_TOKENS) as host:
        results = host.forward([[token], *[others] * 38])
    oracle = checkpoints.Oracle(folder)
    assert results.status == 0
    assert results.sequence(0)[0, [3, 5]] == pytest.approx(oracle([token])[0, [3, 5]], rel=0.06)
    assert relative_error(results.sequence(1), oracle(others)) <= path.tolerance


def shrink_inputs(model):
    """Too small for f16 to hold the factor that quantises them."""
    for layer in model.layers:
        layer.mlp_norm.weight /= 256
        layer.mlp.Wi.weight *= 256
        layer.attn.Wqkv.weight[2 * model.config.hidden_size :] /= 4096
        layer.attn.Wo.weight *= 4096


def add_means(model):
    """The residual then has a mean of about a third of its deviation, which LayerNorm must not see."""
    for layer in model.layers:
        layer.mlp.Wo.weight += layer.mlp.Wo.weight[0].clone()


@pytest.mark.parametrize("path", cases([Backend(GPU_MEMORY, "int8"), Backend(GPU_MEMORY, "fp8")]))
@pytest.mark.parametrize("change", [shrink_inputs, add_means], ids=lambda change: change.__name__)
def test_8_bit_weights_on_awkward_16_bit_inputs(tmp_path, path, change):
    folder = save_changed(tmp_path, change)
    with Host(folder, path, max_tokens=300) as host:
        for sequences in batches([[48], [70, 31], [300]]):
            assert_matches(host, folder, sequences)
