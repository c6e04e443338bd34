"""From Python's values to an lm_prompt and an lm_turn. Each struct keeps what it points to alive."""

import ctypes
import json
import secrets
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import numpy.typing as npt

from . import _native as native
from ._inputs import in_order

Messages = Iterable[Mapping[str, Any]]
Ids = npt.NDArray[np.int32]


def id_array(name: str, ids: Iterable[int], vocabulary_size: int) -> Ids:
    array = np.asarray(in_order(name, ids, "int"))
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} has the shape {array.shape} and the type {array.dtype}; it must be a list of int")
    for index in np.flatnonzero((array < 0) | (array >= vocabulary_size))[:1]:
        message = f"{name}[{index}] is {array[index]}; it must be from 0 to {vocabulary_size - 1}"
        raise native.InlayError(message, native.Status.INVALID_ARGUMENT)
    return array.astype(np.int32)


def _address(array: npt.NDArray[Any]) -> ctypes.c_void_p:
    """ctypes keeps the result of a cast alive in a struct, and that its buffer."""
    return ctypes.cast(ctypes.create_string_buffer(array.tobytes()), ctypes.c_void_p)


def _json(value: object) -> str:
    def plain(other: object) -> object:
        if isinstance(other, np.ndarray | np.generic):
            return other.tolist()
        if isinstance(other, Mapping):
            return dict(other)
        raise TypeError(f"a chat template cannot be given a {type(other).__name__}; pass what JSON can hold")

    return json.dumps(value, ensure_ascii=False, allow_nan=False, default=plain)


def of_messages(
    messages: Messages, variables: Mapping[str, Any] | None, add_generation_prompt: bool = True
) -> native.lm_prompt:
    return native.make(
        native.lm_prompt,
        messages_json=_json(in_order("messages", messages, "dicts with a role and a content")),
        variables=None if variables is None else _json(variables),
        add_generation_prompt=add_generation_prompt,
    )


def of_text(text: str, add_special_tokens: bool = True, parse_control_tokens: bool = False) -> native.lm_prompt:
    if not isinstance(text, str):
        raise TypeError(f"text is of type {type(text).__name__}; it must be a str")
    prompt = native.make(
        native.lm_prompt, add_special_tokens=add_special_tokens, parse_control_tokens=parse_control_tokens
    )
    # A lone surrogate goes through, for the library to name.
    encoded = text.encode(errors="surrogatepass")
    prompt.text, prompt.text_bytes = encoded, len(encoded)
    return prompt


def of_ids(ids: Ids) -> native.lm_prompt:
    return native.make(native.lm_prompt, token_ids=_address(ids), token_count=len(ids))


def turn(
    vocabulary_size: int,
    *,
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    min_p: float | None = None,
    repetition_penalty: float | None = None,
    presence_penalty: float | None = None,
    seed: int | None = None,
    stop: str | Iterable[str] = (),
    allowed_ids: Iterable[int] | None = None,
    ignore_end_tokens: bool = False,
    reuse: bool = True,
    drafts: int | None = None,
) -> native.lm_turn:
    numbers = {"max_new_tokens": max_new_tokens, "temperature": temperature, "top_k": top_k, "top_p": top_p}
    numbers |= {"min_p": min_p, "repetition_penalty": repetition_penalty, "drafts": drafts}
    for name, value in numbers.items():
        # The library would take -1 for its default.
        if value is not None and value < 0:
            raise ValueError(f"{name} is {value}; it must not be negative")
    stops = [stop] if isinstance(stop, str) else in_order("stop", stop, "str")
    if not all(isinstance(one, str) and "\0" not in one for one in stops):
        raise ValueError(f"stop is {stops!r}; it must hold only strings without a NUL character")
    mask = None
    if allowed_ids is not None:
        bits = np.zeros(-(-vocabulary_size // 32) * 32, bool)
        bits[id_array("allowed_ids", list(allowed_ids), vocabulary_size)] = True
        mask = _address(np.packbits(bits, bitorder="little"))
    return native.make(
        native.lm_turn,
        **numbers,
        presence_penalty=presence_penalty,
        seed=secrets.randbits(64) if seed is None else seed,
        stop=(ctypes.c_char_p * len(stops))(*(one.encode(errors="surrogatepass") for one in stops)),
        stop_count=len(stops),
        allowed=mask,
        ignore_end_tokens=ignore_end_tokens,
        reuse=reuse,
    )
