"""The contract for inference: slots, faults, saved states, sampling, graphs and limits."""

import ctypes
import dataclasses
import math
import random
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

from inlay import InlayError, Status, mamba3
from inlay import _native as native
from inlay._device import Device
from inlay._native import lib
from inlay.mamba3 import Batch, Shape
from tests.client import BAD_INDEX, BAD_OFFSET, CPU, NON_FINITE, Buffer
from tests.cuda import driver
from tests.mamba3.labs import GPU, SHAPES, Lab, model_reference, packed_reference
from tests.oracles import mamba3 as reference
from tests.support import refused
from tests.tensors import Engine, behind_a_slow_kernel, error, same_bits

HERE = Path(__file__).parent
both_paths = pytest.mark.parametrize("shape", [SHAPES["language"], SHAPES["official"]], ids=["small", "large"])
every_call = pytest.mark.parametrize("call", ["prefill", "burn_in", "step"])


def inputs_for(lab, shape, call, sequences):
    return lab.inputs(shape, sequences, *[] if call == "step" else [35])


@both_paths
@every_call
def test_slots_destinations_and_fresh_starts(lab, shape, call):
    (model, weights), pool, inputs = lab.model(shape), lab.states(shape, 7), inputs_for(lab, shape, call, 4)
    pool[6] = math.nan
    before = pool.clone()
    # The first two share a prefix, the third starts afresh in a spoilt slot, and the last is padding.
    batch = Batch(None, lab.numbers(2, 2, 6, -1), lab.numbers(0, 5, 6, -1), lab.numbers(1, 1, 0, 1).bool(), lab.status)
    outputs, starts = (
        getattr(model, call)(pool, inputs, batch),
        torch.stack([before[2], before[2], torch.zeros_like(pool[0])]),
    )
    expected, final = model_reference(shape, weights, inputs[:3].view(3, -1), shape.pieces(starts.double()))
    assert error(outputs[:3], expected.view(outputs[:3].shape)) <= lab.tolerance and not outputs[3].any()
    assert error(shape.pieces(pool[[0, 5, 6]]).ssm, final.ssm) <= lab.tolerance
    assert same_bits(pool[1:5], before[1:5]) and lab.faults() == 0


@both_paths
@every_call
@pytest.mark.parametrize(("fault", "value"), [("id", -1), ("id", 304), ("id", 2**31 - 1), ("slot", 3), ("slot", -7)])
def test_a_bad_index_skips_its_sequence_alone(lab, shape, call, fault, value):
    run, pool, inputs, slots = (
        getattr(lab.model(shape)[0], call),
        lab.states(shape, 3),
        inputs_for(lab, shape, call, 3),
        lab.numbers(0, 1, 2),
    )
    clean, before = pool.clone(), pool.clone()
    expected = run(clean, inputs, Batch(slots=slots))
    (inputs[1] if fault == "id" else slots[1]).view(-1)[-1] = value
    outputs = run(pool, inputs, Batch(slots=slots, status=lab.status))
    assert lab.faults() == BAD_INDEX and not outputs[1].any() and same_bits(pool[1], before[1])
    assert same_bits(outputs[::2], expected[::2]) and same_bits(pool[::2], clean[::2])
    with refused(Status.INVALID_ARGUMENT, "a token id or a slot out of range"):
        run(pool, inputs, Batch(slots=slots))


@pytest.mark.parametrize("call", ["prefill", "burn_in"])
@pytest.mark.parametrize(
    "offsets", [(0, 40, 30, 70), (0, 40, 71, 70), (0, 40, -(2**31), 2**31 - 1)], ids=["falls", "too far", "extreme"]
)
def test_bad_offsets_skip_their_sequences(lab, call, offsets):
    shape = SHAPES["agent"]
    (model, weights), (mixer, _), pool, inputs = (
        lab.model(shape),
        lab.mixer(shape),
        lab.states(shape, 3),
        lab.inputs(shape, 70),
    )
    before, batch = pool.clone(), Batch(lab.numbers(*offsets), status=lab.status)
    outputs = getattr(model, call)(pool, inputs, batch)
    assert error(outputs[:40], packed_reference(shape, weights, inputs[:40], [40], before)[0]) <= lab.tolerance
    assert lab.faults() == BAD_OFFSET and not outputs[40:].any() and same_bits(pool[1:], before[1:])
    mixed = getattr(mixer, call)(mixer.new_states(3), lab.normal(70, 128).to(lab.dtype), batch)
    assert lab.faults() == BAD_OFFSET and mixed[:40].any(1).all() and not mixed[40:].any()


