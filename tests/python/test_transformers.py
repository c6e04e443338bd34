"""Small transformers models with their recurrent layers swapped for ours."""

import copy

import pytest
import torch
import transformers

from inlay import gdn, ssd
from tests.ops.recurrent import logits_through_a_cache
from tests.tensors import error, same_bits

QWEN = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 32, "linear_value_head_dim": 64}
MODELS = {
    "Qwen3Next": (gdn, transformers.Qwen3NextConfig, {**QWEN, "mlp_only_layers": [0, 1, 2, 3]}),
    "Qwen3_5": (gdn, transformers.Qwen3_5TextConfig, QWEN),
    "Mamba2": (
        ssd,
        transformers.Mamba2Config,
        {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 2, "state_size": 16, "chunk_size": 16},
    ),
}

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")


def small_model(name, device, dtype, **changes):
    """Untrained layers barely use their states, which would hide most faults."""
    torch.manual_seed(0)
    family, kind, options = MODELS[name]
    model = getattr(transformers, f"{name}ForCausalLM")(kind(vocab_size=100, num_hidden_layers=4, **options | changes))
    for key, tensor in model.named_parameters():
        if "conv1d.weight" in key or "in_proj" in key:
            tensor.normal_(std=0.5 if "conv1d" in key else 0.12)
        if key.endswith(("A_log", "dt_bias")):
            tensor.normal_(-1.5)
    return family, model.to(device, dtype).eval(), torch.randint(100, (2, 50), device=device)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_same_logits_to_rounding_through_prefill_and_decode(backend, name, padded):
    dtype = torch.float16 if backend.precision == "f16" else torch.bfloat16
    family, model, ids = small_model(name, backend.device, dtype)
    mask, pieces = torch.ones_like(ids), [37, 1, 1, 9, 1, 1]
    mask[0, : 5 * padded] = 0
    exact, before = (logits_through_a_cache(some, ids, mask, pieces) for some in (copy.deepcopy(model).float(), model))
    family.patch(model)
    ours, whole = logits_through_a_cache(model, ids, mask, pieces), model(ids, attention_mask=mask, use_cache=False)
    # No further from FP32 than the original is at this precision, give or take a quarter.
    assert max(error(ours, exact), error(whole.logits[mask.bool()], exact)) <= 1.25 * error(before, exact) < 0.05
    assert not same_bits(ours, before)
    family.unpatch(model)
    assert same_bits(logits_through_a_cache(model, ids, mask, pieces), before)


@pytest.mark.parametrize("name", MODELS)
def test_beam_search_runs_on_the_patched_model(name):
    family, model, ids = small_model(name, "cpu", torch.bfloat16)
    expected = model.generate(ids[:, :9], max_new_tokens=4, num_beams=2, do_sample=False)
    family.patch(model)
    assert torch.equal(model.generate(ids[:, :9], max_new_tokens=4, num_beams=2, do_sample=False), expected)


@pytest.mark.parametrize("case", ["gradients", "bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_a_call_that_cannot_be_honoured_runs_the_original_and_warns_once(name, case):
    family, model, ids = small_model(name, "cpu", torch.float32 if case == "bfloat16" else torch.bfloat16)
    with torch.set_grad_enabled(case == "gradients"):
        expected = model(ids).logits
        family.patch(model)
        with pytest.warns(UserWarning, match=case) as caught:
            assert same_bits(model(ids).logits, expected)
    assert sum("Inlay" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [({"linear_key_head_dim": 288}, "key_size is 288"), ({"linear_conv_kernel_dim": 9}, "conv_width is 9")],
)
def test_a_delta_layer_past_the_limits_runs_the_original(change, reason):
    _, model, ids = small_model("Qwen3_5", "cpu", torch.bfloat16, **change)
    layer, hidden = first_recurrent_layer(model), model.model.embed_tokens(ids[:1, :3])
    expected = layer(hidden)
    gdn.patch(model)
    with pytest.warns(UserWarning, match=reason):
        assert same_bits(layer(hidden), expected)


@pytest.mark.parametrize("family", [gdn, ssd])
def test_another_model_is_refused(family):
    with pytest.raises(TypeError, match="Linear has no"):
        family.patch(torch.nn.Linear(1, 1))


def first_recurrent_layer(model):
    return next(module for module in model.modules() if hasattr(module, "A_log"))


@pytest.mark.usefixtures("may_run_the_original")
@pytest.mark.parametrize("case", ["smaller batch", "larger batch", "no batch", "short mask", "narrow"])
@pytest.mark.parametrize("name", MODELS)
def test_what_the_original_refuses_is_refused_and_leaves_the_cache_as_it_does(name, case):
    family, model, ids = small_model(name, "cpu", torch.bfloat16)
    shape = {"smaller batch": [1, 3, 64], "larger batch": [3, 3, 64], "no batch": [2, 64], "narrow": [2, 3, 32]}
    hidden, layer = torch.randn(shape.get(case, [2, 3, 64])).bfloat16(), first_recurrent_layer(model)
    mask, states = torch.ones(2, 2) if case == "short mask" else None, []
    filled = model(ids, use_cache=True)["cache_params" if name == "Mamba2" else "past_key_values"]
    for change in (family.unpatch, family.patch):
        change(model)
        with pytest.raises((RuntimeError, ValueError, IndexError)):
            layer(hidden, cache_params=(cache := copy.deepcopy(filled)), attention_mask=mask)
        states.append(cache.layers[0].recurrent_states[0])
    assert same_bits(*states)


@pytest.mark.usefixtures("may_run_the_original")
@pytest.mark.parametrize("change", ["epsilon", "mask of halves", "hook on the norm"])
@pytest.mark.parametrize("name", MODELS)
def test_a_change_to_the_layer_or_its_mask_shows(name, change):
    family, model, _ = small_model(name, "cpu", torch.bfloat16)
    layer, hidden = first_recurrent_layer(model), torch.randn(2, 9, 64).bfloat16()
    plain, mask = layer(hidden), torch.full([2, 9], 0.5) if change == "mask of halves" else None
    if change == "epsilon":
        layer.norm.variance_epsilon = 1.0
    elif change == "hook on the norm":
        layer.norm.register_forward_pre_hook(lambda _, inputs: (inputs[0], -inputs[1]))
    expected = layer(hidden, attention_mask=mask)
    family.patch(model)
    assert error(layer(hidden, attention_mask=mask), expected) <= 0.03 < error(plain, expected)
