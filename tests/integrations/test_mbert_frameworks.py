"""The Encoder inside LangChain's and LlamaIndex's classes for sentence-transformers."""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.client import CPU, relative_error
from tests.mbert import checkpoints
from tests.support import ROOT, child_environment, run

INSTALLED = ROOT / "build/frameworks"
# The script also refuses every connection, and reports the attempt.
NO_TELEMETRY = {"HF_HUB_OFFLINE": 1, "HF_HUB_DISABLE_TELEMETRY": 1}
NO_TELEMETRY |= {
    f"{owner}_{name}": "false" for owner in ("LANGCHAIN", "LANGSMITH") for name in ("TRACING", "TRACING_V2")
}


@pytest.mark.full
@pytest.mark.skipif(not (INSTALLED / "installed").exists(), reason="make test-full installs LangChain and LlamaIndex")
def test_langchain_and_llama_index_give_the_same_vectors_and_hits(tiny, tmp_path):
    folder = checkpoints.save_sentence(tmp_path / "model", tiny, max_seq_length=40, prompts={"query": "ask: "})
    paths = os.pathsep.join([child_environment()["PYTHONPATH"], str(INSTALLED)])
    script, texts = Path(__file__).with_name("embedding_frameworks.py"), [*checkpoints.PASSAGES, "two\nlines"]
    environment = {"PYTHONPATH": paths, "LLAMA_INDEX_CACHE_DIR": tmp_path, **NO_TELEMETRY}
    found = json.loads(run(sys.executable, script, folder, typed=json.dumps(texts), silent=False, **environment))
    assert not found["attempts"] and list(found["ours"]) == ["langchain", "llama_index"]
    for framework, results in found["ours"].items():
        for name, ours in results.items():
            ours, expected = np.array(ours), np.array(found["expected"][framework][name])
            assert ours.shape == expected.shape and relative_error(ours, expected) <= CPU.tolerance, (framework, name)