def test_no_sequences_and_no_tokens(lab):
    shape = SHAPES["language"]
    model, pool = lab.model(shape)[0], lab.states(shape, 2)
    before = pool.clone()
    assert model.step(pool, lab.inputs(shape, 0)).shape == (0, 112)
    for call in (model.prefill, model.burn_in):
        assert call(pool, lab.inputs(shape, 0, 5)).shape == (0, 5, 112)
        assert not call(pool, lab.inputs(shape, 2, 0), last_only=True).any()
    assert same_bits(pool, before)


def test_reset_and_copy(lab):
    shape = SHAPES["odd"]
    model, pool = lab.open(shape), lab.states(shape, 6)
    before = pool.clone()
    model.copy(pool, lab.numbers(0, 0, 6, 1), lab.numbers(2, 3, 4, -1), lab.status)
    model.reset(pool, lab.numbers(5, -1))
    assert lab.faults() == BAD_INDEX and same_bits(pool[:5], before[[0, 1, 0, 0, 4]]) and not pool[5].any()
    other, args = lab.states(shape, 6), {"count": 6, "states": pool.data_ptr()}
    with Engine("m3_engine", native.m3_engine_config, lab.backend, model=model._model, max_tokens=1) as engine:
        engine.call("m3_state_copy", native.make(native.m3_state_args, destination_states=other.data_ptr(), **args))
        with refused(Status.INVALID_ARGUMENT, "a copy needs args.destination_slots"):
            engine.call("m3_state_copy", native.make(native.m3_state_args, **args))
    assert same_bits(other, pool)


def sampler(lab, vocabulary):
    return lab.open(Shape(8, head_size=8, state_size=8, logits_size=vocabulary))


def kept_probabilities(logits, temperature, top_k, top_p):
    """By transformers' own filters."""
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    for step in (
        TemperatureLogitsWarper(temperature),
        TopKLogitsWarper(top_k or logits.shape[1]),
        TopPLogitsWarper(top_p),
    ):
        logits = step(None, logits.double())
    return logits.softmax(-1)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.0, 0, 1), (0.5, 7, 1), (2.0, 0, 0.6), (1.5, 20, 0.8), (9.0, 1, 1), (1.0, 0, 1e-6)],
)
def test_draws_follow_the_filtered_distribution(lab, temperature, top_k, top_p):
    model, logits, rows = sampler(lab, 50), 2 * lab.normal(1, 50), 2000
    logits[0, 3] = -math.inf
    seeds, chances = torch.arange(rows).to(lab.device), kept_probabilities(logits, temperature, top_k, top_p)[0]
    draws = [
        model.sample(logits.repeat(rows, 1), seeds, temperature=temperature, top_k=top_k, top_p=top_p) for _ in range(2)
    ]
    counts, means = torch.cat(draws).bincount(minlength=50), 2 * rows * chances
    assert not counts[chances == 0].any() and ((counts - means).abs() <= 4.5 * means.sqrt() + 1).all()
    # Two draws in a row are independent.
    assert abs((draws[0] == draws[1]).double().mean() - chances.square().sum()) < 0.04


def test_sampling_without_a_seed_follows_pytorchs_generator(lab):
    model, logits = lab.open(SHAPES["language"]), torch.zeros(64, 112, device=lab.device)

    def draw():
        return model.sample(logits, temperature=1).tolist(), list(model.generate_ids([1, 2], 16, temperature=1))

    torch.manual_seed(0)
    first, second = draw(), draw()
    torch.manual_seed(0)
    assert draw() == first and first[0] != second[0] and first[1] != second[1] and len(set(first[0])) > 30


