"""The contract, for ssb_engine_."""

import logging
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from inlay import InlayError, Status
from inlay import _native as native
from inlay._native import lib
from inlay.flux._block import arguments
from tests.client import CUDA, Backend
from tests.cuda import driver
from tests.flux.blocks import Block, small_weights, tolerance, update_error, weights_for
from tests.oracles.flux import random_inputs, reference
from tests.support import ROOT, assert_no_warning_and_few_spills, build_c, every_capability, refused, run, sanitize
from tests.tensors import behind_a_slow_kernel, precompile, same_bits

both_forms = pytest.mark.parametrize("form", ["half", "fp8"])


@both_forms
def test_the_same_bits_whatever_the_workspace_held_and_in_place(backend, form):
    with Block(backend, small_weights(backend, form)) as block:
        x, vec, positions = random_inputs(block.weights, 3, 700)
        first = block(x, vec, positions)
        for byte in (0, 0x7B, 0xFF):
            block.workspace.fill_(byte)
            assert same_bits(block(x, vec, positions), first)
        assert same_bits(block(x, vec, positions, out=x), first)


def test_four_matrices_give_the_bits_of_one(backend):
    with Block(backend, small_weights(backend), max_tokens=600) as block:
        inputs, whole = random_inputs(block.weights, 2, 300), block.weights.linear1
        parts = [
            block.memory.empty(part.shape, part.dtype).copy_(part) for part in whole.weight.split([256] * 3 + [640])
        ]
        out = block.memory.empty(inputs[0].shape, inputs[0].dtype)
        args, _ = arguments(replace(block.weights, linear1=replace(whole, weight=parts[0])), *inputs, out, parts[1:])
        block.call("ssb_engine_forward", args)
        assert same_bits(out, block(*inputs))
        args.value_weight = None
        with refused(Status.INVALID_ARGUMENT, "args.value_weight is NULL"):
            block.call("ssb_engine_forward", args)


def test_a_call_with_scratch_rounds_its_weights_to_fp8(backend):
    with Block(backend, small_weights(backend), max_tokens=600) as block:
        x, vec, positions = inputs = random_inputs(block.weights, 2, 300)
        out, scratch = (
            block.memory.empty(x.shape, x.dtype),
            block.memory.empty([lib.ssb_engine_fp8_scratch_size(block.config)]),
        )
        args, _ = arguments(block.weights, x, vec, positions, out)
        args.fp8_scratch = scratch.data_ptr()
        block.call("ssb_engine_forward", args)
        rounded = block(*inputs, weights=block.weights.quantised())
        # A weight halfway between two values of FP8 may go either way.
        assert update_error(out, rounded.float(), x) < update_error(block(*inputs), rounded.float(), x) / 3
        args.fp8_scratch = block.workspace.data_ptr()
        with refused(Status.INVALID_ARGUMENT, "args.fp8_scratch", "overlaps"):
            block.call("ssb_engine_forward", args)


def test_a_refused_call_changes_nothing(device):
    with Block(device, small_weights(device, "fp8"), max_tokens=20, max_batch=3) as block:
        x, vec, positions = inputs = random_inputs(block.weights, 2, 10)
        expected, out = block(*inputs), block.memory.empty(x.shape, x.dtype)
        pointers = [name for name, kind in native.ssb_forward_args._fields_ if kind is native.c_void_p]
        pointers = pointers[: pointers.index("key_weight")]
        cases = [({name: None}, f"args.{name} is NULL") for name in pointers]
        cases += [({name: x.data_ptr() + 2}, f"args.{name} is at 0x") for name in pointers]
        cases += [({"batch": batch}, f"is {batch}; it must be from 1 to 3") for batch in (0, -1, 4, 2**62)]
        cases += [({"length": length}, f"is {length}; it must be from 1 to 10") for length in (0, -1, 11, 2**62)]
        cases += [({"linear1_format": 3}, "args.linear1_format is 3"), ({"positions_per_item": 2}, "per_item is 2")]
        cases += [({"x": out.data_ptr() + 16}, "overlaps args.x"), ({"vec": out.data_ptr()}, "overlaps args.vec")]
        cases += [({"positions": block.workspace.data_ptr()}, "overlaps args.positions")]
        for changes, words in cases:
            with refused(Status.INVALID_ARGUMENT, words):
                args, _ = arguments(block.weights, x, vec, positions, out)
                for name, value in changes.items():
                    setattr(args, name, value)
                block.call("ssb_engine_forward", args)
        assert out.isnan().all() and same_bits(block(*inputs), expected)


