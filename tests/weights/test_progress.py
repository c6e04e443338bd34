"""Following a long call and stopping it: loading for every family, and ModernBERT's texts within a batch."""

import ctypes
import signal
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

import inlay
from inlay import Status, mamba3
from inlay import _native as native
from inlay._device import Device
from inlay._native import lib
from tests.client import Host, text_args
from tests.flux import tiny_model
from tests.lm import talkers
from tests.mbert import checkpoints
from tests.models import load, open_model
from tests.oracles import mamba3 as mamba3_reference
from tests.packs import Pack
from tests.support import refused

FAMILIES = ["mbert", "m3", "lm", "flux"]
PROMISED_SECONDS = 0.1


@pytest.fixture(scope="module")
def paths(tiny, tmp_path_factory):
    folder, shape = tmp_path_factory.mktemp("models"), mamba3_reference.official_shape(64, 2, 48)
    return {
        "mbert": tiny,
        "m3": mamba3_reference.save_official(folder / "m3", shape, mamba3_reference.random_weights(shape)),
        "lm": talkers.save(folder / "lm"),
        "flux": tiny_model.save(folder / "flux.safetensors"),
    }


class SlowPack(Pack):
    """Its first reads after `delays` is set each take longer than the time between two reports."""

    delays = 0

    def _read(self, *arguments):
        time.sleep(0.025 * (self.delays > 0))
        self.delays -= 1
        return super()._read(*arguments)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_load_reports_rising_progress_on_the_callers_thread(paths, family):
    pack, seen = SlowPack.of(paths[family].parent if family == "flux" else paths[family], ""), []
    report = native.inlay_progress_callback(lambda _, *counts: seen.append((*counts, threading.get_ident())) or 0)
    with ExitStack() as cleanup:
        path = paths[family].name if family == "flux" else "."
        pack.files |= {f"./{name}": content for name, content in pack.files.items()}
        model = open_model(cleanup, family, path, runtime=pack.runtime(cleanup), progress=report)
        pack.delays = 6
        load(cleanup, family, model)
    done, totals, threads = zip(*seen, strict=True)
    assert set(threads) == {threading.get_ident()} and set(totals) == {done[-1]}
    assert done[0] == 0 and list(done) == sorted(done) and 0 < done[-2] < done[-1]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("way", ["callback", "flag"])
def test_a_cancelled_load_can_be_repeated(paths, device, family, way):
    flag, place, stops = ctypes.c_int32(), device.engine_device, [1]

    @native.inlay_progress_callback
    def report(*_):
        stop = stops.pop() if stops else 0
        flag.value = stop * (way == "flag")
        return stop * (way == "callback")

    with ExitStack() as cleanup:
        expected = load(cleanup, family, open_model(cleanup, family, paths[family], device=place), place)
        model = open_model(cleanup, family, paths[family], None, place, progress=report, cancel=ctypes.addressof(flag))
        with refused(Status.CANCELLED, way):
            load(cleanup, family, model, place)
        flag.value = 0
        assert load(cleanup, family, model, place) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_opening_sees_the_flag(paths, family):
    flag = ctypes.c_int32(1)
    with ExitStack() as cleanup, refused(Status.CANCELLED, "cancel flag"):
        open_model(cleanup, family, paths[family], cancel=ctypes.addressof(flag))


def work_after_cancel(call, flag, delay):
    """In seconds of this process's CPU time, which other processes do not stretch."""
    set_at, flag.value = [], 0

    def cancel():
        set_at.append(time.process_time())
        flag.value = 1

    timer = threading.Timer(delay, cancel)
    timer.start()
    with refused(Status.CANCELLED):
        call()
    end = time.process_time()
    timer.join()
    return end - set_at[0]


@pytest.mark.parametrize("max_threads", [1, 2])
def test_a_large_load_stops_in_time(max_threads):
    flag, shape = ctypes.c_int32(), mamba3.Shape(2048, 8, vocabulary_size=50_000).to_native()
    config = native.make(native.m3_model_config, device=native.DEVICES["cpu"], max_threads=max_threads)
    config.shape, config.cancel = ctypes.addressof(shape), ctypes.addressof(flag)
    with ExitStack() as cleanup:
        model = lib.m3_model_open(config)
        cleanup.callback(lib.m3_model_destroy, model)
        size = lib.m3_model_weights_size(model)
        weights = Device("cpu", cleanup).allocate(size)
        work = work_after_cancel(lambda: lib.m3_model_load(model, weights, size, None), flag, 0.05)
    assert work < max_threads * PROMISED_SECONDS


@pytest.fixture(scope="module")
def long_winded(tmp_path_factory):
    """A layer of the base shape, which takes seconds for a text of 8,192 tokens."""
    shape = {"hidden_size": 768, "num_attention_heads": 12, "intermediate_size": 1152, "num_hidden_layers": 1}
    return checkpoints.save_small(tmp_path_factory.mktemp("long"), max_position_embeddings=8192, **shape)


@pytest.mark.parametrize(
    ("max_threads", "length", "delays"),
    [
        (2, 8192, [0.2]),
        *(
            pytest.param(threads, length, [0.01, 0.05, 0.1, 0.3, 0.7, 1.2], marks=pytest.mark.full)
            for threads, length in [(1, 8192), (1, 2000)]
        ),
    ],
)
def test_a_text_call_stops_within_a_layer(long_winded, max_threads, length, delays):
    flag = ctypes.c_int32()
    with Host(long_winded, max_threads=max_threads) as host:
        expected, vectors = host.embed(["a tide"]), np.empty((64, host.info.dimension), np.float32)
        texts = [" ".join(checkpoints.PASSAGES * 40)] * (65536 // length)
        args = text_args(texts, max_length=length, cancel=ctypes.addressof(flag))

        def call():
            lib.mbert_embed(host.engine, args, vectors.ctypes.data, vectors.size, None)

        works = [work_after_cancel(call, flag, delay) for delay in delays]
        assert max(works) < max_threads * PROMISED_SECONDS, works
        assert (host.embed(["a tide"]) == expected).all()


def work_after_ctrl_c(call):
    # A background job starts with the signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    sent_at = []

    def interrupt():
        sent_at.append(time.process_time())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    threading.Timer(0.2, interrupt).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    return time.process_time() - sent_at[0]


def test_ctrl_c_stops_one_long_text_and_a_load(long_winded):
    with inlay.Encoder(long_winded, max_threads=1) as encoder:
        assert work_after_ctrl_c(lambda: encoder.encode(" ".join(checkpoints.PASSAGES * 40))) < 3 * PROMISED_SECONDS
        assert np.isfinite(encoder.encode("still usable")).all()
    # Each of up to 16 threads ends its piece.
    assert work_after_ctrl_c(lambda: mamba3.Model(mamba3.Shape(2048, 16), "cpu")) < 1
