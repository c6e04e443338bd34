"""`python -m inlay doctor` and `precompile`, and the calls under them."""

import ctypes
import json
import sys

import pytest

import inlay
from inlay import Status
from inlay._native import lib
from tests.flux import tiny_pipeline
from tests.support import attempt, refused, run, run_python

pytestmark = pytest.mark.xdist_group("native hosts")

# As a host that is not the Python package, which would add its own interpreter's wheels.
DIAGNOSE = """
import ctypes, json
from inlay._native import MISSING, lib
report = ctypes.create_string_buffer(1 << 14)
bits = lib.inlay_diagnose(None, report, len(report))
print(json.dumps([[name for name, bit in MISSING.items() if bits & bit], report.value.decode()]))
"""


def command(*arguments, **environment):
    return attempt(sys.executable, "-m", "inlay", *arguments, **environment)


def test_the_doctor_fails_exactly_when_something_is_missing():
    done, diagnosis = command("doctor"), inlay.diagnose()
    assert diagnosis.missing == (set() if inlay.gpus() else {"driver", "gpu"})
    assert (done.returncode, done.stderr) == (bool(diagnosis.missing), "")
    assert done.stdout.startswith(f"Inlay {inlay.__version__}: ")
    assert ("install NVIDIA's driver" in done.stdout) == ("Only the CPU" in done.stdout) == bool(diagnosis.missing)


def test_the_doctor_lists_what_it_finds(programs, tmp_path):
    (tmp_path / "kernel.cubin").touch()
    done = command("doctor", **programs.fake_cuda("90 75 86"), INLAY_CACHE_DIR=tmp_path)
    assert (done.returncode, done.stderr, len(list(tmp_path.iterdir()))) == (0, "", 1)
    for line in [
        "Driver: runs CUDA 13.0",
        "GPU 0: Stand-in 0, 8.0 GiB, sm_90, with the Hopper kernels",
        "GPU 1: PROBLEM: Stand-in 1: the GPU has compute capability 7.5",
        "GPU 2: Stand-in 2, 8.0 GiB, sm_86, with the portable kernels",
        "NVRTC for sm_86: libnvrtc.so.1",
        "cuBLASLt, for training Mamba-3: libcublasLt.so.12 from ",
        f"Kernel cache: {tmp_path} holds 1 kernels",
        "All families can run on CUDA.",
    ]:
        assert f"\n{line}" in done.stdout


@pytest.mark.parametrize(
    ("machine", "cache", "missing", "remedy"),
    [
        ({"version": 11080}, None, ["driver", "gpu"], "supports only CUDA 11.8; install NVIDIA's driver"),
        ({"gpus": ""}, None, ["driver", "gpu"], "cannot start"),
        ({"gpus": "75"}, None, ["gpu"], "use one of 8.0 or later"),
        ({"nvrtc": False}, None, ["nvrtc"], "pip install nvidia-cuda-nvrtc-cu12"),
        ({}, "", ["cache"], "INLAY_CACHE_DIR"),
        ({}, "/proc/inlay", ["cache"], "/proc/inlay holds 0 kernels, but cannot be written"),
    ],
)
def test_each_lack_has_its_bit_and_a_remedy(programs, tmp_path, machine, cache, missing, remedy):
    environment = programs.fake_cuda(**machine) | {"INLAY_CACHE_DIR": tmp_path if cache is None else cache}
    found, report = json.loads(run_python(DIAGNOSE, **environment))
    if missing == ["nvrtc"] and not found:
        pytest.skip("NVRTC is installed system-wide")
    assert found == missing and remedy in report


def test_the_report_is_cut_to_its_room():
    report = ctypes.create_string_buffer(b"x" * 9)
    lib.inlay_diagnose(None, report, 7)
    assert report.raw == b"Driver\0xx\0"
    with refused(Status.INVALID_ARGUMENT, "size is 0"):
        lib.inlay_diagnose(None, report, 0)


M3 = "hidden_size=32 head_size=16 state_size=16 max_sequences=1"
# The engines of jobs.cpp.
ENGINES = {
    "ssd": "heads=2",
    "gdn": "key_heads=1 value_heads=2 key_size=64 value_size=64",
    "flux": "heads=1 mlp_size=128 precision=BF16",
    "mbert": "model={tiny}",
    "m3": M3,
    "m3-trainer": M3,
}


