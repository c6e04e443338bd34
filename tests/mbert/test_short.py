"""Batches of up to 48 tokens, for which Hopper's path attends within the kernel that makes q, k and v."""

import numpy as np
import pytest

from tests.client import GPU_MEMORY, Backend, Host, random_ids, relative_error
from tests.mbert import checkpoints
from tests.mbert.checkpoints import VOCABULARY
from tests.mbert.test_accuracy import assert_matches
from tests.support import cases

PRECISIONS = [Backend(GPU_MEMORY, precision) for precision in ("f16", "bf16", "int8", "fp8")]
# Around the strips of 16 rows, with sequences that cross them, and with more sequences than a block has warps.
BATCHES = [[1], [16], [17], [32], [33], [48], [15, 2, 31], [3, 37, 8], [1] * 48, [2, 5] * 6]


@pytest.mark.parametrize("path", cases(PRECISIONS))
@pytest.mark.parametrize(("shape", "biases"), [("head32", True), ("head64", False)])
def test_every_way_to_fill_the_strips(tmp_path, path, shape, biases):
    config = dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], biases)
    folder = checkpoints.save_small(tmp_path, shape, num_hidden_layers=2, local_attention=20, **config)
    with Host(folder, path, max_tokens=48, max_sequences=48) as host:
        for lengths in BATCHES:
            assert_matches(host, folder, random_ids(lengths, VOCABULARY))


@pytest.mark.parametrize("path", cases(PRECISIONS))
def test_a_sequence_sees_nothing_of_the_rows_around_it(small, path):
    """The workspace starts as NaN, and so do the rows that belong to no sequence."""
    [ids] = random_ids([48], VOCABULARY)
    with Host(small["head64"], path, max_tokens=48) as host:
        alone = host.forward([ids], [13, 13, 34])
        among_others = host.forward([ids], [0, 13, 34, 48])
    assert alone.status == 0 and np.array_equal(alone.sequence(1), among_others.sequence(1))
    assert relative_error(alone.sequence(1), checkpoints.Oracle(small["head64"])(ids[13:34])) <= path.tolerance
