"""Runs every kernel of one path, bad input included. For compute-sanitizer: FOLDER PRECISION PORTABLE"""

import sys

import numpy as np

from tests.client import BAD_INDEX, BAD_OFFSET, Backend, Buffer, Host, random_ids

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0
with Host(sys.argv[1], Backend("cuda", sys.argv[2], sys.argv[3] == "True"), max_tokens=5000, max_sequences=12) as host:
    for lengths in ([5, 30], [67, 120], [1, 600], [1000, 3, 1024, 200, 1021, 700, 52, 1000]):
        results = host.forward(random_ids(lengths, 512))
        assert results.status == 0 and np.isfinite(results.tokens).all() and np.isfinite(results.logits).all()
    assert host.forward([[1, 2**30, 3] * 100], [0, 100, -1, 200, 301]).status == BAD_INDEX | BAD_OFFSET
    assert np.isfinite(host.embed(["some text", ""])).all()
print("done")
