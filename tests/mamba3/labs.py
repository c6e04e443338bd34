"""What the Mamba-3 tests share: shapes, files with random weights, and the Python calls on guarded memory."""

import dataclasses
import itertools
import math
from contextlib import ExitStack

import pytest
import torch

from inlay import _native as native
from inlay import mamba3
from inlay.mamba3 import Shape, StatePieces
from tests.client import CPU, GPU_MEMORY, SIMULATED, Backend
from tests.oracles import mamba3 as reference
from tests.support import cases
from tests.tensors import GuardedEngines, Memory, error, same_bits

GPU = Backend(GPU_MEMORY, "bf16")
BACKENDS = [CPU, GPU, Backend(GPU_MEMORY, "bf16", True), Backend(GPU_MEMORY, "f16"), Backend(GPU_MEMORY, "f32", True)]
DEVICES = [CPU, GPU]
DTYPES = {"f32": torch.float32, "tf32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
TOLERANCES = {"f32": 1e-5, "tf32": 0.007, "f16": 0.007, "bf16": 0.02}

# A CUDA step of the first three is one kernel, and of the others a kernel for each product.
SHAPES = {
    "agent": Shape(128, 2, head_size=16, state_size=16, input_size=37),
    "language": Shape(
        32, 2, head_size=8, state_size=8, mlp_size=128, vocabulary_size=112, logits_size=112, tie_embeddings=True
    ),
    "odd": Shape(
        24,
        2,
        144,
        24,
        22,
        3,
        1.0,
        "softplus",
        0.5,
        output_norm=True,
        mlp_size=40,
        logits_size=13,
        norm_epsilon=1e-3,
        mixer_epsilon=1e-2,
    ),
    "official": Shape(256, 1, 128, mlp_size=512, vocabulary_size=304, logits_size=304),
    "widest": Shape(520, 1, 256, 128, 256, 2, 1.0, output_norm=True, input_size=3),
}


class Lab(ExitStack):
    """A backend whose models, mixers and trainers all work between guard bytes, which are checked at the end."""

    def __init__(self, backend, folder):
        super().__init__()
        self.backend, self.device, self.folder, self.memory = backend, backend.device, folder, Memory(backend.device)
        self.dtype, self.status = DTYPES[backend.precision], self.numbers(0)
        self.tolerance = TOLERANCES[backend.precision]
        self.generator = torch.Generator().manual_seed(0)
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(
            mamba3._mixer, "_engines", self.enter_context(GuardedEngines("m3_mixer", native.m3_mixer_config, backend))
        )
        patch.setattr(mamba3._opened.Opened, "_new", lambda _, *shape: self.memory.empty(shape, torch.float32))
        for module in (mamba3._model, mamba3._mixer, mamba3._trainer):
            patch.setattr(module, "scratch", lambda size, _: self.memory.empty([size]))
        if SIMULATED:
            # The package takes the device from the tensors, which the stand-in keeps on the host.
            patch.setitem(native.DEVICES, "cpu", native.DEVICES["cuda"])
        self.callback(self.memory.check)

    def numbers(self, *values):
        return torch.tensor(values, dtype=torch.int32).to(self.device)

    def offsets(self, lengths):
        return self.numbers(0, *itertools.accumulate(lengths))

    def faults(self):
        bits = int(self.status)
        self.status.zero_()
        return bits

    def normal(self, *shape):
        return torch.randn(shape, generator=self.generator).to(self.device)

    def inputs(self, shape, *leading):
        if shape.vocabulary_size:
            return torch.randint(shape.vocabulary_size, leading, generator=self.generator).int().to(self.device)
        return self.normal(*leading, shape.feature_size)

    def states(self, shape, slots):
        """Random, with angles within a turn."""
        states = self.memory.empty([slots, shape.slot_values], torch.float32).zero_()
        for piece, scale in zip(shape.pieces(states), [0.1, 0.5, 1.0, 1.0], strict=True):
            piece.copy_(scale * self.normal(*piece.shape))
        shape.pieces(states).angle.remainder_(2 * math.pi)
        return states

    def file(self, shape, weights=None):
        """A checkpoint, and its weights in float64."""
        weights = weights or reference.random_weights(shape)
        path = reference.save_labelled(self.folder / f"{len(list(self.folder.iterdir()))}.safetensors", shape, weights)
        return path, reference.in_float64(weights, "cpu")

    def open(self, source, **options):
        model = self.enter_context(mamba3.Model(source, self.device, self.backend.precision, **options))
        model._engines = self.enter_context(GuardedEngines("m3_engine", native.m3_engine_config, self.backend))
        return model

    def model(self, shape, weights=None):
        path, exact = self.file(shape, weights)
        return self.open(path), exact

    def trainer(self, source, **config):
        config = {"max_tokens": 512, "max_sequences": 16, **self.backend.limits, **config}
        return self.enter_context(mamba3.Trainer(source, self.device, self.backend.precision, **config))

    def mixer(self, shape, weights=None):
        weights = weights or reference.random_weights(dataclasses.replace(shape, layers=1))
        own = reference.under("backbone.layers.0.mixer.", weights)
        mixer = mamba3.Mixer(shape).to(self.device)
        mixer.load_state_dict(own)
        return mixer, reference.in_float64(own, "cpu")


def on_cpu(function):
    """A reference's many tiny kernels are slow on a GPU that several workers share."""

    def run(shape, weights, inputs, state=None):
        weights, state = (
            {name: value.cpu() for name, value in weights.items()},
            state and StatePieces(*(p.cpu() for p in state)),
        )
        outputs, final = function(
            shape, weights, inputs.cpu().double() if inputs.is_floating_point() else inputs.cpu(), state
        )
        return outputs.to(inputs.device), StatePieces(*(piece.to(inputs.device) for piece in final))

    return run


model_reference = on_cpu(reference.model)


def packed_reference(shape, weights, inputs, lengths, states, function=model_reference):
    """Each sequence on its own. `states` is a pool in their order, or None."""
    results = []
    for index, rows in enumerate(inputs.split(list(lengths))):
        start = None if states is None else shape.pieces(states[index : index + 1].double())
        results.append(function(shape, weights, rows[None], start))
    outputs, finals = zip(*results, strict=True)
    return torch.cat(outputs, 1)[0], StatePieces(*map(torch.cat, zip(*finals, strict=True)))


@on_cpu
def mixer_reference(shape, weights, inputs, state):
    """With the layer axis that a pool's pieces have."""
    outputs, final = reference.mixer(shape, weights, inputs, state and StatePieces(*(piece[:, 0] for piece in state)))
    return outputs, StatePieces(*(piece[:, None] for piece in final))


def state_errors(shape, states, expected):
    """Angles are compared modulo 2π."""
    ours, wrapped = shape.pieces(states), expected.angle % (2 * math.pi)
    near = wrapped + (ours.angle - wrapped + math.pi) % (2 * math.pi) - math.pi
    pairs = zip([*ours[:3], near], [*expected[:3], wrapped], strict=True)
    return dict(zip(StatePieces._fields, itertools.starmap(error, pairs), strict=True))


def assert_within(tolerance, errors):
    assert all(value <= tolerance for value in errors.values()), {
        name: f"{value:.1e}" for name, value in errors.items()
    }


def assert_follows(lab, shape, outputs, states, expected):
    assert_within(lab.tolerance, {"outputs": error(outputs, expected[0]), **state_errors(shape, states, expected[1])})


def snapshot(trainer):
    """The weights and both moments."""
    weights = {name: value.clone() for name, value in trainer.named_weights().items()}
    # The step counts and the settings come last.
    return weights, trainer._memory["parameters"][:-512].clone()


def unchanged(trainer, before):
    return same_bits(snapshot(trainer)[1], before[1])


def batch_of(step, device, sequences=4, length=40):
    """Each token follows from the two before it."""
    tokens = torch.randint(1, 12, [sequences, 2], generator=torch.Generator().manual_seed(step))
    for _ in range(length - 1):
        tokens = torch.cat([tokens, (tokens[:, -1:] + tokens[:, -2:-1]) % 13], 1)
    return tokens[:, :-1].to(device), tokens[:, 1:].to(device)


def train(trainer, steps):
    return torch.stack([trainer.step(*batch_of(step, trainer.device)) for step in steps])


@pytest.fixture(params=cases(BACKENDS))
def any_lab(request, tmp_path_factory):
    """For every device, precision and path."""
    with Lab(request.param, tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(params=cases(DEVICES))
def lab(request, tmp_path_factory):
    """For each device."""
    with Lab(request.param, tmp_path_factory.mktemp("lab")) as lab:
        yield lab
