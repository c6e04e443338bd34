"""What drafts from the text so far gain with the trained SmolLM2, on a reply that repeats its prompt."""

import statistics
import time
from functools import partial

import inlay
from tests.lm.checkpoints import SMOLLM
from tests.oracles.search import published
from timing import Rows

PASSAGE = (
    "The harbour opens at six in the morning, when the pilot boats go out to meet the first ships. Fishing boats "
    "unload at the north quay, and ferries leave from the south quay every half hour. Visitors may walk along the old "
    "wall as far as the lighthouse, but the gate is locked during storms. The market sells fish, bread and cheese "
    "until noon. In winter the last ferry leaves at eight, and the harbour master closes the office an hour later."
)
MESSAGES = [{"role": "user", "content": f"Repeat this text word for word:\n\n{PASSAGE}"}]
DRAFTS, TOKENS = (3, 7), 96
REPEATS = {"cpu": 3, "cuda": 15}


def timed_reply(model: inlay.LanguageModel, prompt: list[int], drafts: int) -> tuple[list[int], float]:
    """The ids, and the microseconds by wall clock from the first to the last."""
    reply = model.generate_ids(prompt, TOKENS, 0, drafts=drafts)
    ids, start = [next(reply)], time.perf_counter()
    ids += reply
    return ids, 1e6 * (time.perf_counter() - start)


def rows(device: str, _with_peer: bool) -> Rows:
    """The peer is the same call without drafts."""
    with inlay.LanguageModel(published(SMOLLM), device, max_context=512, max_conversations=1) as model:
        prompt = model.tokenize_chat(MESSAGES)
        expected, _ = timed_reply(model, prompt, 0)
        times: dict[int, list[float]] = {drafts: [] for drafts in (0, *DRAFTS)}
        for drafts in [*times] * REPEATS[device]:
            ids, us = timed_reply(model, prompt, drafts)
            if ids != expected:
                raise ArithmeticError(f"{drafts} drafts changed the reply")
            times[drafts].append(us)
        for drafts in DRAFTS:
            [reply] = model.chat_batch([MESSAGES], max_new_tokens=TOKENS, temperature=0, drafts=drafts)
            figures = {
                "ours_us": round(statistics.median(times[drafts])),
                "plain_us": round(statistics.median(times[0])),
            }
            yield (
                f"drafts-{device}-{drafts}",
                {"drafts": drafts, "tokens": len(expected) - 1, **figures, **reply.drafts._asdict()},
            )


gpu_rows, cpu_rows = partial(rows, "cuda"), partial(rows, "cpu")
