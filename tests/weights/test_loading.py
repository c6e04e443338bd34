"""Loading on several threads, which models of 8 MiB or more do."""

import ctypes
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

from inlay import Status
from inlay import _native as native
from inlay._device import Device
from inlay._native import lib
from inlay.mamba3 import Shape
from tests import models
from tests.client import BACKENDS, CPU, MORE_PRECISIONS, Buffer, Host, open_model, relative_error
from tests.job_system import JobSystem
from tests.mbert import checkpoints
from tests.oracles import mamba3
from tests.support import cases, refused, run_python

# The table and the matrices are each several pieces, of which the last is short.
WIDTHS = {"hidden_size": 576, "num_attention_heads": 9, "intermediate_size": 1000, "vocab_size": 3001}
LANGUAGE = Shape(320, 2, 640, 64, 64, mlp_size=1000, vocabulary_size=9001)
# The portable kernels read the same weights.
each_precision = pytest.mark.parametrize(
    "precision", cases([backend for backend in BACKENDS + MORE_PRECISIONS if not backend.portable])
)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    biases = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)
    return checkpoints.save_small(tmp_path_factory.mktemp("wide"), num_hidden_layers=2, **WIDTHS, **biases)


def loaded_bytes(family, model, backend):
    with ExitStack() as cleanup:
        cleanup.callback(getattr(lib, f"{family}_model_destroy"), model)
        weights = Buffer(Device(backend.engine_device, cleanup), getattr(lib, f"{family}_model_weights_size")(model))
        assert weights.size >= 8 << 20
        getattr(lib, f"{family}_model_load")(model, weights.address, weights.size, None)
        return weights.read()


def open_mamba3(backend, **fields):
    choices = {"device": native.DEVICES[backend.engine_device], "precision": native.PRECISIONS[backend.precision]}
    return lib.m3_model_open(native.make(native.m3_model_config, **choices, **fields))


def worker_threads():
    return [task for task in Path("/proc/self/task").iterdir() if (task / "comm").read_text() == "inlay-worker\n"]


@each_precision
def test_mbert_is_right_across_the_seams_of_its_pieces(wide, precision):
    ids = np.random.default_rng(0).integers(WIDTHS["vocab_size"], size=24)
    with Host(wide, precision, max_tokens=24) as host:
        tokens = host.forward([ids]).tokens
    expected = checkpoints.Oracle(wide)(ids)
    assert relative_error(tokens, expected) <= precision.tolerance


@each_precision
def test_threads_do_not_change_mbert(wide, precision):
    one, many = (open_model(wide, precision, max_threads=count) for count in (1, 16))
    assert np.array_equal(loaded_bytes("mbert", one, precision), loaded_bytes("mbert", many, precision))


def test_the_hosts_threads_load_the_same_bytes_while_the_caller_reports(wide, device):
    reported, workers, before = [], set(), set(worker_threads())
    progress = native.inlay_progress_callback(lambda _, done, total: reported.append(done / total) or 0)
    with ExitStack() as cleanup:
        jobs = JobSystem(cleanup, threads=2)
        jobs.before_a_loop = lambda: (workers.update(worker_threads()), time.sleep(0.025))
        shared = loaded_bytes("mbert", open_model(wide, device, runtime=jobs.runtime, progress=progress), device)
    assert np.array_equal(shared, loaded_bytes("mbert", open_model(wide, device, max_threads=1), device))
    assert workers <= before and jobs.loops > 0 and len(reported) > jobs.loops


@pytest.mark.parametrize("source", ["seed", "file"])
def test_threads_do_not_change_mamba3(device, tmp_path, source):
    shape = LANGUAGE.to_native()
    fields = {"shape": ctypes.addressof(shape)}
    if source == "file":
        fields = {"path": str(mamba3.save_labelled(tmp_path / "model", LANGUAGE, mamba3.random_weights(LANGUAGE)))}
    one, many = (open_mamba3(device, max_threads=count, **fields) for count in (1, 16))
    assert np.array_equal(loaded_bytes("m3", one, device), loaded_bytes("m3", many, device))


