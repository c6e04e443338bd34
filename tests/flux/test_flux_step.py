"""flux_engine_: whole steps and sampling loops, against diffusers in FP32."""

import functools
import logging
import math
import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests import tensors
from tests.client import CPU, GPU_MEMORY, Backend
from tests.flux import tiny_model
from tests.flux.steps import GPU_BACKENDS, Transformer, open_model, schedule
from tests.oracles import flux_model as oracle
from tests.support import (
    ROOT,
    assert_no_warning_and_few_spills,
    build_c,
    cases,
    every_capability,
    refused,
    run,
    sanitize,
)
from tests.tensors import behind_a_slow_kernel, error, same_bits

GIB = 1 << 30
BF16 = Backend(GPU_MEMORY, "bf16")
# Of one velocity. diffusers' own in bf16 is about 0.01.
TOLERANCES = {"f32": 1e-4, "f16": 0.012, "bf16": 0.012, "fp8": 0.07}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A variant's model and its folder."""

    @functools.cache
    def saved(variant, device="cpu"):
        model = oracle.random_model(device, **oracle.SMALL, **oracle.VARIANTS[variant])
        model.save_pretrained(folder := tmp_path_factory.mktemp(variant))
        return model, folder

    return saved


@pytest.mark.parametrize("control", [False, True])
@pytest.mark.parametrize("variant", oracle.VARIANTS)
def test_a_sampling_loop_on_the_cpu(saved, variant, control):
    model, folder = saved(variant)
    inputs = oracle.random_inputs(model, (6, 10), 7, (4, 6) if variant == "kontext" else None, control)
    inputs, sigmas = (
        replace(inputs, guidance=30 if variant == "fill" else 3.5),
        schedule(4, 15 * (variant != "schnell")),
    )
    with Transformer(folder, CPU) as ours:
        assert error(ours.sample(inputs, sigmas), oracle.sample(model, inputs, sigmas.tolist())) <= 1e-4


@pytest.mark.parametrize("backend", cases([*GPU_BACKENDS, Backend(GPU_MEMORY, "f16")]))
@pytest.mark.parametrize(("variant", "size", "text"), [("kontext", (18, 22), 77), ("fill", (2, 6), 1)])
def test_a_step_on_cuda(saved, backend, variant, size, text):
    model, folder = saved(variant, backend.device)
    inputs = oracle.random_inputs(model, size, text, (6, 10) if variant == "kontext" else None, control=True)
    with Transformer(folder, backend, attention_8bit=backend.precision == "fp8") as ours:
        assert error(ours.velocity(inputs, 0.7), oracle.velocity(model, inputs, 0.7)) <= TOLERANCES[backend.precision]


@pytest.mark.parametrize("precision", ["bf16", "f16", "fp8"])
def test_the_cpu_with_narrower_weights(saved, precision):
    model, folder = saved("dev")
    inputs = oracle.random_inputs(model, (4, 4), 3)
    with Transformer(folder, Backend("cpu", precision)) as ours:
        assert error(ours.velocity(inputs, 1), oracle.velocity(model, inputs, 1)) <= (
            0.05 if precision == "fp8" else 1e-4
        )


def test_the_sampler_is_steps_and_the_modulations_may_come_from_another_model(saved, device):
    backend = CPU if device is CPU else BF16
    model, folder = saved("dev", backend.device)
    inputs, sigmas = oracle.random_inputs(model, (4, 6), 5), schedule(2, 6)
    with Transformer(folder, backend) as whole:
        expected = whole.sample(inputs, sigmas)
    with Transformer(folder, backend, native.FLUX_PARTS_MODULATIONS) as first:
        table = first.modulate(inputs, sigmas[:-1])
        with refused(Status.INVALID_ARGUMENT, "without its blocks", "config.parts"):
            first.call("step", inputs, table)
    with Transformer(folder, backend, native.FLUX_PARTS_BLOCKS) as second:
        with refused(Status.INVALID_ARGUMENT, "without its modulations"):
            second.modulate(inputs, [1])
        z = inputs.latent.clone()
        for row, change in zip(table, np.diff(sigmas), strict=True):
            second.engine.workspace.fill_(0xFF)
            second.call("step", replace(inputs, latent=z), row, z, base=z.data_ptr(), factor=float(change))
    assert same_bits(z, expected) and z.isfinite().all()


def test_a_long_schedules_modulations_and_the_hosts_own_vec(saved, device):
    model, folder = saved("dev", device.device)
    inputs, sigmas = oracle.random_inputs(model, (2, 2), 1), schedule(19, 4096)[:-1]
    times = torch.tensor(sigmas, device=device.device) * 1000
    vec = model.time_text_embed(times, torch.full_like(times, 3500), inputs.pooled.expand(19, -1))
    layers = [norm for block in model.transformer_blocks for norm in (block.norm1_context, block.norm1)]
    layers += [block.norm for block in model.single_transformer_blocks]
    *terms, last = (layer.linear(torch.nn.functional.silu(vec)) for layer in [*layers, model.norm_out])
    expected = torch.cat([*terms, last.roll(256, 1)], 1)
    with Transformer(folder, CPU if device is CPU else BF16) as ours:
        assert error(ours.modulate(inputs, sigmas), expected) <= 1e-4
        assert error(ours.modulate(inputs, sigmas, vec, pooled=None), expected) <= 1e-5


def test_a_missing_residual_is_one_of_zeros(saved):
    model, folder = saved("dev")
    inputs = oracle.random_inputs(model, (4, 4), 3, control=True)
    first, second = inputs.double_residuals
    with Transformer(folder, CPU) as ours:
        result = ours.velocity(replace(inputs, double_residuals=[None, second], single_residuals=None), 0.5)
    inputs = replace(inputs, double_residuals=[0 * first, second], single_residuals=None)
    assert error(result, oracle.velocity(model, inputs, 0.5)) <= 1e-4


