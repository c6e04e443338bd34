"""Prints how far the authors' layer is from float64, and how far ours is from theirs."""

import torch

import mamba3_peer
from inlay import mamba3
from tests.oracles import mamba3 as reference
from tests.tensors import error

shape = mamba3.Shape(2048, a_activation="softplus")
weights = reference.under("backbone.layers.0.mixer.", reference.random_weights(shape, "cuda"))
mixer, inputs = mamba3.Mixer(shape).cuda(), torch.randn(8, 2048, 2048, device="cuda").bfloat16()
mixer.load_state_dict(weights)
with torch.no_grad():
    ours, theirs = mixer(inputs)[0][:1], mamba3_peer.layer(shape, weights)(inputs)[:1]
    exact, _ = reference.mixer(
        shape, reference.in_float64(weights, "cuda"), inputs[:1].double(), scan=reference.by_block
    )
print(error(theirs, exact), error(ours, theirs))
