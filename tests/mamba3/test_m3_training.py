"""The optimiser, ranks, faults and graphs of the trainer."""

import dataclasses
import itertools
import math
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from inlay import Status, mamba3
from inlay.mamba3 import Batch, Shape
from tests.client import BAD_INDEX, Backend
from tests.mamba3.labs import SHAPES, Lab, batch_of, snapshot, train, unchanged
from tests.oracles import mamba3 as reference
from tests.support import ROOT, child_environment, refused
from tests.tensors import behind_a_slow_kernel, error, same_bits

LANGUAGE = SHAPES["language"]
ONE_LAYER = dataclasses.replace(LANGUAGE, layers=1)


def adamw(weights, no_decay="dt_bias_and_d", **options):
    def decays(name):
        undecayed = {
            "nothing": False,
            "dt_bias_and_d": name.endswith((".dt_bias", ".D")),
            "all_vectors": weights[name].dim() != 2,
        }
        return not undecayed[no_decay]

    groups = [{"params": [weights[name] for name in weights if decays(name) == wanted]} for wanted in (True, False)]
    return torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], **options)


@pytest.mark.parametrize(("no_decay", "most"), [("dt_bias_and_d", math.inf), ("all_vectors", 1.5), ("nothing", 100)])
def test_adamw_follows_pytorchs_for_100_steps(lab, no_decay, most):
    shape, settings = (
        dataclasses.replace(SHAPES["odd"], input_size=5),
        {"beta1": 0.8, "beta2": 0.99, "epsilon": 1e-6, "weight_decay": 0.3},
    )
    path, weights = lab.file(shape)
    trainer = lab.trainer(path, no_decay=no_decay, max_gradient_norm=most, **settings)
    optimiser = adamw(weights, no_decay, betas=(0.8, 0.99), eps=1e-6, weight_decay=0.3)
    trainer.forward(lab.inputs(shape, 1, 1))
    trainer.backward(lab.numbers(0)[None])
    gradients = trainer.named_gradients()
    for step in range(100):
        trainer.learning_rate = rate = 0.01 * (1 - step / 120)
        for name, gradient in gradients.items():
            weights[name].grad = gradient.copy_(lab.normal(*gradient.shape) * 10.0 ** -(step % 4)).cpu().double()
        for group in optimiser.param_groups:
            group["lr"] = rate
        norm = torch.nn.utils.clip_grad_norm_(weights.values(), most)
        optimiser.step()
        trainer.update()
    assert max(error(ours, weights[name]) for name, ours in trainer.named_weights().items()) < 1e-5
    assert (trainer.report().steps, trainer.report().gradient_norm) == (100, pytest.approx(float(norm), 1e-5))


@pytest.mark.xdist_group("curves")
def test_300_steps_follow_pytorchs_loss_curve(any_lab, pytorchs_loss_curve):
    trainer = any_lab.trainer(ONE_LAYER, learning_rate=2e-3, max_gradient_norm=1)
    ours, expected = train(trainer, range(300)).cpu(), pytorchs_loss_curve
    assert expected[-20:].mean() < expected[0] / 2
    assert error(ours, expected) <= (0.005 if any_lab.backend.precision == "f32" else 0.03)


@pytest.fixture(scope="module")
def pytorchs_loss_curve():
    shape, trainer = ONE_LAYER, mamba3.Trainer(ONE_LAYER, "cpu")
    weights = {name: value.cpu().clone().requires_grad_() for name, value in trainer.named_weights().items()}
    optimiser, expected = adamw(weights, lr=2e-3), []
    for step in range(300):
        inputs, targets = batch_of(step, "cpu")
        loss = functional.cross_entropy(reference.model(shape, weights, inputs, scan=reference.by_block)[0].mT, targets)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 1)
        optimiser.step()
        expected.append(loss.detach())
    return torch.stack(expected)


