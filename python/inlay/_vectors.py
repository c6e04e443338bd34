"""What sentence-transformers does with finished vectors: similarities and quantisation.

A similarity is computed by PyTorch if it is given a tensor, and otherwise by NumPy.
"""

import sys
import warnings
from typing import Any

import numpy as np
import numpy.typing as npt

SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")


def similarity(name: str, first: Any, second: Any) -> Any:
    """[rows of first, rows of second]. Distances are negated, so that more is always closer."""
    a, b = _matrices(name, first, second)
    if name in ("cosine", "dot"):
        return a @ b.T
    if not isinstance(a, np.ndarray):
        return -sys.modules["torch"].cdist(a, b, p=2.0 if name == "euclidean" else 1.0)
    scores = np.empty((len(a), len(b)), a.dtype)
    if name == "euclidean":
        # In float32, the terms would cancel for close vectors.
        a, b = a.astype(np.float64), b.astype(np.float64)
        scores[:] = -np.sqrt(((a * a).sum(1)[:, None] + (b * b).sum(1) - 2 * a @ b.T).clip(min=0))
    else:
        for index, row in enumerate(a):
            scores[index] = _row_by_row(name, row, b)
    return scores


def similarity_pairwise(name: str, first: Any, second: Any) -> Any:
    a, b = _matrices(name, first, second)
    if len(a) != len(b) and 1 not in (len(a), len(b)):
        raise ValueError(f"there are {len(a)} and {len(b)} embeddings; pairs need as many of each")
    return _row_by_row(name, a, b)


def _row_by_row(name: str, a: Any, b: Any) -> Any:
    if name == "manhattan":
        return -abs(a - b).sum(-1)
    return -(((a - b) ** 2).sum(-1) ** 0.5) if name == "euclidean" else (a * b).sum(-1)


def _matrices(name: str, first: Any, second: Any) -> tuple[Any, Any]:
    """Of one kind, in at least float32, and for the cosine with rows of unit length."""
    # Whoever has a tensor has imported PyTorch.
    torch = sys.modules.get("torch")

    def as_given(vectors: Any) -> Any:
        if torch and isinstance(vectors, list | tuple) and vectors and torch.is_tensor(vectors[0]):
            return torch.stack(vectors)
        return vectors if torch and torch.is_tensor(vectors) else np.asarray(vectors)

    pair = [as_given(first), as_given(second)]
    tensors = [vectors for vectors in pair if not isinstance(vectors, np.ndarray)]
    if torch and tensors:
        dtype = torch.promote_types(tensors[0].dtype, torch.float32)
        a, b = (torch.atleast_2d(torch.as_tensor(vectors, dtype=dtype, device=tensors[0].device)) for vectors in pair)
    else:
        a, b = (np.atleast_2d(vectors).astype(np.result_type(*pair, np.float32), copy=False) for vectors in pair)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:]:
        raise ValueError(f"the embeddings are {list(a.shape)} and {list(b.shape)}; they must be rows of one length")
    return (_unit(a), _unit(b)) if name == "cosine" else (a, b)


def _unit(rows: Any) -> Any:
    return rows / (rows * rows).sum(-1).clip(min=1e-24)[:, None] ** 0.5


def quantise(vectors: npt.NDArray[np.float32], precision: str) -> npt.NDArray[Any]:
    """To signs, eight in a byte, or to 256 steps between each column's least and greatest value."""
    if precision == "float32":
        return vectors
    if precision.endswith("binary"):
        unsigned = np.packbits(vectors > 0, axis=-1)
    else:
        if 0 < len(vectors) < 100:
            message = f"precision={precision!r} takes its ranges from this call's {len(vectors)} texts, which are few"
            warnings.warn(message, stacklevel=2)
        least = vectors.min(0, initial=np.inf)
        step = (vectors.max(0, initial=-np.inf) - least) / 255
        unsigned = np.floor((vectors - least) / np.where(step == 0, 1, step)).clip(0, 255).astype(np.uint8)
    return unsigned if precision.startswith("u") else (unsigned ^ 0x80).view(np.int8)
