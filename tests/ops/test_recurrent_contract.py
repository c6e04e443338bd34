"""The contract, for the two families that keep states in pools."""

import logging
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from inlay import InlayError, Status, gdn, ssd
from inlay import _native as native
from inlay._native import lib
from inlay._pools import Batch, Pool
from tests.client import BAD_INDEX, BAD_OFFSET, NON_FINITE
from tests.cuda import driver
from tests.ops.recurrent import assert_close, same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer, gdn_reference, ssd_inputs, ssd_layer, ssd_reference
from tests.support import ROOT, assert_no_warning_and_few_spills, every_capability, refused, sanitize
from tests.tensors import behind_a_slow_kernel, precompile, same_bits

CALLS = ["gdn prefill", "gdn decode", "gdn verify", "ssd prefill", "ssd decode"]
ENGINES = {"gdn": ("gdn_verify", native.gdn_verify_config), "ssd": ("ssd", native.ssd_config)}


class Call:
    """One of CALLS on a small layer, for packed sequences of `length` tokens."""

    def __init__(self, name, device, dtype=torch.bfloat16):
        self.family, self.verb = name.split()
        self.length, self.dtype = {"prefill": 40, "decode": 1, "verify": 3}[self.verb], dtype
        self.module = gdn if self.family == "gdn" else ssd
        self.layer = (
            gdn_layer(device, dtype, (2, 4), (32, 64))
            if self.family == "gdn"
            else ssd_layer(device, 4, dtype, state_size=32)
        )

    def inputs(self, count, seed=1):
        if self.family == "gdn":
            return gdn_inputs(self.layer, count * self.length, seed=seed)
        return ssd_inputs(self.layer, self.dtype, count * self.length, seed=seed)

    def __call__(self, pool, inputs, batch, out=None):
        if self.verb != "decode" and batch.offsets is None:
            batch = replace(
                batch, offsets=torch.arange(0, len(inputs[0]) + 1, self.length, device=pool.states.device).int()
            )
        out = (
            torch.full([len(inputs[0]), 256], torch.nan, dtype=self.dtype, device=pool.states.device)
            if out is None
            else out
        )
        getattr(self.layer, self.verb)(pool, *inputs, batch, out, **{"advance": True} if self.verb == "verify" else {})
        return out


@pytest.fixture(params=CALLS)
def call(request, bench):
    return Call(request.param, bench.device, bench.dtype)


@pytest.mark.parametrize("field", ["slots", "destination_slots"])
@pytest.mark.parametrize(("slot", "fault"), [(-1, 0), (-2, BAD_INDEX), (3, BAD_INDEX), (2**31 - 1, BAD_INDEX)])
def test_padding_and_bad_slots_skip_only_their_sequence(bench, call, field, slot, fault):
    start, inputs, slots = bench.pool(call.layer, 3), call.inputs(3), bench.numbers(0, 1, 2)
    good, pool = bench.copy(start), bench.copy(start)
    expected = call(good, inputs, Batch()).unflatten(0, (3, -1))
    batch = Batch(**{"slots": slots, "destination_slots": slots, field: bench.numbers(0, slot, 2)}, status=bench.status)
    out = call(pool, inputs, batch).unflatten(0, (3, -1))
    assert bench.faults() == fault and out[1].isnan().all() and same_bits(out[::2], expected[::2])
    assert same_states(pool[::2], good[::2]) and same_states(pool[1], start[1])


@pytest.mark.parametrize("call", [name for name in CALLS if "decode" not in name], indirect=True)
@pytest.mark.parametrize(
    ("offsets", "good"),
    [
        ([0, 1, -1, 2, 3], [0, 3]),
        ([0, 1, 0, 1, 2], [0, 3]),
        ([0, 1, 5, 2, 3], [0, 3]),
        ([-(2**31), 0, 1, 2**31 - 1, 3], [1]),
    ],
)
def test_bad_offsets_skip_only_their_sequences(bench, call, offsets, good):
    start, inputs = bench.pool(call.layer, 4), call.inputs(4)
    pool, scaled = bench.copy(start), [offset * call.length if abs(offset) < 9 else offset for offset in offsets]
    out = call(pool, inputs, Batch(bench.numbers(*scaled), status=bench.status))
    assert bench.faults() == BAD_OFFSET and out.isfinite().all(1).sum() == len(good) * call.length
    for index in range(4):
        alone, rows = bench.copy(start[index : index + 1]), slice(*scaled[index : index + 2])
        if index in good:
            assert same_bits(call(alone, [part[rows] for part in inputs], Batch()), out[rows])
        assert same_states(pool[index : index + 1], alone)


