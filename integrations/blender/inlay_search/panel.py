"""The panel in the 3D Viewport's sidebar."""

import itertools
import textwrap
from pathlib import Path
from typing import Any

import bpy

from . import session
from .items import ASSET_KINDS
from .operators import SearchAgain, SelectObjects, UseAsset
from .ranking import ROWS

_PROBLEMS = 3
_ICONS = bpy.types.UILayout.bl_rna.functions["label"].parameters["icon"].enum_items


class SearchPanel(bpy.types.Panel):
    bl_idname = "INLAY_PT_search"
    bl_label = "Search by Meaning"
    bl_space_type = "VIEW_3D"
    bl_region_type = "UI"
    bl_category = "Search"

    def draw(self, context: Any) -> None:
        layout, search = self.layout, session.current()
        row = layout.row(align=True)
        row.prop(context.window_manager, "inlay_query", text="", icon="VIEWZOOM")
        row.operator(SearchAgain.bl_idname, text="", icon="FILE_REFRESH")
        if search.error:
            _draw_message(layout, context, search.error, alert=True)
            layout.operator("preferences.addon_show", text="Preferences", icon="PREFERENCES").module = __package__
            return
        ranking = search.ranking
        if context.window_manager.inlay_query.strip():
            # Always one line, so that the results stay where they are.
            layout.label(text=search.status or ("Best matches" if ranking.objects or ranking.assets else "No matches"))

        if ranking.objects:
            column = _section(layout, "Objects")
            for hit in ranking.objects:
                first, others = hit.items[0], len(hit.items) - 1
                icon = f"OUTLINER_OB_{first.type}"
                label = f"{first.name} (+{others:,})" if others else first.name
                _button(column, SelectObjects, label, icon if icon in _ICONS else "OBJECT_DATA").text = hit.text
        if ranking.assets:
            column = _section(layout, "Assets")
            for asset in itertools.islice((item for hit in ranking.assets for item in hit.items), ROWS):
                label = f"{asset.name} ({Path(asset.file).stem})" if asset.file else asset.name
                button = _button(column, UseAsset, label, ASSET_KINDS[asset.kind].icon)
                button.file, button.kind, button.asset = asset.file, asset.kind, asset.name

        for problem in search.problems[:_PROBLEMS]:
            _draw_message(layout, context, problem, alert=False)
        if len(search.problems) > _PROBLEMS:
            layout.label(text=f"{len(search.problems) - _PROBLEMS:,} more skipped")


def _section(layout: Any, title: str) -> Any:
    column = layout.column(align=True)
    column.label(text=title)
    return column


def _button(layout: Any, operator: Any, label: str, icon: str) -> Any:
    return layout.operator(operator.bl_idname, text=label, icon=icon, translate=False)


def _draw_message(layout: Any, context: Any, text: str, alert: bool) -> None:
    """A label does not wrap by itself."""
    column = layout.box().column(align=True)
    column.alert, column.scale_y = alert, 0.8
    letters = int((context.region.width / (context.preferences.system.ui_scale or 1) - 60) / 6.5)
    for line in textwrap.wrap(text, max(letters, 16), break_on_hyphens=False):
        column.label(text=line, translate=False)
