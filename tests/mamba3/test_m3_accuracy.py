"""Inference against the recurrence in float64, and against other people's implementations."""

import dataclasses
import itertools
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from inlay.mamba3 import Batch, Shape, StatePieces
from tests.client import NON_FINITE, Backend
from tests.mamba3.labs import (
    SHAPES,
    Lab,
    assert_follows,
    assert_within,
    mixer_reference,
    model_reference,
    packed_reference,
    state_errors,
)
from tests.oracles import mamba3 as reference
from tests.tensors import error, same_bits

HERE = Path(__file__).parent
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
@pytest.mark.parametrize("call", ["prefill", "burn_in"])
def test_packed_sequences_go_on_from_their_states(any_lab, shape, call):
    lab, lengths = any_lab, [33, 0, 1, 64, 31, 70]
    (model, weights), inputs, states = (
        lab.model(shape),
        lab.inputs(shape, sum(lengths)),
        lab.states(shape, len(lengths)),
    )
    expected = packed_reference(shape, weights, inputs, lengths, states)
    outputs = getattr(model, call)(states, inputs, Batch(lab.offsets(lengths), status=lab.status))
    assert_follows(lab, shape, outputs, states, expected)
    assert lab.faults() == 0


@every_shape
@pytest.mark.parametrize("sequences", [1, 8, 19])
def test_steps(any_lab, shape, sequences):
    lab = any_lab
    (model, weights), inputs, states = lab.model(shape), lab.inputs(shape, sequences, 3), lab.states(shape, sequences)
    expected = model_reference(shape, weights, inputs, shape.pieces(states.double()))
    outputs = torch.stack([model.step(states, token) for token in inputs.unbind(1)], 1)
    assert_follows(lab, shape, outputs, states, expected)


def own_frame(state):
    """S and k, turned back by their own angle."""
    return state._replace(
        ssm=reference.turned(state.ssm, -state.angle[..., None, :]), k=reference.turned(state.k, -state.angle)
    )


def assert_follows_far(lab, shape, outputs, states, expected):
    """In bf16, a later layer's input is off by 0.4%, and over hundreds of tokens its angles add that up to about 0.03.
    That turns S and k without changing any output, so there they are compared in their own frame."""
    if lab.backend.precision != "bf16":
        return assert_follows(lab, shape, outputs, states, expected)
    first = dataclasses.replace(shape, layers=1)
    assert_follows(
        lab,
        first,
        outputs,
        states[:, : first.slot_values],
        (expected[0], StatePieces(*(piece[:, :1] for piece in expected[1]))),
    )
    ours, wanted = own_frame(shape.pieces(states.double())), own_frame(expected[1])
    assert_within(
        lab.tolerance,
        state_errors(shape, states, expected[1]) | {"ssm": error(ours.ssm, wanted.ssm), "k": error(ours.k, wanted.k)},
    )


@every_shape
def test_512_tokens_in_segments(any_lab, shape):
    """On CUDA, so few heads are cut into segments."""
    lab = any_lab
    (model, weights), inputs, states = lab.model(shape), lab.inputs(shape, 1, 512), lab.states(shape, 1)
    expected = model_reference(shape, weights, inputs, shape.pieces(states.double()))
    assert_follows_far(lab, shape, model.prefill(states, inputs), states, expected)


def test_ragged_sequences_in_segments(any_lab):
    lab, shape, lengths = any_lab, SHAPES["language"], [513, 129, 0, 128, 300]
    (model, weights), inputs, states = lab.model(shape), lab.inputs(shape, sum(lengths)), lab.states(shape, 5)
    expected = packed_reference(shape, weights, inputs, lengths, states)
    assert_follows_far(lab, shape, model.prefill(states, inputs, Batch(lab.offsets(lengths))), states, expected)


@pytest.mark.parametrize(
    ("head", "state"), [(8, 256), (128, 8), (32, 64), (40, 48), (64, 64), (80, 100), (96, 192), (128, 128), (16, 10)]
)
def test_the_mixer_alone_at_every_size(any_lab, head, state):
    lab, shape, lengths = any_lab, Shape(40, 1, 2 * head, head, state), [45, 2]
    (mixer, weights), inputs, states = lab.mixer(shape), lab.inputs(shape, 47).to(lab.dtype), lab.states(shape, 2)
    expected, batch = (
        packed_reference(shape, weights, inputs, lengths, states, mixer_reference),
        Batch(lab.offsets(lengths)),
    )
    for call in (mixer.prefill, mixer.burn_in):
        pool = lab.memory.copy(states)
        assert_follows(lab, shape, call(pool, inputs, batch), pool, expected)
    expected = packed_reference(shape, weights, inputs[:2], [1, 1], states, mixer_reference)
    assert_follows(lab, shape, mixer.step(states, inputs[:2]), states, expected)