@pytest.mark.parametrize(("steps", "tokens"), [(4, 4096), (28, 1024), (50, 16384), (1, 1), (4, 0)])
def test_the_schedule_is_diffusers(steps, tokens):
    scheduler = FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=tokens > 0)
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps), mu=calculate_shift(tokens))
    assert np.allclose(schedule(steps, tokens), scheduler.sigmas, rtol=0, atol=1e-6)


def test_sizes_beyond_the_capacity_are_refused_by_name(saved):
    model, folder = saved("dev")
    with Transformer(folder, CPU, max_image_tokens=8, max_text_tokens=4) as ours:
        fitting = oracle.random_inputs(model, (4, 6), 4, (2, 4))
        table = ours.modulate(fitting, [1])
        for inputs, words in [
            (oracle.random_inputs(model, (6, 6), 4), ["args.height", "9 tokens", "max_image_tokens is 8"]),
            (oracle.random_inputs(model, (4, 6), 4, (2, 6)), ["the reference 3", "max_image_tokens is 8"]),
            (oracle.random_inputs(model, (4, 6), 5), ["args.text_length", "max_text_tokens"]),
            (oracle.random_inputs(model, (4, 3), 4), ["args.width is 3", "even"]),
            (replace(fitting, condition=fitting.latent), ["args.condition", "no channels"]),
        ]:
            with refused(Status.INVALID_ARGUMENT, *words):
                ours.call("step", inputs, table)
        with refused(Status.INVALID_ARGUMENT, "args.sigmas is 1000"):
            ours.modulate(fitting, [1000])
        assert ours.call("step", fitting, table).isfinite().all()


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    """FLUX.1-dev's tensors in a sparse GGUF file of zeros, whose blocks have Q4_K matrices."""
    path, size = tmp_path_factory.mktemp("real") / "flux.gguf", 0
    writer = gguf.GGUFWriter(path, "flux")
    for name, shape in tiny_model.shapes(3072, 12288, doubles=19, singles=38, text=4096, pooled=768).items():
        kind = gguf.GGMLQuantizationType["F32" if len(shape) == 1 else "Q4_K" if "blocks." in name else "BF16"]
        values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size += (count := math.prod(shape) // values * block_bytes)
        writer.add_tensor_info(name, shape, np.dtype(np.float32), count, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, writer.ggml_pad(path.stat().st_size, writer.data_alignment) + size)
    yield path
    path.unlink()


def step_bytes(path, precision):
    """Weights, workspace and the modulations of 50 steps."""
    with ExitStack() as cleanup:
        model = open_model(cleanup, path, "cuda", precision, parts=native.FLUX_PARTS_BLOCKS)
        config = native.make(native.flux_config, model=model, attention_8bit=1)
        engine = lib.flux_engine_workspace_size(config) + 50 * lib.flux_engine_modulations_size(config)
        return lib.flux_model_weights_size(model) + engine


def test_a_step_fits_in_11_gib_in_fp8_and_in_8_with_q4_k(real_size):
    assert 8 * GIB < step_bytes(real_size, "fp8") <= 11 * GIB
    assert 4 * GIB < step_bytes(real_size, "bf16") <= 8 * GIB


@pytest.mark.full
@every_capability
@pytest.mark.parametrize("precision", ["bf16", "fp8"])
def test_every_kernel_compiles(real_size, tmp_path, caplog, capability, precision):
    caplog.set_level(logging.INFO, "inlay")
    with ExitStack() as cleanup:
        model = open_model(cleanup, real_size, "cuda", precision)
        tensors.precompile("flux_engine", native.flux_config, tmp_path, capability, model=model)
    names = assert_no_warning_and_few_spills(caplog.messages, most_bytes=512 if capability == 100 else 256)
    assert {"flux_pack", "flux_unpack", "flux_positions", "flux_vectors"} < set(names)


def test_the_c_example(saved, device, tmp_path):
    program = build_c(ROOT / "examples_c/flux_sample.c", tmp_path)
    output = run(program, *["--cpu"] * (device is CPU), saved("dev")[1], 64)
    assert output.startswith(f"Device: {device.engine_device.upper()}") and 0.5 < float(output.split()[-1]) < 5


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS, ids=str)
def test_a_graph_replays_a_whole_loop_on_changed_inputs_and_a_side_stream_is_not_waited_for(saved, backend):
    model, folder = saved("dev", "cuda")
    inputs, sigmas, graph = oracle.random_inputs(model, (34, 38), 77), schedule(3, 323), torch.cuda.CUDAGraph()
    with Transformer(folder, backend, attention_8bit=backend.precision == "fp8") as ours:
        table, out = ours.modulate(inputs, sigmas[:-1]), torch.full_like(inputs.latent, torch.nan)
        with torch.cuda.graph(graph):
            ours.sample(inputs, sigmas, table, out)
        assert out.isnan().all()
        for seed in (2, 3):
            inputs.latent.copy_(oracle.random_inputs(model, (34, 38), 77, seed=seed).latent)
            graph.replay()
            assert same_bits(out, ours.sample(inputs, sigmas, table)) and out.isfinite().all()
        late, again = torch.zeros_like(out), torch.zeros_like(out)
        with behind_a_slow_kernel():
            ours.sample(replace(inputs, latent=late.copy_(inputs.latent)), sigmas, table, again)
        assert same_bits(again, out)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("path", ["native", "portable"])
def test_compute_sanitizer_is_clean(saved, path, tool):
    sanitize(tool, Path(__file__).with_name("step_sanitizer_run.py"), path, saved("dev")[1])
