"""Python checks each kind of decode once. What it then skips must never matter."""

import dataclasses
import random

import pytest
import torch

from inlay import Status, _recurrent
from inlay._pools import Arguments, Batch
from tests.ops.recurrent import same_states
from tests.oracles.recurrent import gdn_inputs, gdn_layer, ssd_inputs, ssd_layer
from tests.support import refused
from tests.tensors import same_bits


@pytest.fixture(params=["gdn", "ssd"])
def family(request, bench):
    """A layer, a function of a count and a seed that gives its inputs, and other values of its options."""
    if request.param == "gdn":
        layer = gdn_layer(bench.device, bench.dtype, (1, 2), (32, 32))
        return layer, lambda count, seed: gdn_inputs(layer, count, seed=seed), {"beta_scale": 2, "sigmoid_gate": True}
    layer = ssd_layer(bench.device, 2, bench.dtype, head_size=16, state_size=16)
    others = {"dt_limit": [0.02, 0.03], "dt_softplus": False, "d": None, "conv_bias": None}
    return layer, lambda count, seed: ssd_inputs(layer, bench.dtype, count, seed=seed), others


def test_random_calls_give_what_checking_each_gives(bench, family, monkeypatch):
    (layer, inputs, others), chance = family, random.Random(0)
    pools = [bench.pool(layer, 3) for _ in range(2)]
    layouts = [
        lambda part: part,
        lambda part: part,
        torch.Tensor.contiguous,
        lambda part: torch.cat([part[:, :1], part], 1)[:, 1:],
    ]
    changes = [{}, {}, {"dt_bias": layer.dt_bias.bfloat16()}, *({name: value} for name, value in others.items())]
    for step in range(120):
        layer.dt_bias.add_(0.01)
        changed, layout = dataclasses.replace(layer, **chance.choice(changes)), chance.choice(layouts)
        tokens = [layout(part) for part in inputs(2, step)]
        batch = chance.choice([None, Batch(slots=bench.numbers(*chance.sample([-1, 0, 1, 2], 2)))])
        out = changed.decode(pools[0], *tokens, batch)
        with monkeypatch.context() as patch:
            patch.setattr(_recurrent, "_checked_calls", {})
            assert same_bits(out, changed.decode(pools[1], *tokens, batch))
    assert same_states(*pools)


def test_a_repeated_call_is_not_checked_again_and_still_raises_its_faults(bench, family, monkeypatch):
    layer, inputs, _ = family
    layer.decode(layer.new_pool(3), *inputs(2, 0), Batch(slots=bench.numbers(0, 1)))
    monkeypatch.delattr(Arguments, "rows")
    with refused(Status.INVALID_ARGUMENT, "a slot out of range"):
        layer.decode(layer.new_pool(3), *inputs(2, 1), Batch(slots=bench.numbers(0, 3)))
