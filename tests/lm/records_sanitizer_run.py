"""Runs each product of a quantised model, without PyTorch. For compute-sanitizer: FILE"""

import sys

import numpy as np

from tests.client import GPU_MEMORY, Backend, Buffer
from tests.lm.labs import Lab

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0

with Lab(sys.argv[1], Backend(GPU_MEMORY, "bf16"), slots=1, max_tokens=65, max_sequences=1, max_context=128) as lab:
    ids = lab.info.vocabulary_size - 1 - np.arange(110)
    assert np.isfinite(lab.feed(ids, [65, 35, 6, 3])).all()
print("done")
