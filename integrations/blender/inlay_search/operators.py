"""What a click does. Each looks its data up by name, since the results may be older than the last edit."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import bpy

from . import session
from .contents import find, key_of
from .items import ASSET_KINDS


class SearchAgain(bpy.types.Operator):
    bl_idname = "inlay.search_again"
    bl_label = "Search Again"
    bl_description = "Read the scene and the asset libraries again"
    bl_options = {"INTERNAL"}  # noqa: RUF012

    def execute(self, _context: Any) -> set[str]:
        session.current().search()
        return {"FINISHED"}


class _Result(bpy.types.Operator):
    bl_options = {"INTERNAL", "UNDO"}  # noqa: RUF012

    @classmethod
    def poll(cls, context: Any) -> bool:
        cls.poll_message_set("Switch to Object Mode")
        return context.mode == "OBJECT"

    def refuse(self, message: str) -> set[str]:
        self.report({"WARNING"}, message)
        session.current().note_edit()
        return {"CANCELLED"}


class SelectObjects(_Result):
    bl_idname = "inlay.select_objects"
    bl_label = "Select and Frame"
    __annotations__ = {"text": bpy.props.StringProperty(description="The description that the objects share")}

    @classmethod
    def description(cls, _context: Any, properties: Any) -> str:
        return f"Select and frame: {properties.text}"

    def execute(self, context: Any) -> set[str]:
        hits = session.current().ranking.objects
        keys = {(item.name, item.library) for hit in hits if hit.text == self.text for item in hit.items}
        blocks = [block for block in context.scene.objects if key_of(block) in keys]
        if not blocks:
            return self.refuse("The object was deleted or renamed")
        if not _show(context, blocks):
            return self.refuse(f"{blocks[0].name} is hidden or cannot be selected")
        return {"FINISHED"}


class UseAsset(_Result):
    bl_idname = "inlay.use_asset"
    bl_label = "Use Asset"
    __annotations__ = {name: bpy.props.StringProperty() for name in ("file", "kind", "asset")}

    @classmethod
    def description(cls, _context: Any, properties: Any) -> str:
        return f"Append from {properties.file}" if properties.file else "Show this asset of the open file"

    def execute(self, context: Any) -> set[str]:
        try:
            block = _append(self.file, self.kind, self.asset) if self.file else find(self.kind, (self.asset, ""))
        except OSError as error:
            return self.refuse(str(error))
        if block is None:
            return self.refuse(f"{self.asset} is no longer in {Path(self.file).name or 'this file'}")
        noun = ASSET_KINDS[self.kind].noun
        if self.kind in ("objects", "collections"):
            if not _show(context, _bring_into_scene(context, block)) and not self.file:
                self.report({"WARNING"}, f"{block.name} is hidden or cannot be selected")
        elif self.file:
            self.report({"INFO"}, f"Appended the {noun} {block.name}")
        elif not _reveal(context, block):
            self.report({"INFO"}, f"The {noun} {block.name} is in this file. Open an Asset Browser to see it")
        return {"FINISHED"}


def _append(file: str, kind: str, name: str) -> Any:
    with bpy.data.libraries.load(file, assets_only=True) as (offered, taken):
        setattr(taken, kind, [name] if name in getattr(offered, kind) else [])
    block = next(iter(getattr(taken, kind)), None)
    if block:
        # As with the Asset Browser, the copy is ordinary data.
        block.asset_clear()
    return block


def _bring_into_scene(context: Any, block: Any) -> list[Any]:
    """Links an object, at the 3D cursor, or a collection, unless the scene has it. Returns its objects."""
    target = context.collection
    if target.library or target.override_library:
        target = context.scene.collection
    if isinstance(block, bpy.types.Collection):
        if block not in context.scene.collection.children_recursive:
            target.children.link(block)
        return list(block.all_objects)
    if context.scene not in block.users_scene:
        target.objects.link(block)
        block.location = context.scene.cursor.location
    return [block]


def _show(context: Any, blocks: Sequence[Any]) -> bool:
    """Selects and frames those that can be seen, if any."""
    context.view_layer.update()
    selectable = set(context.selectable_objects)
    chosen = [block for block in blocks if block in selectable]
    if not chosen:
        return False
    for block in context.selected_objects:
        block.select_set(False)
    for block in chosen:
        block.select_set(True)
    context.view_layer.objects.active = chosen[0]
    if context.area and context.area.type == "VIEW_3D":
        # The click came from the sidebar, which is a region of its own.
        with context.temp_override(region=next(r for r in context.area.regions if r.type == "WINDOW")):
            bpy.ops.view3d.view_selected()
    return True


def _reveal(context: Any, block: Any) -> bool:
    areas = (area for window in context.window_manager.windows for area in window.screen.areas)
    for area in areas:
        browser = area.spaces.active
        if area.ui_type == "ASSETS" and browser.params:
            setting = "asset_library_reference" if bpy.app.version >= (4, 0) else "asset_library_ref"
            setattr(browser.params, setting, "LOCAL")
            browser.params.filter_search = ""
            browser.activate_asset_by_id(block, deferred=True)
            area.tag_redraw()
            return True
    return False
