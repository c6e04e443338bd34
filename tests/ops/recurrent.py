"""What the tests of Gated DeltaNet and Mamba-2 share. Both families' Python calls run on guarded engines here."""

import itertools
from contextlib import ExitStack

import pytest
import torch

from inlay import _native as native
from inlay import gdn, ssd
from inlay._pools import Pool
from tests.tensors import GuardedEngines, Memory, error, same_bits


class Bench(ExitStack):
    """A backend with guarded memory. Its `pool`s, and outputs from `empty`, are checked when the test ends."""

    def __init__(self, backend):
        super().__init__()
        self.backend, self.device, self.memory = backend, backend.device, Memory(backend.device)
        self.dtype = torch.float16 if backend.precision == "f16" else torch.bfloat16
        self.status = self.numbers(0)
        patch = self.enter_context(pytest.MonkeyPatch.context())
        for module, prefix, kind in [(gdn, "gdn_verify", native.gdn_verify_config), (ssd, "ssd", native.ssd_config)]:
            patch.setattr(module._layer, "_engines", self.enter_context(GuardedEngines(prefix, kind, backend)))
        self.callback(self.memory.check)

    def numbers(self, *values):
        return torch.tensor(values, dtype=torch.int32).to(self.device, non_blocking=True)

    def offsets(self, lengths):
        return self.numbers(0, *itertools.accumulate(lengths))

    def empty(self, *shape):
        return self.memory.empty(shape, self.dtype)

    def pool(self, layer, slots, dtype=torch.float32, **options):
        """With random states, which are not symmetric."""
        pool, generator = layer.new_pool(slots, dtype, **options), torch.Generator(self.device).manual_seed(slots)
        pool.states.normal_(std=0.3, generator=generator)
        if pool.conv_states is not None:
            pool.conv_states.normal_(generator=generator)
        return self.copy(pool)

    def copy(self, pool):
        conv_states = None if pool.conv_states is None else self.memory.copy(pool.conv_states.mT).mT
        return Pool(
            self.memory.copy(pool.states), conv_states, None if pool.records is None else self.memory.copy(pool.records)
        )

    def faults(self):
        bits = int(self.status)
        self.status.zero_()
        return bits


@pytest.fixture
def every(backend):
    """A Bench for every device, precision and path."""
    with Bench(backend) as bench:
        yield bench


@pytest.fixture
def bench(device):
    """A Bench for each device."""
    with Bench(device) as bench:
        yield bench


def same_states(first, second):
    convs = first.conv_states is None or same_bits(first.conv_states, second.conv_states)
    return convs and same_bits(first.states, second.states)


def tolerance_of(*dtypes):
    return 0.01 if torch.bfloat16 in dtypes else 0.005


def assert_close(out, pool, expected, state_tolerance=None):
    """Raw inputs lose nothing in the convolution's state, so that must be exact."""
    tolerance = tolerance_of(out.dtype, pool.stored_states.dtype)
    assert error(out, expected[0]) <= tolerance
    assert error(pool.states, expected[1].states) <= (state_tolerance or tolerance)
    assert pool.conv_states is None or torch.equal(pool.conv_states.double(), expected[1].conv_states)


def logits_through_a_cache(model, ids, mask, pieces):
    """Of the tokens that are not padding, with the sequences fed in pieces of these lengths."""
    logits, cache, name = [], None, "cache_params" if model.config.model_type == "mamba2" else "past_key_values"
    for start, end in itertools.pairwise([0, *itertools.accumulate(pieces)]):
        seen = mask[:, :end] if name == "past_key_values" or start == 0 else None
        result = model(ids[:, start:end], attention_mask=seen, use_cache=True, **{name: cache})
        logits, cache = [*logits, result.logits], result[name]
    return torch.cat(logits, 1)[mask.bool()]


def decode_all(layer, pool, inputs):
    return torch.stack([layer.decode(pool, *(part[:, t] for part in inputs)) for t in range(inputs[0].shape[1])], 1)
