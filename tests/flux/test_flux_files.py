"""flux_model_open and flux_model_load: every form of checkpoint and LoRA, against diffusers with the same weights."""

import itertools
import json
import shutil
import zlib

import numpy as np
import pytest
import torch
from diffusers.loaders import FluxLoraLoaderMixin
from safetensors.torch import save_file

from inlay import Status
from inlay import _native as native
from tests.flux import model_files as files
from tests.flux import tiny_model
from tests.flux.model_files import FP8, HIDDEN, PEFT_ENDINGS, adapted, bfl_state, random_adapters, scaled, spelt
from tests.flux.opened import Opened
from tests.lm.gguf_files import KINDS, Contents, encode
from tests.support import refused
from tests.tensors import error

SIGMAS, GUIDANCE = [1.0, 0.75, 0.375, 0.0], 3.5
# A LoRA over FP8 weights adds the noise of a second rounding.
TOLERANCES = {"cpu": 1e-4, "bf16": 0.02, "fp8": 0.07, "merged fp8": 0.2}
COMFY = "model.diffusion_model."
each_device = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture(scope="module")
def model():
    return files.small_model()


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return saved(in_bf16(bfl_state(model)), tmp_path_factory.mktemp("flux"))


def slow(*forms):
    return [pytest.param(form, marks=pytest.mark.full) for form in forms]


def in_bf16(state):
    return {name: tensor.bfloat16() for name, tensor in state.items()}


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def saved(state, folder, metadata=None, name="flux"):
    save_file({key: tensor.clone() for key, tensor in state.items()}, folder / f"{name}.safetensors", metadata)
    return folder / f"{name}.safetensors"


def inputs():
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator) for shape in [(16, 4, 6), (5, files.TEXT), (files.POOLED,)]]


@torch.no_grad()
def reference(model):
    """What a whole sampling loop adds to the noise."""
    noise, text, pooled = inputs()
    ids = torch.cartesian_prod(torch.zeros(1), torch.arange(2.0), torch.arange(3.0))
    guidance = torch.tensor([GUIDANCE]) if model.config.guidance_embeds else None
    given = {"img_ids": ids, "txt_ids": torch.zeros(len(text), 3), "guidance": guidance}
    latent = noise
    for sigma, following in itertools.pairwise(SIGMAS):
        tokens = torch.pixel_unshuffle(latent, 2).flatten(1).T
        velocity = model(tokens[None], text[None], pooled[None], torch.tensor([sigma]), **given).sample[0]
        latent = latent + (following - sigma) * torch.pixel_shuffle(velocity.T.reshape(64, 2, 3), 2)
    return latent - noise


def assert_runs_like(expected, path, loras=(), where="cpu", **options):
    with Opened(path, loras, where, **options) as host:
        result = torch.tensor(host.start().sample(*(x.numpy() for x in inputs()), SIGMAS, GUIDANCE)) - inputs()[0]
    [precision] = [name for name, number in native.PRECISIONS.items() if number == host.info.precision]
    print(precision, found := error(result, reference(expected)))
    on_cuda = "merged fp8" if loras and precision == "fp8" else precision
    assert found <= TOLERANCES["cpu" if where == "cpu" else on_cuda]
    return precision


def loaded_bytes(path, loras=(), **options):
    with Opened(path, loras, **options) as host:
        return host.load().read()


# Each writes a checkpoint, and gives its path, the model that it stands for, and CUDA's default precision.
def diffusers_folder(model, folder):
    model.save_pretrained(folder)
    return folder, model, "bf16"


def sharded_pipeline(model, folder):
    model.save_pretrained(folder / "transformer", max_shard_size="3MB")
    assert len(list(folder.glob("*/*.safetensors"))) > 2
    return folder, model, "bf16"


def schnell_in_f16(_, folder):
    model = files.small_model(guidance_embeds=False).half()
    return saved(bfl_state(model), folder), model.float(), "bf16"


