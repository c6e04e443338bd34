"""Real weights and real text, for the benchmarks and the tests."""

import ast
import functools
import os
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
import transformers

from inlay._hub import checkpoint_folder

GRANITE = "ibm-granite/granite-embedding-small-english-r2"


def published(name: str) -> Path:
    """INLAY_TEST_MODELS names a folder of checkpoints, for a machine that cannot reach the hub."""
    local = os.environ.get("INLAY_TEST_MODELS")
    return Path(local, name.split("/")[1]) if local else Path(checkpoint_folder(name))


def passages(count: int) -> list[str]:
    """Real English that every test machine has: the docstrings of two packages, in pieces of 20 to 100 words."""
    found: dict[str, None] = {}
    for path in (path for package in (torch, transformers) for path in sorted(Path(package.__path__[0]).rglob("*.py"))):
        try:
            nodes = ast.walk(ast.parse(path.read_bytes()))
        except SyntaxError:  # written for a newer Python
            continue
        for node in nodes:
            if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
                words = (ast.get_docstring(node) or "").split()
                found |= {" ".join(words[start : start + 100]): None for start in range(0, len(words) - 19, 100)}
        if len(found) >= count:
            return list(found)[:count]
    raise LookupError(f"there are only {len(found)} passages")


@functools.cache
def search_texts() -> list[str]:
    """100 queries, which are the first words of passages that are held out, and then 2,000 passages."""
    found = passages(2100)
    return [" ".join(text.split()[:12]) for text in found[::21]] + [text for at, text in enumerate(found) if at % 21]


def search_agreement(vectors: npt.NDArray[np.float32], reference: npt.NDArray[np.float32]) -> tuple[float, float]:
    """For the vectors of `search_texts`: the least cosine, and how many of a query's top 10 both find on average."""
    units = [
        some / np.linalg.norm(some, axis=1, keepdims=True) for some in (vectors.astype(float), reference.astype(float))
    ]
    ours, theirs = (np.argsort(-unit[:100] @ unit[100:].T)[:, :10] for unit in units)
    return float((units[0] * units[1]).sum(1).min()), float((ours[:, :, None] == theirs[:, None]).sum() / 100)
