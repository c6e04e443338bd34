"""The C examples, compilation for every GPU, the sanitizers, and the authors' own layer."""

import ctypes
import dataclasses
import logging
import os
import re
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import triton_peers
from inlay import _native as native
from inlay import mamba3
from inlay._native import lib
from inlay.mamba3 import Shape
from tests.mamba3.labs import SHAPES
from tests.oracles import mamba3 as reference
from tests.portable_path import PORTABLE
from tests.support import ROOT, assert_no_warning_and_few_spills, build_c, every_capability, run, run_python, sanitize
from tests.tensors import precompile


def example(name, device, folder, *arguments, **options):
    return run(
        build_c(ROOT / f"examples_c/{name}.c", folder), *["--cpu"] * (device.device == "cpu"), *arguments, **options
    )


def test_the_generating_example(device, tmp_path):
    shape = SHAPES["official"]
    folder = reference.save_official(tmp_path / "model", shape, reference.random_weights(shape))
    printed = example("m3_generate", device, tmp_path, folder, 7, 303, 20).splitlines()[-1]
    with mamba3.Model(folder, device.device) as model:
        assert list(map(int, printed.split())) == list(model.generate_ids([7, 303, 20], 32))


def test_the_agents_example(device, tmp_path):
    assert "After 20 frames, 100 of 1000 agents" in example("m3_agents", device, tmp_path)


def test_the_training_example_learns_within_a_minute(device, tmp_path):
    text = ROOT / "tests/mbert/passages.txt"
    output = example("m3_train", device, tmp_path, text, tmp_path / "model.safetensors", timeout=60)
    losses, sampled = [float(loss) for loss in re.findall(r"loss (\S+)", output)], output.split("\n", 10)[-1].split()
    assert (
        losses[0] > 5
        and losses[-1] < 1
        and sum(word in text.read_text().split() for word in sampled) > len(sampled) / 2
    )


INFERENCE = """
import ctypes
from contextlib import ExitStack
from inlay._device import Device
from tests.client import Buffer, lib, native

with ExitStack() as cleanup:
    device, sizes = Device("cuda", cleanup), {"head_size": 16, "state_size": 16, "input_size": 5, "logits_size": 13}
    shape = native.make(native.m3_shape, hidden_size=32, mlp_size=32, **sizes)
    place = {"shape": ctypes.addressof(shape), "device": device.kind}
    model = lib.m3_model_open(native.make(native.m3_model_config, **place))
    weights = Buffer(device, lib.m3_model_weights_size(model))
    lib.m3_model_load(model, weights.address, weights.size, None)
    capacities = {"max_tokens": 40, "max_sequences": 20}
    config = native.make(native.m3_mixer_config, **place, **capacities)
    workspace = Buffer(device, lib.m3_mixer_workspace_size(config))
    lib.m3_mixer_destroy(lib.m3_mixer_create(config, workspace.address, workspace.size))
    config = native.make(native.m3_engine_config, model=model, **capacities)
    workspace = Buffer(device, lib.m3_engine_workspace_size(config))
    engine = lib.m3_engine_create(config, workspace.address, workspace.size)
    buffers = {name: Buffer(device, 1 << 20).address for name in ("features", "states", "logits")}
    for call, tokens in [(lib.m3_prefill, 40), (lib.m3_burn_in, 40), (lib.m3_step, 20)]:
        call(engine, native.make(native.m3_args, sequences=20, tokens=tokens, **buffers), None)
    lib.m3_engine_destroy(engine), lib.m3_model_destroy(model)
missing = lib.inlay_diagnose(None, ctypes.create_string_buffer(1), 1)
print("lacks cuBLASLt" if missing & native.INLAY_MISSING_CUBLASLT else "has it")
"""


def test_inference_runs_on_a_machine_without_cublaslt(programs, tmp_path):
    environment = programs.fake_cuda()
    for folder in filter(None, environment["INLAY_LIBRARY_PATH"].split(os.pathsep)):
        for library in [*Path(folder).glob("libcuda.*"), *Path(folder).glob("libnvrtc*")]:
            if not (tmp_path / library.name).exists():
                (tmp_path / library.name).symlink_to(library)
    paths = dict.fromkeys(["LD_LIBRARY_PATH", "INLAY_LIBRARY_PATH"], tmp_path)
    if run_python(INFERENCE, **environment | paths) != "lacks cuBLASLt\n":
        pytest.skip("cuBLASLt is installed system-wide")


def compile_all(shape, precision, cache, capability, **config):
    fields = shape.to_native()
    with ExitStack() as cleanup:
        choices = {"device": native.DEVICES["cuda"], "precision": native.PRECISIONS[precision]}
        model = lib.m3_model_open(native.make(native.m3_model_config, shape=ctypes.addressof(fields), **choices))
        cleanup.callback(lib.m3_model_destroy, model)
        for kind in ("m3_engine", "m3_trainer"):
            precompile(kind, getattr(native, f"{kind}_config"), cache, capability, model=model, **config)


@every_capability
def test_every_kernel_compiles(tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    # Without the output norm the scan gates by itself, which the official shape's test compiles.
    shape = dataclasses.replace(SHAPES["language"], head_size=16, state_size=16, output_norm=True)
    compile_all(shape, "bf16", tmp_path, capability)
    names = {re.sub(r"(few_rows|plain).*", r"\1", name) for name in assert_no_warning_and_few_spills(caplog.messages)}
    assert len(names) == 27 and "plain" in names


@pytest.mark.parametrize(("precision", "capability"), [("bf16", 90), ("bf16", 86), ("f16", 90)])
@pytest.mark.full
def test_the_official_shape_compiles(tmp_path, caplog, precision, capability):
    caplog.set_level(logging.INFO, "inlay")
    compile_all(reference.official_shape(2048, 24), precision, tmp_path, capability)
    assert "m3_scan_keys" in assert_no_warning_and_few_spills(caplog.messages)


@pytest.mark.full
@pytest.mark.parametrize("precision", ["bf16", "f32"])
def test_the_largest_shape_fits_the_portable_path(tmp_path, precision):
    compile_all(
        Shape(8192, 1, 32768, 128, 256, 1, 1.0, output_norm=True, mlp_size=65536), precision, tmp_path, 86, **PORTABLE
    )
    assert len(list(tmp_path.iterdir())) > 20


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("case", ["small", "official", "odd"])
def test_compute_sanitizer_is_clean(tool, case):
    sanitize(tool, Path(__file__).with_name("m3_sanitizer_run.py"), case)


@pytest.mark.gpu
def test_the_authors_layer_agrees_to_its_own_precision():
    """In a process of its own: transformers would find the peers too, and tune their kernels for minutes."""
    if not (triton_peers.FOLDER / "mamba_ssm").is_dir():
        pytest.skip("mamba-ssm is not installed: make build/peers")
    output = run(sys.executable, Path(__file__).with_name("authors_layer_run.py"), silent=False)
    their_error, distance = map(float, output.split()[-2:])
    assert their_error <= 0.02 and distance <= 1.5 * their_error
