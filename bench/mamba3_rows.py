"""Mamba-3 inference in bf16: the mixer with its projections, a language model's decode, and small models."""

import tempfile
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import mamba3_peer as peer
from floors import BYTES_PER_US
from inlay import mamba3
from inlay.mamba3 import Batch, Shape
from recurrent_rows import copies, numbers, portable, rotation_us
from tests.oracles import mamba3 as reference
from timing import Row, Rows, checked_error, graph_us

TOLERANCE = 0.02
# The authors' layer on PyPI has the softplus activation.
MIXER = Shape(2048, a_activation="softplus")


def random_mixer() -> tuple[mamba3.Mixer, reference.Weights]:
    weights, mixer = (
        reference.under("backbone.layers.0.mixer.", reference.random_weights(MIXER, "cuda")),
        mamba3.Mixer(MIXER).cuda(),
    )
    mixer.load_state_dict(weights)
    mixer.in_proj.bfloat16()
    mixer.out_proj.bfloat16()
    return mixer, weights


def mixer_row(count: int, length: int, with_peer: bool) -> Row:
    (mixer, weights), sets = (
        random_mixer(),
        list(torch.randn(2, count, length, MIXER.hidden_size, device="cuda").bfloat16()),
    )
    expected = reference.mixer(
        MIXER, reference.in_float64(weights, "cuda"), sets[0][-1:].double(), scan=reference.by_block
    )[0]
    fresh = Batch(has_state=torch.zeros(count, dtype=torch.bool, device="cuda"))
    calls = [partial(mixer.prefill, mixer.new_states(count), inputs, fresh) for inputs in sets]
    row: Row = {
        "tokens": count * length,
        "ours_us": graph_us(calls),
        "error": checked_error(calls[0]()[-1:], expected, TOLERANCE),
    }
    if count > 1:
        with portable(mamba3._mixer):
            row |= {
                "portable_us": graph_us(calls),
                "portable_error": checked_error(calls[0]()[-1:], expected, TOLERANCE),
            }
    if with_peer:
        layer = peer.layer(MIXER, weights)
        row["peer_error"] = checked_error(layer(sets[0])[-1:], expected, 0.1)
        row["peer_us"] = graph_us([partial(layer, inputs) for inputs in sets])
    return row


def random_model(shape: Shape) -> tuple[mamba3.Model, reference.Weights]:
    weights, save = (
        reference.random_weights(shape, "cuda"),
        reference.save_official if shape.vocabulary_size else reference.save_labelled,
    )
    with tempfile.TemporaryDirectory() as folder:
        return mamba3.Model(save(Path(folder, "model"), shape, weights), "cuda"), reference.in_float64(weights, "cuda")


def decode_row(width: int, layers: int, count: int = 1) -> Row:
    """Each step takes the token that the one before it drew."""
    shape = reference.official_shape(width, layers)
    (model, weights), prompt, batch = (
        random_model(shape),
        torch.randint(1000, [count, 4]).cuda(),
        Batch(status=numbers(0)),
    )
    states = model.new_states(count)
    logits = [model.step(states, token, batch) for token in prompt.unbind(1)][-1]
    # Random layers amplify rounding as they go, so a deep model is held to what PyTorch itself gives in bf16.
    expected, token = reference.model(shape, weights, prompt)[0][:, -1], model.sample(logits)
    with torch.autocast("cuda", torch.bfloat16):
        rounded = reference.model(shape, {name: value.float() for name, value in weights.items()}, prompt)[0][:, -1]
    peer_error = checked_error(rounded, expected, 0.1)
    error = checked_error(logits, expected, max(TOLERANCE, 1.25 * peer_error))

    def advance() -> None:
        model.sample(model.step(states, token, batch, out=logits), out=token)

    moved = sum(value.numel() * (2 if value.dim() == 2 else 4) for value in weights.values()) + 2 * states.nbytes
    floor: Row = {"floor_us": round(moved / BYTES_PER_US, 1)}
    return {"tokens": count, "ours_us": rotation_us([advance]), "error": error, "peer_error": peer_error, **floor}


def small_step_row(count: int) -> Row:
    (model, weights), inputs = random_model(peer.AGENT), torch.randn(count, 3, peer.AGENT.hidden_size).cuda()
    states = model.new_states(count)
    out = [model.step(states, token) for token in inputs.unbind(1)][-1]
    error = checked_error(out, reference.model(peer.AGENT, weights, inputs.double())[0][:, -1], TOLERANCE)
    calls = [partial(model.step, states.clone(), inputs[:, 0].clone(), out=out) for _ in range(copies(states.nbytes))]
    # With the cost of starting a graph, as the peer has it.
    return {"tokens": count, "ours_us": graph_us(calls[:1]), "in_a_longer_graph_us": rotation_us(calls), "error": error}


def small_prefill_row(length: int) -> Row:
    shape, fresh = peer.CLASSIFIER, Batch(has_state=torch.zeros(1, dtype=torch.bool, device="cuda"))
    (model, weights), sets = random_model(shape), list(torch.randn(4, 1, length, shape.hidden_size, device="cuda"))
    calls: list[partial[Tensor]] = [partial(model.prefill, model.new_states(1), inputs, fresh) for inputs in sets]
    expected = reference.model(shape, weights, sets[0].double(), scan=reference.by_block)[0]
    return {"tokens": length, "ours_us": graph_us(calls), "error": checked_error(calls[0](), expected, TOLERANCE)}


def rows(with_peer: bool) -> Rows:
    for count, length in [(8, 2048), (1, 8192)]:
        yield f"m3-mixer-{count}x{length}", mixer_row(count, length, with_peer)
    yield "m3-mixer-9x1801", mixer_row(9, 1801, False)
    yield "m3-decode-187m", decode_row(768, 12)
    yield "m3-decode-1.5b", decode_row(2048, 24)
    yield "m3-decode-187m-8", decode_row(768, 12, 8)
    yield peer.beside_mamba_rs("m3-small-step-64", small_step_row(64))
    yield "m3-small-step-1000", small_step_row(1000)
    yield peer.beside_mamba_rs("m3-small-prefill", small_prefill_row(4621))