def test_a_mamba3_state_names_the_same_weights_however_they_were_cut(lab, tmp_path):
    """A seed's tensors are cut into jobs, and a trainer's file is read a tensor at a time."""
    lab.trainer(LANGUAGE, seed=5, max_tokens=8, max_sequences=1).save(tmp_path / "run")
    pool = lab.states(LANGUAGE, 2)
    lab.open(tmp_path / "run").load_state(pool[1], lab.open(LANGUAGE, seed=5).save_state(pool[0]))
    assert torch.equal(LANGUAGE.pieces(pool).ssm[1], LANGUAGE.pieces(pool).ssm[0])


def test_a_mamba3_trainer_on_the_cpu_gives_its_weights_to_any_device(device):
    place = device.engine_device
    with ExitStack() as cleanup:
        stored, trainer = (
            models.open_model(cleanup, "m3", models.STORED_MAMBA3, device=place),
            models.trainer_of(cleanup),
        )
        shape = native.get_info(native.m3_shape, lib.m3_model_get_shape, stored)
        model = lib.m3_model_open(
            native.make(native.m3_model_config, device=native.DEVICES[place], shape=ctypes.addressof(shape))
        )
        cleanup.callback(lib.m3_model_destroy, model)
        weights = Buffer(Device(place, cleanup), lib.m3_model_weights_size(model))
        with refused(Status.INVALID_ARGUMENT, "m3_trainer_initialize"):
            lib.m3_trainer_copy_weights(trainer, model, None, None)
        lib.m3_trainer_initialize(trainer, None)
        with refused(Status.INVALID_ARGUMENT, "m3_model_load"):
            lib.m3_trainer_copy_weights(trainer, model, None, None)
        lib.m3_model_load(model, weights.address, weights.size, None)
        seeded = weights.read().tobytes()
        lib.m3_trainer_copy_weights(trainer, model, None, None)
        assert weights.read().tobytes() == models.load(cleanup, "m3", stored, place) != seeded


FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def stored_as(source, folder, *dtypes):
    """A copy of a checkpoint whose tensors have passed through these types."""
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    for dtype in dtypes:
        tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    safetensors.torch.save_file(tensors, shutil.copytree(source, folder) / "model.safetensors")
    return folder


@each_precision
@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_mbert_in_fp8_loads_as_its_widened_values(wide, precision, tmp_path, dtype):
    folders = stored_as(wide, tmp_path / "narrow", dtype), stored_as(wide, tmp_path / "widened", dtype, torch.float32)
    assert np.array_equal(*(loaded_bytes("mbert", open_model(folder, precision), precision) for folder in folders))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_mamba3_in_fp8_loads_as_its_widened_values(device, tmp_path, dtype):
    """One matrix holds every finite value of the type."""
    shape = mamba3.official_shape(256, 2, 12_000)
    weights, values = mamba3.random_weights(shape), torch.arange(256, dtype=torch.uint8).view(dtype).float()
    weights["backbone.embedding.weight"][-1] = values.nan_to_num(0, 0, 0)
    source = mamba3.save_official(tmp_path / "source", shape, weights)
    folders = stored_as(source, tmp_path / "narrow", dtype), stored_as(source, tmp_path / "wide", dtype, torch.float32)
    assert np.array_equal(*(loaded_bytes("m3", open_mamba3(device, path=str(path)), device) for path in folders))


@pytest.mark.parametrize(("dtype", "byte"), [(FP8[0], 0x7F), (FP8[0], 0xFF), (FP8[1], 0x7C), (FP8[1], 0xFD)], ids=str)
def test_fp8_that_is_not_finite_is_named(wide, tmp_path, dtype, byte):
    folder = shutil.copytree(wide, tmp_path / "damaged")
    bad = torch.full([WIDTHS["hidden_size"]], byte, dtype=torch.uint8).view(dtype)
    checkpoints.replace_tensor(folder, "final_norm.weight", lambda _: bad)
    with refused(Status.BAD_FILE, "final_norm.weight", "NaN"):
        loaded_bytes("mbert", open_model(folder), CPU)