def whole_pipeline_with_renamed_norms(model, folder):
    state = {name.replace("norm.scale", "norm.weight"): tensor for name, tensor in in_bf16(bfl_state(model)).items()}
    others = {"vae.decoder.conv_in.weight": torch.ones(2, 2, 3, 3), "text_encoders.t5xxl.spiece": torch.arange(3)}
    return saved(under(COMFY, state) | others, folder), model, "bf16"


def fused_projections(model, folder):
    fused = files.with_state(model, model.state_dict())
    fused.fuse_qkv_projections()
    return saved(fused.state_dict(), folder), model, "bf16"


def unscaled_e4m3(model, folder, dtype=FP8):
    state = {name: tensor.to(dtype) for name, tensor in bfl_state(model).items()}
    return saved(state, folder), files.with_bfl_state(model, state), "fp8" if dtype == FP8 else "bf16"


def unscaled_e5m2(model, folder):
    return unscaled_e4m3(model, folder, torch.float8_e5m2)


def scaled_fp8(model, folder, marker=0):
    stored, true = scaled(bfl_state(model), "scale_weight")
    stored |= {"scaled_fp8": torch.zeros(marker).to(FP8), "single_blocks.0.linear1.scale_input": torch.tensor(7.0)}
    return saved(under(COMFY, stored), folder), files.with_bfl_state(model, true), "bf16" if marker else "fp8"


def widened_fp8(model, folder):
    """Every other row has a power of two for its scale, and the rest the least one that fits."""

    def rounded(weight):
        scales = weight.abs().amax(1, keepdim=True) / 448
        scales[::2] = scales[::2].log2().ceil().exp2()
        return (weight / scales).to(FP8).float() * scales

    state = {name: (rounded(one) if one.ndim == 2 else one).bfloat16() for name, one in bfl_state(model).items()}
    return [saved(state, folder)]


def scaled_fp8_to_be_widened(model, folder):
    return scaled_fp8(model, folder, 2)


def formats_in_the_metadata(model, folder):
    stored, true = scaled(bfl_state(model))
    return saved(stored, folder, files.layer_formats(stored)), files.with_bfl_state(model, true), "fp8"


def format_in_a_tensor(model, folder):
    stored, true = scaled(bfl_state(model))
    text = b'{"format": "float8_e4m3fn", "full_precision_matrix_mult": true}'
    stored["single_blocks.1.linear2.comfy_quant"] = torch.tensor(list(text), dtype=torch.uint8)
    return saved(stored, folder), files.with_bfl_state(model, true), "bf16"


def diffusers_names_with_row_scales(model, folder):
    stored, true = scaled(model.state_dict(), per_row=True)
    return saved(stored, folder), files.with_state(model, true), "fp8"


def gguf_of_every_kind(model, folder):
    kinds = {}
    true = files.write_gguf(model, folder / "flux", lambda name: kinds.setdefault(name, KINDS[len(kinds) % len(KINDS)]))
    assert set(kinds.values()) == set(KINDS)
    return folder / "flux", true, "bf16"


def gguf_q4_k(model, folder):
    return folder / "flux.gguf", files.write_gguf(model, folder / "flux.gguf", "Q4_K"), "bf16"


def gguf_q8_0(model, folder):
    return folder / "flux.gguf", files.write_gguf(model, folder / "flux.gguf", "Q8_0"), "bf16"


FORMS = [
    sharded_pipeline,
    scaled_fp8,
    gguf_of_every_kind,
    *slow(diffusers_folder, schnell_in_f16, whole_pipeline_with_renamed_norms, fused_projections, gguf_q4_k),
    *slow(unscaled_e4m3, unscaled_e5m2, scaled_fp8_to_be_widened, formats_in_the_metadata, format_in_a_tensor),
    *slow(diffusers_names_with_row_scales),
]


@each_device
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_checkpoint(model, tmp_path, form, where):
    path, true, on_cuda = form(model, tmp_path)
    assert assert_runs_like(true, path, where=where) == ("f32" if where == "cpu" else on_cuda)
    with Opened(path, device="cuda") as unloaded:
        assert unloaded.info.precision == native.PRECISIONS[on_cuda]


