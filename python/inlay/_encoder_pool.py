"""Several engines at work on one list of texts. The library's calls release the GIL, so each needs only a thread."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from queue import SimpleQueue

import numpy as np

from ._text_engine import Floats

# Ctrl-C waits for the chunks that have begun.
_LARGEST_CHUNK = 1024

# The vectors, and how many texts were cut.
Embedded = tuple[Floats, int]
Embed = Callable[[list[str], dict[str, object]], Embedded]


class EncoderPool:
    """What `Encoder.start_multi_process_pool` returns."""

    def __init__(self, owner: object, workers: Sequence[Embed], cleanup: ExitStack) -> None:
        self.owner, self._count, self._cleanup = owner, len(workers), cleanup
        self._idle = SimpleQueue[Embed]()
        for worker in workers:
            self._idle.put(worker)

    def embed(self, texts: list[str], fields: dict[str, object], chunk_size: int | None, progress: bool) -> Embedded:
        from tqdm.auto import tqdm  # a host's own Python, such as Blender's, may lack it

        size = chunk_size or min(math.ceil(len(texts) / self._count / 4), _LARGEST_CHUNK)

        def embed_chunk(start: int) -> Embedded:
            worker = self._idle.get()
            try:
                return worker(texts[start : start + size], fields)
            except Exception as error:
                error.args = (f"in the chunk that starts at text {start}: {error}",)
                raise
            finally:
                self._idle.put(worker)

        starts, threads = range(0, len(texts), size), ThreadPoolExecutor(self._count)
        try:
            chunks = tqdm(threads.map(embed_chunk, starts), total=len(starts), unit="chunk", disable=not progress)
            vectors, cut_counts = zip(*chunks, strict=True)
            return np.concatenate(vectors), sum(cut_counts)
        finally:
            threads.shutdown(cancel_futures=True)

    def close(self) -> None:
        self._cleanup.close()