@pytest.mark.parametrize("name", ["agent", "official"])
def test_a_sequence_split_at_any_point(any_lab, name):
    lab, shape, length = any_lab, SHAPES[name], 66
    (model, weights), inputs = lab.model(shape), lab.inputs(shape, 1, length)
    outputs, final = model_reference(shape, weights, inputs)
    # Sequence n is cut after n tokens, takes one step, and goes on.
    cuts, rows = range(length), inputs[0]
    for first, second in [(model.prefill, model.burn_in), (model.burn_in, model.prefill)]:
        states = model.new_states(length)
        before = first(states, torch.cat([rows[:cut] for cut in cuts]), Batch(lab.offsets(cuts))).split(list(cuts))
        stepped, rests = model.step(states, rows), [length - cut - 1 for cut in cuts]
        after = second(states, torch.cat([rows[cut + 1 :] for cut in cuts]), Batch(lab.offsets(rests))).split(rests)
        for cut in cuts:
            joined = torch.cat([before[cut], stepped[cut : cut + 1], after[cut]])
            assert_follows(lab, shape, joined[None], states[cut : cut + 1], (outputs, final))


@pytest.mark.parametrize("name", ["language", "official"])
def test_last_tokens_and_hidden_values(any_lab, name):
    lab, shape, lengths = any_lab, SHAPES[name], [5, 0, 40]
    (model, weights), inputs, batch = lab.model(shape), lab.inputs(shape, 45), Batch(lab.offsets(lengths))
    for hidden, kind in [(False, shape), (True, dataclasses.replace(shape, logits_size=0))]:
        expected = packed_reference(kind, weights, inputs, lengths, None)[0]
        last = model.prefill(model.new_states(3), inputs, batch, last_only=True, hidden=hidden)
        assert error(last[::2], expected[[4, 44]]) <= lab.tolerance and not last[1].any()
        assert error(model.step(model.new_states(1), inputs[:1], hidden=hidden), expected[:1]) <= lab.tolerance


@pytest.mark.parametrize("hazard", ["fast decay", "no decay", "long steps", "zero inputs"])
def test_extreme_steps(any_lab, hazard):
    lab, shape = any_lab, Shape(32, head_size=16, state_size=16)
    weights = reference.random_weights(shape)
    own, inputs = reference.under("backbone.layers.0.mixer.", weights), lab.inputs(shape, 1, 100)
    inputs[..., 0], a_rows = 1, own["in_proj.weight"][164:168]
    if hazard == "zero inputs":
        inputs[:, 30:70] = 0
    elif hazard == "long steps":
        own["dt_bias"].fill_(3)
    else:
        # A token then decays the state by up to e⁻¹⁰⁰⁰, or is held at the floor.
        a_rows[:, 0] = 4096 if hazard == "fast decay" else -32768
    (mixer, exact), inputs = lab.mixer(shape, weights), inputs.to(lab.dtype)
    expected = mixer_reference(shape, exact, inputs, None)
    for call in (mixer.prefill, mixer.burn_in):
        outputs = call(mixer.new_states(1), inputs)
        assert error(outputs, expected[0]) <= lab.tolerance


@pytest.mark.full
def test_32768_tokens(any_lab):
    """Rounding drifts the angle, so S and k are compared after rotating them back by their own."""
    lab, shape = any_lab, Shape(32, head_size=16, state_size=32)
    (model, weights), inputs = lab.model(shape), lab.inputs(shape, 1, 32768)
    outputs, final = model_reference(shape, weights, inputs)

    for call in (model.prefill, model.burn_in):
        states = model.new_states(1)
        ours = [call(states, inputs), *own_frame(shape.pieces(states.double()))[:3]]
        errors = itertools.starmap(error, zip(ours, [outputs, *own_frame(final)[:3]], strict=True))
        assert_within(lab.tolerance, dict(zip(["outputs", "ssm", "v", "k"], errors, strict=True)))
        assert -1e-5 < shape.pieces(states).angle.min() <= shape.pieces(states).angle.max() < 2 * math.pi + 1e-5


def test_the_benchmarks_quicker_reference_is_the_recurrence():
    shape = SHAPES["odd"]
    weights, inputs = reference.in_float64(reference.random_weights(shape), "cpu"), torch.randn(2, 300, 24).double()
    slow, quick = (
        reference.model(shape, weights, inputs, scan=scan) for scan in (reference.by_token, reference.by_block)
    )
    assert error(quick[0], slow[0]) < 1e-12 and error(quick[1].ssm, slow[1].ssm) < 1e-12