def test_a_strength_must_be_a_number_in_range(plain):
    for strength in (float("nan"), 1e4):
        with refused(Status.INVALID_ARGUMENT, "config.lora_strengths"):
            Opened(plain, [(plain, strength)])


def test_the_sizes_come_from_the_tensors(tmp_path):
    fill = files.small_model(in_channels=384, out_channels=64, num_layers=2, num_single_layers=1)
    with Opened(saved(bfl_state(fill), tmp_path)) as host:
        sizes = [getattr(host.info, name) for name, _ in host.info._fields_[1:10]]
    assert sizes == [HIDDEN, 4 * HIDDEN, 2, 1, 384, 64, files.TEXT, files.POOLED, 1]


def test_the_two_parts_divide_the_weights(plain):
    whole, blocks, modulations = (len(loaded_bytes(plain, parts=parts)) for parts in range(3))
    assert 0 < modulations < blocks and whole == pytest.approx(blocks + modulations, rel=0.01)


@each_device
def test_quantising_while_loading_gives_what_pytorch_rounds_to(model, plain, tmp_path, where):
    stored, true = scaled(bfl_state(model), per_row=True)
    ours, theirs = (loaded_bytes(path, device=where, precision="fp8") for path in (plain, saved(stored, tmp_path)))
    assert np.array_equal(ours, theirs)
    assert len(ours) < 0.6 * len(loaded_bytes(plain, device=where, precision="bf16"))
    assert_runs_like(files.with_bfl_state(model, true), plain, where=where, precision="fp8")


@each_device
@pytest.mark.parametrize("precision", ["bf16", "f16", "fp8"])
def test_a_matrix_of_many_writes_arrives_whole_from_any_stored_type(tmp_path, precision, where):
    # Every one of the types holds these values.
    generator, shapes = torch.Generator().manual_seed(0), tiny_model.shapes(mlp=16512)
    state = {name: torch.randint(-255, 256, shape, generator=generator) / 256 for name, shape in shapes.items()}
    loaded = []
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        path = saved({name: tensor.to(dtype) for name, tensor in state.items()}, tmp_path)
        loaded.append(loaded_bytes(path, device=where, precision=precision).tobytes())
    assert len(set(loaded)) == 1
    for name in ("single_blocks.0.linear1.weight", "single_blocks.0.linear2.weight"):
        scales = state[name].abs().amax(1, keepdim=True) / 448
        forms = {"bf16": [state[name].bfloat16()], "f16": [state[name].half()]}
        forms["fp8"] = [(state[name] / scales).to(FP8), scales]
        assert all(tensor.view(torch.uint8).numpy().tobytes() in loaded[0] for tensor in forms[precision])


# Each gives a LoRA's file, and what diffusers is to load for it.
def peft(model, folder):
    path = saved(spelt(random_adapters(model.state_dict()), "transformer.", PEFT_ENDINGS), folder, name="peft")
    return path, path


def peft_with_settings(model, folder):
    adapters = random_adapters(model.state_dict(), only=r"attn\.to_[qv]|proj_mlp|norm_out")
    settings = {"r": 2, "lora_alpha": 3, "use_rslora": True, "target_modules": list(adapters)}
    settings["rank_pattern"] = {f"^{name}": len(down) for name, (down, *_) in adapters.items()}
    settings["alpha_pattern"] = {r"1\.attn\.to_.": 0.5, "to_q": 5, "mlp": 100}
    layers = spelt(adapters, "", PEFT_ENDINGS)
    FluxLoraLoaderMixin.save_lora_weights(folder, layers, transformer_lora_adapter_metadata=settings)
    return (folder / "pytorch_lora_weights.safetensors",) * 2


def kohya(model, folder):
    keys = spelt(random_adapters(bfl_state(model), seed=1), "lora_unet_")
    whole_alphas = {name: tensor.long() for name, tensor in keys.items() if name.endswith("qkv.alpha")}
    return saved(keys | whole_alphas, folder, name="kohya"), keys


def onetrainer(model, folder):
    keys = spelt(random_adapters(model.state_dict(), only=r"blocks.*\.attn\."), "lora_transformer_")
    return (saved(keys, folder, name="onetrainer"),) * 2