def test_bad_workspaces_and_handles(device):
    with Block(device, small_weights(device), max_tokens=20) as block:
        start, size = block.workspace.data_ptr(), len(block.workspace)
        for workspace, words in [((start, size - 1), size), ((start + 16, size), "align"), ((None, size), "NULL")]:
            with refused(Status.INVALID_ARGUMENT, "workspace", words):
                lib.ssb_engine_create(block.config, *workspace)
        with refused(Status.INVALID_HANDLE, "is a live ssb_engine", "ssb_create"):
            lib.ssb_destroy(block.handle)
    with refused(Status.INVALID_HANDLE, "destroyed"):
        lib.ssb_engine_destroy(block.handle)


@pytest.mark.parametrize("seed", range(4))
def test_any_accepted_config_runs_and_any_other_gets_a_message(device, seed):
    generator = random.Random(seed)
    good = {"heads": [1, 2, 5], "mlp_size": [128, 384, 896], "max_tokens": [1, 3, 200], "max_batch": [1, 2, 300]}
    bad = {"heads": [0, -1, 65], "mlp_size": [0, 192, 2**30], "max_tokens": [0, 2**40], "max_batch": [-1, 2**17]}
    fields = {name: generator.choice(values) for name, values in good.items()}
    for name, values in {
        **bad,
        "precision": [1, 9],
        "widen_fp8": [2],
        "attention_8bit": [2, -1],
        "max_threads": [0],
        "device": [0],
    }.items():
        with pytest.raises(InlayError, match=f"config.{name}"):
            lib.ssb_engine_workspace_size(
                native.make(native.ssb_config, **{"device": 1, **fields, name: generator.choice(values)})
            )
    weights = weights_for(device.device, torch.bfloat16, "fp8", fields.pop("heads"), fields.pop("mlp_size"))
    batch = min(fields["max_batch"], fields["max_tokens"])
    with Block(device, weights, **fields) as block:
        inputs = random_inputs(weights, batch, fields["max_tokens"] // batch)
        assert update_error(block(*inputs), reference(weights, *inputs), inputs[0]) <= tolerance(weights)


@every_capability
def test_every_kernel_compiles(tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    precompile("ssb_engine", native.ssb_config, tmp_path, capability)
    precompile("ssb_engine", native.ssb_config, tmp_path, capability, attention_8bit=1)
    # The products hold up to 192 sums in each thread, so their epilogues spill a little. sm_100 also widens FP8.
    names = assert_no_warning_and_few_spills(caplog.messages, most_bytes=512 if capability == 100 else 256)
    assert len(names) >= 14 and ("attention8_fp8" in names) == (capability == 90)


def test_the_c_example(device, tmp_path):
    output = run(build_c(ROOT / "examples_c/flux_block.c", tmp_path), *["--cpu"] * (device.device == "cpu"))
    assert output.startswith(f"Device: {device.device.upper()}") and 0.1 < float(output.split()[-1]) < 10


@pytest.mark.gpu
@both_forms
@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("attention_8bit", [0, 1])
def test_a_graph_replays_on_changed_inputs_and_weights(form, portable, attention_8bit):
    backend = Backend("cuda", "bf16", portable)
    with Block(
        backend, weights_for.__wrapped__("cuda", torch.bfloat16, form, 2, 512), attention_8bit=attention_8bit
    ) as block:
        inputs, graph = random_inputs(block.weights, 2, 300), torch.cuda.CUDAGraph()
        out = block.memory.empty(inputs[0].shape, torch.bfloat16)
        with torch.cuda.graph(graph):
            block(*inputs, out=out)
        assert out.isnan().all()
        for seed in (1, 2):
            for tensor, new in zip(inputs, random_inputs(block.weights, 2, 300, seed), strict=True):
                tensor.copy_(new)
            matrix = block.weights.linear1.weight.view(torch.uint8)
            matrix.copy_(matrix.roll(1, 0))
            graph.replay()
            assert same_bits(out, block(*inputs)) and out.isfinite().all()


@pytest.mark.gpu
def test_a_call_only_enqueues_on_its_stream_and_in_its_context():
    weights = small_weights(CUDA)
    x, vec, positions = random_inputs(weights, 1, 300)
    with Block(CUDA, weights) as block, driver.own_context() as own:
        expected, late, out = block(x, vec, positions), torch.zeros_like(x), torch.zeros_like(x)
        with behind_a_slow_kernel():
            block(late.copy_(x), vec, positions, out=out)
        assert same_bits(out, expected)
        args, _ = arguments(weights, x, vec, positions, out.zero_())
        with driver.entered(own):
            lib.ssb_engine_forward(block.handle, args, None)
            assert driver.current_context() == own
        assert same_bits(out, expected)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("path", ["native", "portable"])
def test_compute_sanitizer_is_clean(path, tool):
    """The script also stands for a host whose context is not the primary one."""
    sanitize(tool, Path(__file__).with_name("sanitizer_run.py"), path)
