"""ModernBERT embeddings."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import numpy.typing as npt
from tqdm.auto import tqdm

from . import _native as native
from ._device import Device, create_runtime
from ._hub import checkpoint_folder
from ._native import lib

# Enough to fill a GPU. On the CPU, more only costs memory.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}


class Encoder:
    """Turns texts into vectors with a ModernBERT checkpoint, as sentence-transformers would.

    Args:
        model: A Hugging Face or sentence-transformers folder, or a name on the hub.
        device: "cpu", "cuda" or "cuda:N". There is no fallback from one to another.
        precision: "f32" on the CPU; "f16" (the default) or "bf16" on CUDA.
        revision: The branch, tag or commit to fetch from the hub.
        max_tokens: The most tokens in a batch. By default enough for the checkpoint's longest text.
        max_threads: The most threads for CPU work and tokenising.
        cache_dir: The folder for compiled kernels.

    Threads may share an encoder; their calls take turns.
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
        with ExitStack() as cleanup:
            memory = Device(device, cleanup)
            model_config = native.make(
                native.mbert_model_config,
                device=memory.kind,
                context=memory.context,
                precision=native.number("precision", precision, native.PRECISIONS),
                folder=checkpoint_folder(model, revision),
            )
            handle = lib.mbert_model_open(model_config)
            cleanup.callback(lib.mbert_model_destroy, handle)
            info = native.get_info(native.mbert_model_info, lib.mbert_model_get_info, handle)
            if max_tokens is None:
                max_tokens = max(info.max_length, _BATCH_TOKENS[device.partition(":")[0]])
            runtime = create_runtime(cache_dir, cleanup)
            config = native.make(
                native.mbert_config, model=handle, runtime=runtime, max_tokens=max_tokens, max_threads=max_threads
            )
            weights, workspace = lib.mbert_model_weights_size(handle), lib.mbert_workspace_size(config)
            self._stream = memory.create_stream()
            lib.mbert_model_load(handle, memory.allocate(weights), weights, self._stream)
            self._engine = lib.mbert_create(config, memory.allocate(workspace), workspace)
            cleanup.callback(lib.mbert_destroy, self._engine)
            self._close = weakref.finalize(self, cleanup.pop_all().close)
        # At exit, a daemon thread may still be encoding, and the process is about to give everything back anyway.
        self._close.atexit = False  # type: ignore[misc]  # a property, which the stubs take for a slot
        self._lock = threading.Lock()
        self.dimension: int = info.dimension
        """The length of each vector."""
        self.max_length: int = min(info.max_length, max_tokens)
        """The number of tokens at which texts are cut."""

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        normalize: bool | None = None,
        pooling: str | None = None,
        max_length: int | None = None,
        progress: bool = False,
    ) -> npt.NDArray[np.float32]:
        """One row for each text, in order. A single string gives a single vector.

        Args:
            texts: Any number of texts, of any length.
            prompt: Put before each text.
            prompt_name: One of the checkpoint's prompts. "query" and "document" always exist.
            normalize: Whether vectors get unit length. By default as the checkpoint says.
            pooling: "cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean" or "lasttoken". By default as the
                checkpoint says.
            max_length: Cuts texts at this many tokens.
            progress: Shows a progress bar.
        """
        encoded = [_utf8(index, text) for index, text in enumerate([texts] if isinstance(texts, str) else texts)]
        count = len(encoded)
        args = native.make(
            native.mbert_text_args,
            texts=(ctypes.c_char_p * count)(*encoded),
            lengths=(ctypes.c_uint64 * count)(*map(len, encoded)),
            count=count,
            prompt=prompt,
            prompt_name=prompt_name,
            normalize=normalize,
            pooling=native.number("pooling", pooling, native.POOLINGS),
            max_length=max_length,
        )
        vectors = np.empty((count, self.dimension), np.float32)

        def embed() -> None:
            with self._lock:
                lib.mbert_embed(self._engine, args, vectors.ctypes.data, vectors.size, self._stream)

        if count > 1 or progress:
            _run_interruptibly(embed, args, progress)
        else:
            embed()
        return vectors[0] if isinstance(texts, str) else vectors

    def close(self) -> None:
        """Frees the encoder's memory and threads now, instead of when it is collected."""
        with self._lock:
            self._close()

    def __enter__(self) -> "Encoder":
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __reduce__(self) -> str:
        raise TypeError("an Encoder cannot be copied or pickled; create one in each process")


def _utf8(index: int, text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"texts[{index}] is of type {type(text).__name__}; it must be a str")
    # A lone surrogate goes through, for the library to name.
    return text.encode(errors="surrogatepass")


def _run_interruptibly(call: Callable[[], None], args: native.mbert_text_args, show_progress: bool) -> None:
    """Runs `call` on another thread, since Python would swallow a Ctrl-C that it raised inside a C callback."""
    stop = threading.Event()
    with tqdm(total=args.count, unit="text", disable=not show_progress) as bar, ThreadPoolExecutor(1) as worker:

        def report(_user: int | None, done: int, _total: int) -> int:
            bar.update(done - bar.n)
            return stop.is_set()

        args.progress = native.ProgressCallback(report)
        try:
            worker.submit(call).result()
        finally:
            stop.set()