@pytest.mark.parametrize("vocabulary", [128256, 50277])
def test_sampling_a_real_vocabulary_gives_the_cpus_tokens(lab, tmp_path, vocabulary):
    model, logits = sampler(lab, vocabulary), 3 * lab.normal(6, vocabulary)
    logits[1, [9, 20000]] = 50
    assert model.sample(logits).tolist() == logits.argmax(1).tolist() and model.sample(logits)[1] == 9
    for options in [{"top_k": 40}, {"top_p": 0.9}, {"top_k": 5000, "top_p": 0.95}, {}]:
        drawn = model.sample(logits, torch.arange(6).to(lab.device), temperature=0.8, **options).cpu()
        chances = kept_probabilities(logits, 0.8, options.get("top_k", 0), options.get("top_p", 1))
        assert (chances.cpu()[range(6), drawn] > 0).all()
        with Lab(CPU, tmp_path) as on_cpu:
            assert same_bits(
                drawn, sampler(on_cpu, vocabulary).sample(logits.cpu(), torch.arange(6), temperature=0.8, **options)
            )


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_no_token(lab, temperature):
    model, logits, tokens, seeds = (
        sampler(lab, 50),
        lab.normal(4, 50),
        lab.numbers(7, 7, 7, 7),
        torch.arange(4).to(lab.device),
    )
    logits[0, 17], logits[1, 0], logits[2] = math.nan, math.inf, -math.inf
    pointers = {"logits": logits, "token_ids": tokens, "seeds": seeds, "status": lab.status}
    args = native.make(
        native.m3_sample_args, sequences=4, temperature=temperature, **{k: v.data_ptr() for k, v in pointers.items()}
    )
    model._call(lib.m3_sample, args, max_sequences=4)
    assert tokens[:3].tolist() == [-1] * 3 and 0 <= tokens[3] < 50 and lab.faults() == NON_FINITE


def test_bad_calls_are_refused_and_change_nothing(lab):
    shape = SHAPES["language"]
    model, pool, ids, logits = lab.open(shape), lab.states(shape, 2), lab.inputs(shape, 8), lab.normal(8, 112)
    good = {
        "sequences": 2,
        "tokens": 8,
        "states": pool.data_ptr(),
        "token_ids": ids.data_ptr(),
        "logits": logits.data_ptr(),
    }
    before, sampling = pool.clone(), {"sequences": 1, "logits": logits.data_ptr(), "token_ids": ids.data_ptr()}
    with Engine(
        "m3_engine", native.m3_engine_config, lab.backend, model=model._model, max_tokens=8, max_sequences=2
    ) as engine:
        for name, change, words in [
            ("m3_prefill", {"tokens": 10}, "config.max_tokens"),
            ("m3_prefill", {"sequences": 4}, "config.max_sequences"),
            ("m3_prefill", {"tokens": 7}, "cannot share equally"),
            ("m3_prefill", {"states": None}, "args.states is NULL"),
            ("m3_prefill", {"states": pool.data_ptr() + 4}, "align it to 16"),
            ("m3_prefill", {"token_ids": None}, "args.token_ids is NULL"),
            ("m3_prefill", {"features": logits.data_ptr()}, "the model takes tokens"),
            ("m3_prefill", {"hidden": logits.data_ptr()}, "overlaps"),
            ("m3_prefill", {"logits": model._weights.data_ptr()}, "overlaps the model's weights"),
            ("m3_burn_in", {"slots": ids.data_ptr()}, "slot_count is not set"),
            ("m3_step", {}, "one token of each sequence"),
            ("m3_sample", {"temperature": 1}, "args.seeds is NULL"),
            ("m3_sample", {"temperature": -1}, "args.temperature"),
            ("m3_sample", {"top_p": math.nan}, "args.top_p"),
            ("m3_sample", {"top_k": -1}, "args.top_k"),
        ]:
            kind, base = (native.m3_sample_args, sampling) if name == "m3_sample" else (native.m3_args, good)
            with refused(Status.INVALID_ARGUMENT, words):
                engine.call(name, native.make(kind, **base | change))
        with refused(Status.INVALID_HANDLE, "a live m3_model"):
            lib.m3_step(model._model, native.make(native.m3_args), None)
    assert same_bits(pool, before)


