"""Mamba-3 training in bf16: the mixer's forward and backward, and whole steps with AdamW."""

import dataclasses
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import mamba3_peer as peer
from inlay import mamba3
from inlay.mamba3 import Shape
from mamba3_rows import MIXER, random_mixer
from recurrent_rows import portable
from tests.oracles import mamba3 as reference
from timing import REPLAYS, Row, Rows, checked_error, graph_us, wall_us

# Of a matrix's gradient, and of a small parameter's.
TOLERANCES = 0.03, 0.1
Gradients = dict[str, Tensor]


@torch.enable_grad()
def gradients(
    function: Callable[[Tensor], Tensor], named: Iterable[tuple[str, Tensor]], inputs: Tensor, given: Tensor
) -> Gradients:
    leaves = {"inputs": inputs.detach().requires_grad_(), **{name: value.requires_grad_() for name, value in named}}
    return dict(zip(leaves, torch.autograd.grad(function(leaves["inputs"]), list(leaves.values()), given), strict=True))


def exact_gradients(
    function: Callable[..., tuple[Tensor, object]],
    shape: Shape,
    weights: reference.Weights,
    inputs: Tensor,
    given: Tensor,
) -> Gradients:
    """A few sequences at a time, for want of memory."""
    exact, each = reference.in_float64(weights, "cuda"), max(2048 // inputs.shape[1], 1)
    parts = [
        gradients(lambda rows: function(shape, exact, rows, scan=reference.by_block)[0], exact.items(), *batch)
        for batch in zip(inputs.double().split(each), given.double().split(each), strict=True)
    ]
    return {"inputs": torch.cat([part["inputs"] for part in parts])} | {
        name: torch.stack([part[name] for part in parts]).sum(0) for name in exact
    }


def worst_error(ours: Gradients, expected: Gradients, slack: float = 1) -> float:
    """Checks all, and gives the largest error of the input's or a matrix's gradient."""
    large = {name: name == "inputs" or value.dim() == 2 for name, value in expected.items()}
    errors = {name: checked_error(ours[name], expected[name], slack * TOLERANCES[not large[name]]) for name in expected}
    return max(error for name, error in errors.items() if large[name])


def peak_mib(call: Callable[[], object]) -> float:
    """Beyond the weights and the inputs."""
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return round((torch.cuda.max_memory_allocated() - before) / 2**20)


def eager_us(call: Callable[[], object]) -> float:
    """Without a graph."""
    call()
    return wall_us(lambda: (call(), torch.cuda.synchronize()), REPLAYS)


def mixer_row(count: int, length: int, with_peer: bool) -> Row:
    (mixer, weights), (inputs, given) = (
        random_mixer(),
        torch.randn(2, count, length, MIXER.hidden_size, device="cuda").bfloat16(),
    )
    expected = exact_gradients(reference.mixer, MIXER, weights, inputs, given)
    call = partial(gradients, lambda rows: mixer(rows)[0], list(mixer.named_parameters()), inputs, given)
    mamba3.release()
    row: Row = {
        "tokens": count * length,
        "ours_mib": peak_mib(call),
        "ours_us": graph_us([call]),
        "error": worst_error(call(), expected),
    }
    with portable(mamba3._mixer):
        row |= {"portable_us": graph_us([call]), "portable_error": worst_error(call(), expected)}
    if with_peer:
        row["ours_eager_us"] = eager_us(call)
        layer = peer.layer(MIXER, weights)
        call = partial(gradients, layer, list(layer.named_parameters()), inputs, given)
        row |= {
            "peer_error": worst_error(call(), expected, 10),
            "peer_mib": peak_mib(call),
            "peer_us": graph_us([call]),
        }
        row["peer_eager_us"] = eager_us(call)
    return row


def step_row(shape: Shape, count: int, length: int, with_peer: bool = False) -> Row:
    weights, (inputs, given) = (
        reference.random_weights(shape, "cuda"),
        torch.randn(2, count, length, shape.hidden_size, device="cuda"),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = reference.save_labelled(Path(folder, "model"), shape, weights)
        trainer = mamba3.Trainer(path, "cuda", max_tokens=count * length, max_sequences=count, learning_rate=1e-5)
    d_inputs = torch.empty_like(inputs)

    def step() -> None:
        trainer.forward(inputs)
        trainer.backward(output_gradient=given, feature_gradient=d_inputs)
        trainer.update()

    step()
    error = worst_error(
        trainer.named_gradients() | {"inputs": d_inputs},
        exact_gradients(reference.model, shape, weights, inputs, given),
    )
    row: Row = {"tokens": count * length, "ours_us": graph_us([step]), "error": error}
    if trainer.report().skipped_steps:
        raise ArithmeticError("a timed step was skipped")
    return row | {"peer_us": graph_us([peer.training_step(shape, weights, inputs, given)])} if with_peer else row


def rows(with_peer: bool) -> Rows:
    yield "m3-train-8x2048", mixer_row(8, 2048, with_peer)
    four_layers = dataclasses.replace(MIXER, hidden_size=768, layers=4)
    yield "m3-step-4x512", step_row(four_layers, 4, 512, with_peer)
    yield "m3-step-5x401", step_row(four_layers, 5, 401)
    yield peer.beside_mamba_rs("m3-small-train", step_row(peer.CLASSIFIER, 8, 1300))
    yield peer.beside_mamba_rs("m3-small-train-rl", step_row(peer.AGENT, 64, 32))
