import functools
import shutil

import pytest

from tests.lm import checkpoints, talkers
from tests.lm.multi_token import add_head


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory):
    """Gives the folder of an architecture's tiny model. Tests that change it must copy it."""
    return functools.cache(lambda name: checkpoints.save_tiny(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def headed(tiny_lm, tmp_path_factory):
    """The tiny Qwen with a multi-token head."""
    return add_head(shutil.copytree(tiny_lm("qwen"), tmp_path_factory.mktemp("headed") / "model"))


@pytest.fixture(scope="session", params=checkpoints.TINY)
def architecture(request):
    return request.param


@pytest.fixture(scope="session")
def talker(tmp_path_factory):
    """The same for a model with a tokenizer and one of the templates."""
    return functools.cache(lambda name, template="turns": talkers.save(tmp_path_factory.mktemp(name), name, template))