@pytest.mark.parametrize(
    ("dtype", "scale", "word"),
    [
        (FP8[0], "weight_scale", "weight_scale"),
        (FP8[0], "weight_scale_inv", "weight_scale_inv"),
        (FP8[1], "scale_weight", "scale_weight"),
        (torch.int8, "weight_scale", "I8"),
        (torch.uint8, None, "U8"),
        (torch.int32, None, "I32"),
    ],
    ids=str,
)
def test_a_weight_that_needs_a_scale_is_refused_by_name(tmp_path, dtype, scale, word):
    """In a head, whose modules nothing else searches for tensors that are left out."""
    from sentence_transformers.sentence_transformer.modules import Dense

    folder = checkpoints.save_sentence(tmp_path / "model", checkpoints.save_small(tmp_path), steps=[Dense(128, 64)])
    tensors = {"linear.weight": torch.ones(64, 128).to(dtype), "linear.bias": torch.zeros(64)}
    tensors |= {f"linear.{scale}": torch.tensor(0.5)} if scale else {}
    safetensors.torch.save_file(tensors, folder / "2_Dense/model.safetensors")
    with refused(Status.UNSUPPORTED, "linear.weight", word):
        open_model(folder)


@pytest.mark.parametrize("max_threads", [1, 16])
def test_the_first_damaged_tensor_is_named_and_no_thread_stays(wide, device, tmp_path, max_threads):
    folder = shutil.copytree(wide, tmp_path / "damaged")
    tensors = safetensors.torch.load_file(wide / "model.safetensors")
    tensors["layers.0.mlp.Wo.weight"][-1, -1] = tensors["layers.1.attn.Wqkv.weight"][0, 0] = torch.nan
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    before = worker_threads()
    with refused(Status.BAD_FILE, "layers.0.mlp.Wo.weight", "NaN"):
        loaded_bytes("mbert", open_model(folder, device, max_threads=max_threads), device)
    time.sleep(0.05)  # a joined thread stays listed for a moment
    assert set(worker_threads()) <= set(before)


@pytest.mark.parametrize("max_threads", [0, -1])
def test_a_model_needs_a_thread(wide, max_threads):
    shape = LANGUAGE.to_native()
    with refused(Status.INVALID_ARGUMENT, "config.max_threads", max_threads):
        open_model(wide, max_threads=max_threads)
    with refused(Status.INVALID_ARGUMENT, "config.max_threads", max_threads):
        open_mamba3(CPU, shape=ctypes.addressof(shape), max_threads=max_threads)


PEAK = """
import re, sys
from contextlib import ExitStack
from pathlib import Path
from inlay._device import Device
from tests import models
from tests.client import Backend, Buffer, lib, open_model
def mib(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) >> 10
backend = Backend(*sys.argv[2:])
with ExitStack() as cleanup:
    model = open_model(sys.argv[1], backend, load_tokenizer=0)
    weights = Buffer(Device(backend.engine_device, cleanup), lib.mbert_model_weights_size(model))
    before = mib("VmRSS")
    lib.mbert_model_load(model, weights.address, weights.size, None)
    print(mib("VmHWM") - before)
"""


@pytest.mark.full
def test_mbert_loads_in_little_host_memory(device, tmp_path):
    """Its table has 400 MB, and each MLP 150. The test's own filling of the buffer may add 64 MiB."""
    widths = {"hidden_size": 1792, "num_attention_heads": 28, "intermediate_size": 7168, "vocab_size": 56_000}
    folder = checkpoints.save_small(tmp_path, num_hidden_layers=2, **widths)
    assert int(run_python(PEAK, folder, device.device, device.precision)) <= 256