def test_new_weights_have_the_authors_distributions_on_every_device(lab, tmp_path):
    shape = Shape(128, 4, head_size=8, mlp_size=64, vocabulary_size=500, logits_size=500)
    weights, other = (lab.trainer(shape, seed=seed).named_weights() for seed in (1, 2))
    for name, values in weights.items():
        bound = (values.shape[-1] * (4 if name.endswith(("out_proj.weight", "fc2.weight")) else 1)) ** -0.5
        if "embedding" in name:
            assert abs(values.std() - 0.02) < 5e-4 and abs(values.mean()) < 5e-4 and values.max() > 0.07
        elif values.dim() == 2:
            assert (
                0.99 * bound < values.abs().max() <= bound * 1.000001 and abs(values.std() * 3**0.5 / bound - 1) < 0.03
            )
        elif "dt_bias" in name:
            assert (
                0.999e-3
                < functional.softplus(values).min()
                < 0.004
                < 0.025
                < functional.softplus(values).max()
                < 0.1001
            )
        else:
            assert (values == 1).all()
        assert same_bits(values, other[name]) == bool((values == 1).all())
    assert not same_bits(*(weights[f"backbone.layers.{layer}.mixer.in_proj.weight"] for layer in (0, 1)))
    with Lab(Backend("cpu", "f32"), tmp_path) as on_cpu:
        assert all(
            same_bits(values, weights[name].cpu())
            for name, values in on_cpu.trainer(shape, seed=1).named_weights().items()
        )


@pytest.mark.full
def test_two_ranks_match_one_with_both_batches(tmp_path):
    def weights_after(ranks):
        text, out = tmp_path / "text", tmp_path / f"{ranks}.safetensors"
        text.write_bytes((ROOT / "tests/mbert/passages.txt").read_bytes())
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--master-addr",
            "127.0.0.1",
            "--rdzv-backend",
            "c10d",
            "--rdzv-endpoint",
            "127.0.0.1:0",
        ]
        command = [
            *launch,
            "--local-addr",
            "127.0.0.1",
            f"--nproc-per-node={ranks}",
            ROOT / "examples_python/train_distributed.py",
            text,
            out,
            "--steps=5",
            "--cpu",
        ]
        subprocess.run(
            command, env=child_environment(GLOO_SOCKET_IFNAME="lo"), check=True, capture_output=True, timeout=300
        )
        return load_file(out)

    one, two = weights_after(1), weights_after(2)
    assert max(error(two[name], one[name]) for name in one) < 1e-4


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("target", "target 112 in row 47"),
        ("negative", "target -1 in row 47"),
        ("id", "token id outside the vocabulary of 112"),
        ("offsets", "offsets"),
    ],
)
def test_a_faulty_batch_is_named_and_makes_no_update(lab, fault, words):
    trainer, (inputs, targets), offsets = (
        lab.trainer(LANGUAGE),
        batch_of(0, lab.device),
        lab.numbers(0, 40, 80, 120, 160),
    )
    train(trainer, range(2))
    before, inputs, targets = snapshot(trainer), inputs.flatten(), targets.flatten()
    spoilt, index, value = {
        "target": (targets, 47, 112),
        "negative": (targets, 47, -1),
        "id": (inputs, 47, 2**32),
        "offsets": (offsets, 4, 161),
    }[fault]
    spoilt[index] = value
    assert trainer.step(inputs, targets, Batch(offsets, status=lab.status)).isnan()
    assert unchanged(trainer, before) and (lab.faults() == BAD_INDEX) == (fault != "offsets")
    with refused(Status.INVALID_ARGUMENT, words, "No update"):
        trainer.report()
    assert (trainer.report().applied, trainer.report().skipped_steps) == (False, 1)
    assert train(trainer, [2]).isfinite() and trainer.report().steps == 3


