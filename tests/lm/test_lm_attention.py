"""Causal attention's kernels, in models whose logits come almost wholly from attention."""

import functools

import numpy as np
import pytest
import torch
from transformers import DynamicCache
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from inlay import Status
from tests.client import BACKENDS, CPU, CUDA, SIMULATED, random_ids, relative_error
from tests.lm import checkpoints
from tests.lm.checkpoints import logits_of, oracle
from tests.lm.labs import Lab
from tests.support import cases, refused

VOCABULARY = checkpoints.COMMON["vocab_size"]
# The relative L2 error of any one token's logits.
TOLERANCES = {"f32": 2e-5, "f16": 0.005, "bf16": 0.04}
on_cuda = pytest.mark.parametrize("backend", cases([backend for backend in BACKENDS if backend != CPU]))

# The architecture, query heads, KV heads, head size and layers. Llama rotates whole heads. Qwen norms them, rotates a
# quarter, and has gates. Granite does none of that.
SHAPES = {
    "64x3": ("llama", 6, 2, 64, 2),
    "64x1": ("qwen", 2, 2, 64, 1),
    "64x16": ("granite", 16, 1, 64, 1),
    "128x2": ("llama", 2, 1, 128, 1),
    "128x11": ("qwen", 11, 1, 128, 1),
    "256x4": ("qwen", 4, 1, 256, 1),
    "256x6": ("qwen", 12, 2, 256, 1),
    "256x8": ("llama", 8, 1, 256, 1),
}
# For each head size, the lengths after which a decode divides its keys into parts: without clusters, and with them.
DIVIDED_AFTER = {"64x3": [512, 4096], "128x2": [256, 2048], "256x4": [128, 1536]}


def save_model(folder, architecture, heads, kv_heads, head_size, layers, **changes):
    changes |= {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "num_hidden_layers": layers}
    changes |= {
        "llama": {"head_dim": head_size},
        "qwen": {"head_dim": head_size, "layer_types": ["full_attention"] * layers},
        "granite": {"hidden_size": heads * head_size, "layer_types": ["attention"] * layers, "mamba_n_heads": heads},
    }[architecture]
    model = checkpoints.random_model(architecture, tie_word_embeddings=False, **changes)
    with torch.no_grad():
        model.get_input_embeddings().weight /= 16
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda shape: save_model(tmp_path_factory.mktemp(shape), *SHAPES[shape]))


def assert_every_row_is_close(ours, expected, backend):
    errors = [relative_error(*rows) for rows in zip(ours, expected, strict=True)]
    assert np.max(errors) < TOLERANCES[backend.precision], f"row {np.argmax(errors)}"


def fill(lab, ids, slot):
    for start in range(0, len(ids), lab.config.max_tokens):
        assert lab.prefill([ids[start : start + lab.config.max_tokens]], [slot], outputs=["logits"]).status == 0


@pytest.mark.parametrize("shape", SHAPES)
def test_pieces_that_straddle_tiles_up_to_a_full_context(folder_of, shape, backend):
    folder, (ids,) = folder_of(shape), random_ids([260], VOCABULARY)
    expected = logits_of(oracle(folder), ids)
    with Lab(folder, backend, slots=2, max_context=len(ids)) as lab:
        assert_every_row_is_close(lab.feed(ids, [1, 46, 18, 62, 1, 2, 124], slot=1), expected, backend)
        assert_every_row_is_close(lab.feed(ids[:18], [], slot=0), expected[:18], backend)


@pytest.mark.parametrize("shape", ["64x3", "128x11", "256x4"])
def test_packed_sequences_among_skipped_ones(folder_of, shape, backend):
    """The rows of those that are skipped are NaN."""
    folder = folder_of(shape)
    pasts, lengths, slots = [70, 0, 0, 0, 127, 5, 0], [43, 50, 1, 3, 2, 32, 65], [4, -1, 0, -1, 2, 1, 3]
    sequences = random_ids(np.add(pasts, lengths) + 1, VOCABULARY)
    with Lab(folder, backend, slots=5) as lab:
        lab.prefill([ids[:past] for ids, past in zip(sequences, pasts, strict=True)], slots)
        prefilled = lab.prefill([ids[past:-1] for ids, past in zip(sequences, pasts, strict=True)], slots)
        decoded = lab.decode([ids[-1] for ids in sequences], slots)
    assert prefilled.status == decoded.status == 0
    model, rows = oracle(folder), np.split(prefilled.token_logits, np.cumsum(lengths))
    for index in np.flatnonzero(np.array(slots) >= 0):
        expected = logits_of(model, sequences[index])[pasts[index] :]
        assert_every_row_is_close([*rows[index], decoded.logits[index]], expected, backend)


