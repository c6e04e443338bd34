"""Every gradient against PyTorch's autograd of the recurrence in float64."""

import dataclasses

import pytest
import torch
from torch.nn import functional

from inlay.mamba3 import Batch, Shape
from tests.mamba3.labs import SHAPES, assert_follows, mixer_reference, model_reference, packed_reference
from tests.oracles import mamba3 as reference
from tests.tensors import error, same_bits

# The limits on the relative error of a matrix, and of a small parameter.
LIMITS = {"f32": (1e-5, 1e-5), "bf16": (0.03, 0.08), "f16": (0.005, 0.01)}


def assert_gradients(lab, ours, expected):
    """What has two axes or more than three is no per-head parameter."""
    errors = {name: error(ours[name], gradient) for name, gradient in expected.items()}
    small = {name for name, gradient in expected.items() if gradient.dim() == 1 or name.endswith("_bias")}
    limits = LIMITS[lab.backend.precision]
    assert {name: f"{value:.1e}" for name, value in errors.items() if not value <= limits[name in small]} == {}


def with_gradients(weights):
    return {name: value.requires_grad_() for name, value in weights.items()}


def gradients_of(loss, **tensors):
    return dict(zip(tensors, torch.autograd.grad(loss, list(tensors.values())), strict=True))


def of_states(shape, gradient):
    return {f"initial {name}": piece for name, piece in shape.pieces(gradient)._asdict().items()}


def state_loss(shape, final, gradient):
    return sum((piece * given).sum() for piece, given in zip(final, shape.pieces(gradient), strict=True))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_given_gradient_through_packed_sequences_and_carried_states(any_lab, shape):
    lab, lengths = any_lab, [33, 0, 1, 64, 31, 70]
    (path, weights), tokens, count = lab.file(shape), sum(lengths), len(lengths)
    trainer, inputs, initial = (
        lab.trainer(path, initial_loss_scale=1),
        lab.inputs(shape, tokens),
        lab.states(shape, count),
    )
    d_outputs, d_final = lab.normal(tokens, shape.output_size), 0.3 * lab.states(shape, count)
    outputs, final, d_initial = trainer._new(*d_outputs.shape), lab.states(shape, count), lab.states(shape, count)
    d_features = None if shape.vocabulary_size else trainer._new(*inputs.shape)
    trainer.forward(inputs, Batch(lab.offsets(lengths)), initial_states=initial, final_states=final, out=outputs)
    trainer._memory["workspace"].fill_(0xFF)
    trainer.backward(
        output_gradient=d_outputs,
        feature_gradient=d_features,
        final_state_gradients=d_final,
        initial_state_gradients=d_initial,
    )

    leaves = {"states": initial.double(), **({} if d_features is None else {"features": inputs.double()})}
    leaves = with_gradients(weights | leaves)
    expected = packed_reference(shape, leaves, leaves.get("features", inputs), lengths, leaves["states"])
    with torch.no_grad():
        assert_follows(lab, shape, outputs, final, expected)
    wanted = gradients_of((expected[0] * d_outputs).sum() + state_loss(shape, expected[1], d_final), **leaves)
    ours = trainer.named_gradients() | {"features": d_features} | of_states(shape, d_initial)
    assert_gradients(lab, ours, of_states(shape, wanted.pop("states")) | wanted)


@pytest.mark.parametrize("name", ["language", "odd", "agent"])
@pytest.mark.parametrize("kind", ["cross-entropy", "squared error"])
def test_built_in_losses(any_lab, name, kind):
    """With more rows than the loss takes at a time."""
    lab, shape = any_lab, SHAPES[name]
    (path, weights), inputs = lab.file(shape), lab.inputs(shape, 60, 35)
    trainer, leaves = (
        lab.trainer(path, max_tokens=2100, max_sequences=60, initial_loss_scale=1024),
        with_gradients(weights),
    )
    outputs = model_reference(shape, leaves, inputs)[0]
    if kind == "cross-entropy":
        targets = lab.inputs(Shape(8, vocabulary_size=shape.output_size), 60, 35).long()
        targets[::3, :20] = -100
        loss = functional.cross_entropy(outputs.flatten(0, 1), targets.flatten())
    else:
        targets = lab.normal(*outputs.shape)
        loss = functional.mse_loss(outputs, targets.double())
    trainer.forward(inputs)
    assert error(trainer.backward(targets), loss.detach()) <= lab.tolerance / 10
    ours = {name: gradient / trainer.report().loss_scale for name, gradient in trainer.named_gradients().items()}
    assert_gradients(lab, ours, gradients_of(loss, **leaves))


