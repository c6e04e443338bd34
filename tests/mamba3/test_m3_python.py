"""The Python objects of Mamba-3 mean what they seem to."""

import copy
import pickle
import weakref

import pytest
import torch
from torch import nn

from inlay import Status
from inlay.mamba3 import Batch, Mixer, MixerFunction, Model, Trainer
from tests.mamba3.labs import SHAPES
from tests.support import refused
from tests.tensors import same_bits

LANGUAGE, AGENT = SHAPES["language"], SHAPES["agent"]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_what_holds_a_handle_has_no_copies(lab, duplicate):
    for owner in (lab.open(LANGUAGE), lab.trainer(LANGUAGE)):
        with pytest.raises(TypeError, match="cannot be copied or pickled"):
            duplicate(owner)


def test_a_mixer_is_copied_with_its_weights(lab):
    mixer, inputs = lab.mixer(AGENT)[0], lab.normal(2, 9, 128).to(lab.dtype)
    best, expected = copy.deepcopy(mixer), mixer(inputs)[0].detach()
    nn.init.zeros_(mixer.out_proj.weight)
    assert same_bits(best(inputs)[0].detach(), expected) and not mixer(inputs)[0].any()


def test_the_mixers_function_takes_the_shape_of_a_whole_model():
    mixer, inputs = Mixer(AGENT), torch.randn(2, 9, 128)
    _, final = MixerFunction.apply(AGENT, None, inputs, None, *mixer.weights())
    assert AGENT.layers > 1 and same_bits(final.detach(), mixer(inputs)[1].detach())


def test_closing_ends_a_generation_and_frees_the_gradients():
    with Model(LANGUAGE, "cpu") as model, Trainer(LANGUAGE, "cpu", max_tokens=8) as trainer:
        tokens, gradients = model.generate_ids([1], 5), weakref.ref(trainer.gradients.untyped_storage())
        next(tokens)
        assert gradients() is not None
    assert gradients() is None
    for use in (tokens.__next__, trainer.named_weights, trainer.named_gradients):
        with refused(Status.INVALID_HANDLE, "is closed"):
            use()


def test_a_setting_is_read_as_a_value_and_assigned_or_refused(lab):
    trainer, history = lab.trainer(LANGUAGE, learning_rate=0.004), []
    for _ in range(3):
        history.append(trainer.learning_rate)
        trainer.learning_rate /= 2
    assert history == [0.004, 0.002, 0.001]
    for name in ("weight_decay", "lr", "shape", "device"):
        with pytest.raises(AttributeError, match=name):
            setattr(trainer, name, 0)


def test_assigned_gradients_are_those_of_the_update(lab):
    trainer, ids = lab.trainer(LANGUAGE), lab.inputs(LANGUAGE, 2, 9)
    trainer.forward(ids)
    trainer.backward(ids)
    trainer.gradients = torch.zeros_like(trainer.gradients)
    trainer.update()
    assert trainer.report().gradient_norm == 0


@pytest.mark.parametrize("prompt", [b"12", "12", {1: 2}, {1, 2}, [1.5]], ids=str)
def test_a_prompt_of_another_type_is_refused(lab, prompt):
    with pytest.raises(TypeError):
        next(lab.open(LANGUAGE).generate_ids(prompt, 1))


@pytest.mark.parametrize("change", ["adapter", "hook", "bias"])
@pytest.mark.parametrize("name", ["in_proj", "out_proj"])
def test_a_mixer_refuses_a_projection_that_is_more_than_its_weight(lab, name, change):
    mixer, inputs = lab.mixer(AGENT)[0], lab.normal(2, 9, 128).to(lab.dtype)
    projection = getattr(mixer, name)
    if change == "adapter":
        import peft

        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=[name]), mixer)
    elif change == "hook":
        projection.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    else:
        projection.bias = nn.Parameter(torch.ones(projection.out_features))
    for call in (mixer, lambda inputs: mixer.prefill(mixer.new_states(2), inputs)):
        with pytest.raises(TypeError, match=f"{name} has an adapter, a hook or a bias"):
            call(inputs)


def test_a_mixer_follows_a_parametrised_weight(lab):
    class Doubled(nn.Module):
        def forward(self, weight):
            return 2 * weight

    mixer, inputs = lab.mixer(AGENT)[0], lab.normal(2, 9, 128).to(lab.dtype)
    expected = 2 * mixer(inputs)[0].detach()
    nn.utils.parametrize.register_parametrization(mixer.out_proj, "weight", Doubled())
    assert same_bits(mixer(inputs)[0].detach(), expected)


def test_a_mixer_raises_for_a_sequence_that_it_skips(lab):
    mixer, inputs = lab.mixer(AGENT)[0], lab.normal(9, 128).to(lab.dtype)
    with refused(Status.INVALID_ARGUMENT, "offsets"):
        mixer(inputs, offsets=lab.numbers(0, 5, 10))
    with refused(Status.INVALID_ARGUMENT, "a slot out of range"):
        mixer.step(mixer.new_states(2), inputs[:2], Batch(slots=lab.numbers(0, 2)))