@on_cuda
@pytest.mark.parametrize("shape", DIVIDED_AFTER)
def test_decode_where_its_keys_are_divided(folder_of, shape, backend):
    """Alone; among too many for clusters; and among so many that only a long sequence is divided."""
    folder, limits = folder_of(shape), DIVIDED_AFTER[shape]
    (ids,) = random_ids([max(limits[-1], 2048) + 40], VOCABULARY)
    expected, position = logits_of(oracle(folder), ids), 0
    with Lab(folder, backend, slots=2, max_tokens=1024, max_sequences=160, max_context=8192) as lab:
        for limit in [*limits, len(ids) - 2]:
            fill(lab, ids[position : limit - 1], slot=1)
            position = limit + 2
            for sequences in (1, 70, 160):
                lab.set_length(1, limit - 1)
                for at in range(limit - 1, position):
                    results = lab.decode([ids[at]] * sequences, [-1] * (sequences - 1) + [1], outputs=["logits"])
                    assert_every_row_is_close(results.logits[-1:], expected[at : at + 1], backend)


@on_cuda
@pytest.mark.parametrize("sequences", [3, 18])
def test_bits_depend_neither_on_other_sequences_nor_on_the_context(folder_of, backend, sequences):
    (ids,) = random_ids([1600], VOCABULARY)

    def run(max_context, other_past, place):
        slots = np.roll(np.arange(sequences), place)
        with Lab(folder_of("256x4"), backend, slots=sequences, max_tokens=1024, max_context=max_context) as lab:
            fill(lab, ids[:-10], slot=0)
            fill(lab, random_ids([other_past], VOCABULARY, seed=place)[0], slot=1)
            pieces = random_ids([9] * sequences, VOCABULARY, seed=place)
            pieces[place] = ids[-10:-1]
            prefilled = lab.prefill(pieces, slots).logits[place]
            return np.stack([prefilled, lab.decode([piece[0] for piece in pieces], slots).logits[place]])

    first = run(max_context=len(ids), other_past=3, place=0)
    assert np.isfinite(first).all()
    assert first.tobytes() == run(max_context=9000, other_past=300, place=2).tobytes()


@torch.no_grad()
def last_logits(model, ids, count):
    """Of a Llama of one layer, whose keys and values can be had without attending."""
    (layer,), past, cache = model.model.layers, torch.tensor(ids[:-count])[None], DynamicCache()
    x = layer.input_layernorm(model.model.embed_tokens(past))
    k, v = (
        projection(x).unflatten(-1, (-1, model.config.head_dim)).transpose(1, 2)
        for projection in (layer.self_attn.k_proj, layer.self_attn.v_proj)
    )
    _, k = apply_rotary_pos_emb(k, k, *model.model.rotary_emb(x, torch.arange(past.shape[1])[None]))
    cache.update(k, v, 0)
    return model(torch.tensor(ids[-count:])[None], past_key_values=cache).logits[0].numpy()


@on_cuda
@pytest.mark.full
@pytest.mark.skipif(SIMULATED, reason="takes 70 TFLOP")
@pytest.mark.early
def test_the_longest_context_in_a_slot_beyond_four_gib(tmp_path, backend):
    context, slots = 262144, 17
    folder = save_model(tmp_path, "llama", 2, 1, 256, 1, max_position_embeddings=context)
    (ids,) = random_ids([context], VOCABULARY)
    with Lab(folder, backend, slots=slots, max_tokens=8192, max_context=context) as lab:
        assert (slots - 1) * lab.slot_size > 1 << 32
        fill(lab, ids[:-8], slots - 1)
        ours = lab.feed(ids[-8:], [5], slots - 1)
    assert_every_row_is_close(ours, last_logits(oracle(folder), ids, 8), backend)


@pytest.mark.gpu
def test_a_rope_that_the_kernels_cannot_pair_is_refused(tmp_path):
    rope = {"rope_theta": 1e7, "partial_rotary_factor": 0.125, "mrope_section": [2, 1, 1]}
    with refused(Status.UNSUPPORTED, "partial_rotary_factor is 8", "a multiple of 16"):
        Lab(save_model(tmp_path, *SHAPES["64x1"], rope_parameters=rope), CUDA)
