"""All that the add-on adds to Blender, and its removal."""

import threading

import bpy

from . import operators, panel, preferences, session

_register_classes, _unregister_classes = bpy.utils.register_classes_factory(
    [
        preferences.Preferences,
        operators.SearchAgain,
        operators.SelectObjects,
        operators.UseAsset,
        panel.SearchPanel,
    ]
)


@bpy.app.handlers.persistent
def _on_edit(*_arguments: object) -> None:
    # A render evaluates the scene on a thread of its own.
    if threading.current_thread() is threading.main_thread():
        session.current().note_edit()


@bpy.app.handlers.persistent
def _on_load(*_arguments: object) -> None:
    session.current().clear()
    session.current().search()


_HANDLERS = {"depsgraph_update_post": _on_edit, "undo_post": _on_edit, "redo_post": _on_edit, "load_post": _on_load}


def register() -> None:
    _register_classes()
    session.begin()
    # The window manager is neither part of the undo history nor of the scene.
    bpy.types.WindowManager.inlay_query = bpy.props.StringProperty(
        name="Search",
        description="Say what you are looking for, such as: something to sit on",
        options={"TEXTEDIT_UPDATE", "SKIP_SAVE"},
        update=lambda _self, _context: session.current().search(),
    )
    for event, handler in _HANDLERS.items():
        getattr(bpy.app.handlers, event).append(handler)


def unregister() -> None:
    for event, handler in _HANDLERS.items():
        getattr(bpy.app.handlers, event).remove(handler)
    # Blender would keep the text, and show it without results when the add-on is enabled again.
    bpy.context.window_manager.property_unset("inlay_query")
    del bpy.types.WindowManager.inlay_query
    session.end()
    _unregister_classes()
