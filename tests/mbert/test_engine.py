"""The contract of mbert_create and mbert_forward, on every device."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from inlay import InlayError, Status
from inlay import _native as native
from inlay._native import lib, make
from tests.client import BAD_INDEX, BAD_OFFSET, CUDA, Buffer, Call, Host, open_model, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import VOCABULARY
from tests.support import refused, run_python

# One batch for each plan, by its number of tokens.
BATCHES = [[9, 20, 11], [70, 5, 130], [300, 200, 190], [1000, 30, 1024, 500]]


@pytest.fixture(scope="module")
def host(any_precision, tiny):
    with Host(tiny, any_precision, max_tokens=4096, max_sequences=700) as host:
        yield host


@pytest.mark.parametrize("lengths", BATCHES, ids=str)
def test_the_same_input_gives_the_same_bits_whatever_the_workspace_held(host, lengths):
    sequences = random_ids(lengths, VOCABULARY)
    first = host.forward(sequences)
    assert np.isfinite(first.tokens).all()
    for byte in (0x00, 0x7B, 0xFF):
        host.workspace.fill(byte)
        assert host.forward(sequences).same_bits(first)


@pytest.mark.parametrize("lengths", BATCHES, ids=str)
@pytest.mark.parametrize("bad_id", [VOCABULARY, -1, 2**31 - 1])
def test_a_bad_id_skips_only_its_sequence(host, lengths, bad_id):
    sequences = random_ids(lengths, VOCABULARY)
    clean = host.forward(sequences)
    sequences[1][-1] = bad_id
    results = host.forward(sequences)
    assert results.status == BAD_INDEX
    assert np.isnan(results.sequence(1)).all() and np.isnan(results.pooled[1]).all()
    for index in (0, 2):
        assert relative_error(results.sequence(index), clean.sequence(index)) < 1e-5
    assert host.forward(sequences, status=0).same_bits(results)


@pytest.mark.parametrize("scale", [1, 50])
@pytest.mark.parametrize(
    ("offsets", "good"),
    [
        ([0, 10, -5, 30, 40], [0, 3]),
        ([0, 10, 2**40 + 20, 30, 40], [0, 3]),
        ([0, 10, 20, 30, 41], [0, 1, 2]),
        ([0, 20, 10, 30, 40], [0, 3]),
        ([2**63 - 1, -(2**63), 20, 30, 40], [2, 3]),
    ],
    ids=["negative", "huge", "past-the-end", "overlapping", "extreme"],
)
def test_bad_offsets_skip_only_their_sequences(host, offsets, good, scale):
    [ids] = random_ids([40 * scale], VOCABULARY)
    offsets = [offset * scale if abs(offset) < 100 else offset for offset in offsets]
    host.workspace.fill()
    results = host.forward([ids], offsets)
    assert results.status == BAD_OFFSET
    assert [index for index in range(4) if not np.isnan(results.pooled[index]).all()] == good
    assert np.isfinite(results.tokens[:, 0]).sum() == sum(offsets[index + 1] - offsets[index] for index in good)
    for index in good:
        alone = host.forward([ids[offsets[index] : offsets[index + 1]]])
        assert relative_error(results.sequence(index), alone.tokens) <= host.backend.tolerance


def test_a_sequence_beyond_the_checkpoints_positions_is_skipped(host):
    results = host.forward(random_ids([1025, 5], VOCABULARY))
    assert results.status == BAD_OFFSET and np.isnan(results.pooled[0]).all() and np.isfinite(results.pooled[1]).all()


def test_empty_sequences_and_unused_tokens(host):
    [ids] = random_ids([40], VOCABULARY)
    host.workspace.fill()
    results = host.forward([ids], [0] * 300 + [25] * 301, normalize=1)
    assert results.status == 0 and np.isnan(results.tokens[25:]).all()
    assert np.flatnonzero(results.pooled.any(1)).tolist() == [299]
    assert relative_error(results.tokens[:25], host.forward([ids[:25]]).tokens) <= host.backend.tolerance
    assert not host.forward([], [0, 0]).pooled.any()
    assert lib.mbert_forward(host.engine, make(native.mbert_forward_args), None) == 0


def test_the_status_word_only_gains_bits(host):
    call = Call(host, [[VOCABULARY]])
    call.buffers["status"].write([64])
    call.enqueue()
    assert call.results().status == 64 | BAD_INDEX


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a: {"tokens": 4097}, ["args.tokens", "max_tokens", "is 4097", "4096"]),
        (lambda a: {"tokens": -1}, ["args.tokens", "is -1"]),
        (lambda a: {"sequences": 701}, ["args.sequences", "max_sequences", "is 701"]),
        (lambda a: {"token_ids": None}, ["args.token_ids is NULL"]),
        (lambda a: {"offsets": None}, ["args.offsets is NULL"]),
        (lambda a: {"offsets": a.offsets + 4}, ["args.offsets", "align it to 8"]),
        (lambda a: {"pooled": a.pooled + 4}, ["args.pooled", "align it to 16"]),
        (lambda a: {"pooled": None, "token_embeddings": None}, ["both NULL"]),
        (lambda a: {"pooled": a.token_embeddings}, ["pooled", "overlaps args.token_embeddings"]),
        (lambda a: {"dimension": 129}, ["args.dimension is 129", "to 128"]),
        (lambda a: {"prompt_tokens": -1}, ["args.prompt_tokens is -1"]),
        (lambda a: {"pooling": -1}, ["args.pooling is -1"]),
    ],
)
def test_a_refused_forward_changes_nothing(host, change, words):
    call = Call(host, random_ids([10, 20], VOCABULARY))
    bad = native.mbert_forward_args.from_buffer_copy(call.args)
    for name, value in change(call.args).items():
        setattr(bad, name, value)
    with refused(Status.INVALID_ARGUMENT, *words):
        lib.mbert_forward(host.engine, bad, None)
    assert np.isnan(call.results().tokens).all()
    call.enqueue()
    assert np.isfinite(call.results().tokens).all()


def test_bad_workspaces_and_weight_buffers(device, tiny):
    with Host(tiny, device, max_tokens=16, max_sequences=1) as host:
        address, size = host.workspace.address, host.workspace.size
        with refused(Status.INVALID_ARGUMENT, f"workspace has {size - 1} bytes, but {size} are needed"):
            lib.mbert_create(host.config, address, size - 1)
        with refused(Status.INVALID_ARGUMENT, "workspace", "align it to 256"):
            lib.mbert_create(host.config, address + 16, size)
        with refused(Status.INVALID_ARGUMENT, "workspace is NULL"):
            lib.mbert_create(host.config, None, size)
        with refused(Status.INVALID_ARGUMENT, "overlaps the model's weights"):
            lib.mbert_create(host.config, host.weights.address, size)
        with refused(Status.INVALID_ARGUMENT, "overlaps the workspace"):
            host.forward([[1]], pooled=address)
        with refused(Status.INVALID_ARGUMENT, "already loaded"):
            lib.mbert_model_load(host.model, host.weights.address, host.weights.size, None)
        unloaded = open_model(tiny, device)
        with refused(Status.INVALID_ARGUMENT, "weights has 5 bytes", "mbert_model_weights_size"):
            lib.mbert_model_load(unloaded, host.weights.address, 5, None)
        with refused(Status.INVALID_ARGUMENT, "mbert_model_load"):
            lib.mbert_create(make(native.mbert_config, model=unloaded, max_tokens=16, max_sequences=1), address, size)
        lib.mbert_model_destroy(unloaded)


def test_an_engine_outlives_its_model_handle_but_not_its_own(device, tiny):
    with Host(tiny, device, max_tokens=16) as host:
        before = host.embed(["text"])
        lib.mbert_model_destroy(host.model)
        host.model = None
        assert (host.embed(["text"]) == before).all()
        with refused(Status.INVALID_HANDLE, "config.model", "destroyed"):
            lib.mbert_workspace_size(host.config)
    with refused(Status.INVALID_HANDLE, "engine", "destroyed"):
        lib.mbert_forward(host.engine, make(native.mbert_forward_args), None)


def test_an_engine_in_use_refuses_other_threads(device, tiny):
    def intrude():
        for call in (lambda: host.embed(["b"]), lambda: lib.mbert_destroy(host.engine)):
            with refused(Status.BUSY, "engine is in use"):
                call()

    with Host(tiny, device, max_tokens=16) as host, ThreadPoolExecutor(1) as other:
        outcomes = []
        during = native.inlay_progress_callback(lambda *_: outcomes.append(other.submit(intrude).exception()) or 0)
        assert (host.embed(["a"], progress=during) == host.embed(["a"])).all()
    assert outcomes == [None]


def test_engines_on_four_threads_share_one_model(device, tiny):
    sequences = random_ids([100, 300], VOCABULARY)

    def work(_):
        workspace, stream = Buffer(host.device, host.workspace.size), host.device.create_stream()
        engine, call = lib.mbert_create(host.config, workspace.address, workspace.size), Call(host, sequences)
        for _ in range(5):
            lib.mbert_forward(engine, call.args, stream)
        results = call.results(stream)
        lib.mbert_destroy(engine)
        return results

    with Host(tiny, device, max_tokens=512) as host, ThreadPoolExecutor(4) as pool:
        expected = host.forward(sequences)
        assert all(results.same_bits(expected) for results in pool.map(work, range(4)))


def test_a_forked_child_gets_an_error_instead_of_hanging(tiny):
    code = """
