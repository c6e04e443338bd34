"""The CUDA products on quantised weights. test_lm_gguf.py holds them to transformers."""

import logging
from pathlib import Path

import pytest

from tests.client import GPU_MEMORY, Backend
from tests.lm import gguf_files
from tests.lm.checkpoints import config_of
from tests.lm.labs import Lab
from tests.lm.test_lm_kernels import compile_for
from tests.support import assert_no_warning_and_few_spills, every_capability, sanitize


@pytest.fixture(scope="module", params=["short runs", "whole blocks"])
def mixed_file(request, tmp_path_factory):
    """A width of 96 ends within a record, and three heads' rows within an octet and a pair."""
    short = {"linear_num_key_heads": 1, "linear_num_value_heads": 3}
    config = config_of("qwen", **(short if request.param == "short runs" else gguf_files.WIDE["qwen"]))
    return gguf_files.write_random(tmp_path_factory.mktemp("records") / "model.gguf", config, gguf_files.mixed)


@pytest.mark.full
@every_capability
def test_every_type_compiles(tmp_path, caplog, capability):
    config = config_of("llama", **gguf_files.WIDE["llama"], num_hidden_layers=1)
    kinds = dict(zip(["attn_q", "attn_k", "attn_v", "ffn_gate", "ffn_up"], gguf_files.BLOCK_KINDS, strict=False))
    path = gguf_files.write_random(tmp_path / "a.gguf", config, lambda name: kinds.get(name.split(".")[-2], "Q6_K"))
    caplog.set_level(logging.INFO, "inlay")
    compile_for(path, tmp_path / "cache", capability, "f16" if capability % 20 else "bf16", max_tokens=65)
    assert set(assert_no_warning_and_few_spills(caplog.messages)) > {"dequantise", "finish", "look_up"}


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_call_of_up_to_64(mixed_file):
    with Lab(mixed_file, Backend(GPU_MEMORY, "bf16"), slots=64, max_sequences=64, max_context=8) as lab:
        results = set()
        for count in (1, 4, 5, 16, 17, 49, 64):
            lab.empty_slots()
            results.add(lab.decode(range(64 - count, 64), outputs=["logits"]).logits[-1].tobytes())
    assert len(results) == 1


@pytest.mark.gpu
@pytest.mark.full
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_is_clean(mixed_file, tool):
    sanitize(tool, Path(__file__).with_name("records_sanitizer_run.py"), mixed_file)
