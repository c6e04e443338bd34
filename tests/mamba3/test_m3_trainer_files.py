"""Saving and resuming a trainer."""

import dataclasses
import json
import os
import random
import signal
import stat
import subprocess
import sys
import time

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from inlay import Status, mamba3
from inlay import _native as native
from tests.client import CPU
from tests.mamba3.labs import SHAPES, Lab, assert_follows, batch_of, model_reference, snapshot, train, unchanged
from tests.oracles.mamba3 import in_float64
from tests.support import ROOT, child_environment, refused, run_python
from tests.tensors import error, same_bits

LANGUAGE = SHAPES["language"]
# None is a default. The stored file of version 2 has them too.
SETTINGS = {
    "learning_rate": 0.02,
    "beta1": 0.8,
    "beta2": 0.95,
    "epsilon": 1e-6,
    "weight_decay": 0.3,
    "max_gradient_norm": 0.5,
    "growth_interval": 4,
    "no_decay": "all_vectors",
}


def test_a_model_takes_a_trainers_weights_as_it_would_its_file(lab, tmp_path):
    trainer, model = lab.trainer(LANGUAGE, seed=3), lab.open(LANGUAGE, seed=4)
    tokens, states = batch_of(0, lab.device)[0], lab.states(LANGUAGE, 4)
    before, old_state = model.prefill(states.clone(), tokens).clone(), model.save_state(states[0])
    train(trainer, range(2))
    trainer.copy_weights_to(model)
    trainer.save(tmp_path / "run")
    saved = lab.open(tmp_path / "run")
    after = model.prefill(states.clone(), tokens)
    assert same_bits(after, saved.prefill(states.clone(), tokens)) and not same_bits(after, before)
    saved.load_state(states[1], model.save_state(states[0]))
    with refused(Status.BAD_FILE, "weights"):
        model.load_state(states[1], old_state)


def test_weights_that_cannot_be_copied_change_nothing(lab):
    trainer, model = lab.trainer(LANGUAGE, seed=3), lab.open(LANGUAGE, seed=4)
    before = model._weights.clone()
    with refused(Status.INVALID_ARGUMENT, "another model shape", "trainer's shape"):
        trainer.copy_weights_to(lab.open(SHAPES["agent"]))
    name, last = list(trainer.named_weights().items())[-1]
    last.fill_(torch.nan)
    with refused(Status.NON_FINITE, name, "nothing was copied"):
        trainer.copy_weights_to(model)
    assert torch.equal(model._weights, before)


def test_runs_repeat_and_resume_to_the_same_bits(any_lab, tmp_path):
    lab, path = any_lab, tmp_path / "rün 1.safetensors"
    unbroken, first, second = (
        lab.trainer(LANGUAGE, seed=seed, max_gradient_norm=0.5, growth_interval=4) for seed in (3, 3, 99)
    )
    losses, start = train(unbroken, range(12)), train(first, range(6))
    first.save(path)
    second.resume(path)
    assert same_bits(torch.cat([start, train(second, range(6, 12))]), losses)
    assert unchanged(second, snapshot(unbroken)) and second.report() == unbroken.report()


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("name", ["language", "agent"])
def test_saved_weights_open_for_inference_and_fine_tuning(lab, tmp_path, name, weights_only):
    shape, path = SHAPES[name], tmp_path / "model.safetensors"
    trainer, inputs = lab.trainer(shape), lab.inputs(shape, 2, 20)
    trainer.step(inputs, lab.normal(2, 20, shape.output_size))
    trainer.save(path, weights_only=weights_only)
    expected, model = trainer._new(2, 20, shape.output_size), lab.open(tmp_path)
    trainer.forward(inputs, out=expected)
    assert model.shape == trainer.shape and error(model.prefill(model.new_states(2), inputs), expected) <= lab.tolerance
    stored, tuned = load_file(path), lab.trainer(path)
    assert len(stored) == len(trainer.named_weights()) * (1 if weights_only else 3) and tuned.report().steps == 0
    for name, values in trainer.named_weights().items():
        assert same_bits(values.cpu(), stored[name]) and same_bits(values, tuned.named_weights()[name])


