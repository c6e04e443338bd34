"""What Encoder and Reranker share: a loaded ModernBERT checkpoint, one engine, and calls on lists of texts."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _native as native
from ._device import Device, create_runtime
from ._inputs import in_order
from ._interrupts import Cancel
from ._native import lib
from ._owner import Owner

# Enough to fill a GPU. On the CPU, more only costs memory.
_BATCH_TOKENS = {"cpu": 2048, "cuda": 32768}
# A call on so few bytes is done before Ctrl-C would be missed, and is spared the 100 microseconds of a thread.
_QUICK_BYTES = {native.DEVICES["cpu"]: 1024, native.DEVICES["cuda"]: 64 << 10}
# A text's special tokens take as long as so many bytes of it.
_FRAMING_BYTES = 8

Floats = npt.NDArray[np.float32]


class TextEngine(Owner):
    """A subclass calls `_load` before its first call."""

    def _load(
        self,
        folder: str,
        device: str,
        precision: str | None,
        max_tokens: int | None,
        max_threads: int | None,
        cache_dir: str | os.PathLike[str] | None,
    ) -> None:
        with ExitStack() as cleanup:
            memory = self._memory = Device(device, cleanup)
            cancel = Cancel()
            model_config = native.make(
                native.mbert_model_config,
                device=memory.kind,
                context=memory.context,
                precision=native.number("precision", precision, native.PRECISIONS),
                folder=folder,
                max_threads=max_threads,
                cancel=cancel.address,
            )
            handle = lib.mbert_model_open(model_config)
            cleanup.callback(lib.mbert_model_destroy, handle)
            info = native.get_info(native.mbert_model_info, lib.mbert_model_get_info, handle)
            self._describe(handle, info)
            if max_tokens is None:
                max_tokens = max(info.max_length, _BATCH_TOKENS[device.partition(":")[0]])
            runtime = create_runtime(cache_dir, cleanup)
            config = native.make(
                native.mbert_config, model=handle, runtime=runtime, max_tokens=max_tokens, max_threads=max_threads
            )
            weights, workspace = lib.mbert_model_weights_size(handle), lib.mbert_workspace_size(config)
            self._stream = memory.create_stream()
            cancel.load(lib.mbert_model_load, handle, memory.allocate(weights), weights, self._stream)
            self._create_engine(config, workspace, cleanup)
            self._cleanup.push(cleanup.pop_all())
        self._max_length: int = min(info.max_length, max_tokens)

    def _start_in_process(self) -> None:
        """A forked child shares the weights, but needs an engine with threads of its own."""
        super()._start_in_process()
        self._own_engine: int | None = None
        self._engine_cleanup = ExitStack()
        self._last_call = threading.local()

    def _create_engine(self, config: native.mbert_config, workspace_size: int, owner: ExitStack) -> int:
        """It replaces the one that this process had."""
        with ExitStack() as cleanup:
            workspace = self._memory.allocate(workspace_size)
            cleanup.callback(lib.inlay_free, self._memory.handle, workspace)
            engine: int = lib.mbert_create(config, workspace, workspace_size)
            cleanup.callback(lib.mbert_destroy, engine)
            self._engine_cleanup.close()
            self._engine_cleanup = owner.enter_context(cleanup.pop_all())
        self._own_engine, self._config = engine, config
        return engine

    @property
    def _engine(self) -> int:
        """Needs the lock."""
        config = self._config
        return self._own_engine or self._create_engine(config, lib.mbert_workspace_size(config), self._cleanup)

    @property
    def max_length(self) -> int:
        """The number of tokens at which texts are cut, unless a call gives its own `max_length`."""
        return self._max_length

    @property
    def cut_count(self) -> int:
        """How many texts or pairs of this thread's last call were too long, and lost their ends."""
        return getattr(self._last_call, "cut_count", 0)

    def _describe(self, model: int, info: native.mbert_model_info) -> None:
        """Notes what the subclass needs of the checkpoint, or refuses it before its weights are read."""
        raise NotImplementedError

    def _fill(self, function: Callable[..., int], args: native.mbert_text_args, out: Floats, progress: bool) -> Floats:
        def call() -> None:
            with self._lock:
                function(self._engine, args, out.ctypes.data, out.size, self._stream)

        cancel, cut_count = Cancel(), ctypes.c_int64()
        args.cancel, args.cut_count = cancel.address, ctypes.addressof(cut_count)
        size = sum(sum(lengths[: args.count]) for lengths in (args.lengths, args.second_lengths) if lengths)
        size += args.count * (len(args.prompt or b"") + _FRAMING_BYTES)
        with _progress_bar(args) if progress else nullcontext():
            # Python would swallow a Ctrl-C that it raised inside the bar's callback.
            cancel.run(call, progress or size > _QUICK_BYTES[self._memory.kind])
        self._last_call.cut_count = cut_count.value
        return out


def text_list(texts: str | Iterable[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else in_order("texts", texts, "str")


def text_args(
    texts: Sequence[object], seconds: Sequence[object] | None = None, **fields: Any
) -> native.mbert_text_args:
    for prefix, some in [("", texts)] if seconds is None else [("", texts), ("second_", seconds)]:
        encoded = [_utf8(f"{prefix}texts", index, text) for index, text in enumerate(some)]
        fields[f"{prefix}texts"] = (ctypes.c_char_p * len(some))(*encoded)
        fields[f"{prefix}lengths"] = (ctypes.c_uint64 * len(some))(*map(len, encoded))
    return native.make(native.mbert_text_args, count=len(texts), **fields)


def _utf8(name: str, index: int, text: object) -> bytes:
    if not isinstance(text, str):
        raise TypeError(f"{name}[{index}] is of type {type(text).__name__}; it must be a str")
    # A lone surrogate goes through, for the library to name.
    return text.encode(errors="surrogatepass")


@contextmanager
def _progress_bar(args: native.mbert_text_args) -> Iterator[None]:
    from tqdm.auto import tqdm  # a host's own Python, such as Blender's, may lack it

    with tqdm(total=args.count, unit="text") as bar:

        def report(_user: int | None, done: int, _total: int) -> int:
            bar.update(done - bar.n)
            return 0

        args.progress = native.inlay_progress_callback(report)
        yield
