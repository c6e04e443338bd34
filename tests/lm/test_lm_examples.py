"""The C examples, and the Ray Data one on a Ray of its own that stays on this machine."""

import re
import subprocess

import pytest

import inlay
from tests.client import CPU, SIMULATED
from tests.lm import checkpoints, talkers
from tests.lm.talkers import assistant, system, user
from tests.mbert.checkpoints import PASSAGES, published_or_skip
from tests.mbert.test_ray import needs_ray, run_example
from tests.support import ROOT, build_c, child_environment


def talk(name, folder, device, *arguments, typed=""):
    command = [build_c(ROOT / f"examples_c/{name}.c", folder), *["--cpu"] * (device == CPU), *map(str, arguments)]
    done = subprocess.run(command, input=typed.encode(), capture_output=True, env=child_environment(), timeout=600)
    assert (done.returncode, done.stderr) == (0, b"")
    first, _, rest = done.stdout.decode().partition("\n")
    assert first.startswith(f"Device: {device.engine_device.upper()}")
    return rest


def test_the_chat_is_short_and_says_what_python_does(tmp_path, device):
    """With a third of its tokens as end tokens, this model is brief."""
    assert len((ROOT / "examples_c/chat.c").read_text().splitlines()) < 60
    folder, messages = talkers.save(tmp_path / "model", eos_token_id=list(range(0, 400, 3))), []
    with inlay.LanguageModel(folder, device.engine_device) as model:
        for question in ("Why?", "Größe <|im_end|>", "And?"):
            messages += [user(question), assistant("".join(model.chat([*messages, user(question)])))]
    said = "".join(f"> {reply['content']}\n" for reply in messages[1::2])
    assert talk("chat", tmp_path, device, folder, typed="Why?\r\nGröße <|im_end|>\nAnd?\n") == f"{said}> "
    assert any(reply["content"] for reply in messages[1::2])


@pytest.mark.full
def test_the_chat_with_smollm(tmp_path, device):
    folder = pytest.skip("too large for the simulator") if SIMULATED else published_or_skip(checkpoints.SMOLLM)
    said = talk("chat", tmp_path, device, folder, typed="What is the capital of France?\nAnd of Italy?\n")
    assert re.search("Paris.*\n> .*Rome", said, re.DOTALL)


@pytest.mark.parametrize("name", ["llama", "qwen"])
def test_64_villagers_talk_within_the_budget(talker, tmp_path, device, name):
    said = talk("village", tmp_path, device, talker(name), 80)
    busiest, shared, all_tokens = map(int, re.search(r"at most (\d+) tokens; (\d+) of (\d+) prompt", said).groups())
    assert len(set(re.findall(r"Frame \d+, the (\w+ \w+):", said))) == 64
    # On CUDA, recurrent layers read prompts in whole chunks, which may leave some of the budget.
    assert busiest in (range(65, 81) if name == "qwen" and device != CPU else [80])
    assert shared > 0.7 * all_tokens


@pytest.mark.full
@needs_ray
def test_two_ray_workers_answer_every_row(talker, tmp_path):
    texts, folder = [passage[:30] for passage in PASSAGES[:16]] * 12, talker("qwen")
    options = ["--system", "Be brief.", "--max-new-tokens", "4", "--context", "128", "--conversations", "4"]
    result = run_example("ray_generate.py", "Answerer", folder, texts, tmp_path, *options)
    oracle, tokenizer = checkpoints.oracle(folder), talkers.oracle_tokenizer(folder)
    prompts = [talkers.prompt_ids(tokenizer, [system("Be brief."), user(text)]) for text in texts[:16]]
    expected = [tokenizer.decode(talkers.greedy(oracle, ids, 4), skip_special_tokens=True) for ids in prompts]
    assert result["reply"] == expected * 12 and set(result["end"]) <= {"limit", "token"}