@pytest.mark.parametrize(("name", "sequences"), [("agent", 40), ("official", 8), ("official", 9)])
def test_an_engine_that_only_steps(lab, caplog, name, sequences):
    shape = SHAPES[name]
    (model, weights), inputs, pool = (
        lab.model(shape),
        lab.inputs(shape, sequences),
        torch.zeros(sequences, shape.slot_values).to(lab.device),
    )
    hidden, field = model._new(sequences, shape.hidden_size), "token_ids" if shape.vocabulary_size else "features"
    pointers = {"states": pool.data_ptr(), "hidden": hidden.data_ptr(), field: inputs.data_ptr()}
    args = native.make(native.m3_args, sequences=sequences, tokens=sequences, **pointers)
    caplog.set_level("INFO", "inlay")
    with Engine(
        "m3_engine", native.m3_engine_config, lab.backend, model=model._model, max_sequences=sequences, step_only=1
    ) as engine:
        engine.call("m3_step", args)
        with refused(Status.INVALID_ARGUMENT, "step_only"):
            engine.call("m3_prefill", args)
    expected = model_reference(dataclasses.replace(shape, logits_size=0), weights, inputs[:, None])[0][:, 0]
    assert error(hidden, expected) <= lab.tolerance
    assert "cublasLt" not in caplog.text


def test_only_training_opens_cublaslt(lab, caplog):
    shape = SHAPES["official"]
    caplog.set_level("INFO", "inlay")
    (model, _), (mixer, _) = lab.model(shape), lab.mixer(shape)
    model.prefill(lab.states(shape, 2), lab.inputs(shape, 2, 40))
    mixer.prefill(lab.states(shape, 2), lab.normal(2, 40, shape.hidden_size).to(lab.dtype))
    assert "cublasLt" not in caplog.text
    lab.trainer(shape)
    assert ("cublasLt" in caplog.text) == (lab.device == "cuda")


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_the_workspace_is_linear_in_tokens_and_the_same_for_any_depth(kind):
    def size(layers, tokens):
        shape = reference.official_shape(768, layers).to_native()
        model = lib.m3_model_open(
            native.make(native.m3_model_config, shape=ctypes.addressof(shape), device=native.DEVICES[kind])
        )
        with ExitStack() as cleanup:
            cleanup.callback(lib.m3_model_destroy, model)
            return lib.m3_engine_workspace_size(native.make(native.m3_engine_config, model=model, max_tokens=tokens))

    assert size(1, 8192) == size(48, 8192)
    # With fewer tokens, the peak is in the scan, whose scratch is partly of a fixed size.
    assert size(12, 1 << 21) - size(12, 1 << 14) == 127 * (size(12, 1 << 15) - size(12, 1 << 14))


def test_any_shape_runs_or_is_refused_by_name(lab):
    rng, ran = random.Random(1), 0
    good = {
        "hidden_size": [8, 24],
        "layers": [1, 2],
        "inner_size": [48, 96],
        "head_size": [8, 24],
        "state_size": [8, 18],
        "groups": [1, 2],
    }
    good |= {
        "rope_fraction": [0.5, 1],
        "a_floor": [0, 0.1],
        "mlp_size": [0, 8],
        "input_size": [0, 1],
        "logits_size": [0, 1],
        "norm_epsilon": [1e-6],
    }
    for trial in range(100):
        fields, spoilt = {name: rng.choice(values) for name, values in good.items()}, rng.choice(list(good))
        if trial >= 3:
            wrong = [-8, 2**30] + [0, 7] * (spoilt.endswith("_size") and 0 not in good[spoilt])
            fields[spoilt] = rng.choice(wrong + [math.nan] * isinstance(fields[spoilt], float))
        try:
            model, weights = lab.model(Shape(**fields)) if trial < 3 else (lab.open(Shape(**fields)), None)
        except InlayError as refusal:
            assert spoilt in str(refusal) and trial >= 3
            continue
        inputs, ran = lab.inputs(model.shape, 2, 33), ran + 1
        assert (
            error(model.prefill(model.new_states(2), inputs), model_reference(model.shape, weights, inputs)[0])
            <= lab.tolerance
        )
    assert ran == 3