@pytest.mark.parametrize(("version", "rate"), [(1, 1e-3), (2, 0.02)])
def test_a_file_of_each_format_resumes_whole(lab, tmp_path, version, rate):
    path = ROOT / f"tests/states/mamba3-model-{version}.safetensors"
    trainer = lab.trainer(path)
    trainer.resume(path)
    trainer.save(tmp_path / "again")
    stored, again = load_file(path), load_file(tmp_path / "again")
    assert (trainer.report().steps, trainer.learning_rate) == (3, rate) and stored.keys() == again.keys()
    assert all(same_bits(stored[name], again[name]) for name in stored)
    old, new = saved_content(path), saved_content(tmp_path / "again")
    assert old["shape"] == new["shape"] and old["optimizer"].items() <= new["optimizer"].items()
    assert version == 1 or saved_settings(path) == SETTINGS


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_of_each_format_means_the_same_model(tmp_path, version):
    path = ROOT / f"tests/states/mamba3-model-{version}.safetensors"
    shape, weights = mamba3.Shape(**saved_content(path)["shape"]), in_float64(load_file(path), "cpu")
    with Lab(CPU, tmp_path) as lab:
        model, inputs, states = lab.open(path), lab.inputs(shape, 2, 20), lab.states(shape, 2).zero_()
        assert_follows(lab, shape, model.prefill(states, inputs), states, model_reference(shape, weights, inputs))


@pytest.mark.parametrize("name", ["run.bin", "pytorch_model.bin"])
def test_a_file_with_the_name_of_a_pickle_is_itself_opened_and_resumed(trainer, tmp_path, name):
    trainer.save(tmp_path / "model.safetensors")
    trainer.step(*batch_of(0, "cpu", 1, 8))
    trainer.save(tmp_path / name)
    assert saved_steps(tmp_path / name) == 1


def saved_content(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["inlay"])["content"]


def saved_settings(path):
    return saved_content(path)["optimizer"]["settings"]


def test_resuming_restores_the_settings(any_lab, tmp_path):
    unbroken, resumed = any_lab.trainer(LANGUAGE, **SETTINGS), any_lab.trainer(LANGUAGE)
    train(unbroken, range(2))
    unbroken.learning_rate = 0.005
    unbroken.save(tmp_path / "run")
    resumed.resume(tmp_path / "run")
    assert resumed.learning_rate == 0.005 and same_bits(train(resumed, range(2, 9)), train(unbroken, range(2, 9)))
    assert unchanged(resumed, snapshot(unbroken)) and resumed.report() == unbroken.report()


@pytest.mark.parametrize(
    "given",
    [{"learning_rate": 0.5}, {"learning_rate": 1e-3, "weight_decay": 0.01}, {"no_decay": "dt_bias_and_d", "beta1": 0}],
    ids=str,
)
def test_the_callers_settings_win_over_the_files_even_at_their_defaults(lab, tmp_path, given):
    lab.trainer(LANGUAGE, **SETTINGS).save(tmp_path / "run")
    resumed, expected = lab.trainer(LANGUAGE, **given), lab.trainer(LANGUAGE, **SETTINGS | given)
    resumed.resume(tmp_path / "run")
    resumed.save(tmp_path / "again")
    assert saved_settings(tmp_path / "again") == SETTINGS | given
    assert same_bits(train(resumed, range(3)), train(expected, range(3))) and unchanged(resumed, snapshot(expected))


def test_a_c_host_gives_a_setting_by_changing_it(lab, tmp_path, monkeypatch):
    lab.trainer(LANGUAGE, **SETTINGS).save(tmp_path / "run")
    monkeypatch.setattr(native, "SETTINGS", {})
    resumed = lab.trainer(LANGUAGE, beta2=0.5, weight_decay=0.01)
    resumed.resume(tmp_path / "run")
    resumed.save(tmp_path / "again")
    assert saved_settings(tmp_path / "again") == SETTINGS | {"beta2": 0.5}


