"""The Blender add-on: its parts that need no bpy, then its zip in real Blenders."""

import os
import shlex
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import inlay
from inlay_search.items import Asset, SceneObject, describe_asset, describe_object, words
from inlay_search.libraries import Libraries
from inlay_search.ranking import ROWS, Ranker, Settings
from inlay_search.worker import Worker
from tests.integrations.thesaurus import save_thesaurus
from tests.mbert.checkpoints import GRANITE, published_or_skip
from tests.support import ROOT, require, run

HERE = Path(__file__).parent


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("officeChair_LOD2.001", "office chair lod 2"),
        ("HDRISky.001.002", "hdri sky"),
        ("großeÄpfel", "große äpfel"),
        ("Furniture/Seating", "furniture seating"),
        ("3D v1.5", "3d v 1 5"),
        ("椅子", "椅子"),
        (".001", ""),
    ],
)
def test_names_become_words(name, expected):
    assert words(name) == expected


def test_descriptions():
    chair = SceneObject("OakChair.003", "", "MESH", ("Wood", "", "Wood.001"), ("LivingRoom",))
    assert describe_object(chair) == "oak chair (mesh, wood, living room)"
    asset = Asset("", "node_groups", "Ivy\udcff", "Climbs walls. ", ("plant",), "id", "Old-Name")
    assert describe_asset(asset, {"id": "A/B"}) == "ivy? (node group, plant, a b) Climbs walls."
    assert "old name" in describe_asset(asset, {})


def test_the_ranking_is_that_of_the_vectors(tiny):
    objects = [SceneObject(f"Thing{n // 2}.00{n % 2}", "", "MESH", (), ()) for n in range(200)]
    texts = list(dict.fromkeys(map(describe_object, objects)))
    with inlay.Encoder(tiny) as encoder:
        scores = encoder.encode_document(texts, normalize=True) @ encoder.encode_query("a thing", normalize=True)
    ranker = Ranker(lambda settings: inlay.Encoder(settings.folder))
    for expected_news in (range(3, 10), [1]):  # the second time, every vector is known
        news = list(filter(None, ranker.rank(Settings(tiny, "cpu", 1), "a thing", objects, [], {})))
        hits = news[-1].objects
        assert len(news) in expected_news and not news[-1].status
        assert [hit.score for hit in hits] == pytest.approx(sorted(scores, reverse=True)[:ROWS], abs=1e-5)
        assert [hit.score for hit in hits] == pytest.approx([scores[texts.index(hit.text)] for hit in hits], abs=1e-5)
        assert all(len(hit.items) == 2 for hit in hits)
    ranker.close()


def test_a_newer_job_supersedes_an_older_one():
    started, closed = threading.Event(), threading.Event()

    def endless():
        try:
            while True:
                started.set()
                yield
        finally:
            closed.set()

    def failing():
        yield "first"
        raise ValueError("then this")

    worker = Worker("test")
    worker.start(endless())
    assert started.wait(10)
    job = worker.start(failing())
    while not job.done:
        time.sleep(0.001)
    worker.close()
    assert (closed.is_set(), job.latest, job.error) == (True, "first", "then this")


def test_a_file_that_crashes_the_reader_costs_only_itself(tmp_path):
    reader, log = tmp_path / "blender", tmp_path / "log"
    reader.write_text(f"""#!{sys.executable} -S
import json, sys
with open(sys.argv[-1], "w") as answers, open({str(log)!r}, "a") as log:
    for path in json.load(open(sys.argv[-2]))["paths"]:
        log.write(path[-7])
        if path.endswith("b.blend"):
            answers.write('[{{"cut sho')
            sys.exit(3)
        fields = dict(kind="objects", name=path[-7], description="", tags=[], catalog_id="", catalog_name="")
        print(json.dumps([fields]), file=answers)
""")
    reader.chmod(0o755)
    for name in "abc":
        (tmp_path / f"{name}.blend").touch()
    libraries = Libraries(str(reader))
    for _ in range(2):
        *_, listing = libraries.scan([tmp_path, tmp_path, tmp_path / "missing"], None)
        assert [asset.name for asset in listing.assets] == ["a", "c"]
        assert listing.problems == ["Skipped b.blend: Blender ended with code 3 while reading it"]
    assert log.read_text() == "abc"
    with pytest.raises(RuntimeError, match="before it read any assets"):
        list(Libraries("false").scan([tmp_path], None))


def need(program):
    require(program)
    return shutil.which(program)


@pytest.fixture(scope="module", params=["thesaurus", "granite"])
def archive(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("addon") / "inlay_search.zip"
    model = published_or_skip(GRANITE) if request.param == "granite" else save_thesaurus(path.parent)
    run(sys.executable, ROOT / "integrations/blender/package.py", path, "--model", model)
    yield path
    path.unlink()


@pytest.fixture
def play(archive, tmp_path):
    def play(scenario, *command, **variables):
        home = tmp_path / "Zoë 用户"
        (home / "tmp").mkdir(parents=True)
        # Debian's Blender takes its Python from the PATH. Nothing of the checkout may be found.
        environment = {"PATH": os.defpath, "LANG": "C.UTF-8", "HOME": home, "TMPDIR": home / "tmp", **variables}
        script = ["--python-exit-code", "1", "--python", HERE / "blender_scenarios.py"]
        arguments = [*command, "--factory-startup", *script, "--", scenario, archive]
        done = subprocess.run(arguments, capture_output=True, text=True, env=environment, timeout=300, cwd=home)
        shutil.rmtree(home)
        print(output := done.stdout + done.stderr)
        assert done.returncode == 0 and "done" in done.stdout.splitlines() and "Traceback" not in output

    return play


@pytest.mark.full
@pytest.mark.xdist_group("blender")
@pytest.mark.parametrize("host", ["blender", "bpy"])
@pytest.mark.parametrize(
    "scenario",
    [
        "enable_use_disable_enable",
        "assets",
        "edits",
        "thousands",
        "disable_while_busy",
        "bad_folder",
        "cuda_without_driver",
    ],
)
def test_headless(play, tmp_path, host, scenario):
    if scenario == "cuda_without_driver" and inlay.gpus():
        pytest.skip("needs a machine without a GPU")
    if host == "blender":
        play(scenario, need("blender"), "--background")
        return
    python = os.environ.get("INLAY_TEST_BPY") or pytest.skip("INLAY_TEST_BPY names no Python with the bpy package")
    stand_in = tmp_path / "blender"
    stand_in.write_text(f'#!/bin/sh\nexec {shlex.join([python, str(HERE / "bpy_as_blender.py")])} "$@"\n')
    stand_in.chmod(0o755)
    play(scenario, stand_in, BLENDER_STAND_IN=stand_in)


@pytest.mark.full
@pytest.mark.xdist_group("blender")
def test_in_a_window(play, tmp_path):
    blender = need("blender")
    display = ["--auto-servernum", "--auth-file", tmp_path / "Xauthority", "--server-args=-screen 0 1280x900x24"]
    play("window", need("xvfb-run"), *display, blender, "-noaudio")
