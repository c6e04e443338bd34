"""Inside Blender: what a user can do and see, and an event loop for a Blender without windows."""

import importlib
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import bpy

IS_EXTENSION = bpy.app.version >= (4, 2)
MODULE = "bl_ext.user_default.inlay_search" if IS_EXTENSION else "inlay_search"
turns = []
"""For each turn of the timer without windows: its seconds on the clock, and on the processor."""


def install(archive):
    if IS_EXTENSION:
        bpy.ops.extensions.package_install_files(filepath=archive, repo="user_default", enable_on_install=False)
    else:
        bpy.ops.preferences.addon_install(filepath=archive, overwrite=True)


def enable():
    assert bpy.ops.preferences.addon_enable(module=MODULE) == {"FINISHED"}
    assert Path(module("session").__file__).is_relative_to(Path.home())


def disable():
    assert bpy.ops.preferences.addon_disable(module=MODULE) == {"FINISHED"}


def module(name):
    return importlib.import_module(f"{MODULE}.{name}")


def preferences():
    return bpy.context.preferences.addons[MODULE].preferences


def add_library(folder):
    bpy.ops.preferences.asset_library_add(directory=str(folder))


def viewport():
    window = bpy.context.window_manager.windows[0]
    area = next(area for area in window.screen.areas if area.type == "VIEW_3D")
    return {"window": window, "area": area, "region": next(r for r in area.regions if r.type == "UI")}


class Panel:
    """What the panel draws now."""

    def __init__(self):
        self.labels, self.buttons = [], []
        context = SimpleNamespace(
            window_manager=bpy.context.window_manager,
            preferences=bpy.context.preferences,
            region=SimpleNamespace(width=4000),
        )
        bpy.types.INLAY_PT_search.draw(SimpleNamespace(layout=self), context)
        self.text = " ".join(self.labels)
        self.objects = [label for label, name, _ in self.buttons if name == "inlay.select_objects"]
        self.assets = [label for label, name, _ in self.buttons if name == "inlay.use_asset"]

    def row(self, **_options):
        return self

    column = box = row

    def prop(self, owner, name, **_options):
        getattr(owner, name)

    def label(self, text, **_options):
        self.labels.append(text)

    def operator(self, name, text, **_options):
        self.buttons.append((text, name, properties := SimpleNamespace()))
        return properties

    def click(self, label):
        ((_, name, properties),) = (button for button in self.buttons if button[0] == label)
        group, operator = name.split(".")
        with bpy.context.temp_override(**({} if bpy.app.background else viewport())):
            return getattr(getattr(bpy.ops, group), operator)(**vars(properties)).pop()


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, Panel().text
        yield


def timer_runs():
    return bpy.app.timers.is_registered(module("session").tick)


def settled():
    yield from until(lambda: not timer_runs())
    return Panel()


def type_query(query):
    bpy.context.window_manager.inlay_query = query


def search(query):
    type_query(query)
    return (yield from settled())


def selected():
    return sorted(block.name for block in bpy.context.view_layer.objects if block.select_get())


def of_each_thread(name):
    """A thread stays listed for a moment after Python has joined it, and may be gone when its file is read."""
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):
            yield (task / name).read_text().strip()


def threads():
    """The add-on's and the library's."""
    names = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    return names + [name for name in of_each_thread("comm") if name.startswith("inlay")]


def child_processes():
    return [pid for children in of_each_thread("children") for pid in children.split()]


def watch_handles():
    """A set that from now on holds the library's live handles."""
    lib, live = module("inlay").lib, set()

    def watch(create_name, destroy_name):
        create, destroy = getattr(lib, create_name), getattr(lib, destroy_name)

        def creating(*arguments):
            assert threading.current_thread() is not threading.main_thread()
            live.add((create_name, handle := create(*arguments)))
            return handle

        def destroying(handle):
            assert destroy(handle) == 0
            live.remove((create_name, handle))

        setattr(lib, create_name, creating)
        setattr(lib, destroy_name, destroying)

    for kind in ("inlay_device", "inlay_runtime", "mbert"):
        watch(f"{kind}_create", f"{kind}_destroy")
    watch("mbert_model_open", "mbert_model_destroy")
    return live


def play(steps):
    """Runs a generator, with Blender's timers running wherever it yields."""
    if bpy.app.background:
        for _ in steps:
            _run_the_timer()
        print("done")
        return

    def advance():
        try:
            next(steps)
            return 0.02
        except StopIteration:
            print("done", flush=True)
            bpy.ops.wm.quit_blender()
        except BaseException:
            traceback.print_exc()
            os._exit(1)

    bpy.app.timers.register(advance, first_interval=0.5, persistent=True)


def _run_the_timer():
    """Without windows, Blender accepts timers but never calls them."""
    session = sys.modules.get(f"{MODULE}.session")
    if not session or not timer_runs():
        time.sleep(0.01)
        return
    clock, processor = time.perf_counter(), time.thread_time()
    pause = session.tick()
    processor = time.thread_time() - processor
    if pause is None:
        bpy.app.timers.unregister(session.tick)
    # Waking late counts, since that is where a worker that holds Python's lock would show.
    time.sleep(pause := min(pause or 0, 0.005))
    turns.append((time.perf_counter() - clock - pause, processor))
