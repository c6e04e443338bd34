"""Verify and commit give the bits of token-by-token decoding."""

import copy
import random

import pytest
import torch

from inlay.gdn import Batch, Pool
from tests.client import NON_FINITE
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer
from tests.tensors import same_bits

SLOTS = 6
SMALL = {"heads": (2, 6), "sizes": (32, 64)}
CASES = {
    "f32": (torch.float32, SMALL),
    "bf16-long-window": (torch.bfloat16, {**SMALL, "max_window": 16, "keys_innermost": True, "width": 3}),
    "f16-clamped": (torch.float16, {**SMALL, "limit_alpha": True, "clamp_norm": True, "padding_slot": 99}),
    "27b": (torch.float32, {"keys_innermost": True}),
}


def decode_one_by_one(bench, layer, truth, inputs, slots, lengths, accepted):
    """Returns the whole windows' outputs, and leaves `truth` after the accepted tokens."""
    ahead, out = copy.deepcopy(truth), torch.zeros_like(inputs[1])
    starts = [sum(lengths[:index]) for index in range(len(lengths))]
    for position in range(max(lengths)):
        active = [index for index, length in enumerate(lengths) if length > position][::-1]
        rows, where = bench.numbers(*(starts[i] + position for i in active)), bench.numbers(*(slots[i] for i in active))
        out[rows] = layer.decode(ahead, *(part[rows] for part in inputs), Batch(slots=where, status=bench.status))
        for slot in (slots[index] for index in active if accepted[index] == position + 1):
            truth.states[slot], truth.conv_states[slot] = ahead.states[slot], ahead.conv_states[slot]
    return out


@pytest.mark.parametrize("steps", [40, pytest.param(1000, marks=pytest.mark.full)])
@pytest.mark.parametrize("case", CASES)
def test_random_steps_by_snapshots_and_by_replay(bench, case, steps):
    if case == "27b" and bench.device == "cpu":
        steps //= 20
    state_type, options = CASES[case]
    layer, chance = gdn_layer(bench.device, bench.dtype, **options), random.Random(case)
    window, replayed = layer.max_window, bench.pool(layer, SLOTS, state_type, replay=True)
    replayed.states.mul_(100 if layer.clamp_norm else 1)
    truth, restored = (bench.copy(Pool(replayed.states, replayed.conv_states)) for _ in range(2))
    side = bench.pool(layer, (SLOTS + 1) * window, state_type)
    # Differences are counted on the device, so that a step never waits for it.
    differences = torch.zeros(steps, dtype=torch.int64, device=bench.device)

    def compare(ours, expected):
        if isinstance(ours, Pool):
            return compare(ours.states, expected.states), compare(ours.conv_states.mT, expected.conv_states.mT)
        return differences[step].add_((ours.view(torch.int16) != expected.view(torch.int16)).sum())

    for step in range(steps):
        slots = chance.sample(range(SLOTS), chance.randint(1, SLOTS))
        lengths = [
            chance.randint(index > 0, window) if index else chance.randint(1, window) for index in range(len(slots))
        ]
        lengths[-1] *= len(slots) == 1 or chance.random() > 0.2
        accepted = [length and chance.randint(1, length) for length in lengths]
        inputs = gdn_inputs(layer, sum(lengths) + 2, seed=step)
        if accepted[0] < lengths[0] and chance.random() < 0.2:
            inputs[0][lengths[0] - 1].fill_(torch.nan), inputs[2][lengths[0] - 1].fill_(torch.nan)
        expected = decode_one_by_one(bench, layer, truth, inputs, slots, lengths, accepted)

        # The last two tokens are a padding row's.
        inputs[0][-2:].fill_(torch.nan)
        batch = Batch(bench.offsets([*lengths, 2]), bench.numbers(*slots, layer.padding_slot), status=bench.status)
        counts, advance = bench.numbers(*accepted, -7), chance.random() < 0.5
        snapshots = [side[position::window] for position in range(window - advance)]
        verified = layer.verify(
            restored, *inputs, batch, torch.zeros_like(expected), snapshots=snapshots, advance=advance
        )
        verified.commit(counts)
        compare(verified.out, expected), compare(restored, truth)

        if chance.random() < 0.1:
            layer.verify(replayed, *gdn_inputs(layer, len(expected)), batch)  # and never committed
        verified = layer.verify(replayed, *inputs, batch, torch.zeros_like(expected))
        verified.commit(counts, defer=chance.random() < 0.8)
        compare(verified.out, expected)
        if chance.random() < 0.2:
            token, where = (
                gdn_inputs(layer, len(slots), seed=step),
                Batch(slots=bench.numbers(*slots), status=bench.status),
            )
            first, *others = (layer.decode(pool, *token, where) for pool in (truth, restored, replayed))
            compare(others[0], first), compare(others[1], first)
        if chance.random() < 0.1 or step == steps - 1:
            layer.flush(replayed)
            compare(replayed, truth)
    assert differences.nonzero().tolist() == [] and truth.states.isfinite().all() and bench.faults() & ~NON_FINITE == 0


