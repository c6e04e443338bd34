"""What can be found, and the words that describe it. Items hold names, never references into Blender's data."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Kind(NamedTuple):
    noun: str
    icon: str


# By their names in bpy.data.
ASSET_KINDS = {
    "objects": Kind("object", "OBJECT_DATA"),
    "collections": Kind("collection", "OUTLINER_COLLECTION"),
    "materials": Kind("material", "MATERIAL"),
    "node_groups": Kind("node group", "NODETREE"),
    "worlds": Kind("world", "WORLD"),
    "actions": Kind("pose or action", "ACTION"),
    "brushes": Kind("brush", "BRUSH_DATA"),
}


class SceneObject(NamedTuple):
    name: str
    library: str
    """The file that it is linked from, if any. Names are unique only within one file."""
    type: str
    materials: tuple[str, ...]
    collections: tuple[str, ...]


class Asset(NamedTuple):
    file: str
    """Empty for the open file."""
    kind: str
    name: str
    description: str
    tags: tuple[str, ...]
    catalog_id: str
    catalog_name: str
    """Stands in where no catalogue file has `catalog_id`."""


def words(name: str) -> str:
    """`officeChair_LOD2.001` gives `office chair lod 2`."""
    name = re.sub(r"(\.\d{3,})+$", "", name)
    spaced = "".join(f" {letter}" if _starts_word(name, at) else letter for at, letter in enumerate(name))
    return " ".join(re.sub(r"[_.:/|-]", " ", spaced).lower().split())


def _starts_word(name: str, at: int) -> bool:
    before, letter, after = name[at - 1 : at], name[at], name[at + 1 : at + 2]
    if letter.isupper():
        return before.islower() or (before.isalnum() and after.islower())
    return letter.isdigit() and before.isalpha()


def describe_object(item: SceneObject) -> str:
    return _describe(item.name, [item.type, *item.materials, *item.collections])


def describe_asset(item: Asset, catalogs: Mapping[str, str]) -> str:
    details = [ASSET_KINDS[item.kind].noun, *item.tags, catalogs.get(item.catalog_id, item.catalog_name)]
    return _describe(item.name, details, item.description)


def _describe(name: str, details: Iterable[str], sentence: str = "") -> str:
    # In brackets, the details do not drown the name.
    text = f"{words(name)} ({', '.join(dict.fromkeys(filter(None, map(words, details))))}) {sentence}"
    # Blender gives the bytes of a name that is not UTF-8 as lone surrogates, which the library would refuse.
    return text.strip().encode(errors="replace").decode()
