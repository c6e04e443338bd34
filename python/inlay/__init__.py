"""Inlay runs modern models inside this process. This package is a thin client of the C library."""

from ._conversations import DraftCounts, Reply
from ._device import Gpu, gpus
from ._doctor import Diagnosis, diagnose
from ._encoder import Encoder
from ._language_model import LanguageModel
from ._native import InlayError, Status, lib
from ._reranker import Reranker

__version__: str = lib.inlay_version().decode()
__all__ = [
    "Diagnosis",
    "DraftCounts",
    "Encoder",
    "Gpu",
    "InlayError",
    "LanguageModel",
    "Reply",
    "Reranker",
    "Status",
    "__version__",
    "diagnose",
    "gpus",
]
