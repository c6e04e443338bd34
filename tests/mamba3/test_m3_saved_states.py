"""One sequence's state as bytes."""

import dataclasses
import random
from pathlib import Path

import pytest
import torch
from safetensors.torch import load

from inlay import Status
from tests.client import CPU
from tests.mamba3.labs import SHAPES, Lab, model_reference
from tests.oracles import mamba3 as reference
from tests.support import ROOT, refused
from tests.tensors import error, same_bits

HERE = Path(__file__).parent


def test_a_saved_state_moves_between_devices(lab, tmp_path):
    shape = SHAPES["odd"]
    (path, weights), inputs = lab.file(shape), lab.inputs(shape, 1, 40)
    model = lab.open(path)
    pool = model.new_states(2)
    model.prefill(pool[1:], inputs[:, :20])
    saved = model.save_state(pool[1])
    assert all(same_bits(load(saved)[name], piece[1].cpu()) for name, piece in shape.pieces(pool)._asdict().items())
    with Lab(CPU, tmp_path) as on_cpu:
        other = on_cpu.open(path)
        moved = other.new_states(1)
        other.load_state(moved[0], saved)
        other.prefill(moved, inputs[:, 20:30].cpu())
        saved = other.save_state(moved[0])
    model.load_state(pool[0], saved)
    assert (
        error(model.prefill(pool[:1], inputs[:, 30:]), model_reference(shape, weights, inputs)[0][:, 30:])
        <= lab.tolerance
    )


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_of_each_format_goes_on(lab, version):
    """It was saved after the first 50 of mamba-rs's inputs."""
    model, stored = lab.open(HERE / "mamba-rs-model.safetensors"), load((HERE / "mamba-rs-io.safetensors").read_bytes())
    pool, saved = model.new_states(1), (ROOT / f"tests/states/mamba3-state-{version}.safetensors").read_bytes()
    model.load_state(pool[0], saved)
    pieces, tensors = model.shape.pieces(pool.cpu())._asdict(), load(saved)
    assert tensors.keys() == pieces.keys() and all(same_bits(tensors[name], pieces[name][0]) for name in pieces)
    assert (
        error(model.prefill(pool, stored["input"][None, 50:].to(lab.device))[0], stored["output"][50:]) <= lab.tolerance
    )


def test_a_state_that_is_damaged_or_of_another_shape_is_refused(lab):
    shape = SHAPES["language"]
    model, pool = lab.open(shape), lab.states(shape, 2)
    before, saved, rng = pool.clone(), model.save_state(pool[0]), random.Random(0)
    # The second has states of the very same size.
    for change, words in [({"layers": 3}, "its layers is 2, and this model's is 3"), ({"mlp_size": 8}, "mlp_size")]:
        other = lab.open(dataclasses.replace(shape, **change))
        with refused(Status.BAD_FILE, "another model shape", words):
            other.load_state(other.new_states(1)[0], saved)
    flips = [
        saved[:at] + bytes([saved[at] ^ 1 << rng.randrange(8)]) + saved[at + 1 :]
        for at in rng.sample(range(len(saved)), 300)
    ]
    for damaged in [b"", saved[:7], saved[:-1], saved + b"0", *flips]:
        with refused(Status.BAD_FILE, "the saved state is damaged"):
            model.load_state(pool[1], damaged)
    assert same_bits(pool, before)


@pytest.mark.parametrize("changed", ["backbone.embedding.weight", "backbone.layers.1.mixer.dt_bias"])
def test_a_state_of_other_weights_is_refused_unless_the_host_allows_it(lab, changed):
    shape, weights = SHAPES["language"], reference.random_weights(SHAPES["language"])
    model, pool = lab.model(shape, weights)[0], lab.states(shape, 2)
    before, saved = pool.clone(), model.save_state(pool[0])
    last = weights[changed].view(-1)[-1]
    last.copy_(last.nextafter(torch.tensor(9.0)))
    retrained = lab.model(shape, weights)[0]
    with refused(Status.BAD_FILE, "other weights", "m3_state_load_any_weights"):
        retrained.load_state(pool[1], saved)
    assert same_bits(pool, before)
    retrained.load_state(pool[1], saved, any_weights=True)
    assert same_bits(shape.pieces(pool).ssm[1], shape.pieces(before).ssm[0])


def test_a_state_names_its_weights_and_not_their_file(lab, tmp_path):
    shape = SHAPES["language"]
    lab.trainer(shape, seed=5).save(tmp_path / "run")
    pool = lab.states(shape, 2)
    lab.open(tmp_path / "run").load_state(pool[1], lab.open(shape, seed=5).save_state(pool[0]))
    assert same_bits(shape.pieces(pool).ssm[1], shape.pieces(pool).ssm[0])