@pytest.mark.gpu
def test_a_graph_follows_the_settings_of_a_later_resume(tmp_path):
    eager, captured = (mamba3.Trainer(LANGUAGE, "cuda", max_tokens=160, **settings) for settings in (SETTINGS, {}))
    batch, graph = batch_of(0, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = captured.step(*batch)
    eager.save(tmp_path / "run")
    captured.resume(tmp_path / "run")
    for _ in range(3):
        graph.replay()
        assert same_bits(loss[None], eager.step(*batch)[None])


def test_a_bad_resume_file_changes_nothing(lab, tmp_path):
    trainer, path, rng = lab.trainer(LANGUAGE), tmp_path / "run", random.Random(0)
    train(trainer, range(2))
    trainer.save(path)
    trainer.save(tmp_path / "weights", weights_only=True)
    lab.trainer(dataclasses.replace(LANGUAGE, state_size=16)).save(tmp_path / "other")
    train(trainer, range(2))
    before, good = snapshot(trainer), path.read_bytes()
    for name, words in [
        ("missing", "cannot read"),
        ("weights", "no optimiser state"),
        ("other", "its state_size is 16"),
    ]:
        with refused(Status.BAD_FILE, name, words):
            trainer.resume(tmp_path / name)
    flips = [
        good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in [len(good) - 4, *rng.sample(range(len(good)), 40)]
    ]
    for damaged in [b"", good[: len(good) // 2], good.replace(b'steps\\":2', b'steps\\":7'), *flips]:
        path.write_bytes(damaged)
        with refused(Status.BAD_FILE, path):
            trainer.resume(path)
    assert unchanged(trainer, before) and trainer.report().steps == 4


def test_a_newer_format_is_refused_by_its_version(lab, tmp_path, monkeypatch):
    dumps = json.dumps
    monkeypatch.setattr(json, "dumps", lambda label: dumps(label | {"version": 3}))
    with refused(Status.UNSUPPORTED, "format version 3", "newer library"):
        lab.open(lab.file(LANGUAGE)[0])


SAVER = """
import resource, sys, torch
from inlay import InlayError, mamba3
trainer = mamba3.Trainer(mamba3.Shape(256, 4), "cpu", max_tokens=8)
trainer.save(sys.argv[1])
if sys.argv[2] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
print(flush=True)
try:
    while True:
        trainer.step(torch.randn(1, 8, 256), torch.randn(1, 8, 256))
        trainer.save(sys.argv[1])
except InlayError as error:
    print(error)
"""


def saved_steps(path):
    with mamba3.Trainer(path, "cpu", max_tokens=8) as trainer:
        trainer.resume(path)
        return trainer.report().steps


def test_a_kill_during_a_save_loses_nothing(tmp_path):
    path, command = tmp_path / "run", [sys.executable, "-c", SAVER, str(tmp_path / "run"), "kill"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=child_environment()) as child:
        child.stdout.readline()
        # Stop it until it is caught with a file half written.
        while child.poll() is None:
            child.send_signal(signal.SIGSTOP)
            time.sleep(0.05)
            if any(0 < partial.stat().st_size < path.stat().st_size for partial in tmp_path.glob(".inlay-*.partial")):
                child.kill()
                child.wait()
            child.send_signal(signal.SIGCONT)
            time.sleep(0.01)
    assert child.returncode == -signal.SIGKILL and saved_steps(path) == saved_content(path)["optimizer"]["steps"]


def test_a_full_disk_leaves_the_earlier_file(tmp_path):
    assert f"cannot write {tmp_path / 'run'}" in run_python(SAVER, tmp_path / "run", "full")
    assert saved_steps(tmp_path / "run") == 0 and [path.name for path in tmp_path.iterdir()] == ["run"]


@pytest.fixture
def trainer():
    with mamba3.Trainer(LANGUAGE, "cpu", max_tokens=8) as trainer:
        yield trainer


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_saving_keeps_a_files_permissions(trainer, tmp_path, mode):
    path, plain = tmp_path / "run", tmp_path / "plain"
    trainer.save(path)
    plain.touch()
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(mode)
    trainer.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == mode


@pytest.mark.parametrize("exists", [False, True])
def test_saving_writes_through_links(trainer, tmp_path, exists):
    (tmp_path / "disk").mkdir()
    (tmp_path / "latest").symlink_to("disk/link")
    (tmp_path / "disk/link").symlink_to("run")
    if exists:
        (tmp_path / "disk/run").write_text("old")
    trainer.save(tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and (tmp_path / "disk/link").is_symlink()
    assert saved_steps(tmp_path / "disk/run") == 0


@pytest.mark.parametrize(
    "create", [os.mkfifo, os.mkdir, lambda path: path.symlink_to(path)], ids=["pipe", "folder", "loop"]
)
def test_saving_refuses_what_is_not_a_regular_file(trainer, tmp_path, create):
    path = tmp_path / "run"
    create(path)
    kind = path.lstat().st_mode
    with refused(Status.BAD_FILE, f"cannot write {path}"):
        trainer.save(path)
    assert path.lstat().st_mode == kind and list(tmp_path.iterdir()) == [path]
