"""ModernBERT embeddings, with the interface of a SentenceTransformer."""

import copy
import copyreg
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from . import _native as native
from . import _vectors
from ._device import gpus
from ._encoder_pool import Embedded, EncoderPool
from ._hub import checkpoint_folder
from ._inputs import also_called, check_choice, in_order, positive
from ._native import InlayError, Status, lib
from ._sentence_folder import SentenceFolder
from ._text_engine import Floats, TextEngine, text_args, text_list

# The attributes that mean nothing in another process.
_HANDLES = {"_lock", "_cleanup", "_finalizer", "_memory", "_stream", "_config", "_own_engine", "_engine_cleanup"}
_HANDLES |= {"_last_call"}

_takes_texts = also_called("texts", "inputs", "sentences")


class Encoder(TextEngine):
    """Turns texts into vectors with a ModernBERT checkpoint, and can stand where a SentenceTransformer does.

    A pickle or a copy has the settings and not the weights. It loads those from the same files at its first call.
    """

    @also_called("model", "model_name_or_path")
    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str | None = "cpu",
        precision: str | None = None,
        *,
        revision: str | None = None,
        max_tokens: int | None = None,
        max_threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        prompts: Mapping[str, str | None] | None = None,
        default_prompt_name: str | None = None,
        similarity_fn_name: str | None = None,
        truncate_dim: int | None = None,
        cache_folder: str | os.PathLike[str] | None = None,
        token: str | bool | None = None,
        local_files_only: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        """Loads a checkpoint. Threads may share the result; their calls take turns.

        Args:
            model: A Hugging Face or sentence-transformers folder, or a name on the hub.
            device: "cpu" (also for None), "cuda" or "cuda:N". There is no fallback from one to another.
            precision: On the CPU "f32" (the default), "bf16" or "int8". On CUDA "f16" (the default), "bf16", "f32",
                "tf32", "int8" or "fp8".
            revision: The branch, tag or commit to fetch from the hub.
            max_tokens: The most tokens in a batch. By default enough for the longest text.
            max_threads: The most threads for loading, CPU work and tokenising.
            cache_dir: The folder for compiled kernels.
            prompts, default_prompt_name, similarity_fn_name, truncate_dim: Take precedence over the checkpoint's. Each
                is also an attribute.
            cache_folder, token, local_files_only: Where the hub's files are kept, the access token, and whether to stay
                offline.
            trust_remote_code: Inlay runs no code of a checkpoint's, so this refuses one that has its own model.
        """
        super().__init__()
        self._device, self._precision = str(device or "cpu"), precision
        self._max_tokens, self._max_threads = max_tokens, max_threads
        self._cache_dir = cache_dir and os.path.abspath(cache_dir)
        hub = {"cache_dir": cache_folder, "token": token, "local_files_only": local_files_only}
        folder = checkpoint_folder(model, revision, **hub)
        with ExitStack() as on_error:
            on_error.callback(self.close)
            self._load_from(folder)
            self._folder = SentenceFolder(model, folder)
            if trust_remote_code and self._folder.names_own_code():
                cause = "trust_remote_code is set and config.json has an auto_map, but Inlay runs only plain ModernBERT"
                raise InlayError(cause, Status.UNSUPPORTED)
            saved = self._folder.settings
            self.prompts = _merged_prompts(saved.get("prompts") or {}, prompts or {})
            self._default_prompt_name: str | None = saved.get("default_prompt_name")
            if default_prompt_name is not None:
                self.default_prompt_name = default_prompt_name
            # As in sentence-transformers, a saved name that is not known means the cosine.
            known = saved.get("similarity_fn_name") in _vectors.SIMILARITIES
            self.similarity_fn_name = similarity_fn_name or (saved["similarity_fn_name"] if known else None)
            self.truncate_dim = saved.get("truncate_dim") if truncate_dim is None else truncate_dim
            self.max_seq_length = None
            on_error.pop_all()

    def _load_from(self, folder: str) -> None:
        self._load(folder, self._device, self._precision, self._max_tokens, self._max_threads, self._cache_dir)

    def _describe(self, model: int, info: native.mbert_model_info) -> None:
        if not info.dimension:
            raise InlayError(
                "the checkpoint is a reranker and gives no vectors; use inlay.Reranker", Status.UNSUPPORTED
            )
        self._max_dimension: int = info.max_dimension
        self._longest: int = min(info.max_positions, self._max_tokens or info.max_positions)

    def __reduce__(self) -> Any:
        state = {name: value for name, value in vars(self).items() if name not in _HANDLES}
        return copyreg.__newobj__, (type(self),), state  # type: ignore[attr-defined]  # missing from the stubs

    def __setstate__(self, state: dict[str, Any]) -> None:
        """It loads nothing, since `multiprocessing.Pool` waits for ever for a task that fails to unpickle."""
        super().__init__()
        vars(self).update(state)

    @property
    def device(self) -> str:
        """As given to the constructor."""
        return self._device

    @property
    def dimension(self) -> int:
        """The length of each vector, unless a call gives its own `dimension` or `truncate_dim`."""
        return min(self._truncate_dim or self._max_dimension, self._max_dimension)

    def get_embedding_dimension(self) -> int:
        """`dimension`."""
        return self.dimension

    get_sentence_embedding_dimension = get_embedding_dimension

    @property
    def truncate_dim(self) -> int | None:
        """The most values that are kept of each vector, or None for all."""
        return self._truncate_dim

    @truncate_dim.setter
    def truncate_dim(self, kept: int | None) -> None:
        self._truncate_dim = positive("truncate_dim", kept)

    @contextmanager
    def truncate_embeddings(self, truncate_dim: int | None) -> Iterator[None]:
        """Sets `truncate_dim` within a `with` block."""
        before, self.truncate_dim = self.truncate_dim, truncate_dim
        try:
            yield
        finally:
            self.truncate_dim = before

    @property
    def max_length(self) -> int:
        """The number of tokens at which texts are cut, unless a call gives its own `max_length`."""
        return self._chosen_length or self._max_length

    @property
    def max_seq_length(self) -> int:
        """`max_length`, under the name by which it can be set. None restores the checkpoint's."""
        return self.max_length

    @max_seq_length.setter
    def max_seq_length(self, tokens: int | None) -> None:
        if (positive("max_seq_length", tokens) or 0) > self._longest:
            limit = f"the checkpoint's positions and max_tokens allow at most {self._longest}"
            raise ValueError(f"max_seq_length is {tokens}; {limit}")
        self._chosen_length = tokens

    @property
    def prompts(self) -> dict[str, str]:
        """The text for each `prompt_name`. It may be edited."""
        return self._prompts

    @prompts.setter
    def prompts(self, prompts: dict[str, str]) -> None:
        self._prompts = _merged_prompts({}, prompts)

    @property
    def default_prompt_name(self) -> str | None:
        """For a call that names no prompt."""
        return self._default_prompt_name

    @default_prompt_name.setter
    def default_prompt_name(self, name: str | None) -> None:
        if name is not None:
            check_choice("default_prompt_name", name, self.prompts)
        self._default_prompt_name = name

    @property
    def similarity_fn_name(self) -> str:
        """What `similarity` computes: "cosine", "dot", or the negated "euclidean" or "manhattan" distance."""
        return self._similarity

    @similarity_fn_name.setter
    def similarity_fn_name(self, name: str | None) -> None:
        # sentence-transformers has an enum of these names.
        chosen: str = getattr(name, "value", name or "cosine")
        check_choice("similarity_fn_name", chosen, _vectors.SIMILARITIES)
        self._similarity = chosen

    def similarity(self, embeddings1: Any, embeddings2: Any) -> Any:
        """Of each vector of the first with each of the second. A tensor if either is one, otherwise an array."""
        return _vectors.similarity(self._similarity, embeddings1, embeddings2)

    def similarity_pairwise(self, embeddings1: Any, embeddings2: Any) -> Any:
        """The diagonal of `similarity`."""
        return _vectors.similarity_pairwise(self._similarity, embeddings1, embeddings2)

    @_takes_texts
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
        batch_size: int | None = None,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        show_progress_bar: bool | None = None,
        precision: str | None = "float32",
        output_value: str | None = "sentence_embedding",
        convert_to_numpy: bool = True,
        convert_to_tensor: bool = False,
        device: str | Sequence[str] | None = None,
        pool: EncoderPool | None = None,
        chunk_size: int | None = None,
    ) -> Floats | Any:
        """One row for each text, in order. A single string gives a single vector.

        Args:
            texts: Any number of texts, of any length.
            prompt: Put before each text.
            prompt_name: One of `prompts`. "query" and "document" always exist.
            normalize: Whether vectors get unit length. By default as the checkpoint says, which is before any cut.
            pooling: "cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean" or "lasttoken". By default as the
                checkpoint says.
            dimension: Keeps exactly this many values of each vector, for a Matryoshka model.
            max_length: Cuts texts at this many tokens.
            progress, show_progress_bar: Either shows a progress bar.
            batch_size: Has no effect, since batches are packed up to the constructor's `max_tokens`.
            normalize_embeddings: True is `normalize=True`. False leaves the choice to the checkpoint.
            truncate_dim: Keeps at most this many values.
            precision: Of the result: "float32", "int8", "uint8", "binary" or "ubinary". The steps of the 8-bit types
                span this call's vectors.
            output_value: Only "sentence_embedding".
            convert_to_numpy: False gives a list of tensors.
            convert_to_tensor: Gives a tensor on `device`.
            device: The encoder's own, or a list of devices for a pool that lasts for this call.
            pool, chunk_size: From `start_multi_process_pool`, and how many texts a device takes at a time.
        """
        positive("batch_size", batch_size)
        positive("chunk_size", chunk_size)
        check_choice("precision", precision or "float32", _vectors.PRECISIONS)
        check_choice("output_value", output_value, ["sentence_embedding"])
        if normalize_embeddings and normalize is False:
            raise ValueError("normalize is False and normalize_embeddings is True; give one")
        listed, progress = text_list(texts), progress or bool(show_progress_bar)
        fields: dict[str, Any] = {
            "prompt": self._prompt(prompt, prompt_name),
            "normalize": True if normalize_embeddings else normalize,
            "pooling": native.number("pooling", pooling, native.POOLINGS),
            "dimension": self._kept_values(dimension, truncate_dim),
            "max_length": self._chosen_length if max_length is None else max_length,
        }
        with self._pool_for(pool, device) as pool:
            if pool and listed:
                vectors, self._last_call.cut_count = pool.embed(listed, fields, chunk_size, progress)
            else:
                vectors, _ = self._embed(listed, fields, progress)
        result: Any = _vectors.quantise(vectors, precision or "float32")
        if convert_to_tensor or not convert_to_numpy:
            import torch  # nothing else needs it

            result = torch.from_numpy(result).to(self._device)
            result = result if convert_to_tensor else list(result)
        return result[0] if isinstance(texts, str) else result

    @_takes_texts
    def encode_query(self, texts: str | Iterable[str], **options: Any) -> Floats | Any:
        """`encode`, with the prompt for queries unless another is given."""
        return self.encode(texts, **_with_prompt("query", options))

    @_takes_texts
    def encode_document(self, texts: str | Iterable[str], **options: Any) -> Floats | Any:
        """`encode`, with the prompt for documents unless another is given."""
        return self.encode(texts, **_with_prompt("document", options))

    @_takes_texts
    def encode_multi_process(self, texts: str | Iterable[str], pool: EncoderPool, **options: Any) -> Floats | Any:
        """`encode` on a pool."""
        return self.encode(texts, pool=pool, **options)

    def start_multi_process_pool(self, target_devices: Sequence[str] | None = None) -> EncoderPool:
        """An engine on each device, which threads of this process drive. This encoder serves as one of them.

        By default there is one for each GPU if this encoder is on CUDA, and otherwise no other.
        """
        if target_devices is None:
            target_devices = ["cpu"] if self._device == "cpu" else [f"cuda:{gpu.index}" for gpu in gpus()]
        workers: list[Encoder] = []
        with ExitStack() as cleanup:
            for device in map(str, in_order("target_devices", target_devices, "devices")):
                if self._is_on(device) and self not in workers:
                    workers.append(self)
                else:
                    workers.append(cleanup.enter_context(copy.copy(self)))
                    workers[-1]._device = device
                workers[-1]._load_once()
            if not workers:
                raise ValueError("target_devices is empty; name at least one device")
            return EncoderPool(self, [worker._embed for worker in workers], cleanup.pop_all())

    @staticmethod
    def stop_multi_process_pool(pool: EncoderPool) -> None:
        """Frees the engines that the pool has added."""
        pool.close()

    @contextmanager
    def _pool_for(self, pool: EncoderPool | None, device: str | Sequence[str] | None) -> Iterator[EncoderPool | None]:
        if pool is not None:
            if getattr(pool, "owner", None) is not self:
                raise ValueError("pool is not this encoder's; take one from its start_multi_process_pool")
            yield pool
        elif isinstance(device, list | tuple):
            with closing(self.start_multi_process_pool(device)) as pool:
                yield pool
        elif device is None or self._is_on(str(device)):
            yield None
        else:
            raise ValueError(f"device is {device!r}, but the encoder is on {self._device}; give it to the constructor")

    def _is_on(self, device: str) -> bool:
        return device.removesuffix(":0") == self._device.removesuffix(":0")

    def _prompt(self, text: str | None, name: str | None) -> str:
        if text is not None and name is not None:
            raise InlayError("both prompt and prompt_name are set; give one", Status.INVALID_ARGUMENT)
        name = self._default_prompt_name if name is None else name
        if text is not None or name is None:
            return text or ""
        if name not in self._prompts:
            cause = f"prompt_name is {name!r}, but the prompts are {list(self._prompts)}; use one, or give a prompt"
            raise InlayError(cause, Status.INVALID_ARGUMENT)
        return self._prompts[name] or ""

    def _kept_values(self, dimension: int | None, truncate_dim: int | None) -> int:
        if dimension is None:
            return min(positive("truncate_dim", truncate_dim) or self.dimension, self._max_dimension)
        if truncate_dim is not None:
            raise ValueError("both dimension and truncate_dim are set; give one")
        if not 1 <= dimension <= self._max_dimension:
            raise ValueError(f"dimension is {dimension}; it must be from 1 to {self._max_dimension}")
        return dimension

    def _load_once(self) -> None:
        with self._lock:
            if not self._finalizer.alive:
                raise InlayError("the encoder was closed, and its engine destroyed", Status.INVALID_HANDLE)
            if not hasattr(self, "_config"):
                self._load_from(self._folder.find_again())

    def _embed(self, texts: list[str], fields: dict[str, Any], progress: bool = False) -> Embedded:
        args = text_args(texts, **fields)
        with self._lock:
            self._load_once()
            if self._config.max_tokens < args.max_length <= self._longest:
                larger = native.mbert_config.from_buffer_copy(self._config)
                larger.max_tokens = self._longest
                self._create_engine(larger, lib.mbert_workspace_size(larger), self._cleanup)
        vectors = self._fill(lib.mbert_embed, args, np.empty((args.count, args.dimension), np.float32), progress)
        return vectors, self.cut_count


def _merged_prompts(saved: Mapping[str, str | None], given: Mapping[str, str | None]) -> dict[str, str]:
    """As in the library, documents take the first of three names."""
    prompts = {name: text or "" for name, text in {**given, **saved}.items()}
    prompts |= {name: text for name, text in given.items() if text is not None}
    document = next((prompts[name] for name in ("document", "passage", "corpus") if name in prompts), "")
    return {"query": "", "document": document, **prompts}


def _with_prompt(name: str, options: dict[str, Any]) -> dict[str, Any]:
    chosen = options.get("prompt") is not None or options.get("prompt_name") is not None
    return options if chosen else {**options, "prompt_name": name}
