"""The add-on's preferences, and what it needs of Blender's."""

import os
from pathlib import Path
from typing import Any

import bpy

from .ranking import Settings

_BUNDLED_MODEL = Path(__file__).with_name("model")


def _search_again(_self: object, _context: object) -> None:
    from . import session  # which imports this module

    session.current().search()


class Preferences(bpy.types.AddonPreferences):
    bl_idname = __package__

    # Blender takes properties from annotations. Written as such, they would not be types.
    __annotations__ = {
        "model_folder": bpy.props.StringProperty(
            name="Model Folder",
            description="A ModernBERT embedding model. Leave empty for the one that came with the add-on",
            subtype="DIR_PATH",
            update=_search_again,
        ),
        "device": bpy.props.EnumProperty(
            name="Device",
            items=[("CPU", "CPU", "Run on the processor"), ("CUDA", "CUDA", "Run on an NVIDIA GPU, or show why not")],
            update=_search_again,
        ),
        "gpu": bpy.props.IntProperty(name="GPU", description="Counted from 0", min=0, update=_search_again),
        "threads": bpy.props.IntProperty(
            name="Threads",
            description="The most processor threads that the model may use",
            default=min(8, max(1, (os.cpu_count() or 1) // 2)),
            min=1,
            max=64,
            update=_search_again,
        ),
        "use_libraries": bpy.props.BoolProperty(
            name="Search Asset Libraries",
            description="Also search the libraries listed under File Paths",
            default=True,
            update=_search_again,
        ),
    }

    def draw(self, _context: Any) -> None:
        self.layout.use_property_split = True
        self.layout.prop(self, "model_folder")
        self.layout.row().prop(self, "device", expand=True)
        if self.device == "CUDA":
            self.layout.prop(self, "gpu")
        self.layout.prop(self, "threads")
        self.layout.prop(self, "use_libraries")


def _chosen() -> Any:
    return bpy.context.preferences.addons[__package__].preferences


def settings() -> Settings | None:
    """None when there is no model to try."""
    chosen = _chosen()
    if not chosen.model_folder and not _BUNDLED_MODEL.is_dir():
        return None
    folder = Path(bpy.path.abspath(chosen.model_folder)) if chosen.model_folder else _BUNDLED_MODEL
    return Settings(folder, "cpu" if chosen.device == "CPU" else f"cuda:{chosen.gpu}", chosen.threads)


def library_folders() -> list[Path]:
    listed = bpy.context.preferences.filepaths.asset_libraries if _chosen().use_libraries else ()
    return [Path(bpy.path.abspath(entry.path)) for entry in listed if entry.path and getattr(entry, "enabled", True)]