def test_without_a_status_word_a_fault_raises(bench, call):
    pool, inputs = bench.pool(call.layer, 2), call.inputs(2)
    with refused(Status.INVALID_ARGUMENT, "a slot", "out of range"):
        call(pool, inputs, Batch(slots=bench.numbers(0, 2)))
    if call.verb != "decode":
        with refused(Status.INVALID_ARGUMENT, "offsets"):
            call(pool, inputs, Batch(bench.numbers(0, 2, 1)))


def test_rows_that_no_sequence_writes_are_zeros(bench, call, monkeypatch):
    pool, inputs, empty = bench.pool(call.layer, 3), call.inputs(4), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: empty(*shape, **options).fill_(7))
    offsets = None if call.verb == "decode" else bench.offsets([call.length] * 3)
    slots = bench.numbers(0, -1, 9, *[-1] * (offsets is None))
    out = getattr(call.layer, call.verb)(pool, *inputs, Batch(offsets, slots, status=bench.status))
    out = out.out if call.verb == "verify" else out
    assert bench.faults() == BAD_INDEX and out[: call.length].any() and not out[call.length :].any()


def test_an_overflowed_norm_is_no_row_of_zeros(bench, call):
    pool = bench.pool(call.layer, 2)
    pool.states[1] = 1e25
    out = call(pool, call.inputs(2), Batch(status=bench.status)).unflatten(0, (2, -1))
    assert bench.faults() == NON_FINITE and out[0].isfinite().all() and out[1, 0].isnan().any()


@pytest.mark.parametrize("name", ["gdn decode", "ssd decode"])
def test_the_cpu_keeps_no_subnormal_state(name):
    """Each would make a token several times slower on Intel's CPUs."""
    call = Call(name, "cpu")
    pool, inputs = call.layer.new_pool(1), [torch.zeros_like(part) for part in call.inputs(1)]
    pool.states.fill_(1.2e-38)
    layer = replace(call.layer, conv_bias=None) if call.family == "ssd" else call.layer
    layer.decode(pool, *inputs)
    assert (pool.states == 0).any() and ((pool.states == 0) | (pool.states >= torch.finfo().tiny)).all()


@pytest.mark.parametrize("layout", ["packed", "f32 by channel", "bf16 states"])
@pytest.mark.parametrize("call", ["gdn decode", "ssd decode"], indirect=True)
def test_slots_are_reset_and_copied(bench, call, layout):
    whole = bench.pool(call.layer, 10, torch.bfloat16 if layout == "bf16 states" else torch.float32)
    if layout == "f32 by channel":
        whole = Pool(whole.states, bench.memory.copy(whole.conv_states.float()))
    pool, before = whole[::2], bench.copy(whole)
    call.layer.copy(pool, bench.numbers(0, 0, 4, 7), bench.numbers(1, 3, -1, 2), bench.status)
    assert bench.faults() == BAD_INDEX and same_states(pool, before[[0, 0, 4, 0, 8]])
    call.layer.reset(pool, bench.numbers(3, -1, 0))
    assert not pool[[0, 3]].states.any() and not pool[[0, 3]].conv_states.any()
    assert same_states(pool[[1, 2, 4]], before[[0, 4, 8]]) and same_states(whole[1::2], before[1::2])
    with refused(Status.INVALID_ARGUMENT, "a slot out of range"):
        call.layer.reset(pool, bench.numbers(5))


@pytest.mark.parametrize("conv_type", [torch.float32, torch.float16])
def test_slots_are_copied_under_float32_weights(conv_type):
    layer = ssd_layer("cpu", 4, torch.float32, state_size=32)
    pool = layer.new_pool(2)
    pool = Pool(pool.states, pool.conv_states.to(conv_type))
    layer.prefill(pool, *ssd_inputs(layer, torch.float16, 1, 5))
    layer.copy(pool, *torch.tensor([[0], [1]]).int())
    assert pool.states[1].any() and same_states(pool[0], pool[1])


