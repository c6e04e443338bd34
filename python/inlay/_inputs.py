"""Checks of the arguments that callers give, and other names for them."""

import functools
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Integral
from typing import ParamSpec, TypeVar

Item = TypeVar("Item")
Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def in_order(name: str, items: Iterable[Item], wanted: str) -> list[Item]:
    """Refuses what Python would iterate into something other than its entries: characters, keys or column names."""
    is_table = hasattr(items, "columns") or hasattr(items, "column_names")
    if is_table or isinstance(items, str | bytes | bytearray | memoryview | Mapping | set | frozenset):
        raise TypeError(f"{name} is of type {type(items).__name__}; it must be a list of {wanted}")
    return list(items)


def positive(name: str, number: int | None) -> int | None:
    if number is not None and not (isinstance(number, Integral) and number > 0):
        raise ValueError(f"{name} is {number!r}; it must be a positive integer")
    return number


def check_choice(name: str, choice: object, choices: Collection[str]) -> None:
    if choice not in choices:
        raise ValueError(f"{name} is {choice!r}; it must be one of {', '.join(choices)}")


def also_called(name: str, *others: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Lets a keyword argument have the names that sentence-transformers gives it."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def renaming(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
            for other in others:
                if other in options and name not in options:
                    options[name] = options.pop(other)
            return function(*arguments, **options)

        return renaming

    return decorate
