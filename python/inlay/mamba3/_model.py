"""Inference."""

import ctypes
import operator
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import _native as native
from .._inputs import in_order
from .._native import InlayError, Status, lib
from .._pools import Batch, on_slots
from .._torch import Engines, address, current_stream, scratch
from ._opened import Opened, Source

# How much of a prompt is prefilled at a time.
_PROMPT_PIECE = 8192


class Model(Opened):
    """A loaded model. Calls run on PyTorch's current stream, and can be captured.

    Args:
        source: A checkpoint's folder, file or hub name, or a `Shape` for new weights from `seed`.
        precision: "f32" on the CPU; "bf16" (the default), "f16", "f32" or "tf32" on CUDA.
        a_activation: "heavy_tail" (the default) or "softplus", for a checkpoint that does not say.
    """

    def __init__(
        self,
        source: Source,
        device: str | torch.device,
        precision: str | None = None,
        *,
        seed: int = 0,
        a_activation: str | None = None,
    ) -> None:
        super().__init__(source, device, precision, seed, a_activation)
        weights = scratch(lib.m3_model_weights_size(self._model), self.device)
        self._cancel.load(lib.m3_model_load, self._model, weights.data_ptr(), len(weights), current_stream(self.device))
        self._weights, self._engines = weights, Engines("m3_engine", native.m3_engine_config)
        self._cleanup.callback(self._engines.close)
        self._capture_stream = torch.cuda.Stream(self.device) if self.device.type == "cuda" else None

    def close(self) -> None:
        super().close()
        self._weights = self._new(0)

    def _call(self, function: Callable[..., Any], args: ctypes.Structure, **capacities: int) -> None:
        with self._lock:
            self._engines.call(function, args, self.device, {"model": self._model}, {"max_tokens": 1, **capacities})

    def _run(
        self,
        function: Callable[..., Any],
        states: Tensor,
        inputs: Tensor,
        batch: Batch | None,
        last_only: bool,
        hidden: bool,
        out: Tensor | None,
    ) -> Tensor:
        call = self._arguments(inputs, batch, function is lib.m3_step)
        name, width = (
            ("hidden", self.shape.hidden_size)
            if hidden or not self.shape.logits_size
            else ("logits", self.shape.logits_size)
        )
        shape = [*([call.fields["sequences"]] if last_only else call.leading), width]
        out = self._new(*shape) if out is None else out
        call.dense(name, out, shape, torch.float32)
        with call.raising_faults():
            args = native.make(native.m3_args, last_only=last_only, **self._pool(states), **call.fields)
            self._call(function, args, **call.capacities)
        return out

    def _pool(self, states: Tensor) -> dict[str, int]:
        start = address("states", states, [len(states), self.shape.slot_values], torch.float32, self.device)
        return {"states": start, "slot_count": len(states)}

    def prefill(
        self,
        states: Tensor,
        inputs: Tensor,
        batch: Batch | None = None,
        *,
        last_only: bool = False,
        hidden: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """Moves `states` on by token ids [sequences, length], or by features with one more axis.

        Returns float32 logits, or with `hidden` or without a head the final norm's result: for every token, or with
        `last_only` for each sequence's last. Outside a capture, it waits to check ids, slots and offsets, unless the
        batch has a status word.
        """
        return self._run(lib.m3_prefill, states, inputs, batch, last_only, hidden, out)

    def burn_in(
        self,
        states: Tensor,
        inputs: Tensor,
        batch: Batch | None = None,
        *,
        last_only: bool = False,
        hidden: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The same token by token, with the step's arithmetic."""
        return self._run(lib.m3_burn_in, states, inputs, batch, last_only, hidden, out)

    def step(
        self,
        states: Tensor,
        inputs: Tensor,
        batch: Batch | None = None,
        *,
        hidden: bool = False,
        out: Tensor | None = None,
    ) -> Tensor:
        """The same for one token of each sequence, without the length axis."""
        return self._run(lib.m3_step, states, inputs, batch, False, hidden, out)

    def _run_on_slots(
        self,
        function: Callable[..., Any],
        states: Tensor,
        slots: Tensor,
        destinations: Tensor | None,
        status: Tensor | None,
    ) -> None:
        call = on_slots(slots, destinations, status, torch.float32)
        address("slots", slots, [len(slots)], torch.int32, self.device)
        with call.raising_faults():
            fields = {name: call.fields.get(name) for name in ("slots", "destination_slots", "status")}
            args = native.make(native.m3_state_args, count=len(slots), **self._pool(states), **fields)
            self._call(function, args, max_sequences=max(len(slots), 1))

    def reset(self, states: Tensor, slots: Tensor, status: Tensor | None = None) -> None:
        """Makes the int32 `slots` those of new sequences."""
        self._run_on_slots(lib.m3_state_reset, states, slots, None, status)

    def copy(self, states: Tensor, slots: Tensor, destination_slots: Tensor, status: Tensor | None = None) -> None:
        self._run_on_slots(lib.m3_state_copy, states, slots, destination_slots, status)

    def save_state(self, state: Tensor) -> bytes:
        """One slot of a pool, in a form that any later release loads into the same weights on any device."""
        saved, slot = ctypes.create_string_buffer(self._info.saved_state_size), self._pool(state[None])["states"]
        lib.m3_state_save(self._model, slot, saved, len(saved), current_stream(self.device))
        return saved.raw

    def load_state(self, state: Tensor, saved: bytes, *, any_weights: bool = False) -> None:
        """Fills one slot. A state that other weights made is refused, unless `any_weights` allows it."""
        load, data = lib.m3_state_load_any_weights if any_weights else lib.m3_state_load, memoryview(saved).tobytes()
        load(self._model, self._pool(state[None])["states"], data, len(data), current_stream(self.device))

    def sample(
        self,
        logits: Tensor,
        seeds: Tensor | None = None,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        out: Tensor | None = None,
    ) -> Tensor:
        """Draws int32 [sequences]. With a temperature, each draw moves on its entry of int64 `seeds` [sequences].

        Without `seeds`, they come from PyTorch's generator.
        """
        count = len(logits)
        seeds = self._new_seeds(count) if seeds is None and temperature else seeds
        out = torch.empty(count, dtype=torch.int32, device=self.device) if out is None else out
        args = native.make(
            native.m3_sample_args,
            sequences=count,
            logits=address("logits", logits, [count, self.shape.output_size], torch.float32, self.device),
            seeds=None if seeds is None else address("seeds", seeds, [count], torch.int64, self.device),
            token_ids=address("out", out, [count], torch.int32, self.device),
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
        )
        self._call(lib.m3_sample, args, max_sequences=max(count, 1))
        return out

    def _new_seeds(self, count: int) -> Tensor:
        return torch.randint(2**63 - 1, [count], device=self.device)

    def generate_ids(
        self,
        prompt: Sequence[int],
        max_new_tokens: int,
        *,
        temperature: float = 0,
        top_k: int = 0,
        top_p: float = 1,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Yields the tokens that follow a prompt. On CUDA each is one replay of a graph.

        Without a `seed`, it comes from PyTorch's generator.
        """
        prompt = [operator.index(token) for token in in_order("prompt", prompt, "token ids")]
        if not prompt or not 0 <= min(prompt) <= max(prompt) < self.shape.vocabulary_size:
            raise ValueError(
                f"the prompt must have tokens, all within the model's vocabulary of {self.shape.vocabulary_size}"
            )
        states = self.new_states(1)
        seeds = self._new_seeds(1) if seed is None and temperature else torch.tensor([seed or 0], device=self.device)
        batch = Batch(status=torch.zeros(1, dtype=torch.int32, device=self.device))
        for piece in torch.tensor([prompt], device=self.device).split(_PROMPT_PIECE, 1):
            logits = self.prefill(states, piece, batch, last_only=True)
        token = self.sample(logits, seeds, temperature=temperature, top_k=top_k, top_p=top_p)

        def advance() -> None:
            self.step(states, token, batch, out=logits)
            self.sample(logits, seeds, temperature=temperature, top_k=top_k, top_p=top_p, out=token)

        replay = advance
        if self._capture_stream is not None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=self._capture_stream):
                advance()
            replay = graph.replay
        for index in range(max_new_tokens):
            if index > 0:
                with self._lock:
                    self._check_open()
                    replay()
            if (drawn := int(token)) < 0:
                raise InlayError("the logits are not finite; try a wider precision", Status.NON_FINITE)
            yield drawn

    def generate(
        self,
        prompt: str,
        tokenizer: str | os.PathLike[str],
        max_new_tokens: int = 256,
        *,
        stop_ids: Collection[int] | None = None,
        **sampling: Any,
    ) -> Iterator[str]:
        """Yields the text that follows a prompt, as soon as it has whole characters.

        Args:
            tokenizer: The path of a tokenizer.json.
            stop_ids: The tokens that end the text. By default the tokenizer's special ones.
            sampling: As for `generate_ids`.
        """
        from tokenizers import Tokenizer, decoders

        if not isinstance(prompt, str):
            raise TypeError(f"prompt is of type {type(prompt).__name__}; it must be a str")
        path = Path(tokenizer).expanduser()
        try:
            words = Tokenizer.from_str(path.read_text(encoding="utf-8-sig"))
        except Exception as error:  # tokenizers has no type of its own.
            raise InlayError(f"{path} is no readable tokenizer.json in UTF-8: {error}", Status.BAD_FILE) from error
        words.no_padding()
        words.no_truncation()
        if stop_ids is None:
            stop_ids = {token for token, added in words.get_added_tokens_decoder().items() if added.special}
        stop_ids = set(map(operator.index, stop_ids))
        ids = words.encode(prompt).ids
        decoder = decoders.DecodeStream(ids, skip_special_tokens=True)
        for token in self.generate_ids(ids, max_new_tokens, **sampling):
            if token in stop_ids:
                return
            if text := decoder.step(words, token):
                yield text
