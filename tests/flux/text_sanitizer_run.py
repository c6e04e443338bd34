"""Runs both text encoders in a context of their own, without PyTorch. For compute-sanitizer: FOLDER"""

import sys

import numpy as np

from tests.client import Backend, Buffer
from tests.cuda import driver
from tests.flux.encoders import Encoder

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0

with driver.own_context() as context, driver.entered(context):
    for kind, backend in [("clip", Backend("cuda", "bf16", portable=True)), ("t5", Backend("cuda", "fp8"))]:
        with Encoder(sys.argv[1], kind, backend) as encoder:
            results = encoder.start(max_tokens=77)(encoder.tokenize("The tide comes in.", 77)[0])
            assert np.isfinite(results["hidden_states"]).all()
    assert driver.current_context() == context
print("done")