def test_accumulated_windows_with_a_carried_state_equal_one_pass(any_lab):
    lab, shape = any_lab, SHAPES["agent"]
    (path, weights), inputs, d_outputs = lab.file(shape), lab.inputs(shape, 2, 90), lab.normal(2, 90, shape.output_size)
    trainer, leaves = lab.trainer(path, initial_loss_scale=1), with_gradients(weights)
    middle, d_middle = trainer.new_states(2), trainer.new_states(2)
    trainer.forward(inputs[:, :41], final_states=middle)
    trainer.forward(inputs[:, 41:], initial_states=middle)
    trainer.backward(output_gradient=2 * d_outputs[:, 41:], scale=0.5, initial_state_gradients=d_middle)
    trainer.forward(inputs[:, :41])
    trainer.backward(output_gradient=d_outputs[:, :41], final_state_gradients=d_middle, accumulate=True)
    loss = (model_reference(shape, leaves, inputs)[0] * d_outputs).sum()
    assert_gradients(lab, trainer.named_gradients(), gradients_of(loss, **leaves))


def test_rows_outside_the_sequences_count_for_nothing(any_lab):
    lab, shape = any_lab, dataclasses.replace(SHAPES["agent"], mlp_size=16, output_norm=True)
    trainer, inputs, targets = (
        lab.trainer(shape, initial_loss_scale=1),
        lab.inputs(shape, 50),
        lab.normal(50, shape.output_size),
    )
    results = []
    for outside in (1.0, torch.nan):
        inputs[:3], inputs[40:], targets[:3], targets[40:] = [outside] * 4
        trainer.forward(inputs, Batch(lab.numbers(3, 20, 40)))
        results.append(torch.cat([trainer.backward(targets)[None], trainer.gradients]))
    trainer.forward(inputs[3:40], Batch(lab.numbers(0, 17, 37)))
    assert (
        same_bits(*results)
        and error(results[0], torch.cat([trainer.backward(targets[3:40])[None], trainer.gradients])) <= lab.tolerance
    )


def check_mixer(lab, shape, lengths, carried, weights=None):
    (mixer, weights), tokens, count = lab.mixer(shape, weights), sum(lengths), len(lengths)
    inputs, d_outputs = (lab.inputs(shape, tokens).to(lab.dtype) for _ in range(2))
    leaves, d_final = (
        {"inputs": inputs, **({"states": lab.states(shape, count)} if carried else {})},
        carried * lab.states(shape, count),
    )
    exact = with_gradients(weights | {name: value.double() for name, value in leaves.items()})
    expected = packed_reference(shape, exact, exact["inputs"], lengths, exact.get("states"), mixer_reference)
    wanted = gradients_of((expected[0] * d_outputs).sum() + state_loss(shape, expected[1], d_final), **exact)
    leaves = with_gradients(leaves)
    rows, offsets = ([count, -1], None) if len(set(lengths)) == 1 else ([-1], lab.offsets(lengths))
    outputs, final = mixer(leaves["inputs"].unflatten(0, rows), leaves.get("states"), offsets)
    loss = (outputs.float().view_as(d_outputs) * d_outputs).sum() + ((final * d_final).sum() if carried else 0)
    ours = gradients_of(loss, **leaves, **dict(mixer.named_parameters()))
    for gradients in (ours, wanted) if carried else ():
        gradients |= of_states(shape, gradients.pop("states"))
    assert_gradients(lab, ours, wanted)


