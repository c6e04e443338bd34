"""Whole language models."""

import ctypes
import os
from collections.abc import Generator, Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from . import _native as native
from . import _prompts as prompts
from ._conversations import Conversations, DraftCounts, Reply, Request
from ._device import Device, create_runtime
from ._hub import checkpoint_folder
from ._inputs import in_order
from ._interrupts import Cancel
from ._logits import LogitsEngine
from ._native import InlayError, Status, lib
from ._owner import Owner
from ._prompts import Messages
from ._text_engine import Floats

_USUAL_CONTEXT = 8192
# How many drafts any model has room for, and how many one can have.
_USUAL_DRAFTS, _MOST_DRAFTS = 7, 15
# Enough to fill a GPU. On the CPU, more only delays a Ctrl-C.
_STEP_TOKENS = {"cpu": 256, "cuda": 2048}

Item = TypeVar("Item")


class LanguageModel(Owner):
    """Chats and continues text with Qwen3.5, Granite 4.0-H, Mamba-2 or Llama.

    Every call that generates takes these options. The first five default to the checkpoint's generation_config.json.

        temperature: 0 takes the likeliest token.
        top_k, top_p, min_p, repetition_penalty: As in transformers.
        presence_penalty: Is subtracted once from the logit of each token of the reply so far.
        max_new_tokens: By default as many as the context holds.
        seed: By default another for each call.
        stop: A string or a list of them, before which the text ends.
        allowed_ids: The only tokens that may be drawn.
        ignore_end_tokens: Goes on past the model's end tokens.
        reuse: False reads the whole prompt, even if an earlier call has read the start of it.
        drafts: How many guessed tokens each step may verify, which changes only the speed. By default the model's.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        device: str = "cpu",
        precision: str | None = None,
        *,
        revision: str | None = None,
        max_context: int | None = None,
        max_conversations: int = 4,
        max_threads: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        load_tokenizer: bool = True,
        drafts: int = 0,
    ) -> None:
        """Loads a checkpoint. Threads may share the result, and their replies are then drawn together.

        Args:
            model: A Hugging Face folder or a GGUF file, or on the hub "owner/name" or "owner/name/file.gguf". One
                without a tokenizer takes only ids.
            device: "cpu", "cuda" or "cuda:N". There is no fallback from one to another.
            precision: "int8" quantises plain matrices as they load. On the CPU, "f32" keeps the inputs of products
                exact and "bf16" rounds them; by default those of quantised matrices are rounded to 8 bits. On CUDA
                "bf16" or "f16", by default the checkpoint's.
            revision: The branch, tag or commit to fetch from the hub.
            max_context: The most tokens in a prompt and its reply. By default 8,192, or the checkpoint's limit.
            max_conversations: How many replies are drawn together. Each takes memory for `max_context` tokens.
            max_threads: The most threads for loading and CPU work.
            cache_dir: The folder for compiled kernels.
            load_tokenizer: False leaves the tokenizer unread, so that the model takes only ids.
            drafts: The default of that option, up to 15. Above 0, Qwen3.5's multi-token head is loaded and makes the
                drafts, if the checkpoint has one. Otherwise they come from the text so far.
        """
        super().__init__()
        if not 0 <= drafts <= _MOST_DRAFTS:
            raise ValueError(f"drafts is {drafts}; it must be from 0 to {_MOST_DRAFTS}")
        self._drafts = drafts
        with ExitStack() as cleanup:
            self._device = memory = Device(device, cleanup)
            folder = checkpoint_folder(model, revision)
            may_have_tokenizer = os.path.isfile(folder) or os.path.lexists(Path(folder, "tokenizer.json"))
            cancel = Cancel()
            model_config = native.make(
                native.lm_model_config,
                device=memory.kind,
                context=memory.context,
                precision=native.number("precision", precision, native.PRECISIONS),
                folder=folder,
                load_tokenizer=load_tokenizer and may_have_tokenizer,
                multi_token_head=-1 if drafts else 0,
                max_threads=max_threads,
                cancel=cancel.address,
            )
            self._model = lib.lm_model_open(model_config)
            cleanup.callback(lib.lm_model_destroy, self._model)
            self._info = native.get_info(native.lm_model_info, lib.lm_model_get_info, self._model)
            self._config = native.make(
                native.lm_config,
                model=self._model,
                runtime=create_runtime(cache_dir, cleanup),
                max_tokens=_STEP_TOKENS[device.partition(":")[0]],
                max_sequences=max_conversations,
                max_window=1 + max(drafts, _USUAL_DRAFTS),
                max_context=min(self._info.max_positions, _USUAL_CONTEXT) if max_context in (None, -1) else max_context,
                max_threads=max_threads,
            )
            weights, size = lib.lm_model_weights_size(self._model), lib.lm_chat_memory_size(self._config)
            self._stream = memory.create_stream()
            cancel.load(lib.lm_model_load, self._model, memory.allocate(weights), weights, self._stream)
            chat = lib.lm_chat_create(self._config, memory.allocate(size), size)
            cleanup.callback(lib.lm_chat_destroy, chat)
            self._conversations = Conversations(chat, max_conversations, memory, self._stream)
            self._logits: LogitsEngine | None = None
            self._logits_cleanup = cleanup.enter_context(ExitStack())
            self._cleanup.push(cleanup.pop_all())

    @property
    def vocabulary_size(self) -> int:
        """The width of a row of logits."""
        return int(self._info.vocabulary_size)

    @property
    def max_context(self) -> int:
        return int(self._config.max_context)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._info.has_chat_template)

    @property
    def has_multi_token_head(self) -> bool:
        """Whether one is loaded."""
        return bool(self._info.has_multi_token_head)

    @property
    def draft_counts(self) -> DraftCounts:
        """How many drafts all replies so far have verified, and how many of those they have accepted."""
        return self._conversations.drafts

    @property
    def end_tokens(self) -> list[int]:
        with self._lock:
            ids = (ctypes.c_int32 * lib.lm_model_end_tokens(self._model, None, 0))()
            lib.lm_model_end_tokens(self._model, ids, len(ids))
        return list(ids)

    def chat(
        self,
        messages: Messages,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Generator[str, None, None]:
        """Yields the assistant's reply in pieces. Closing the generator cancels it.

        Args:
            messages: The whole conversation, as dicts with a "role" and a "content". They stay text, whatever control
                tokens they spell.
            variables: For the chat template, such as {"enable_thinking": False} or {"tools": [...]}.
        """
        request = self._request(prompts.of_messages(messages, variables), max_new_tokens, temperature, options)
        return self._follow(request, request.pieces)

    def generate(
        self, text: str, max_new_tokens: int | None = None, temperature: float | None = None, **options: Any
    ) -> Generator[str, None, None]:
        """Yields the continuation of a plain text in pieces."""
        request = self._request(prompts.of_text(text), max_new_tokens, temperature, options)
        return self._follow(request, request.pieces)

    def generate_ids(
        self, ids: Iterable[int], max_new_tokens: int | None = None, temperature: float | None = None, **options: Any
    ) -> Generator[int, None, None]:
        """Yields the ids that follow. Like transformers, it yields an end token and then stops."""
        prompt = prompts.of_ids(prompts.id_array("ids", ids, self.vocabulary_size))
        request = self._request(prompt, max_new_tokens, temperature, options)
        return self._follow(request, request.ids)

    def chat_batch(
        self, conversations: Iterable[Messages], *, variables: Mapping[str, Any] | None = None, **options: Any
    ) -> list[Reply]:
        """A reply to each conversation, in order. Each has the seed after that of the one before."""
        listed = in_order("conversations", conversations, "lists of messages")
        return self._batch("conversations", [prompts.of_messages(one, variables) for one in listed], options)

    def generate_batch(self, texts: Iterable[str], **options: Any) -> list[Reply]:
        """The same for plain texts."""
        return self._batch("texts", [prompts.of_text(text) for text in in_order("texts", texts, "str")], options)

    def logits(self, ids: Iterable[int]) -> Floats:
        """A row for each token, with the logits of the one after it. The checkpoint's positions bound the length."""
        array, most = prompts.id_array("ids", ids, self.vocabulary_size), self._info.max_positions
        if len(array) > most:
            message = f"ids has {len(array)} tokens, but the checkpoint's context holds {most}; pass fewer"
            raise InlayError(message, Status.INVALID_ARGUMENT)
        with self._lock:
            if self._logits is None or self._logits.context < len(array):
                self._logits = None
                self._logits_cleanup.close()
                engine = LogitsEngine(
                    self._config, max(len(array), self.max_context), self.vocabulary_size, self._device
                )
                self._logits = self._logits_cleanup.enter_context(engine)
            return self._logits.run(array, self._stream)

    def tokenize(self, text: str, *, add_special_tokens: bool = True, parse_control_tokens: bool = False) -> list[int]:
        """Only with `parse_control_tokens` does a text such as "<|im_end|>" become that token."""
        return self._tokenize(prompts.of_text(text, add_special_tokens, parse_control_tokens))

    def tokenize_chat(
        self, messages: Messages, *, variables: Mapping[str, Any] | None = None, add_generation_prompt: bool = True
    ) -> list[int]:
        """The ids that `chat` gives the model."""
        return self._tokenize(prompts.of_messages(messages, variables, add_generation_prompt))

    def detokenize(self, ids: Iterable[int], *, keep_special_tokens: bool = False) -> str:
        array = prompts.id_array("ids", ids, self.vocabulary_size)
        given = self._model, array.ctypes.data, len(array), keep_special_tokens
        with self._lock:
            text = ctypes.create_string_buffer(lib.lm_detokenize(*given, None, 0) + 1)
            lib.lm_detokenize(*given, text, len(text))
        return text.raw[:-1].decode()

    def _tokenize(self, prompt: native.lm_prompt) -> list[int]:
        with self._lock:
            ids = np.empty(lib.lm_tokenize(self._model, prompt, None, 0), np.int32)
            return ids[: lib.lm_tokenize(self._model, prompt, ids.ctypes.data, ids.size)].tolist()

    def _request(
        self, prompt: native.lm_prompt, max_new_tokens: int | None, temperature: float | None, options: dict[str, Any]
    ) -> Request:
        return Request(prompt, self._turn(max_new_tokens=max_new_tokens, temperature=temperature, **options))

    def _turn(self, drafts: int | None = None, **options: Any) -> native.lm_turn:
        drafts, most = self._drafts if drafts is None else drafts, self._config.max_window - 1
        if drafts > most:
            raise ValueError(
                f"drafts is {drafts}, but this model has room for {most}; pass fewer, or open it with "
                f"LanguageModel(drafts={min(drafts, _MOST_DRAFTS)})"
            )
        return prompts.turn(self.vocabulary_size, drafts=drafts, **options)

    def _advance(self) -> None:
        with self._lock:
            self._conversations.advance()

    def _follow(self, request: Request, items: list[Item]) -> Generator[Item, None, None]:
        """Yields the request's pieces or its ids as they come."""
        given = 0
        try:
            self._conversations.waiting.append(request)
            while request.outcome is None or given < len(items):
                if given < len(items):
                    given += 1
                    yield items[given - 1]
                else:
                    self._advance()
        finally:
            request.is_abandoned = True
        if isinstance(request.outcome, InlayError):
            raise request.outcome
        if request.outcome.end == "context_full":
            raise InlayError(
                f"the context is full: the reply was cut at max_context, {self.max_context} tokens with the prompt; "
                "shorten the prompt, lower max_new_tokens or raise max_context",
                Status.INVALID_ARGUMENT,
            )

    def _batch(self, name: str, all_prompts: list[native.lm_prompt], options: dict[str, Any]) -> list[Reply]:
        turn, replies = self._turn(**options), []
        requests = [Request(prompt, native.lm_turn.from_buffer_copy(turn)) for prompt in all_prompts]
        for index, request in enumerate(requests):
            request.turn.seed = turn.seed + index
        try:
            self._conversations.waiting.extend(requests)
            for index, request in enumerate(requests):
                while request.outcome is None:
                    self._advance()
                if isinstance(request.outcome, InlayError):
                    raise InlayError(f"{name}[{index}]: {request.outcome}", request.outcome.status)
                replies.append(request.outcome)
        finally:
            # Under the lock, since the copies point into `turn`.
            with self._lock:
                for request in requests:
                    request.is_abandoned = True
        return replies
