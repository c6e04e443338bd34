"""Reads assets' metadata. As a script in a second Blender, it does so for whole files.

Its arguments are a JSON file of paths and kinds, and a file that gets one line of JSON for each path, in order: a list
of assets, or an error.
"""

import json
import sys
from pathlib import Path
from typing import Any

import bpy


def metadata(block: Any) -> dict[str, Any]:
    data = block.asset_data
    return {
        "name": block.name,
        "description": data.description,
        "tags": tuple(tag.name for tag in data.tags),
        "catalog_id": data.catalog_id,
        "catalog_name": data.catalog_simple_name,
    }


def _read(path: str, kinds: list[str]) -> list[dict[str, Any]]:
    try:
        with bpy.data.libraries.load(path, link=True, assets_only=True) as (offered, taken):
            for kind in kinds:
                setattr(taken, kind, list(getattr(offered, kind)))
        return [{"kind": kind, **metadata(block)} for kind in kinds for block in getattr(taken, kind) if block]
    finally:
        while bpy.data.libraries:
            bpy.data.libraries.remove(bpy.data.libraries[0])


def _main(request_file: str, answer_file: str) -> None:
    request = json.loads(Path(request_file).read_bytes())
    with open(answer_file, "w", encoding="ascii") as answers:
        for path in request["paths"]:
            try:
                answer = json.dumps(_read(path, request["kinds"]))
            except (OSError, RuntimeError) as error:
                answer = json.dumps(str(error))
            print(answer, file=answers, flush=True)


if __name__ == "__main__":
    _main(*sys.argv[-2:])