import os, sys, warnings
from tests.client import Host, native
warnings.simplefilter("ignore")
with Host(sys.argv[1], max_tokens=16) as host:
    if os.fork():
        os.wait()
    else:
        try:
            host.embed(["a"])
        except native.InlayError as error:
            print(error)
"""
    assert "before this process was forked" in run_python(code, tiny)


def test_the_base_workspace_is_at_most_16_kib_a_token(tmp_path):
    model = open_model(checkpoints.save_header(tmp_path), CUDA, load_tokenizer=0)
    for tokens in (1, 512, 32768, 1 << 24):
        for sequences in (1, 1024, max(tokens // 2, 1)):
            config = make(native.mbert_config, model=model, max_tokens=tokens, max_sequences=sequences)
            assert 0 < lib.mbert_workspace_size(config) <= (16 << 10) * tokens + (64 << 20)
    lib.mbert_model_destroy(model)


@pytest.mark.parametrize("seed", range(6))
def test_any_accepted_config_runs_and_any_other_gets_a_message(device, tmp_path, seed):
    generator = random.Random(seed)
    head, heads = generator.choice([(32, 2), (32, 6), (64, 1), (64, 5)])
    folder = checkpoints.save_small(
        tmp_path,
        hidden_size=head * heads,
        num_attention_heads=heads,
        intermediate_size=generator.randint(1, 300),
        num_hidden_layers=generator.randint(1, 3),
        local_attention=generator.randint(2, 400),
    )
    oracle = checkpoints.Oracle(folder)
    good = {"max_tokens": [1, 47, 250, 1900], "max_sequences": [1, 3, 50], "max_threads": [1, 3], "portable": [0, 1]}
    bad = {"max_tokens": [0, -1, 2**24 + 1], "max_sequences": [0, 2**63 - 1], "max_threads": [0], "portable": [2, -1]}
    for _ in range(6):
        config = {name: generator.choice(values) for name, values in good.items()}
        if generator.random() < 0.5:
            name = generator.choice(list(bad))
            config[name] = generator.choice(bad[name])
            with pytest.raises(InlayError, match=f"config.{name} is {config[name]}; it must be"):
                Host(folder, device, **config)
            continue
        cuts = sorted(generator.randint(0, config["max_tokens"]) for _ in range(config["max_sequences"] - 1))
        lengths = [min(length, 1024) for length in np.diff([0, *cuts, config["max_tokens"]])]
        sequences = random_ids(lengths, VOCABULARY, seed)
        with Host(folder, device, **config) as host:
            results = host.forward(sequences)
        expected = np.concatenate([oracle(ids) for ids in sequences if len(ids)])
        assert results.status == 0 and relative_error(results.tokens, expected) <= device.tolerance