def comfyui(model, folder):
    adapters = random_adapters(bfl_state(model))
    return saved(spelt(adapters, "diffusion_model."), folder, name="comfyui"), spelt(adapters, "lora_unet_")


def comfyui_with_pefts_endings(model, folder):
    adapters = {name: (down, up, float(len(down))) for name, (down, up, _) in random_adapters(bfl_state(model)).items()}
    path = saved(spelt(adapters, "diffusion_model.", PEFT_ENDINGS), folder, name="comfyui")
    return path, spelt(adapters, "lora_unet_")


def xlabs(model, folder):
    path = saved(files.xlabs_lora(model), folder, name="xlabs")
    return path, path


@pytest.mark.parametrize(
    "form", [peft_with_settings, kohya, onetrainer, xlabs, *slow(peft, comfyui, comfyui_with_pefts_endings)]
)
def test_each_form_of_lora(model, plain, tmp_path, form):
    path, source = form(model, tmp_path)
    expected = adapted(model, (source, 0.75))
    assert error(reference(model), reference(expected)) > 0.01
    assert_runs_like(expected, plain, [(path, 0.75)])


@pytest.mark.full
@each_device
@pytest.mark.parametrize("form", [sharded_pipeline, scaled_fp8, gguf_q4_k])
def test_two_loras_over_each_kind_of_weights(model, tmp_path, form, where):
    path, true, _ = form(model, tmp_path)
    (first, first_source), (second, second_source) = kohya(model, tmp_path), peft(model, tmp_path)
    expected = adapted(true, (first_source, 1.25), (second_source, -0.5))
    assert error(reference(true), reference(expected)) > 2 * max(TOLERANCES.values())
    assert_runs_like(expected, path, [(first, 1.25), (second, -0.5)], where)


@each_device
@pytest.mark.parametrize(
    ("form", "precision"),
    [
        (scaled_fp8, "fp8"),
        (gguf_q8_0, "bf16"),
        pytest.param(widened_fp8, "fp8", marks=pytest.mark.full),
        pytest.param(unscaled_e4m3, "fp8", marks=pytest.mark.full),
        pytest.param(gguf_q4_k, "bf16", marks=pytest.mark.full),
    ],
)
def test_an_update_far_below_the_weights_steps_is_kept(model, tmp_path, form, precision, where):
    """It adds the same to every weight of a modulation, whose input is constant, so its effect is known."""
    path, module, change, rows = form(model, tmp_path)[0], "double_blocks.0.img_mod.lin", 1e-4, 6 * HIDDEN
    adapters = {module: (torch.ones(1, HIDDEN), torch.full((rows, 1), change), 1.0)}
    lora, sums = saved(spelt(adapters, "diffusion_model."), tmp_path, name="faint"), []
    for strength in (0, 1):
        with Opened(path, [(lora, strength)], where, precision) as host:
            vec = host.start().floats(np.full(HIDDEN, 32.0))
            sums.append(host.modulations(1, vec=vec).read().sum(dtype=np.float64))
            assert host.info.merged_matrices == strength
    print(kept := (sums[1] - sums[0]) / (32 * change * HIDDEN * rows))
    assert kept == pytest.approx(1, abs=0.03)


@pytest.mark.full
@pytest.mark.parametrize(("form", "precision"), [(diffusers_folder, "f32"), (scaled_fp8, "fp8"), (gguf_q4_k, "bf16")])
def test_threads_do_not_change_the_merged_weights(tmp_path, form, precision):
    # Enough for the loader to start threads.
    model = files.small_model(num_layers=3)
    path, loras = form(model, tmp_path)[0], [(kohya(model, tmp_path)[0], 1.0)]
    one, many = (loaded_bytes(path, loras, precision=precision, max_threads=count) for count in (1, 4))
    assert len(one) >= 8 << 20 and zlib.crc32(one) == zlib.crc32(many)