@pytest.mark.parametrize(("head", "state"), [(8, 256), (128, 8), (40, 48), (64, 64), (80, 100), (64, 128), (16, 10)])
def test_the_autograd_function_at_every_size(any_lab, head, state):
    check_mixer(any_lab, Shape(40, 1, 4 * head, head, state), [65, 2, 32], carried=True)


@pytest.mark.parametrize("lengths", [[1] * 9, [4] * 5, [2, 0, 1, 1], [5] * 2], ids=["ones", "fours", "ragged", "fives"])
@pytest.mark.parametrize(
    ("head", "state", "carried"), [(16, 16, True), (16, 16, False), (24, 22, True), (32, 64, True)]
)
def test_short_windows(any_lab, head, state, carried, lengths):
    """CUDA goes back through up to four tokens one by one."""
    check_mixer(any_lab, Shape(32, 1, 6 * head, head, state, 2, 0.5 if head == 16 else 1), lengths, carried)


@pytest.mark.parametrize(("head", "state"), [(64, 128), (16, 16), (8, 256)])
def test_slow_and_fast_heads_between_anchors(any_lab, head, state):
    """CUDA restarts its long sums at every fourth chunk from the end. The first head's Δ is zero in f32."""
    shape = Shape(40, 1, 4 * head, head, state)
    weights = reference.random_weights(shape) | {"backbone.layers.0.mixer.dt_bias": torch.tensor([-200.0, -6, -3, -1])}
    check_mixer(any_lab, shape, [127, 290, 129], carried=True, weights=weights)


def mixer_gradients(mixer, inputs, given, offsets):
    leaves = with_gradients({"inputs": inputs.clone()})
    outputs = mixer(leaves["inputs"], offsets=offsets)[0]
    return gradients_of((outputs.float() * given).sum(), **leaves, **dict(mixer.named_parameters()))


def test_the_mixers_rows_outside_the_sequences_have_no_gradient(any_lab):
    lab, shape = any_lab, Shape(40, 1, 192)
    mixer, inputs, given = lab.mixer(shape)[0], lab.inputs(shape, 90).to(lab.dtype), lab.inputs(shape, 90)
    whole = mixer_gradients(mixer, inputs, given, lab.numbers(3, 20, 60))
    inner = mixer_gradients(mixer, inputs[3:60], given[3:60], lab.numbers(0, 17, 57))
    assert not whole["inputs"][:3].any() and not whole["inputs"][60:].any()
    assert_gradients(lab, whole | {"inputs": whole["inputs"][3:60]}, inner)


@pytest.mark.parametrize("tokens", [0, 70])
def test_matrices_in_the_products_type_get_gradients_in_it(any_lab, monkeypatch, tokens):
    """They overwrite what their memory held, where others are added to zeros."""
    lab, shape = any_lab, Shape(40, 1, 192)
    mixer, inputs, given = lab.mixer(shape)[0], lab.inputs(shape, tokens).to(lab.dtype), lab.inputs(shape, tokens)
    added = mixer_gradients(mixer.double(), inputs, given, lab.numbers(0, tokens))
    mixer.in_proj.to(lab.dtype), mixer.out_proj.to(lab.dtype)
    monkeypatch.setattr(torch, "empty_like", lambda like: torch.full_like(like, torch.nan))
    replaced = mixer_gradients(mixer, inputs, given, lab.numbers(0, tokens))
    for name in ("in_proj.weight", "out_proj.weight"):
        distance = (replaced.pop(name) - added[name]).norm()
        assert distance <= 4 * torch.finfo(lab.dtype).eps * added[name].norm()
    assert all(same_bits(gradient, added[name]) for name, gradient in replaced.items())


@pytest.mark.full
def test_a_long_sequence_keeps_the_small_gradients_precise(any_lab):
    """Those of the decays and the angles are sums over all later tokens, whose terms mostly cancel."""
    check_mixer(any_lab, Shape(64, head_size=16, state_size=16), [4621], carried=False)