def test_a_slot_for_each_token_as_vllm_keeps_them(bench):
    layer = gdn_layer(bench.device, bench.dtype, **SMALL, padding_slot=0)
    pool, inputs = bench.pool(layer, 9), gdn_inputs(layer, 2, 4)
    before, slots = bench.copy(pool), bench.numbers([1, 2, 0, 4], [8, 7, 6, 5])
    # The sources are among the slots that are overwritten.
    batch = Batch(slots=bench.numbers(2, 8), status=bench.status)
    window, ahead = (
        layer.verify(pool, *inputs, batch, snapshots=[pool] * 4, snapshot_slots=slots),
        bench.copy(before[batch.slots]),
    )
    for position in range(4):
        assert same_bits(layer.decode(ahead, *(part[:, position] for part in inputs)), window.out[:, position])
        taken = slots[:, position] != 0
        assert same_states(pool[slots[taken, position]], ahead[taken])
    assert same_states(pool[[0, 3]], before[[0, 3]]) and bench.faults() == 0


def test_prefill_and_other_destinations_honour_pending_records(bench):
    layer = gdn_layer(bench.device, bench.dtype, **SMALL)
    for call, leading in [(layer.prefill, (2, 50)), (layer.decode, (2,))]:
        results = []
        for defer in (False, True):
            pool = bench.pool(layer, 4, replay=True)
            layer.verify(pool, *gdn_inputs(layer, 4, 4)).commit(bench.numbers(4, 2, 3, 1), defer)
            batch = Batch(slots=bench.numbers(0, 1), destination_slots=bench.numbers(2, 1))
            results.append((call(pool, *gdn_inputs(layer, *leading), batch), pool))
            layer.flush(pool)
        assert same_bits(results[0][0], results[1][0]) and same_states(results[0][1], results[1][1])


def test_a_fresh_sequence_ignores_all_that_its_slot_held(bench):
    layer = gdn_layer(bench.device, bench.dtype, **SMALL)
    for call, leading in [(layer.prefill, (1, 2)), (layer.decode, (1,))]:
        clean, dirty, inputs = (
            layer.new_pool(1, replay=True),
            layer.new_pool(1, replay=True),
            gdn_inputs(layer, *leading),
        )
        dirty.states.fill_(torch.nan), dirty.conv_states.fill_(torch.nan), dirty.records.fill_(0xFF)
        fresh = Batch(has_state=bench.numbers(0).bool())
        assert same_bits(call(dirty, *inputs, fresh), call(clean, *inputs))
        layer.flush(dirty)
        assert same_states(dirty, clean)


def test_the_27b_records_are_small():
    pool = gdn_layer("cpu").new_pool(1, replay=True)
    assert pool.records.nbytes <= 0.025 * 4 * pool.states.nbytes
