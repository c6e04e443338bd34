"""Any number of requests on the conversations of one lm_chat. Whoever waits for a reply advances them all."""

import ctypes
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from . import _native as native
from ._device import Device
from ._native import InlayError, lib

_END_NAMES = {number: name for name, number in native.ENDS.items()}
_NO_BUDGET = 2**63 - 1


class DraftCounts(NamedTuple):
    verified: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Reply:
    text: str
    ids: list[int]
    """With any that ended the reply."""
    end: str
    """Why it ended: "token", "stop_string", "limit" or "context_full"."""
    prompt_tokens: int
    reused_tokens: int
    drafts: DraftCounts = field(default=DraftCounts(), compare=False)


@dataclass(eq=False)
class Request:
    prompt: native.lm_prompt
    turn: native.lm_turn
    pieces: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    text_bytes: int = 0
    drafts: DraftCounts = field(default_factory=DraftCounts)
    outcome: Reply | InlayError | None = None
    # The garbage collector may drop a generator in the middle of another call, so that only sets this.
    is_abandoned: bool = False


class Conversations:
    def __init__(self, chat: int, count: int, device: Device, stream: int | None) -> None:
        self._chat, self._device, self._stream = chat, device, stream
        # The longest unused comes first, so that the others keep their work.
        self._free = deque(range(count))
        self._running: dict[int, Request] = {}
        self.waiting: deque[Request] = deque()
        self.drafts = DraftCounts()

    def advance(self) -> None:
        """Takes one step. The caller holds the model's lock.

        A Ctrl-C surfaces as a call into the library returns, and the next step makes up for what was then skipped.
        """
        for number, request in list(self._running.items()):
            if request.is_abandoned:
                lib.lm_chat_cancel(self._chat, number)
                self._release(number)
        while self.waiting and self._free:
            self._begin(self.waiting[0])
            self.waiting.popleft()
        lib.lm_chat_step(self._chat, _NO_BUDGET, self._stream)
        lib.inlay_stream_wait(self._device.handle, self._stream)
        for number, request in list(self._running.items()):
            try:
                self._poll(number, request)
            except InlayError as error:
                request.outcome = error
            if request.outcome is not None:
                self._release(number)

    def _begin(self, request: Request) -> None:
        if request.is_abandoned:
            return
        try:
            # An interrupted call may have begun a turn there.
            lib.lm_chat_cancel(self._chat, self._free[0])
            lib.lm_chat_begin(self._chat, self._free[0], request.prompt, request.turn)
            self._running[self._free.popleft()] = request
        except InlayError as error:
            request.outcome = error

    def _release(self, number: int) -> None:
        del self._running[number]
        self._free.append(number)

    def _poll(self, number: int, request: Request) -> None:
        reply, seen = native.lm_reply(), len(request.ids)
        lib.lm_chat_poll(self._chat, number, reply, ctypes.sizeof(reply))
        # ctypes would cut the text at a NUL.
        start = ctypes.c_void_p.from_buffer(reply, native.lm_reply.text.offset).value or 0
        if reply.text_bytes > request.text_bytes:
            piece = ctypes.string_at(start + request.text_bytes, reply.text_bytes - request.text_bytes)
            request.pieces.append(piece.decode())
            request.text_bytes = reply.text_bytes
        request.ids += ctypes.cast(reply.token_ids, ctypes.POINTER(ctypes.c_int32))[seen : reply.token_count]
        before, request.drafts = request.drafts, DraftCounts(reply.drafted_tokens, reply.accepted_tokens)
        self.drafts = DraftCounts(
            self.drafts.verified + request.drafts.verified - before.verified,
            self.drafts.accepted + request.drafts.accepted - before.accepted,
        )
        if reply.end:
            text, end = "".join(request.pieces), _END_NAMES[reply.end]
            request.outcome = Reply(text, request.ids, end, reply.prompt_tokens, reply.reused_tokens, request.drafts)
