"""Lists of inputs, from whatever holds them in order."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Item = TypeVar("Item")


def in_order(name: str, items: Iterable[Item], wanted: str) -> list[Item]:
    """Refuses what Python would iterate into something other than its entries: characters, keys or column names."""
    is_table = hasattr(items, "columns") or hasattr(items, "column_names")
    if is_table or isinstance(items, str | bytes | bytearray | memoryview | Mapping | set | frozenset):
        raise TypeError(f"{name} is of type {type(items).__name__}; it must be a list of {wanted}")
    return list(items)
