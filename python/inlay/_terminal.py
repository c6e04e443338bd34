"""`python -m inlay chat`."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any

from ._language_model import LanguageModel
from ._native import InlayError, Status


def _lines() -> Iterator[str]:
    while True:
        try:
            yield input("> ").removeprefix("\ufeff").rstrip("\r")
        except (EOFError, KeyboardInterrupt):
            print()
            return


def talk(model: LanguageModel, system: str | None, variables: Mapping[str, Any] | None, turn: dict[str, Any]) -> None:
    """A model without a chat template continues each line instead."""
    if not model.has_chat_template and (system or variables):
        raise ValueError("the checkpoint has no chat template; leave out --system and --variables")
    history = [{"role": "system", "content": system}] if system else []
    for line in filter(str.strip, _lines()):
        asked, pieces, before = [*history, {"role": "user", "content": line}], [], model.draft_counts
        reply = (
            model.chat(asked, variables=variables, **turn) if model.has_chat_template else model.generate(line, **turn)
        )
        try:
            for piece in reply:
                pieces.append(piece)
                print(piece, end="", flush=True)
        except KeyboardInterrupt:
            pass
        except InlayError as error:
            if error.status != Status.INVALID_ARGUMENT:
                raise
            print(f"\nerror: {error}", file=sys.stderr)
            continue
        finally:
            reply.close()
        print()
        if verified := model.draft_counts.verified - before.verified:
            print(f"({model.draft_counts.accepted - before.accepted} of {verified} drafts accepted)", file=sys.stderr)
        history = [*asked, {"role": "assistant", "content": "".join(pieces)}]