@pytest.mark.parametrize("cause", ["nan input", "infinite gradient", "huge gradient", "learning rate"])
def test_a_step_that_is_not_finite_changes_nothing(any_lab, cause):
    lab, shape = any_lab, SHAPES["agent"]
    trainer, inputs, targets = lab.trainer(shape, initial_loss_scale=64), lab.inputs(shape, 2, 9), lab.normal(2, 9, 128)
    trainer.step(inputs, targets)
    before = snapshot(trainer)
    inputs[1, 4, 0] = math.nan if cause == "nan input" else 0
    trainer.forward(inputs)
    trainer.backward(targets)
    trainer.gradients[-1] = {"infinite gradient": math.inf, "huge gradient": 1e25}.get(cause, 0)
    trainer.learning_rate = math.nan if cause == "learning rate" else 1e-3
    trainer.update()
    report = trainer.report()
    assert unchanged(trainer, before) and (report.steps, report.skipped_steps, report.applied) == (1, 1, False)
    assert report.loss_scale == (32 if lab.backend.precision == "f16" else 1)


def test_calls_out_of_order_are_refused(lab):
    trainer, (inputs, targets) = lab.trainer(LANGUAGE), batch_of(0, lab.device)
    before = snapshot(trainer)
    with refused(Status.INVALID_ARGUMENT, "call m3_trainer_forward first"):
        trainer.backward(targets)
    with refused(Status.INVALID_ARGUMENT, "call m3_trainer_backward first"):
        trainer.update()
    trainer.forward(inputs)
    with refused(Status.INVALID_ARGUMENT, "exactly one of"):
        trainer.backward()
    states = trainer.new_states(4)
    with refused(Status.INVALID_ARGUMENT, "args.initial_states", "overlaps"):
        trainer.forward(inputs, initial_states=states, final_states=states)
    assert unchanged(trainer, before)
    trainer.backward(targets)
    trainer.update()
    with refused(Status.INVALID_ARGUMENT, "since the weights last changed"):
        trainer.backward(targets)


def test_a_batch_with_nothing_to_learn_has_no_loss(lab):
    trainer, (inputs, targets) = lab.trainer(LANGUAGE), batch_of(0, lab.device)
    for rows in (slice(None), slice(0)):
        trainer.forward(inputs[rows])
        assert trainer.backward(torch.full_like(targets[rows], 5), ignore_index=5) == 0 and not trainer.gradients.any()


def test_the_loss_never_holds_every_tokens_logits():
    def workspace(vocabulary):
        with mamba3.Trainer(
            Shape(8, head_size=8, state_size=8, logits_size=vocabulary), "cpu", max_tokens=65536
        ) as trainer:
            return len(trainer._memory["workspace"])

    assert workspace(128256) - workspace(8) <= 512 << 20


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["bf16", "f16"])
def test_a_captured_step_gives_the_same_bits(precision):
    """In f16 the loss scale starts far too high, so the graph also has to skip steps, and to grow the scale again."""
    options = {"max_tokens": 160, "max_gradient_norm": 1, "initial_loss_scale": 2**30, "growth_interval": 3}
    eager, captured = (mamba3.Trainer(SHAPES["official"], "cuda", precision, **options) for _ in range(2))
    # The gaps between their parts are compared too.
    eager._memory["parameters"].copy_(captured._memory["parameters"])
    (inputs, targets), graph, batches = (
        batch_of(0, "cuda"),
        torch.cuda.CUDAGraph(),
        [batch_of(step, "cuda") for step in range(40)],
    )
    with torch.cuda.graph(graph):
        loss = captured.step(inputs, targets)
    losses, scales = [], []
    for step, batch in enumerate(batches):
        inputs.copy_(batch[0]), targets.copy_(batch[1])
        captured.learning_rate = eager.learning_rate = 1e-3 / (1 + step)
        graph.replay()
        with behind_a_slow_kernel() if step == 39 else torch.no_grad():
            losses.append(eager.step(*batch))
        scales.append(captured.report().loss_scale)
        assert same_bits(loss[None], losses[-1][None])
    assert unchanged(captured, snapshot(eager)) and captured.report() == eager.report() and losses[-1] < losses[0]
    if precision == "f16":
        assert (
            scales[0] == 2**29
            and 5 < eager.report().skipped_steps < 25
            and any(b == 2 * a for a, b in itertools.pairwise(scales))
        )
