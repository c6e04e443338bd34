"""Runs every kernel of one recurrent family, bad input included. For compute-sanitizer: FAMILY"""

import dataclasses
import sys
from contextlib import nullcontext

import torch

from inlay import ssd
from inlay._pools import Batch
from recurrent_rows import numbers, portable
from tests.oracles.recurrent import gdn_inputs, gdn_layer, ssd_inputs, ssd_layer

status = numbers(0)
ragged = Batch(numbers(0, 70, 70, 69, 71, 600), numbers(2, 9, 0, 0, 1), status=status)
if sys.argv[1] == "gdn":
    layer = gdn_layer("cuda", heads=(1, 3), sizes=(64, 96))
    pool, side = layer.new_pool(3, replay=True), layer.new_pool(3)
    window, inputs = Batch(numbers(0, 4, 4, 7), status=status), gdn_inputs(layer, 7)
    for options in ({}, {}, {"snapshots": [side, None, None, layer.new_pool(3)]}, {}):
        layer.verify(pool, *inputs, window, **options).commit(numbers(4, 0, 5), defer=True)
    # Enough sequences for a head to stay on one multiprocessor, and for some to be prefetched.
    layer.verify(layer.new_pool(140, replay=True), *gdn_inputs(layer, 140, 2))
    layer.copy(pool, numbers(0, 0), numbers(1, 7), status), layer.reset(pool, numbers(1, -5), status)
    layer.verify(pool, *inputs, window).commit(numbers(4, 0, 2), defer=True)
    out = layer.prefill(pool, *gdn_inputs(layer, 600), ragged)
    layer.decode(pool, *gdn_inputs(layer, 3))
    layer = dataclasses.replace(layer, write_interval=6)
    pool = layer.new_pool(3)
    for _ in range(3):
        layer.decode(pool, *gdn_inputs(layer, 3))
        layer.verify(pool, *inputs, window).commit(numbers(3, 0, 1), defer=True)
    # A shape for Hopper's pipeline, and a decode that stores the state of v itself.
    layer = gdn_layer("cuda", heads=(1, 3), sizes=(64, 64))
    layer.prefill(layer.new_pool(3), *gdn_inputs(layer, 600), ragged)
    layer.decode(layer.new_pool(30), *gdn_inputs(layer, 30))
else:
    for head_size, state_size, path in [
        (32, 256, portable(ssd._layer)),
        (32, 48, portable(ssd._layer)),
        (64, 64, nullcontext()),
    ]:
        options = {"head_size": head_size, "state_size": state_size, "write_interval": 1 if state_size > 64 else 3}
        layer = ssd_layer("cuda", 1, torch.bfloat16, **options)
        pool = layer.new_pool(3)
        with path:
            for _ in range(4):
                layer.decode(pool, *ssd_inputs(layer, torch.bfloat16, 3))
            out = layer.prefill(pool, *ssd_inputs(layer, torch.bfloat16, 600), ragged)
    # Enough sequences for blocks to share a multiprocessor.
    layer.prefill(layer.new_pool(140), *ssd_inputs(layer, torch.bfloat16, 140, 40))
assert int(status) == 3 and out.cpu()[71:].isfinite().all()
print("done")
