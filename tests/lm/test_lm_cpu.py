"""On the CPU, a token's logits depend on nothing but its sequence."""

import pytest

from tests.client import Backend, random_ids
from tests.lm.labs import Lab


@pytest.mark.parametrize("precision", ["f32", "bf16", "int8"])
def test_a_prompt_has_the_same_bits_in_any_pieces_and_on_any_threads(tiny_lm, precision):
    folder, backend, (ids, other) = tiny_lm("llama"), Backend("cpu", precision), random_ids([300, 41], 301)
    with Lab(folder, backend, max_tokens=341) as lab, Lab(folder, backend, max_threads=1) as one:
        whole = lab.prefill([other, ids], outputs=["token_logits"]).token_logits[len(other) :]
        assert one.feed(ids, [1, 7, 119, 2, 160]).tobytes() == whole.tobytes()
