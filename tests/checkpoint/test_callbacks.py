"""Every family's files through a runtime's callbacks, which here keep them in memory."""

import json
import os
import random
import shutil
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

from inlay import Status
from inlay import _native as native
from inlay._native import lib, make
from inlay.mamba3 import Shape
from tests.checkpoint import originals
from tests.client import Host
from tests.flux import tiny_model
from tests.models import load, open_model, trainer_of
from tests.oracles import mamba3
from tests.packs import FAILURE, Pack
from tests.support import ROOT, build_c, refused, run

FOLDER = "res://models/größe 1.5"
# The family of each original, and the path to open within it.
MODELS = {
    "sentence": ("mbert", ""),
    "tagger": ("mbert", ""),
    "classifier": ("mbert", ""),
    "official": ("m3", ""),
    "trained": ("m3", "/model.safetensors"),
    "mamba_rs": ("m3", "/model.safetensors"),
    "talker": ("lm", ""),
    "granite_gguf": ("lm", "/model-00002-of-00002.gguf"),
    "flux_fp8": ("flux", "/model.safetensors"),
    "flux_gguf": ("flux", "/model.gguf"),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    made = tmp_path_factory.mktemp("originals")

    def original(name):
        if not (made / name).exists():
            (made / name).mkdir()
            getattr(originals, name)(made / name)
        return made / name

    return original


def contents(family, path, pack=None, lora=None, device="cpu", concurrent_reads=None):
    """What a model has of its files."""
    with ExitStack() as cleanup:
        runtime = pack and pack.runtime(cleanup, concurrent_reads=concurrent_reads)
        model = open_model(cleanup, family, path, lora, device, runtime=runtime)
        info = native.get_info(getattr(native, f"{family}_model_info"), getattr(lib, f"{family}_model_get_info"), model)
        found = [bytes(info), load(cleanup, family, model, device)]
        if family == "lm":
            ids, messages = np.zeros(256, np.int32), json.dumps([{"role": "user", "content": "Why, größe?"}])
            lib.lm_tokenize(model, make(native.lm_prompt, messages_json=messages), ids.ctypes.data, ids.size)
            lib.lm_model_end_tokens(model, ids[-8:].ctypes.data, 8)
            found.append(ids.tobytes())
        return found


def contents_of(name, folder, pack=None):
    family, file = MODELS[name]
    return contents(family, f"{folder}{file}", pack, f"{folder}/lora.safetensors" if family == "flux" else None)


def fail_each_in_turn(pack, work):
    """Yields after each failure. Only closing a file that was read, or one that is given up, may fail unnoticed."""
    pack.calls.clear()
    work()
    calls = pack.calls.copy()
    assert not pack.open_files
    for number, (callback, path) in enumerate(calls):
        pack.failing, pack.short = number, number % 2 == 1
        pack.calls.clear()
        if callback == "close":
            work()
        else:
            is_short = pack.short and callback in ("read", "write")
            with refused(Status.BAD_FILE, path, "bytes at offset" if is_short else FAILURE):
                work()
        assert not pack.open_files, (number, callback, path)
        yield callback
    pack.failing = None


@pytest.mark.parametrize("name", MODELS)
def test_a_pack_gives_what_the_disk_does(original, name):
    pack = Pack.of(original(name), f"{FOLDER}/")
    assert contents_of(name, FOLDER, pack) == contents_of(name, original(name))
    assert not pack.open_files and pack.threads == {threading.get_ident()}
    # Nothing is asked for under another spelling, nor as a folder.
    names = {path.removeprefix(f"{FOLDER}/") for _, path in pack.calls}
    assert not [name for name in names if ":" in name or "\\" in name or {"", "."} & set(name.split("/"))]


@pytest.mark.parametrize("name", MODELS)
def test_each_failing_callback_names_its_file_and_leaves_none_open(original, name):
    pack = Pack.of(original(name), f"{FOLDER}/")
    assert set(fail_each_in_turn(pack, lambda: contents_of(name, FOLDER, pack))) == {"open", "read", "close"}


def test_weights_reach_each_device(original, device):
    pack, place = Pack.of(original("classifier"), "res://"), device.engine_device
    assert contents("mbert", "res://", pack, device=place) == contents("mbert", original("classifier"), device=place)


def test_any_form_of_path_arrives_as_it_was_given(original):
    """A model's file is named, so that its config is looked for beside it."""
    folder, rng = original("official"), random.Random(0)
    expected = contents("m3", folder)
    for _ in range(24):
        start = rng.choice(["", "/", "res://", "user://", "C:/", "pak:/", "./", "../", "//host/"])
        start += "".join(rng.choices(["a/", "b.c/", "é 東/", "../", "x.json/"], k=rng.randrange(3)))
        pack = Pack.of(folder, start)
        assert contents("m3", f"{start}model.safetensors", pack) == expected
        assert {path for _, path in pack.calls} == {f"{start}model.safetensors", f"{start}config.json"}


@pytest.mark.parametrize("path", [FOLDER, f"{FOLDER}/", f"{FOLDER}/transformer"])
def test_a_pipelines_folder_needs_no_listing(tmp_path, path):
    file = tiny_model.save(tmp_path / "flux")
    shards = {"weight_map": dict.fromkeys(tiny_model.shapes(), "part.safetensors")}
    index = f"{FOLDER}/transformer/diffusion_pytorch_model.safetensors.index.json"
    pack = Pack({index: json.dumps(shards).encode(), f"{FOLDER}/transformer/part.safetensors": file.read_bytes()})
    assert contents("flux", path, pack) == contents("flux", file)


def test_a_file_may_have_any_name(original):
    pack = Pack({"res://agent.brain": (original("trained") / "model.safetensors").read_bytes()})
    assert contents("m3", "res://agent.brain", pack) == contents("m3", original("trained"))


def test_the_disk_is_never_a_fallback(original):
    for name, (_, file) in MODELS.items():
        with refused(Status.BAD_FILE, f"{original(name)}{file or '/'}", "open_file did not find it"):
            contents_of(name, original(name), Pack())


def test_text_files_are_read_in_their_encodings(original):
    pack = Pack.of(original("talker"), f"{FOLDER}/")
    for encoding, name in [("utf-8-sig", "config.json"), ("utf-16", "tokenizer.json")]:
        pack.files[f"{FOLDER}/{name}"] = pack.files[f"{FOLDER}/{name}"].decode().encode(encoding)
    assert contents_of("talker", FOLDER, pack) == contents_of("talker", original("talker"))


def test_a_model_outlives_its_runtime_and_loads_after_a_failure(original):
    pack = Pack.of(original("classifier"), "")
    with ExitStack() as cleanup:
        with ExitStack() as early:
            model = open_model(cleanup, "mbert", "", runtime=pack.runtime(early))
        pack.failing = len(pack.calls) + 3
        with refused(Status.BAD_FILE, "model.safetensors"):
            load(cleanup, "mbert", model)
        assert load(cleanup, "mbert", model) == contents("mbert", original("classifier"))[1]
    assert not pack.open_files


class PatientPack(Pack):
    """Gives a worker time to arrive, however busy the machine is."""

    def _read(self, user, file, offset, target, size):
        time.sleep(0.2 * (size > 1 << 19 and self.threads == {threading.get_ident()}))
        return super()._read(user, file, offset, target, size)


def test_only_concurrent_reads_come_from_other_threads(tmp_path):
    shape = Shape(320, 2, 640, 64, 64, mlp_size=1024, vocabulary_size=9008, logits_size=9008)
    folder = mamba3.save_official(tmp_path, shape, mamba3.random_weights(shape))
    expected = contents("m3", folder)
    assert len(expected[1]) > 8 << 20
    for is_concurrent in (False, True):
        pack = (PatientPack if is_concurrent else Pack).of(folder, f"{FOLDER}/")
        assert contents("m3", FOLDER, pack, concurrent_reads=is_concurrent) == expected
        has_others = pack.threads != {threading.get_ident()}
        assert has_others == is_concurrent or (len(os.sched_getaffinity(0)) == 1 and not has_others)


def test_a_trainer_saves_and_resumes_as_on_the_disk_and_no_failure_costs_the_old_file(original, tmp_path):
    stored = original("trained") / "model.safetensors"
    pack = Pack({"user://old.safetensors": stored.read_bytes()})
    with ExitStack() as cleanup:
        on_disk, packed = trainer_of(cleanup), trainer_of(cleanup, pack.runtime(cleanup))
        lib.m3_trainer_resume(on_disk, bytes(stored), None)
        lib.m3_trainer_save(on_disk, bytes(tmp_path / "new"), 0, None)

        def resume():
            lib.m3_trainer_resume(packed, b"user://old.safetensors", None)

        def save():
            pack.files["user://new"] = b"the old one"
            lib.m3_trainer_save(packed, b"user://new", 0, None)

        assert set(fail_each_in_turn(pack, resume)) == {"open", "read", "close"}
        resume()
        failed = {(callback, pack.files["user://new"]) for callback in fail_each_in_turn(pack, save)}
        assert failed == {(callback, b"the old one") for callback in ("open", "write", "commit")}
        save()
        assert pack.files["user://new"] == (tmp_path / "new").read_bytes()


def test_saving_needs_its_callback(tmp_path):
    pack = Pack()
    with ExitStack() as cleanup:
        trainer = trainer_of(cleanup, pack.runtime(cleanup, write_file=None))
        lib.m3_trainer_initialize(trainer, None)
        with refused(Status.INVALID_ARGUMENT, tmp_path / "run", "write_file is NULL"):
            lib.m3_trainer_save(trainer, bytes(tmp_path / "run"), 0, None)
    assert not pack.calls and not list(tmp_path.iterdir())


def test_the_c_example_embeds_from_a_tar_file(tiny, tmp_path):
    program, archive = build_c(ROOT / "examples_c/packed.c", tmp_path), shutil.make_archive(tmp_path / "x", "tar", tiny)
    output = run(program, "--cpu", archive)
    with Host(tiny, max_tokens=64) as host:
        [expected] = host.embed(["The Moon causes the tides."], dimension=4)
    assert "Loading: 100%\n" in output and np.array(output.split()[-4:], float) == pytest.approx(expected, abs=1e-5)