def test_a_nan_stays_in_its_sequence_and_is_reported(bench, call):
    good, pool, inputs = bench.pool(call.layer, 3), bench.pool(call.layer, 3), call.inputs(3)
    expected = call(good, inputs, Batch(status=bench.status)).unflatten(0, (3, -1))
    assert bench.faults() == 0
    inputs[0][call.length] = inputs[0][2 * call.length - 1] = torch.nan
    out = call(pool, inputs, Batch(status=bench.status)).unflatten(0, (3, -1))
    assert bench.faults() == NON_FINITE and out[1].isnan().all()
    assert same_bits(out[::2], expected[::2]) and same_states(pool[::2], good[::2])


def test_a_refused_call_names_its_argument_and_changes_nothing(bench, call, monkeypatch):
    engines, pool, inputs = call.module._layer._engines, bench.pool(call.layer, 2), call.inputs(2)
    before, seen, out = bench.copy(pool), [], bench.empty(len(inputs[0]), 256)
    offsets = None if call.verb == "decode" else bench.offsets([call.length] * 2)
    batch = Batch(offsets, bench.numbers(1, 0), status=bench.status)
    with monkeypatch.context() as patch:
        patch.setattr(engines, "call", lambda *arguments: seen.extend(arguments))
        call(pool, inputs, batch, out)
    function, args, _, settings, _ = seen
    engine = engines.engine(**settings, max_tokens=100, max_sequences=3)
    first, required = (
        ("qkv", ["z", "a", "b", "a_log", "conv_weight"]) if call.family == "gdn" else ("x", ["b", "c", "dt", "a"])
    )
    cases = [(name, None, f"args.{name} is NULL") for name in [first, *required, "states", "conv_states", "out"]]
    cases += [
        (name, out.data_ptr() + 1, f"args.{name} is at 0x") for name in [first, *required, "states", "out", "slots"]
    ]
    for name in (f"{first}_stride", "out_stride", "state_stride", "conv_slot_stride"):
        cases += [(name, stride, f"args.{name} is {stride}; it must be from") for stride in (0, 8, -2, 2**62)]
    cases += [
        (f"{first}_stride", 1001, "a multiple of 8"),
        ("conv_column_stride", 2, "overlap"),
        ("slot_count", -1, "not set"),
    ]
    cases += [
        ("slot_count", 2**40, "args.slot_count is"),
        (first, out.data_ptr(), "overlaps"),
        ("struct_size", 7, "struct_size"),
    ]
    cases += [(name, value, f"args.{name}") for name in ("tokens", "sequences") for value in (-1, 101, 2**62)]
    for name, value, words in cases:
        changed = type(args).from_buffer_copy(args)
        setattr(changed, name, value)
        # On a GPU, a buffer may first be found to run past its allocation.
        with pytest.raises(InlayError, match=f"{words}|allocation ends") as caught:
            engine.call(function.__name__, changed)
        assert caught.value.status == Status.INVALID_ARGUMENT
    assert same_states(pool, before) and out.isnan().all()
    engine.call(function.__name__, args)
    assert same_bits(out, call(before, inputs, batch))


def test_a_call_without_sequences_is_valid(bench, call):
    assert call(bench.pool(call.layer, 1), call.inputs(0), Batch()).shape == (0, 256)


def test_a_pool_without_slots_is_refused(bench, call):
    with pytest.raises(ValueError, match="no slots"):
        call(bench.pool(call.layer, 1)[:0], call.inputs(1), Batch())


BAD_FIELDS = {
    "gdn": {
        "key_heads": [0, 257],
        "value_heads": [0, 3],
        "key_size": [16, 48, 288],
        "value_size": [0, 256],
        "max_window": [0, 17],
        "beta_scale": [float("nan"), 3.0],
    },
    "ssd": {
        "heads": [0, 3, 4096],
        "head_size": [8, 72, 272],
        "state_size": [0, 24, 512],
        "groups": [0],
        "norm_groups": [0, 3],
    },
}
BAD_EVERYWHERE = {
    "conv_width": [1, 9],
    "precision": [1],
    "state_precision": [4],
    "max_tokens": [0, 2**24 + 1],
    "max_sequences": [-1, 2**14 + 1],
    "norm_epsilon": [0.0],
}