def test_the_mamba_rs_checkpoint_gives_that_crates_outputs(any_lab):
    lab, stored = any_lab, load_file(HERE / "mamba-rs-io.safetensors")
    model, inputs = lab.open(HERE / "mamba-rs-model.safetensors"), stored["input"].to(lab.device)
    states = model.new_states(1)
    stepped = torch.cat([model.step(states, row[None]) for row in inputs])
    for outputs in (stepped, *(call(model.new_states(1), inputs[None])[0] for call in (model.prefill, model.burn_in))):
        assert error(outputs, stored["output"]) <= lab.tolerance


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "layers"), [(768, 12), (2048, 2)])
def test_the_official_layout_at_real_sizes(tmp_path, width, layers):
    shape = reference.official_shape(width, layers)
    weights = reference.random_weights(shape, "cuda")
    with Lab(Backend("cuda", "bf16"), tmp_path) as lab:
        model, inputs = lab.open(reference.save_official(tmp_path / "model", shape, weights)), lab.inputs(shape, 2, 70)
        expected, states = reference.model(shape, reference.in_float64(weights, "cuda"), inputs), model.new_states(2)
        outputs = [
            model.prefill(states, inputs[:, :66]),
            *(model.step(states, inputs[:, n])[:, None] for n in range(66, 70)),
        ]
        assert_follows(lab, shape, torch.cat(outputs, 1), states, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("portable", [False, True], ids=["native", "portable"])
@pytest.mark.parametrize("precision", ["bf16", "tf32", "f32"])
@pytest.mark.early
def test_products_of_ragged_sizes_in_every_tiling(tmp_path, precision, portable):
    """The number of rows chooses the tiling. The logits' rows are unaligned, and so is the end of the mixer's."""
    shape = Shape(2040, 1, 1056, 8, 8, mlp_size=4104, input_size=37, logits_size=1001)
    weights = reference.random_weights(shape, "cuda")
    with Lab(Backend("cuda", precision, portable), tmp_path) as lab:
        model, mixer = (
            lab.open(reference.save_labelled(tmp_path / "model", shape, weights)),
            lab.mixer(shape, weights)[0],
        )
        exact = reference.in_float64(weights, "cuda")
        own = reference.under("backbone.layers.0.mixer.", exact)
        for rows in [4100, 2040, 1500, 770, 390, 130, 33, 9]:
            features, hidden = lab.inputs(shape, rows), lab.normal(rows, shape.hidden_size).to(lab.dtype)
            for runner, inputs, expected in [
                (model, features, reference.model(shape, exact, features[:, None].double())),
                (mixer, hidden, reference.mixer(shape, own, hidden[:, None].double())),
            ]:
                first, second = (runner.step(runner.new_states(rows), inputs) for _ in range(2))
                worst = ((first - expected[0][:, 0]).norm(dim=1) / expected[0].norm() * rows**0.5).max()
                assert worst <= lab.tolerance and same_bits(first, second), rows


@pytest.mark.gpu
def test_tf32_is_used_only_when_asked_for(tmp_path):
    errors, shape = {}, SHAPES["official"]
    for precision in ("f32", "tf32"):
        with Lab(Backend("cuda", precision), tmp_path) as lab:
            (model, weights), inputs = lab.model(shape), lab.inputs(shape, 4, 64)
            errors[precision] = error(
                model.prefill(model.new_states(4), inputs), model_reference(shape, weights, inputs)[0]
            )
    assert errors["f32"] < 1e-5 < errors["tf32"] < 2e-3


@pytest.mark.parametrize("call", ["prefill", "burn_in", "step"])
@pytest.mark.parametrize("name", ["agent", "widest"])
def test_a_nan_stays_visible_and_within_its_sequence(any_lab, name, call):
    lab, shape = any_lab, SHAPES[name]
    run, inputs = getattr(lab.model(shape)[0], call), lab.inputs(shape, 3, *[] if call == "step" else [40])
    clean, dirty = lab.states(shape, 3), lab.memory.empty([3, shape.slot_values], torch.float32)
    dirty.copy_(clean)
    expected = run(clean, inputs)
    inputs[1].view(-1)[0] = math.nan
    outputs = run(dirty, inputs, Batch(status=lab.status))
    assert outputs[1].isnan().all() and shape.pieces(dirty).ssm[1].isnan().all() and lab.faults() == NON_FINITE
    assert same_bits(outputs[::2], expected[::2]) and same_bits(dirty[::2], clean[::2])


def test_a_nan_in_a_alone_is_not_lost_to_its_floor(any_lab):
    lab, shape = any_lab, Shape(32, head_size=16, state_size=16)
    mixer, inputs = lab.mixer(shape)[0], lab.inputs(shape, 1, 5).to(lab.dtype)
    mixer.in_proj.weight.data[164, 0] = math.nan
    for call in (mixer.prefill, mixer.burn_in):
        states = mixer.new_states(1)
        assert call(states, inputs).isnan().all()
        assert shape.pieces(states).v.isfinite().all() and shape.pieces(states).ssm[0, 0, 0].isnan().all()
