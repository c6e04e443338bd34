"""Decodes a small latent in a context of its own, without PyTorch. For compute-sanitizer: PATH FILE"""

import sys

import numpy as np

from tests.client import Backend, Buffer
from tests.cuda import driver
from tests.flux.decoders import Decoder, random_latent

# Without guard bytes, each allocation ends where the sanitizer should start to complain.
Buffer.guard = 0
HEIGHT, WIDTH = 5, 9

with driver.own_context() as context, driver.entered(context):
    backend = Backend("cuda", "bf16", sys.argv[1] == "portable")
    with Decoder(sys.argv[2], backend, max_latent_pixels=HEIGHT * WIDTH) as decoder:
        assert np.isfinite(decoder(random_latent(HEIGHT, WIDTH)).values).all()
    assert driver.current_context() == context
print("done")