@pytest.mark.gpu
@both_paths
def test_a_captured_step_feeds_itself_on_a_side_stream(tmp_path, shape):
    model, prompt = mamba3.Model(shape, "cuda"), torch.randint(100, [3, 50]).cuda()
    seeds, status = torch.arange(3).cuda(), torch.zeros(1, dtype=torch.int32).cuda()
    batch, pool = Batch(has_state=torch.zeros(3, dtype=torch.bool).cuda(), status=status), model.new_states(3)
    logits, token, side = model._new(3, shape.logits_size), status.new_zeros(3), torch.cuda.Stream()

    def start():
        model.sample(model.prefill(pool, prompt, batch, last_only=True, out=logits), out=token)

    def advance():
        model.step(pool, token, Batch(status=status), out=logits)
        model.sample(logits, seeds, temperature=2, top_k=50, top_p=0.95, out=token)

    def generate(first, second):
        torch.arange(3, out=seeds)
        first()
        return torch.stack([(second(), token.clone())[1] for _ in range(20)])

    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    for graph, work in zip(graphs, (start, advance), strict=True):
        with torch.cuda.graph(graph, stream=side):
            work()
    prompt.copy_(prompt.flip(1))
    replayed = generate(*(graph.replay for graph in graphs))
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        generate(start, advance)
    with behind_a_slow_kernel(side):
        eager = generate(start, advance)
    assert same_bits(replayed, eager) and len(eager.unique()) > 10 and int(status) == 0


@pytest.mark.gpu
def test_a_context_of_the_hosts_own(tmp_path):
    shape = SHAPES["widest"]
    weights, inputs = reference.random_weights(shape), torch.randn(1, 40, 3)
    path, before = reference.save_labelled(tmp_path / "model", shape, weights), driver.current_context()
    with driver.own_context() as context, ExitStack() as cleanup:
        with driver.entered(context):
            device = Device("cuda", cleanup)
        model = lib.m3_model_open(
            native.make(native.m3_model_config, path=str(path), device=device.kind, context=context)
        )
        cleanup.callback(lib.m3_model_destroy, model)
        memory, config = (
            Buffer(device, lib.m3_model_weights_size(model)),
            native.make(native.m3_engine_config, model=model, max_tokens=40),
        )
        lib.m3_model_load(model, memory.address, memory.size, None)
        workspace = Buffer(device, lib.m3_engine_workspace_size(config))
        engine = lib.m3_engine_create(config, workspace.address, workspace.size)
        cleanup.callback(lib.m3_engine_destroy, engine)
        features, hidden = Buffer(device, (40, 3), "f4", inputs[0].numpy()), Buffer(device, (40, 520), "f4")
        states = Buffer(device, shape.slot_values, "f4", torch.zeros(shape.slot_values).numpy())
        pointers = {"states": states.address, "features": features.address, "hidden": hidden.address}
        lib.m3_prefill(engine, native.make(native.m3_args, sequences=1, tokens=40, **pointers), None)
        outputs = torch.from_numpy(hidden.read())
    assert driver.current_context() == before
    assert error(outputs, model_reference(shape, reference.in_float64(weights, "cpu"), inputs)[0][0]) <= 0.02


@pytest.mark.gpu
@pytest.mark.xdist_group("huge")
def test_rows_and_slots_beyond_2_to_the_31(tmp_path):
    shape, count, length = Shape(64, 1, 4096), 132, 2048
    with Lab(GPU, tmp_path) as lab:
        (mixer, weights), inputs = lab.mixer(shape), torch.randn(count, length, 64, device="cuda").bfloat16()
        pool = mixer.new_states(2**31 // shape.slot_values + count + 1)
        batch = Batch(slots=lab.numbers(*range(len(pool) - count, len(pool))))
        assert count * length * len(weights["in_proj.weight"]) > 2**31 < (len(pool) - count) * shape.slot_values
        outputs = [mixer.prefill(pool, inputs[:, :-1], batch)[-1], mixer.step(pool, inputs[:, -1], batch)[-1:]]
        expected, final = reference.mixer(shape, weights, inputs[-1:].cpu().double(), scan=reference.by_block)
        assert error(torch.cat(outputs), expected[0]) <= 0.02 and error(shape.pieces(pool[-1]).ssm, final.ssm) <= 0.02