LINEAR = "single_blocks.1.linear2"
WRONG_CHECKPOINTS = {
    "adapter": ({f"{LINEAR}.lora_A.weight": torch.ones(1)}, Status.UNSUPPORTED, f"has {LINEAR}.lora_A.weight"),
    "block scales": ({f"{LINEAR}.weight_scale_inv": torch.ones(1)}, Status.UNSUPPORTED, "weight_scale_inv"),
    "controlnet": ({"controlnet_blocks.0.weight": torch.ones(1)}, Status.UNSUPPORTED, "controlnet_blocks.0"),
    "nf4": ({f"{LINEAR}.weight": torch.ones(9, 1, dtype=torch.uint8)}, Status.UNSUPPORTED, f"{LINEAR}.weight is U8"),
    "shape": (
        {f"{LINEAR}.weight": torch.ones(256, 256)},
        Status.BAD_FILE,
        "[256, 256], but the model needs [256, 1280]",
    ),
    "column scales": ({f"{LINEAR}.weight_scale": torch.ones(1, 256)}, Status.BAD_FILE, "one for each of 256 rows"),
    "two scales": (
        {f"{LINEAR}.{name}": torch.ones(1) for name in ("weight_scale", "scale_weight")},
        Status.BAD_FILE,
        "both",
    ),
    "no bias": ({f"{LINEAR}.bias": None}, Status.BAD_FILE, f"has no tensor {LINEAR}.bias"),
    "blocks": ({"single_blocks.999.linear1.bias": torch.ones(1)}, Status.UNSUPPORTED, "single_blocks.999; the limit"),
}


@pytest.mark.parametrize("case", WRONG_CHECKPOINTS)
def test_a_wrong_tensor_is_refused_by_name(model, tmp_path, case):
    changes, status, words = WRONG_CHECKPOINTS[case]
    state = {name: tensor for name, tensor in (bfl_state(model) | changes).items() if tensor is not None}
    with refused(status, "flux.safetensors", words):
        Opened(saved(state, tmp_path))


def test_unknown_quantisations_and_other_models_are_refused(model, tmp_path):
    stored, _ = scaled(bfl_state(model))
    with refused(Status.UNSUPPORTED, "has the format 'nvfp4'"):
        Opened(saved(stored, tmp_path, files.layer_formats(stored, format="nvfp4")))
    with refused(Status.UNSUPPORTED, f"{LINEAR} has the format 'mxfp8'"):
        Opened(saved(stored, tmp_path, {"_quantization_metadata": json.dumps({"layers": {LINEAR: "mxfp8"}})}))
    for architecture, kind, words in [("flux", "Q4_1", "img_in.weight"), ("sd3", "F16", '"sd3"')]:
        contents = Contents({"general.architecture": architecture}, {"img_in.weight": encode(np.ones((2, 32)), kind)})
        with refused(Status.UNSUPPORTED, words):
            Opened(contents.write(tmp_path / "flux.gguf"))
    with refused(Status.BAD_FILE, "has no blocks of FLUX.1"):
        Opened(kohya(model, tmp_path)[0])
    with refused(Status.BAD_FILE, "name the file of the weights"):
        Opened(tmp_path)


def test_a_folder_as_users_leave_it(model, tmp_path):
    folder = sharded_pipeline(model, tmp_path / "Größe und 東京")[0] / "transformer"
    config, index = folder / "config.json", next(folder.glob("*.index.json"))
    expected, settings = loaded_bytes(folder), json.loads(config.read_text())
    for path, encoding in [(config, "utf-16"), (index, "utf-8-sig")]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    # The hub's cache is made of links.
    shard = next(folder.glob("*00001-of*"))
    shard.symlink_to(shutil.move(shard, tmp_path / "blob"))
    assert all(np.array_equal(loaded_bytes(path), expected) for path in (folder, index))
    with refused(Status.BAD_FILE, "give its whole folder"):
        Opened(next(folder.glob("*00002-of*")))
    for field, value in [("axes_dims_rope", [32, 48, 48]), ("num_single_layers", 3), ("_class_name", "Other")]:
        config.write_text(json.dumps(settings | {field: value}))
        with refused(Status.UNSUPPORTED, field, "config.json"):
            Opened(folder)


