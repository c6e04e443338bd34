"""flux_vae_: from a latent to pixels, against diffusers in FP32."""

import copy
import ctypes
import functools
import json
import logging
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from safetensors.numpy import save_file

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from tests import tensors
from tests.client import CPU, GPU_MEMORY, NON_FINITE, SIMULATED, Backend, relative_error
from tests.flux import tiny_vae
from tests.flux.decoders import Decoder, Decoding, open_vae, random_latent
from tests.oracles import flux_vae as oracle
from tests.support import assert_no_warning_and_few_spills, cases, every_capability, refused, run, sanitize
from tests.tensors import behind_a_slow_kernel

GPU_BACKENDS = [Backend(GPU_MEMORY, "bf16", portable) for portable in (False, True)]
BACKENDS = GPU_BACKENDS if SIMULATED else [CPU, *GPU_BACKENDS]
CPU_TOLERANCE = 5e-6
MODELS = {
    # Neither width is a whole number of tiles, and the groups have 3 channels and 5.
    "ragged": {"widths": (96, 160), "layers_per_block": 1},
    "deep": {"widths": (8, 8, 16, 16), "norm_num_groups": 4},
    "other": {"widths": (6,), "norm_num_groups": 1, "latent_channels": 3, "layers_per_block": 1}
    | {"use_quant_conv": True, "use_post_quant_conv": True, "scaling_factor": 1.5, "shift_factor": None},
    "unattended": {"widths": (4, 4), "norm_num_groups": 4, "mid_block_add_attention": False},
}
# Of latents, the largest first.
SIZES = {"ragged": [(9, 17)], "deep": [(3, 2) if SIMULATED else (11, 14)], "other": [(3, 200), (137, 1), (8, 16)]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A model, and the folder of a pipeline that has it."""

    @functools.cache
    def saved(name):
        model, folder = oracle.random_vae(**MODELS[name]), tmp_path_factory.mktemp(name)
        model.save_pretrained(folder / "vae")
        return model, folder

    return saved


def assert_decodes(ours, backend, model, size):
    latent = random_latent(*size, model.config.latent_channels)
    expected, result = oracle.decode(model, latent), ours(latent)
    most = CPU_TOLERANCE
    if backend is not CPU:
        most = 1.25 * relative_error(oracle.decode(torch.nn.Module.bfloat16(copy.deepcopy(model)), latent), expected)
    assert relative_error(result.values, expected) <= most and result.status == 0
    [picture] = VaeImageProcessor().postprocess(torch.from_numpy(result.values).permute(2, 0, 1)[None])
    assert np.array_equal(result.pixels, picture)
    if backend is CPU:
        assert np.abs(result.values - expected).max() * 127.5 < 0.01


@pytest.mark.parametrize("backend", cases(BACKENDS))
@pytest.mark.parametrize("name", SIZES)
def test_any_size_within_the_capacity_gives_diffusers_picture(saved, backend, name):
    (model, folder), sizes = saved(name), SIZES[name]
    with Decoder(folder, backend, max_latent_pixels=np.prod(sizes[0])) as ours:
        for size in sizes:
            assert_decodes(ours, backend, model, size)


@pytest.mark.full
@pytest.mark.parametrize("backend", cases(BACKENDS))
def test_queries_in_several_bands(saved, backend):
    model, folder = saved("other")
    with Decoder(folder, backend, max_latent_pixels=5000) as ours:
        assert_decodes(ours, backend, model, (63, 67))


def test_seeded_sizes_have_the_same_bits_on_any_threads(saved):
    (model, folder), rng = saved("unattended"), np.random.default_rng(0)
    with (
        Decoder(folder / "vae", max_latent_pixels=2000, max_threads=1) as one,
        Decoder(folder, max_latent_pixels=2000) as more,
    ):
        for size in [(1, 96), (2, 97), *rng.integers([1, 2], [10, 200], (6, 2))]:
            assert_decodes(one, CPU, model, size)
            assert one(random_latent(*size)).values.tobytes() == more(random_latent(*size)).values.tobytes()


@pytest.mark.parametrize("prefix", ["", "vae.", "first_stage_model."])
def test_bfls_names_mean_what_diffusers_makes_of_them(tmp_path, prefix):
    stored = tiny_vae.tensors(widths=(64, 32, 32), blocks=3)
    model = oracle.empty_vae((32, 32, 64))
    given = {name: torch.tensor(values).float() for name, values in stored.items()}
    converted = convert_ldm_vae_checkpoint(given, model.config)
    model.decoder.load_state_dict(
        {name.removeprefix("decoder."): values for name, values in converted.items() if name.startswith("decoder.")},
        assign=True,
    )
    del model.encoder
    stored["encoder.conv_in.weight"] = np.ones(1)
    others = {"model.diffusion_model.img_in.bias": np.ones(1)} if prefix else {}
    save_file({prefix + name: values for name, values in stored.items()} | others, tmp_path / "ae.safetensors")
    with Decoder(tmp_path / "ae.safetensors", max_latent_pixels=12) as ours:
        assert (ours.info.latent_channels, ours.info.scale) == (16, 4)
        assert (ours.info.scaling_factor, ours.info.shift_factor) == pytest.approx((0.3611, 0.1159))
        assert_decodes(ours, CPU, model, (4, 3))


@pytest.mark.parametrize(
    ("change", "status", "words"),
    [
        ({"_class_name": "AutoencoderTiny"}, Status.UNSUPPORTED, ["config.json", "_class_name", "AutoencoderTiny"]),
        ({"act_fn": "relu"}, Status.UNSUPPORTED, ["act_fn", "relu"]),
        ({"out_channels": 4}, Status.UNSUPPORTED, ["out_channels is 4"]),
        ({"latents_std": [2.0]}, Status.UNSUPPORTED, ["latents_std", "null"]),
        ({"up_block_types": ["AttnUpDecoderBlock2D"] * 4}, Status.UNSUPPORTED, ["up_block_types"]),
        ({"norm_num_groups": 3}, Status.UNSUPPORTED, ["is 8", "a multiple of norm_num_groups, 3"]),
        ({"scaling_factor": 0}, Status.UNSUPPORTED, ["scaling_factor is 0"]),
        ({"layers_per_block": 1}, Status.UNSUPPORTED, ["resnets.2", "no place"]),
        ({"mid_block_add_attention": False}, Status.UNSUPPORTED, ["attentions.0", "no place"]),
        ({"use_post_quant_conv": True}, Status.BAD_FILE, ["no tensor post_quant_conv.weight"]),
        ({"latent_channels": 4}, Status.BAD_FILE, ["decoder.conv_in.weight", "[16, 4, 3, 3]"]),
    ],
)
def test_a_config_is_applied_or_refused(saved, tmp_path, change, status, words):
    path = shutil.copytree(saved("deep")[1] / "vae", tmp_path / "vae") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with ExitStack() as cleanup, refused(status, *words):
        open_vae(cleanup, tmp_path)


def test_a_file_with_more_or_less_than_a_decoder_is_refused(tmp_path):
    stored, path = tiny_vae.tensors(), tmp_path / "ae.safetensors"
    with ExitStack() as cleanup:
        with refused(Status.BAD_FILE, tmp_path, "its folder vae"):
            open_vae(cleanup, tmp_path)
        for extra in ("post_quant_conv.weight", "bn.running_mean", "decoder.conv_in.lora_A.weight"):
            save_file(stored | {extra: np.ones(1)}, path)
            with refused(Status.UNSUPPORTED, extra):
                open_vae(cleanup, path)
        for missing in (
            "conv_in.weight",
            "up.1.upsample.conv.bias",
            "up.0.block.1.norm2.weight",
            "mid.attn_1.k.weight",
        ):
            save_file({name: values for name, values in stored.items() if name != f"decoder.{missing}"}, path)
            with refused(Status.BAD_FILE, f"no tensor decoder.{missing}"):
                open_vae(cleanup, path)


@pytest.mark.parametrize("backend", cases(BACKENDS[:2]))
def test_bad_calls_are_refused_or_reported_and_leave_the_engine_usable(saved, backend):
    latent, flag = random_latent(2, 3, 3), ctypes.c_int32(1)
    with Decoder(saved("other")[1], backend, max_latent_pixels=6) as ours:
        good = ours(latent)
        with refused(Status.INVALID_ARGUMENT, "make 9 pixels", "max_latent_pixels is 6"):
            ours(latent, height=3)
        with refused(Status.INVALID_ARGUMENT, "both NULL"):
            ours(latent, pixels=None, values=None)
        with refused(Status.INVALID_ARGUMENT, "overlaps"):
            ours(latent, values=ours.workspace.address)
        with refused(Status.CANCELLED):
            ours(latent, cancel=ctypes.addressof(flag))
        assert ours(np.full_like(latent, np.nan)).status == NON_FINITE
        assert np.array_equal(ours(latent, values=None, status=None).pixels, good.pixels)


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    """FLUX.1's tensors in a sparse file of zeros."""
    path, header, end = tmp_path_factory.mktemp("real") / "ae.safetensors", {}, 0
    for name, shape in tiny_vae.shapes((512, 512, 256, 128), 3).items():
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [end, end := end + 4 * int(np.prod(shape))]}
    with path.open("wb") as file:
        text = json.dumps(header).encode()
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    return path


