"""Small hybrid models of transformers, generating with their Mamba-2 mixers swapped for ours."""

import copy

import pytest
import torch
import transformers

from inlay import ssd
from tests.tensors import error, same_bits

COMMON = {"vocab_size": 100, "eos_token_id": None, "hidden_size": 96, "intermediate_size": 64}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 2}
# Every mixer has the small shape of tests/ssd, whose kernels those compile.
MIXER = {"num_hidden_layers": 2, "mamba_n_heads": 6, "mamba_d_state": 48, "mamba_n_groups": 2, "mamba_chunk_size": 8}
FALCON = {**MIXER, "mamba_d_ssm": 192, "ssm_in_multiplier": 0.6, "ssm_multipliers": [0.7, 1.4, 2.0, 1.7, 0.5]}
GRANITE = {**MIXER, "layer_types": ["mamba", "attention"], "num_local_experts": 0, "shared_intermediate_size": 64}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 32, "ssm_state_size": 48, "n_groups": 2}
ZAMBA = {"num_hidden_layers": 2, "n_mamba_heads": 6, "mamba_d_state": 48, "mamba_ngroups": 2, "adapter_rank": 4}
# Limits that most time steps meet.
FLOOR = {"time_step_min": 0.4, "time_step_max": 0.5, "chunk_size": 8}
MODELS = {
    "Bamba": {**MIXER, "attn_layer_indices": [1], "time_step_limit": (0.05, 0.15)},
    "GraniteMoeHybrid": {**GRANITE, "mamba_conv_bias": False, "residual_multiplier": 0.7, "rms_norm_eps": 1e-3},
    "NemotronH": {**NEMOTRON, **FLOOR, "hybrid_override_pattern": "M-*M", "head_dim": 32, "use_bias": True},
    "Zamba2": {**ZAMBA, **FLOOR, "layers_block_type": ["mamba", "hybrid"], "tie_word_embeddings": False},
    "FalconH1": {**FALCON, "mamba_rms_norm": True, "mamba_norm_before_gate": False},
    "FalconH1 with the norm first": {**FALCON, "mamba_rms_norm": True, "mamba_norm_before_gate": True},
    "FalconH1 without a norm": {**FALCON, "mamba_rms_norm": False, "mamba_proj_bias": True},
}

pytestmark = pytest.mark.usefixtures("no_gradients_and_no_surprises")


def small_model(name, device="cpu", dtype=torch.bfloat16, **changes):
    """Untrained mixers barely use their states, and have unit norms and no biases, which would hide most faults."""
    torch.manual_seed(0)
    kind = getattr(transformers, f"{name.split()[0]}ForCausalLM")
    model = kind(kind.config_class(**{**COMMON, **MODELS[name], **changes}))
    for mixer in mixers(model):
        for key, tensor in mixer.named_parameters():
            if key in ("A_log", "dt_bias"):
                tensor.normal_(-1.5)
            elif key in ("D", "norm.weight"):
                tensor.uniform_(0.2, 1.5)
            else:
                tensor.normal_(std=0.12 if key.endswith("proj.weight") else 0.5)
    return model.to(device, dtype).eval(), torch.randint(3, 100, (3, 11)).to(device)


def mixers(model):
    return [module for module in model.modules() if hasattr(module, "A_log")]


def generate(model, ids, mask, **options):
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0, **options}
    return model.generate(ids, attention_mask=mask, return_dict_in_generate=True, output_logits=True, **options)


def following(name, tokens):
    """Options with which the original generates these tokens, and so gives its logits for them."""
    # Falcon-H1's norm drops an axis when it decodes, and the rows of a batch then meet each other.
    can_decode = not MODELS[name].get("mamba_rms_norm")
    return {"prefix_allowed_tokens_fn": lambda row, seen: [int(tokens[row, len(seen)])], "use_cache": can_decode}


def padding(ids):
    """The first prompt is shorter than the convolution, and so is the second one's padding."""
    mask = torch.ones_like(ids)
    mask[0, :9] = mask[1, :2] = 0
    return mask


