"""From a prompt to pixels, against diffusers: in C, in Python and on the command line."""

import copy
import ctypes
import json
import math
import os
import shutil
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from diffusers import FlowMatchEulerDiscreteScheduler
from PIL import Image
from safetensors.numpy import load_file, save_file

from inlay import Status
from inlay import _native as native
from inlay._native import lib
from inlay.flux import Pipeline
from tests.client import Backend, Buffer
from tests.flux import tiny_model, tiny_pipeline, tiny_vae
from tests.flux.encoders import Encoder
from tests.flux.steps import open_model
from tests.mbert.checkpoints import edit_json
from tests.oracles import flux_model, flux_vae
from tests.oracles.flux_pipeline import image, pipeline_of
from tests.oracles.flux_text import random_encoder
from tests.support import ROOT, attempt, build_c, refused, run

PROMPT, SIZE = "The tide comes in.", {"width": 48, "height": 32}
NOISE = np.random.default_rng(0).standard_normal((16, 4, 6), np.float32)
QUICK = {"width": 16, "height": 32, "steps": 2, "text_length": 8}


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    tiny_pipeline.save_tokenizers(tokenizers := tmp_path_factory.mktemp("tokenizers"))
    clip = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    flux = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 1}
    parts = {
        "text_encoder": random_encoder("clip", vocab_size=600, **clip),
        "text_encoder_2": random_encoder("t5", vocab_size=600, d_model=64, d_ff=64, num_layers=1, num_heads=1),
        "transformer": flux_model.random_model(joint_attention_dim=64, pooled_projection_dim=64, **flux),
        "vae": flux_vae.random_vae(widths=(32,) * 4, layers_per_block=1),
    }
    return pipeline_of(parts, tokenizers, use_dynamic_shifting=True, shift=3.0)


@pytest.fixture(scope="module")
def saved(theirs, tmp_path_factory):
    theirs.save_pretrained(folder := tmp_path_factory.mktemp("saved"))
    return folder


@pytest.fixture(scope="module")
def ours(saved):
    with Pipeline(saved) as pipeline:
        yield pipeline


def distances(first, second):
    assert first.dtype == np.uint8 and first.shape == second.shape and second.std() > 20
    return np.abs(first.astype(int) - second)


@pytest.mark.parametrize("prompt", [PROMPT, "", "the tide, " * 300], ids=["short", "empty", "overlong"])
def test_it_gives_diffusers_image(ours, theirs, prompt, caplog):
    wanted = image(theirs, NOISE, 3, 2.5, prompt=prompt)
    assert distances(ours.generate(prompt, **SIZE, steps=3, guidance=2.5, noise=NOISE), wanted).max() <= 1
    assert ("T5 takes only the first 512 tokens" in caplog.text) == (len(prompt) > 100)


@pytest.mark.parametrize(
    "config",
    [
        {"shift": 2.0},
        {
            "use_dynamic_shifting": True,
            "base_shift": 1.0,
            "max_shift": 2.0,
            "base_image_seq_len": 2,
            "max_image_seq_len": 9,
        },
        {"use_dynamic_shifting": True, "time_shift_type": "linear", "shift_terminal": 0.1},
    ],
)
def test_the_schedulers_config_and_a_second_prompt_are_applied(theirs, saved, tmp_path, config):
    theirs, folder = copy.copy(theirs), shutil.copytree(saved, tmp_path / "copy")
    vars(theirs)["scheduler"] = FlowMatchEulerDiscreteScheduler(**config)
    theirs.scheduler.save_pretrained(folder / "scheduler")
    wanted = image(theirs, NOISE, 3, prompt=PROMPT, prompt_2="a tide", max_sequence_length=9)
    with Pipeline(folder, load_in_turn=True) as ours:
        found = ours.generate(PROMPT, **SIZE, steps=3, noise=NOISE[None], t5_prompt="a tide", text_length=9)
    assert distances(found, wanted).max() <= 1


@pytest.mark.parametrize("change", [{"use_karras_sigmas": True}, {"_class_name": "FlowMatchHeunDiscreteScheduler"}])
def test_another_scheduler_is_refused(saved, tmp_path, change):
    edit_json(shutil.copytree(saved, tmp_path / "copy") / "scheduler/scheduler_config.json", **change)
    with refused(Status.UNSUPPORTED, "scheduler_config.json", *change):
        Pipeline(tmp_path / "copy")


