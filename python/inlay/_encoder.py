"""ModernBERT embeddings."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from . import _native as native
from ._native import InlayError, Status, lib
from ._text_engine import Floats, TextEngine, text_args, text_list


class Encoder(TextEngine):
    """Turns texts into vectors with a ModernBERT checkpoint, as sentence-transformers would."""

    def _describe(self, model: int, info: native.mbert_model_info) -> None:
        if not info.dimension:
            raise InlayError(
                "the checkpoint is a reranker and gives no vectors; use inlay.Reranker", Status.UNSUPPORTED
            )
        self._dimension: int = info.dimension
        self._max_dimension: int = info.max_dimension

    @property
    def dimension(self) -> int:
        """The length of each vector, unless a call gives its own `dimension`."""
        return self._dimension

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        pooling: str | None = None,
        dimension: int | None = None,
        max_length: int | None = None,
        progress: bool = False,
    ) -> Floats:
        """One row for each text, in order. A single string gives a single vector.

        Args:
            texts: Any number of texts, of any length.
            prompt: Put before each text.
            prompt_name: One of the checkpoint's prompts. "query" and "document" always exist.
            normalize: Whether vectors get unit length. By default as the checkpoint says, which is before any cut.
            pooling: "cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean" or "lasttoken". By default as the
                checkpoint says.
            dimension: Keeps only this many values of each vector, for a Matryoshka model.
            max_length: Cuts texts at this many tokens.
            progress: Shows a progress bar.
        """
        if dimension is not None and not 1 <= dimension <= self._max_dimension:
            raise ValueError(f"dimension is {dimension}; it must be from 1 to {self._max_dimension}")
        args = text_args(
            text_list(texts),
            prompt=prompt,
            prompt_name=prompt_name,
            normalize=normalize,
            pooling=native.number("pooling", pooling, native.POOLINGS),
            dimension=dimension,
            max_length=max_length,
        )
        vectors = np.empty((args.count, dimension or self.dimension), np.float32)
        self._fill(lib.mbert_embed, args, vectors, progress)
        return vectors[0] if isinstance(texts, str) else vectors

    def encode_query(self, texts: str | Iterable[str], **options: Any) -> Floats:
        """`encode`, with the checkpoint's prompt for queries unless another is given."""
        return self.encode(texts, **_with_prompt("query", options))

    def encode_document(self, texts: str | Iterable[str], **options: Any) -> Floats:
        """`encode`, with the checkpoint's prompt for documents unless another is given."""
        return self.encode(texts, **_with_prompt("document", options))


def _with_prompt(name: str, options: dict[str, Any]) -> dict[str, Any]:
    chosen = options.get("prompt") is not None or options.get("prompt_name") is not None
    return options if chosen else {**options, "prompt_name": name}