@pytest.mark.parametrize("family", ENGINES)
def test_a_bad_config_gets_a_message_with_the_limit(family):
    good = {"key_heads": 2, "value_heads": 4, "key_size": 256} if family == "gdn" else {"heads": 4, "groups": 2}
    prefix, kind = ENGINES[family]
    for name, values in (BAD_FIELDS[family] | BAD_EVERYWHERE).items():
        for value in values:
            with pytest.raises(InlayError, match=f"config.{name} is .*(must|takes)"):
                getattr(lib, f"{prefix}_workspace_size")(native.make(kind, device=2, **{**good, name: value}))
    with refused(Status.INVALID_ARGUMENT, "workspace has 1 bytes"):
        getattr(lib, f"{prefix}_create")(native.make(kind, device=1, **good), 256, 1)


@pytest.mark.parametrize("seed", range(6))
def test_any_accepted_shape_runs(bench, seed):
    pick = random.Random(seed).randint
    groups, width, length = pick(1, 3), pick(2, 8), pick(2, 70)
    if seed % 2:
        layer = gdn_layer(
            bench.device, bench.dtype, (groups, groups * pick(1, 5)), (32 * pick(1, 8), 32 * pick(1, 4)), width
        )
        inputs, reference = gdn_inputs(layer, 2, length), gdn_reference
    else:
        layer = ssd_layer(
            bench.device,
            groups * pick(1, 5),
            bench.dtype,
            width,
            groups=groups,
            head_size=16 * pick(1, 16),
            state_size=16 * pick(1, 16),
        )
        inputs, reference = ssd_inputs(layer, bench.dtype, 2, length), ssd_reference
    pool = bench.pool(layer, 2)
    expected, first = reference(layer, pool, *inputs), layer.prefill(pool, *(part[:, :-1] for part in inputs))
    assert_close(torch.cat([first, layer.decode(pool, *(part[:, -1] for part in inputs))[:, None]], 1), pool, expected)


@pytest.mark.parametrize("family", ENGINES)
def test_states_of_format_1_still_continue(bench, family):
    """The file holds a layer, 21 tokens, and the pools after 20 of them, in the layouts that the header gives."""
    assert "#define INLAY_STATE_FORMAT_VERSION 1\n" in (ROOT / "include/inlay.h").read_text()
    with safe_open(ROOT / f"tests/states/{family}-1.safetensors", "pt", bench.device) as file:
        saved = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    pool, inputs = Pool(saved.pop("states"), saved.pop("conv_states").mT), [saved.pop(f"input{i}") for i in range(4)]
    layer = gdn.Layer(**saved, key_heads=1) if family == "gdn" else ssd.Layer(**saved, head_size=16, state_size=32)
    pool = bench.copy(pool)
    out, after = (gdn_reference if family == "gdn" else ssd_reference)(layer, layer.new_pool(1), *inputs)
    assert_close(layer.decode(pool, *(part[:, -1] for part in inputs)), pool, (out[:, -1], after))


@every_capability
@pytest.mark.parametrize("family", ENGINES)
def test_every_kernel_compiles(tmp_path, caplog, family, capability):
    caplog.set_level(logging.INFO, "inlay")
    shape = {"key_heads": 16, "value_heads": 48} if family == "gdn" else {"heads": 24}
    precompile(*ENGINES[family], tmp_path, capability, **shape)
    # Mamba-2's two scans come a second time, for less shared memory.
    counts = {"gdn": 15, "ssd": 10} if capability == 90 else {"gdn": 13, "ssd": 9}
    assert len(assert_no_warning_and_few_spills(caplog.messages)) == counts[family]


@pytest.mark.full
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("gdn", {"key_heads": 1, "value_heads": 1, "key_size": key, "value_size": 32768 // key, "max_window": 16})
        for key in (128, 256)
    ]
    + [
        ("ssd", {"heads": 128, "head_size": head, "state_size": state})
        for head in (32, 80, 128)
        for state in (192, 256)
    ],
)
def test_the_largest_shapes_fit_the_portable_cap(tmp_path, family, shape):
    precompile(*ENGINES[family], tmp_path, 86, portable=1, max_shared_bytes=83 << 10, **shape)
    assert len(list(tmp_path.iterdir())) >= 5