@pytest.mark.parametrize(
    "part", ["text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "transformer", "vae", "scheduler"]
)
def test_a_missing_part_is_named(saved, tmp_path_factory, part):
    folder = shutil.copytree(saved, tmp_path_factory.mktemp("lacking") / "copy", ignore=shutil.ignore_patterns(part))
    with refused(Status.BAD_FILE, part):
        Pipeline(folder)


def test_parts_and_loras_come_from_files_of_their_own(saved, tmp_path):
    parts = {"transformer": tiny_model.save(tmp_path / "flux", pooled=64)}
    lora, images = tiny_model.save_lora(tmp_path / "lora"), []
    for loras in ({}, {lora: 0}, {lora: 5}):
        with Pipeline(saved, parts=parts, loras=loras) as ours:
            images.append(ours.generate(PROMPT, **QUICK, seed=1))
    assert np.array_equal(images[0], images[1]) and not np.array_equal(images[0], images[2])
    save_file(load_file(lora) | {"lora_te1_text_model.alpha": np.ones(1)}, mixed := tmp_path / "mixed")
    with refused(Status.UNSUPPORTED, "lora_te1", "skip_text_encoder_loras"):
        Pipeline(saved, parts=parts, loras={mixed: 5})
    with Pipeline(saved, parts=parts, loras={mixed: 5}, skip_text_encoder_loras=True) as ours:
        assert not np.array_equal(ours.generate(PROMPT, **QUICK, seed=1), images[0])
    with refused(Status.INVALID_ARGUMENT, "config.clip is 64 wide", "takes 8"):
        Pipeline(saved, parts={"transformer": tiny_model.save(tmp_path / "narrow")})


def test_wrong_arguments_are_named_and_spoil_nothing(ours):
    before = ours.generate(PROMPT, **QUICK, seed=1)
    for change, words in [
        ({"width": 40}, ["width is 40", "multiple of 16"]),
        ({"height": 0}, ["height is 0"]),
        ({"width": 1 << 22}, ["max_pixels is 134217728"]),
        ({"steps": 10_001}, ["max_steps is 10001"]),
        ({"steps": 0}, ["args.steps", "is 0"]),
        ({"noise": np.full((16, 4, 2), np.nan)}, ["args.noise", "NaN"]),
    ]:
        with refused(Status.INVALID_ARGUMENT, *words):
            ours.generate(PROMPT, **QUICK | change)
    with pytest.raises(ValueError, match=r"noise has shape \(16, 4, 6\).*\(16, 4, 2\)"):
        ours.generate(PROMPT, **QUICK, noise=NOISE)
    with pytest.raises(ZeroDivisionError):
        ours.generate(PROMPT, **QUICK, progress=lambda done, _: 1 / (done - 2))
    for name, call in {"close": ours.close, "generate": lambda: ours.generate(PROMPT, **QUICK)}.items():
        with refused(Status.BUSY, f"progress calls {name}"):
            ours.generate(PROMPT, **QUICK, progress=lambda *_, call=call: call())
    assert np.array_equal(ours.generate(PROMPT, **QUICK, seed=1), before)
    assert not np.array_equal(ours.generate(PROMPT, **QUICK, seed=2), before)


def test_after_a_lack_of_memory_a_call_needs_only_its_own_room(saved, monkeypatch):
    with Pipeline(saved) as ours:
        before, allocate = ours.generate(PROMPT, **QUICK, seed=1), ours._device.allocate
        config = native.make(native.flux_pipeline_config, **ours._fields, **ours._capacity)
        room = lib.flux_pipeline_workspace_size(config)
        ours.generate(PROMPT, **QUICK | SIZE)

        def scarce(size):
            if size > room:
                raise native.InlayError("there is no room", Status.OUT_OF_MEMORY)
            return allocate(size)

        monkeypatch.setattr(ours._device, "allocate", scarce)
        with refused(Status.OUT_OF_MEMORY):
            ours.generate(PROMPT, 64, 64)
        assert np.array_equal(ours.generate(PROMPT, **QUICK, seed=1), before)


def test_in_turn_it_takes_less_memory_for_the_same_bits_also_after_a_cancel_and_on_the_device(theirs, saved, device):
    capacity, name = {"max_pixels": 48 * 32, "max_text_tokens": 8, "max_steps": 2}, device.engine_device
    with Pipeline(saved, name) as resident, Pipeline(saved, name, load_in_turn=True) as in_turn:
        wanted = resident.generate(PROMPT, **SIZE, steps=2, text_length=8, noise=NOISE)
        assert distances(wanted, image(theirs, NOISE, 2, prompt=PROMPT, max_sequence_length=8)).mean() < 3
        configs = [native.make(native.flux_pipeline_config, **one._fields, **capacity) for one in (in_turn, resident)]
        sizes = list(map(lib.flux_pipeline_workspace_size, configs))
        assert sizes[0] < sizes[1] + lib.flux_model_weights_size(configs[1].transformer)

        flag, reports, out = ctypes.c_int32(), [], Buffer(in_turn._device, wanted.shape)

        def report(_user, done, total):
            reports.append((done, total))
            flag.value = len(reports) == 3
            return 0

        fields = {"progress": native.inlay_progress_callback(report), "cancel": ctypes.addressof(flag), **SIZE}
        fields |= {"steps": 2, "text_length": 8, "noise": NOISE.ctypes.data, "device_pixels": out.address}
        engine, args = in_turn._engine_for(**capacity), native.make(native.flux_generate_args, prompt=PROMPT, **fields)
        with refused(Status.CANCELLED, "cancel flag"):
            lib.flux_pipeline_generate(engine, args, None)
        assert (out.read() == 255).all()
        lib.flux_pipeline_generate(engine, args, None)
        assert np.array_equal(out.read(), wanted) and reports == [(done, 4) for done in (0, 1, 2, 0, 1, 2, 3, 4)]
        args.width = 40
        with refused(Status.INVALID_ARGUMENT, "args.width is 40", "multiple of 16"):
            lib.flux_pipeline_generate(engine, args, None)


def save_sparse(path, shapes):
    """Zeros in bf16, which take no room on the disk."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    os.truncate(path, path.write_bytes(len(text).to_bytes(8, "little") + text) + end)
    return str(path)


def test_in_turn_flux_1_fits_in_11_gib(saved, tmp_path):
    shapes = {
        "clip": tiny_pipeline.clip_shapes(768),
        "t5": tiny_pipeline.t5_shapes(4096, 10240, layers=24, vocabulary=32128),
        "transformer": tiny_model.shapes(3072, 12288, doubles=19, singles=38, text=4096, pooled=768),
        "vae": tiny_vae.shapes((512, 512, 256, 128), blocks=3),
    }
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, tmp_path)
        paths = {name: save_sparse(tmp_path / name, own) for name, own in shapes.items()}
        encoders = [
            Encoder(paths[kind], kind, Backend("cuda", "bf16"), tokenizer_path=str(saved)) for kind in ("clip", "t5")
        ]
        models = {one.kind: cleanup.enter_context(one).model for one in encoders}
        models["transformer"] = open_model(cleanup, paths["transformer"], "cuda", "fp8")
        models["vae"] = lib.flux_vae_model_open(
            native.make(native.flux_vae_model_config, path=paths["vae"], device=native.DEVICES["cuda"])
        )
        cleanup.callback(lib.flux_vae_model_destroy, models["vae"])
        size = lib.flux_pipeline_workspace_size(native.make(native.flux_pipeline_config, load_in_turn=1, **models))
        assert lib.flux_text_model_weights_size(models["t5"]) < size < 11 << 30


@pytest.mark.full
def test_the_c_example_writes_the_image_by_the_folders_scheduler(saved, tmp_path):
    folder, program = shutil.copytree(saved, tmp_path / "copy"), build_c(ROOT / "examples_c/flux_image.c", tmp_path)
    edit_json(folder / "scheduler/scheduler_config.json", use_dynamic_shifting=False)
    assert run(program, "--cpu", folder, PROMPT, 32, tmp_path / "tide.bmp").endswith("6 of 6\n")
    with Pipeline(folder) as ours, Image.open(tmp_path / "tide.bmp") as written:
        assert np.array_equal(written, ours.generate(PROMPT, 32, 32, 4, seed=0))


def test_the_command_needs_no_pytorch_shows_a_bar_and_keeps_earlier_images(ours, saved, tmp_path):
    (tmp_path / "image-1.png").write_bytes(b"earlier")
    code = "import sys; sys.modules['torch'] = None; from inlay.__main__ import main; main()"
    words = ["image", saved, PROMPT, "--width", 48, "--height", 32, "--steps", 2, "--seed", 7]
    done = attempt(sys.executable, "-c", code, *words, cwd=tmp_path)
    assert done.stdout == "Wrote image-2.png with seed 7\n" and "4/4" in done.stderr, done
    with Image.open(tmp_path / "image-2.png") as written:
        assert np.array_equal(written, ours.generate(PROMPT, **SIZE, steps=2, seed=7))
    done = attempt(sys.executable, "-c", code, *words, "-o", tmp_path / "absent/tide.png")
    assert done.returncode and "cannot write" in done.stderr and "Traceback" not in done.stderr
