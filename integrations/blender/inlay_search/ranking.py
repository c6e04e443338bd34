"""Ranks objects and assets for a query. Runs on a worker."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from .items import Asset, SceneObject, describe_asset, describe_object
from .worker import Steps

if TYPE_CHECKING:
    from inlay import Encoder
    from inlay._text_engine import Floats

ROWS = 8
_MAX_LENGTH = 128
# A batch cannot be interrupted, so its size is what a new query or a disable waits for.
_BATCH_CHARACTERS = {"cpu": 600, "cuda": 30_000}
_BATCH_TOKENS = {"cpu": 512, "cuda": 16_384}
# Vectors kept for texts that are no longer searched, as after opening another file.
_SPARE_VECTORS = 20_000

Item = TypeVar("Item")


class Settings(NamedTuple):
    folder: Path
    device: str
    threads: int


@dataclass(frozen=True)
class Hit(Generic[Item]):
    score: float
    text: str
    items: Sequence[Item]
    """All that have this description."""


class Ranking(NamedTuple):
    objects: Sequence[Hit[SceneObject]] = ()
    assets: Sequence[Hit[Asset]] = ()
    status: str = ""
    """What is still being done."""


def load_encoder(settings: Settings) -> "Encoder":
    # Here, so that loading numpy and the library neither slows Blender's start nor fails out of the panel's sight.
    if not TYPE_CHECKING:
        from .inlay import Encoder
    tokens = _BATCH_TOKENS[settings.device.partition(":")[0]]
    return Encoder(settings.folder, settings.device, max_tokens=tokens, max_threads=settings.threads)


class Ranker:
    """Keeps the model, and the vector of each text that it has seen."""

    def __init__(self, load: Callable[[Settings], "Encoder"] = load_encoder) -> None:
        self._load = load
        self._settings: Settings | None = None
        self._encoder: Encoder | None = None
        self._vectors: dict[str, Floats] = {}

    def rank(
        self,
        settings: Settings,
        query: str,
        objects: Iterable[SceneObject],
        assets: Iterable[Asset],
        catalogs: Mapping[str, str],
    ) -> Steps[Ranking]:
        """Yields the best so far after each batch, and at the end."""
        if self._encoder is None or settings != self._settings:
            self.close()
            yield Ranking(status="Loading the model")
            self._encoder, self._settings = self._load(settings), settings
        encoder, vectors = self._encoder, self._vectors
        object_board, asset_board = _Board[SceneObject](), _Board[Asset]()
        yield from object_board.enter(objects, describe_object)
        yield from asset_board.enter(assets, lambda asset: describe_asset(asset, catalogs))
        texts = dict.fromkeys([*object_board.entries, *asset_board.entries])
        if len(vectors) > len(texts) + _SPARE_VECTORS:
            vectors = self._vectors = {text: vectors[text] for text in texts if text in vectors}

        options = {"normalize": True, "max_length": min(_MAX_LENGTH, encoder.max_length)}
        wanted = encoder.encode_query(query, **options)

        def score(some: Iterable[str]) -> None:
            scores = {text: float(vectors[text] @ wanted) for text in some}
            object_board.add(scores)
            asset_board.add(scores)

        score(text for text in texts if text in vectors)
        missing = [text for text in texts if text not in vectors]
        done = len(texts) - len(missing)
        for batch in _batches(missing, _BATCH_CHARACTERS[settings.device.partition(":")[0]]):
            yield Ranking(object_board.best, asset_board.best, f"Indexing: {done:,} of {len(texts):,}")
            vectors.update(zip(batch, encoder.encode_document(batch, **options), strict=True))
            score(batch)
            done += len(batch)
        yield Ranking(object_board.best, asset_board.best)

    def close(self) -> None:
        if self._encoder:
            self._encoder.close()
        self._encoder, self._vectors = None, {}


class _Board(Generic[Item]):
    """Items by their description, and the best of those that have a score."""

    def __init__(self) -> None:
        self.entries: dict[str, list[Item]] = {}
        self.best: list[Hit[Item]] = []

    def enter(self, items: Iterable[Item], describe: Callable[[Item], str]) -> Iterator[None]:
        for item in items:
            self.entries.setdefault(describe(item), []).append(item)
            yield

    def add(self, scores: Mapping[str, float]) -> None:
        top = heapq.nlargest(ROWS, (text for text in scores if text in self.entries), key=scores.__getitem__)
        hits = [Hit(scores[text], text, self.entries[text]) for text in top]
        self.best = heapq.nlargest(ROWS, self.best + hits, key=lambda hit: hit.score)


def _batches(texts: Iterable[str], characters: int) -> Iterator[list[str]]:
    batch, size = [], 0
    for text in texts:
        batch.append(text)
        size += len(text)
        if size >= characters:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