@pytest.mark.parametrize("side", [512, 1024, 2048])
def test_the_workspace_is_about_a_kibibyte_for_each_pixel(real_size, side):
    with ExitStack() as cleanup:
        model = open_vae(cleanup, real_size, "cuda")
        config = native.make(native.flux_vae_config, model=model, max_latent_pixels=(side // 8) ** 2)
        assert 1024 <= lib.flux_vae_workspace_size(config) / side**2 < 1034
        assert lib.flux_vae_model_weights_size(model) < 105 << 20


@pytest.mark.full
@every_capability
def test_every_kernel_compiles(real_size, tmp_path, caplog, capability):
    caplog.set_level(logging.INFO, "inlay")
    with ExitStack() as cleanup:
        model = open_vae(cleanup, real_size, "cuda")
        tensors.precompile("flux_vae", native.flux_vae_config, tmp_path, capability, model=model)
    assert {"conv2d_2x2_128", "group_norm_apply", "attention_softmax"} < set(
        assert_no_warning_and_few_spills(caplog.messages)
    )


@pytest.mark.full
def test_the_command_precompiles_with_the_oldest_nvrtc(real_size, tmp_path):
    fill = ["precompile", "flux-vae", f"model={real_size}", "--cache", tmp_path, "--for", "90"]
    assert run(sys.executable, "-m", "inlay", *fill).startswith("sm_90: compiled 12 kernels, using libnvrtc.so.12")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", GPU_BACKENDS, ids=str)
def test_a_graph_replays_on_changed_inputs_and_a_side_stream_is_not_waited_for(saved, backend):
    graph = torch.cuda.CUDAGraph()
    with Decoder(saved("ragged")[1], backend, max_latent_pixels=70 * 90) as ours:
        call = Decoding(ours, random_latent(70, 90))
        with torch.cuda.graph(graph):
            call.enqueue(tensors.stream_of("cuda"))
        assert np.isnan(call.read().values).all()
        for seed in (2, 3):
            call.latent.write(latent := random_latent(70, 90, seed=seed))
            graph.replay()
            assert call.read().values.tobytes() == ours(latent).values.tobytes() and call.status == 0
        again = Decoding(ours, latent)
        with behind_a_slow_kernel():
            again.enqueue(tensors.stream_of("cuda"))
        assert again.read().values.tobytes() == call.values.tobytes()


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("path", ["native", "portable"])
def test_compute_sanitizer_is_clean(tmp_path, path, tool):
    sanitize(tool, Path(__file__).with_name("vae_sanitizer_run.py"), path, tiny_vae.save(tmp_path / "ae.safetensors"))
