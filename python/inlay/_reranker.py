"""ModernBERT reranking and classification."""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from . import _native as native
from ._hub import checkpoint_folder
from ._inputs import in_order
from ._native import lib
from ._text_engine import Floats, TextEngine, text_args, text_list


class Hit(NamedTuple):
    position: int
    """Where the document stands among those given."""
    score: float


@dataclass(frozen=True)
class TokenScores:
    """One text's tokens, special ones included."""

    ids: npt.NDArray[np.int32]
    spans: npt.NDArray[np.int64]
    """[tokens, 2]: each token is text[start:end]. Both are 0 for special tokens and a prompt's."""
    logits: Floats
    """[tokens, labels]"""


class Reranker(TextEngine):
    """Scores pairs of texts as sentence-transformers' CrossEncoder would, or classifies texts or their tokens.

    Every method takes these options:
        prompt: Put before each text, or before the first of each pair.
        prompt_name: One of the checkpoint's prompts.
        max_length: Cuts each text or pair at this many tokens.
        progress: Shows a progress bar.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "cpu",
        precision: str | None = None,
        *,
        revision: str | None = None,
        max_tokens: int | None = None,
        max_threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Loads a checkpoint. Threads may share the result; their calls take turns.

        Args:
            model: A Hugging Face or sentence-transformers folder, or a name on the hub.
            device: "cpu", "cuda" or "cuda:N". There is no fallback from one to another.
            precision: On the CPU "f32" (the default), "bf16" or "int8". On CUDA "f16" (the default), "bf16", "f32",
                "tf32", "int8" or "fp8".
            revision: The branch, tag or commit to fetch from the hub.
            max_tokens: The most tokens in a batch. By default enough for the checkpoint's longest text.
            max_threads: The most threads for loading, CPU work and tokenising.
            cache_dir: The folder for compiled kernels.
        """
        super().__init__()
        self._load(checkpoint_folder(model, revision), device, precision, max_tokens, max_threads, cache_dir)

    def _describe(self, model: int, info: native.mbert_model_info) -> None:
        # Without a classifier, asking for its first label raises the reason.
        self._labels: list[str] = [lib.mbert_model_label(model, index).decode() for index in range(info.labels or 1)]
        self._classifies_tokens = bool(info.classifies_tokens)

    @property
    def labels(self) -> list[str]:
        """The name of each score."""
        return list(self._labels)

    @property
    def classifies_tokens(self) -> bool:
        """Whether the checkpoint is for `classify_tokens`, and not for the other methods."""
        return self._classifies_tokens

    def predict(self, pairs: Sequence[str] | Iterable[Sequence[str]], *, raw: bool = False, **options: Any) -> Floats:
        """The scores of (query, document) pairs: [pairs], or [pairs, labels] if there are several labels.

        A single pair gives a single result. `raw` gives the logits without the checkpoint's activation.
        """
        listed: list[Any] = [pairs] if isinstance(pairs, str) else in_order("pairs", pairs, "pairs of str")
        single = not isinstance(pairs, str) and bool(listed) and isinstance(listed[0], str)
        listed = [listed] if single else listed
        for index, pair in enumerate(listed):
            if isinstance(pair, str) or not isinstance(pair, Sequence | np.ndarray) or len(pair) != 2:
                raise TypeError(f"pairs[{index}] is not two texts; for single texts, use classify")
        scores = self._score([pair[0] for pair in listed], [pair[1] for pair in listed], raw, **options)
        scores = scores[:, 0] if len(self.labels) == 1 else scores
        return scores[0] if single else scores

    def rank(self, query: str, documents: Iterable[str], top_k: int | None = None, **options: Any) -> list[Hit]:
        """The `top_k` best documents for a query, or all, from the best down. Takes the options of `predict`."""
        if len(self.labels) != 1:
            raise ValueError(f"the checkpoint has {len(self.labels)} labels, but ranking needs one; use predict")
        if top_k is not None and top_k < 0:
            raise ValueError(f"top_k is {top_k}; it must not be negative")
        scores = self.predict([(query, document) for document in in_order("documents", documents, "str")], **options)
        return [Hit(int(index), float(scores[index])) for index in np.argsort(-scores, kind="stable")[:top_k]]

    def classify(self, texts: str | Iterable[str], **options: Any) -> Floats:
        """The logits of single texts: [texts, labels], or [labels] for one string."""
        logits = self._score(text_list(texts), None, True, **options)
        return logits[0] if isinstance(texts, str) else logits

    def classify_tokens(self, texts: Iterable[str], *, progress: bool = False, **options: Any) -> list[TokenScores]:
        """The logits of each token of each text."""
        if not self.classifies_tokens:
            raise ValueError("the checkpoint classifies whole texts; use predict, rank or classify")
        listed = text_list(texts)
        args = _args(listed, None, True, **options)
        with self._lock:
            total = lib.mbert_tokenize(self._engine, args, None, 0, None)
            ids, offsets = np.empty(total, np.int32), np.empty(len(listed) + 1, np.int64)
            spans = np.empty((total, 2), np.int64)
            args.token_spans = spans.ctypes.data
            lib.mbert_tokenize(self._engine, args, ids.ctypes.data, total, offsets.ctypes.data)
        logits = self._fill(lib.mbert_score, args, np.empty((total, len(self.labels)), np.float32), progress)
        parts = itertools.starmap(slice, itertools.pairwise(offsets))
        return [
            TokenScores(ids[part], _in_characters(text, spans[part]), logits[part])
            for text, part in zip(listed, parts, strict=True)
        ]

    def _score(
        self, texts: list[str], seconds: list[str] | None, raw: bool, *, progress: bool = False, **options: Any
    ) -> Floats:
        if self.classifies_tokens:
            raise ValueError("the checkpoint classifies tokens; use classify_tokens")
        scores = np.empty((len(texts), len(self.labels)), np.float32)
        return self._fill(lib.mbert_score, _args(texts, seconds, raw, **options), scores, progress)


def _args(
    texts: list[str],
    seconds: list[str] | None,
    raw: bool,
    *,
    prompt: str | None = None,
    prompt_name: str | None = None,
    max_length: int | None = None,
) -> native.mbert_text_args:
    return text_args(texts, seconds, raw_logits=raw, prompt=prompt, prompt_name=prompt_name, max_length=max_length)


def _in_characters(text: str, spans: npt.NDArray[np.int64]) -> npt.NDArray[np.int64]:
    """From positions in a text's UTF-8."""
    head = np.frombuffer(text[: spans.max(initial=0)].encode(), np.uint8)
    return np.searchsorted(np.flatnonzero(head & 0xC0 != 0x80), spans)
