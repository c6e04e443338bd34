"""Reads the open file on the main thread, a little at a time."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import bpy

from .asset_reader import metadata
from .items import ASSET_KINDS, Asset, SceneObject

_SLICE = 200

Key = tuple[str, str]


def key_of(block: Any) -> Key:
    """A name, and the file that it is linked from."""
    return block.name, block.library.filepath if block.library else ""


def find(kind: str, key: Key) -> Any:
    """The data-block as it is now, or None."""
    return _blocks(kind).get((key[0], key[1] or None))


class Contents:
    """The current scene's objects and the file's assets."""

    def __init__(self) -> None:
        self.objects: list[SceneObject] = []
        self.assets: list[Asset] = []

    def read(self) -> Iterator[None]:
        """Anything may be freed while this is paused, so each step looks its data up again."""
        scene = bpy.context.scene
        keys = dict.fromkeys(map(key_of, scene.collection.children_recursive))
        homes: dict[Key, tuple[str, ...]] = {}
        for collection in keys:
            for some in _slices(functools.partial(_members, collection)):
                for key in map(key_of, some):
                    homes[key] = (*homes.get(key, ()), collection[0])
                yield
        for some in _slices(lambda: bpy.context.scene.collection.all_objects):
            for block in some:
                key = key_of(block)
                materials = tuple(slot.name for slot in block.material_slots)
                self.objects.append(SceneObject(*key, block.type, materials, homes.get(key, ())))
            yield
        for kind in ASSET_KINDS:
            for some in _slices(functools.partial(_blocks, kind)):
                self.assets += [Asset("", kind, **metadata(b)) for b in some if b.asset_data and not b.library]
                yield


def _blocks(kind: str) -> Any:
    return getattr(bpy.data, kind)


def _members(key: Key) -> Any:
    collection = find("collections", key)
    return collection.objects if collection else ()


def _slices(look_up: Callable[[], Any]) -> Iterator[Any]:
    for start in itertools.count(0, _SLICE):
        some = look_up()[start : start + _SLICE]
        yield some
        if len(some) < _SLICE:
            return
