"""lm_draft for a Lab. Like that, it imports neither PyTorch nor pytest."""

import numpy as np

from inlay import _native as native
from inlay._native import lib
from tests.lm.slot_calls import run


def draft(lab, tokens, count, slot_ids=None, with_logits=False, from_head=-1):
    """Returns the drafts, any logits, and the status."""

    def export(engine, args, stream):
        args.window, args.from_head = count + 1, from_head
        lib.lm_draft(engine, args, stream)

    shape, slot_ids = (len(tokens), count), range(len(tokens)) if slot_ids is None else slot_ids
    logits = np.zeros((*shape, lab.info.vocabulary_size), np.float32) if with_logits else None
    arrays = {"token_ids": np.array(tokens, np.int32), "drafts": np.full(shape, -7, np.int32), "logits": logits}
    after, status = run(lab, export, native.lm_draft_args, slot_ids, **arrays)
    assert (after["token_ids"] == tokens).all()
    return after["drafts"].tolist(), after.get("logits"), status