@pytest.mark.gpu
@pytest.mark.parametrize("name", CALLS)
def test_a_call_only_enqueues_and_replays_on_changed_inputs(name):
    call, graph = Call(name, "cuda"), torch.cuda.CUDAGraph()
    pool, twin, inputs = call.layer.new_pool(5), call.layer.new_pool(5), call.inputs(3)
    slots, offsets = torch.arange(3).int().cuda(), call.length * torch.arange(4).int().cuda()
    batch = Batch(None if call.verb == "decode" else offsets, slots, status=torch.zeros(1).int().cuda())
    with torch.cuda.graph(graph):
        out = call(pool, inputs, batch)
    for seed in range(2, 5):
        for tensor, new in zip(inputs, call.inputs(3, seed), strict=True):
            tensor.copy_(new)
        slots.add_(2).remainder_(5), offsets[1:3].sub_(7 * (seed == 3 and call.verb == "prefill"))
        graph.replay()
        assert same_bits(out, call(twin, inputs, batch)) and same_states(pool, twin) and out.isfinite().all()

    with torch.cuda.stream(side := torch.cuda.Stream()):
        call(call.layer.new_pool(5), inputs, batch)
    with behind_a_slow_kernel(side):
        late = call(pool, inputs, batch)
    assert same_bits(late, call(twin, inputs, batch))


@pytest.mark.gpu
def test_verify_and_commit_in_one_graph_and_under_a_foreign_context(monkeypatch):
    layer, graph = gdn_layer("cuda", heads=(2, 4)), torch.cuda.CUDAGraph()
    pool, twin, inputs = layer.new_pool(2, replay=True), layer.new_pool(2), gdn_inputs(layer, 2, 4)
    accepted = torch.ones(2).int().cuda()
    with torch.cuda.graph(graph):
        layer.verify(pool, *inputs).commit(accepted, defer=True)
    for count in (3, 1, 4):
        accepted.fill_(count), graph.replay()
        layer.verify(twin, *(part[:, :count] for part in inputs), advance=True)
    flush = lib.gdn_flush

    def foreign(*arguments):
        with driver.own_context() as own, driver.entered(own):
            flush(*arguments)
            assert driver.current_context() == own

    monkeypatch.setattr(lib, "gdn_flush", foreign)
    layer.flush(pool)
    assert same_states(pool, twin)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.xdist_group("large")
def test_offsets_beyond_32_bits():
    """Slots, snapshots and rows lie more than 2³¹ values into their buffers."""
    huge = torch.empty(9 << 30, dtype=torch.uint8, device="cuda")
    for name in CALLS:
        call = Call(name, "cuda")
        near, inputs, batch = call.layer.new_pool(2), call.inputs(2), Batch()
        states = huge.view(torch.float32).as_strided(near.states.shape, [2**31 + 64, *near.states.stride()[1:]]).zero_()
        conv = (
            huge.view(torch.bfloat16)
            .as_strided(near.conv_states.shape, [2**31 + 8, *near.conv_states.stride()[1:]], 1 << 20)
            .zero_()
        )
        stride = (2**31 // (len(inputs[0]) - 1) + 64) // 8 * 8
        first = huge.view(torch.bfloat16).as_strided(inputs[0].shape, [stride, 1], 1 << 21).copy_(inputs[0])
        far = Pool(states, conv)
        assert same_bits(call(far, [first, *inputs[1:]], batch), call(near, inputs, batch)) and same_states(far, near)
        if call.verb == "verify":
            twin, inputs = call.layer.new_pool(2), [part.unflatten(0, (2, 3)) for part in inputs]
            call.layer.verify(twin, *inputs, snapshots=[None, far]).commit(torch.full([2], 2).int().cuda())
            call.layer.verify(near := call.layer.new_pool(2), *(part[:, :2] for part in inputs), advance=True)
            assert same_states(twin, near) and same_states(far, near)


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("family", ENGINES)
def test_compute_sanitizer_is_clean(family, tool):
    # Without PyTorch's cache, each tensor ends where the sanitizer should start to complain.
    sanitize(tool, Path(__file__).with_name("recurrent_sanitizer_run.py"), family, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