@pytest.mark.parametrize(
    ("engine", "gpu"),
    [
        ("ssd", "86"),
        *(pytest.param(engine, None, marks=pytest.mark.gpu) for engine in ENGINES),
    ],
)
def test_an_engine_starts_from_a_filled_cache_and_compiles_nothing(programs, tiny, tmp_path, engine, gpu):
    cache, capability = tmp_path / "kernels für alle", gpu or inlay.gpus()[0].compute_capability
    settings = [setting.format(tiny=tiny) for setting in ENGINES[engine].split()]
    fill = ["precompile", engine, *settings, "max_tokens=40", "--cache", cache, "--for", capability]
    done = command(*fill)
    assert done.stdout.startswith(f"sm_{capability}: compiled {len(list(cache.glob('*.cubin')))} kernels"), done
    assert command(*fill).stdout == f"sm_{capability}: already in the cache\n"
    written = {path: path.stat().st_mtime_ns for path in cache.iterdir()}
    machine = programs.fake_cuda(gpu, nvrtc=False) if gpu else {}
    assert engine in run(*programs.lifecycle, "cuda", tiny, "threads", 1, engine, INLAY_CACHE_DIR=cache, **machine)
    assert {path: path.stat().st_mtime_ns for path in cache.iterdir()} == written


@pytest.mark.parametrize("gpu", [pytest.param("86", marks=pytest.mark.full), pytest.param(None, marks=pytest.mark.gpu)])
def test_a_pipeline_starts_from_a_filled_cache_and_compiles_nothing(programs, tmp_path, gpu):
    cache, folder = tmp_path / "kernels", tiny_pipeline.save(tmp_path / "pipeline")
    settings = [f"model={folder}", "max_pixels=256", "max_text_tokens=40", "max_steps=2", "load_in_turn=1"]
    capability = gpu or inlay.gpus()[0].compute_capability
    done = command("precompile", "flux-pipeline", *settings, "--cache", cache, "--for", capability)
    assert done.stdout.startswith(f"sm_{capability}: compiled {len(list(cache.glob('*.cubin')))} kernels"), done
    written, machine = sorted(cache.iterdir()), programs.fake_cuda(gpu, nvrtc=False) if gpu else {}
    job = "cuda", folder, "threads", 1, "flux-pipeline"
    assert "flux-pipeline" in run(*programs.lifecycle, *job, INLAY_CACHE_DIR=cache, **machine)
    assert sorted(cache.iterdir()) == written


@pytest.mark.full
def test_the_mixer_precompiles_with_the_oldest_nvrtc(tmp_path):
    engine = f"m3-mixer {M3} a_activation=softplus backward=1"
    lines = command("precompile", *engine.split(), "--cache", tmp_path, "--for", "8.9, sm_120").stdout.splitlines()
    assert [line.split(":")[0] for line in lines] == ["sm_89", "sm_120"]
    assert all("using libnvrtc.so.12" in line for line in lines)


@pytest.mark.parametrize(
    "engine",
    [
        "gdn key_heads=1 value_heads=2",
        "ssd heads=2",
        *(
            pytest.param(engine, marks=pytest.mark.full)
            for engine in [
                "flux attention_8bit=1",
                "flux-blocks heads=1 mlp_size=128",
                "ssd heads=128 write_interval=12",
                *(f"mbert model={{model}} precision={kind}" for kind in ("bf16", "tf32", "int8", "fp8")),
            ]
        ),
    ],
)
def test_nvrtc_12_compiles_hoppers_kernels(small, tmp_path, engine):
    """Its assembler can crash on code that 13 takes, and would end the host's process."""
    settings = [setting.format(model=small["head64"]) for setting in engine.split()]
    done = command("precompile", *settings, "--cache", tmp_path, "--for", 90)
    assert done.returncode == 0 and "using libnvrtc.so.12" in done.stdout, done


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("ssd head=2 --for 86", "ssd has no setting head; it has conv_keeps_width"),
        ("ssd heads --for 86", "'heads' is not of the form NAME=VALUE"),
        ("ssd heads=2 max_tokens=8,192 --for 86", "max_tokens is '8,192'; it must be a whole number"),
        ("ssd heads=2 precision=half --for 86", "precision is 'half'; it must be one of f32"),
        ("ssd --for 86", "config.heads is 0"),
        ("ssd heads=2 --for 75", "compute_capability is 75"),
        ("ssd heads=2 --for ampere", "'ampere' is not a list of compute capabilities"),
        ("mbert --for 86", "needs model=FOLDER"),
        ("flux-pipeline --for 86", "needs model=FOLDER"),
        ("flux-pipeline model=/nowhere t5_precision=int4 --for 86", "t5_precision is 'int4'"),
        ("m3 model=/nowhere layers=2 --for 86", "layers is given, but the model has a shape"),
    ],
)
def test_a_wrong_description_is_named(tmp_path, arguments, words):
    done = command("precompile", *arguments.split(), "--cache", tmp_path)
    assert done.returncode != 0 and words in done.stderr and "Traceback" not in done.stderr
    assert not list(tmp_path.iterdir())