KEY = "lora_unet_single_blocks_1_linear2"
LORA = spelt({LINEAR: (torch.ones(2, 5 * HIDDEN), torch.ones(HIDDEN, 2), 1.0)}, "lora_unet_")
ENCODER_KEY = {"lora_te1_text_model_encoder_layers_0_mlp_fc1.lora_down.weight": torch.ones(2, 8)}
WRONG_LORAS = {
    "dora": ({f"{KEY}.dora_scale": torch.ones(1)}, Status.UNSUPPORTED),
    "lokr": ({f"{KEY}.lokr_w1": torch.ones(1)}, Status.UNSUPPORTED),
    "bias": ({f"{LINEAR}.lora_B.bias": torch.ones(1)}, Status.UNSUPPORTED),
    "norm": ({"single_blocks.0.norm.key_norm.scale": torch.ones(128)}, Status.UNSUPPORTED),
    "block": ({"lora_unet_single_blocks_2_linear2.lora_up.weight": torch.ones(HIDDEN, 2)}, Status.UNSUPPORTED),
    "encoder": (ENCODER_KEY, Status.UNSUPPORTED),
    "rank": ({f"{KEY}.lora_up.weight": torch.ones(HIDDEN, 3)}, Status.BAD_FILE),
    "width": ({f"{KEY}.lora_down.weight": torch.ones(2, HIDDEN)}, Status.BAD_FILE),
    "alpha": ({f"{KEY}.alpha": torch.ones(2)}, Status.BAD_FILE),
    "twice": ({name.replace(KEY, LINEAR): tensor for name, tensor in LORA.items()}, Status.BAD_FILE),
}


@pytest.mark.parametrize("case", WRONG_LORAS)
def test_a_wrong_lora_key_is_refused_by_name(plain, tmp_path, case):
    changes, status = WRONG_LORAS[case]
    with refused(status, "lora.safetensors", next(iter(changes))):
        Opened(plain, [(saved(LORA | changes, tmp_path, name="lora"), 0.0)])


def test_other_wrong_loras(plain, tmp_path):
    for settings in [{"use_dora": True}, {"init_lora_weights": "pissa"}, {"alpha_pattern": {"(": 1}}]:
        metadata = {"lora_adapter_metadata": json.dumps(under("transformer.", settings))}
        with refused(Status.UNSUPPORTED, *settings):
            Opened(plain, [(saved(LORA, tmp_path, metadata), 1.0)])
    with refused(Status.BAD_FILE, "lacks", KEY):
        Opened(plain, [(saved({f"{KEY}.alpha": torch.ones(1)}, tmp_path), 1.0)])
    with refused(Status.BAD_FILE, "no keys for the transformer"):
        Opened(plain, [(saved(ENCODER_KEY, tmp_path), 1.0)], skip_text_encoder_loras=1)


def test_a_host_may_skip_the_text_encoders_keys(plain, tmp_path):
    skipped = loaded_bytes(plain, [(saved(LORA | ENCODER_KEY, tmp_path), 1.0)], skip_text_encoder_loras=1)
    assert np.array_equal(skipped, loaded_bytes(plain, [(saved(LORA, tmp_path), 1.0)]))


def test_wrong_values_are_refused_while_loading(model, plain, tmp_path):
    stored, _ = scaled(bfl_state(model))
    stored[f"{LINEAR}.weight"].view(torch.uint8)[-1, -1] = 0xFF
    with refused(Status.BAD_FILE, f"{LINEAR}.weight", "NaN"):
        loaded_bytes(saved(stored, tmp_path), precision="fp8")
    with refused(Status.UNSUPPORTED, LINEAR, "strengths"):
        loaded_bytes(plain, [(saved({name: 1e20 * tensor for name, tensor in LORA.items()}, tmp_path), 1.0)])
    state, block = model.state_dict(), "single_transformer_blocks.0.attn"
    for last in ("weight", "bias"):
        state[f"{block}.to_qkv.{last}"] = torch.cat([state[f"{block}.to_{name}.{last}"] for name in "qvk"])
    with refused(Status.BAD_FILE, f"{block}.to_qkv", "differs"):
        loaded_bytes(saved(state, tmp_path))
