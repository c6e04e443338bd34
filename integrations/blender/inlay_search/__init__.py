"""A Blender add-on that finds objects and assets by meaning."""

bl_info = {
    "name": "Inlay Search",
    "description": "Find objects and assets by meaning",
    "blender": (3, 4, 0),
    "location": "3D Viewport > Sidebar > Search",
    "category": "3D View",
}


# The imports wait until here, so that the modules without bpy can be used outside Blender.
def register() -> None:
    from . import registration

    registration.register()


def unregister() -> None:
    from . import registration

    registration.unregister()