def two_turns(model, ids, **options):
    """The tokens and logits of two calls that share a cache."""
    first = generate(model, ids, padding(ids), **options)
    ids = torch.cat([first.sequences, ids[:, :2]], 1)
    second = generate(model, ids, padding(ids), past_key_values=first.past_key_values, **options)
    return second.sequences, torch.stack(first.logits + second.logits, 1)


@pytest.mark.parametrize("name", MODELS)
def test_generate_gives_the_originals_logits_for_a_padded_batch_and_a_second_turn(bench, name):
    model, ids = small_model(name, bench.device, bench.dtype)
    original = copy.deepcopy(model)
    ssd.patch(model)
    tokens, ours = two_turns(model, ids)
    types = (bench.dtype, torch.float32)
    before, exact = (two_turns(original.to(dtype), ids, **following(name, tokens))[1] for dtype in types)
    # No further from FP32 than the original is at this precision, give or take a quarter.
    assert error(ours, exact) <= 1.25 * error(before, exact) < 0.05
    assert not same_bits(ours, before)


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_each_beam_has_the_originals_logits(name):
    """Rounding may choose other beams, so the original follows ours."""
    model, ids = small_model(name, dtype=torch.float16)
    ssd.patch(model)
    found = generate(model, ids, padding(ids), num_beams=3, num_return_sequences=3, output_scores=True)
    ours = torch.stack([logits[beams] for logits, beams in zip(found.logits, found.beam_indices.T, strict=True)])
    assert found.beam_indices[:, 1:].diff().any()
    ssd.unpatch(model)
    prompts = (part.repeat_interleave(3, 0) for part in (ids, padding(ids)))
    expected = torch.stack(generate(model.float(), *prompts, **following(name, found.sequences)).logits)
    assert error(ours, expected) <= 0.004


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_the_original_and_the_patch_take_over_each_others_cache(name):
    model, ids = small_model(name, dtype=torch.float16)

    def logits(*changes):
        cache, found = None, []
        for piece, change in zip(ids[:1].split([1, 5, 1, 1, 3], 1), changes, strict=True):
            change(model)
            result = model(piece, past_key_values=cache, use_cache=True)
            cache, found = result.past_key_values, [*found, result.logits]
        return torch.cat(found, 1)

    expected, turns = logits(*[ssd.unpatch] * 5), [ssd.patch, ssd.unpatch] * 3
    assert max(error(logits(*turns[:5]), expected), error(logits(*turns[1:]), expected)) <= 0.004


def split_heads(mixer):
    mixer.norm.group_size = 48


def replace_norm(mixer):
    mixer.norm.__class__ = type("OtherNorm", (type(mixer.norm),), {})


DECLINED = [
    ("Zamba2", {"hidden_size": 160, "n_mamba_heads": 1, "mamba_ngroups": 1}, None, "head_size is 320"),
    ("Bamba", {"mamba_d_conv": 9}, None, "conv_width is 9"),
    ("NemotronH", {"mamba_hidden_act": "gelu"}, None, "activation is gelu"),
    ("NemotronH", {}, split_heads, "norm_groups is 4"),
    *((name, {}, replace_norm, "OtherNorm") for name in ("GraniteMoeHybrid", "Zamba2", "FalconH1")),
]


@pytest.mark.parametrize(("name", "config", "change", "reason"), DECLINED, ids=[case[3] for case in DECLINED])
def test_a_mixer_that_cannot_be_served_runs_the_original_and_says_why(name, config, change, reason):
    model, ids = small_model(name, **config)
    for mixer in mixers(model) if change else []:
        change(mixer)
    expected = model(ids).logits
    ssd.patch(model)
    with pytest.warns(UserWarning, match=reason):
        assert same_bits(model(ids).logits, expected)


def test_a_checkpoints_own_code_is_refused():
    mixer = type("NemotronHMamba2Mixer", (torch.nn.Module,), {"__module__": "transformers_modules.nemotron"})()
    with pytest.raises(TypeError, match="trust_remote_code"):
        ssd.patch(mixer)
