"""Runs every kernel that one model has, bad input included, without PyTorch. For compute-sanitizer: FOLDER PATH"""

import sys

import numpy as np

from tests.client import BAD_INDEX, BAD_OFFSET, GPU_MEMORY, NON_FINITE, Backend, Buffer, random_ids
from tests.lm.draft_calls import draft
from tests.lm.labs import CONTEXT_FULL, Lab
from tests.lm.slot_calls import BAD_SAMPLING, copy, load, reset, sample, save
from tests.lm.verify_calls import Verifier

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0
SLOTS, CONTEXT = 12, 203
folder, path = sys.argv[1:]
backend = Backend(GPU_MEMORY, "bf16", portable=path == "portable")

with Lab(
    folder, backend, slots=SLOTS, max_sequences=SLOTS, max_context=CONTEXT, max_window=5, multi_token_head=-1
) as lab:
    vocabulary, last = lab.info.vocabulary_size, SLOTS - 1
    long, short = random_ids([CONTEXT - 3, 17], vocabulary)
    assert lab.prefill([long, [], short, [vocabulary], short], [last, 0, 1, 2, SLOTS]).status == BAD_INDEX
    assert lab.prefill([short], [2, -1, 3], [0, 3, 9, 99]).status == BAD_OFFSET
    for slots in ([last], [0, -1, last], range(SLOTS)):
        results = lab.decode([1] * len(slots), slots)
        assert results.status == 0
    assert lab.decode([1, 1], [last, 0]).status == CONTEXT_FULL

    penalties = {"temperature": 1, "repetition_penalty": 1.2, "presence_penalty": 1}
    filters = [{"temperature": 0}, {}, {"top_k": 20, "top_p": 0.9}, {"top_k": 200}, {"top_p": 0.99}, {"min_p": 0.1}]
    settings = [penalties | fields for fields in [*filters, {"top_p": 0}, {}, {}, {}]]
    logits, slots = results.logits[: len(settings)], [last] * 8 + [-1, SLOTS]
    logits[7, -1] = np.nan
    for allowed in (None, logits > 0):
        tokens, status = sample(lab, logits, settings, slots, allowed)
        assert min(tokens[:6]) >= 0 and tokens[6:] == [-1] * 4 and status == BAD_SAMPLING | NON_FINITE | BAD_INDEX

    assert copy(lab, [last, last, 1, SLOTS], [0, 2, -1, 3]) == reset(lab, [last, -1, SLOTS]) == BAD_INDEX
    saved = save(lab, 2)
    load(lab, last, saved)
    assert copy(lab, [0], [last]) == 0 and save(lab, last) == saved

    # The last slot gets room for two drafts.
    reset(lab, [last, 2]), lab.prefill([[7] * (CONTEXT - 3)], [last], outputs=[])
    for from_head in range(1 + lab.info.has_multi_token_head):
        tokens, slots = [7, 7, 7, vocabulary, -1, 7, 7], [last, 0, 2, 1, 3, -1, SLOTS]
        drafts, _, status = draft(lab, tokens, 4, slots, with_logits=from_head, from_head=from_head)
        assert status == BAD_INDEX and [row.count(-1) for row in drafts] == [2, *[4] * 6]

    # A mask that allows one token makes every draft of it right. The last slot has room for three.
    verifier, allowed = Verifier(lab), np.zeros((SLOTS, 5, vocabulary), bool)
    allowed[..., -1] = True
    drafts, slots = (
        [[vocabulary - 1] * 4] * (SLOTS - 2) + [[vocabulary], [vocabulary - 1] * 4],
        [0, -1, *range(2, SLOTS)],
    )
    options = {"allowed": allowed, "max_lengths": [CONTEXT] * SLOTS, "end_ids": [[3, 4]] * SLOTS}
    verified = verifier.run([1] * SLOTS, drafts, slots, settings[:6] * 2, outputs=verifier.widths, **options)
    assert verified.status == BAD_INDEX
    assert list(map(len, verified.emitted)) == [0, 0, *[5] * (SLOTS - 4), 0, 3]
    assert verifier.run([1], [[2, 3]], [2], settings[2:3]).status == 0
print("done")
