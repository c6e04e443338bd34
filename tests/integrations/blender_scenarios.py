"""Inside Blender: `blender --python blender_scenarios.py -- SCENARIO ZIP`, in a home folder of its own."""

import atexit
import itertools
import os
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import bpy

sys.path.append(str(Path(__file__).parent))
import blender_user as user
from blender_user import Panel, search, settled, until

SCENARIO, ARCHIVE = sys.argv[-2:]
HOME = Path.home()
KITCHEN = "6f2f1b0e-5d0c-4a0e-9a53-0f4a3c1d7b11"
ROOM = ["OakChair", "floorLamp", "Refrigerator", "pine_tree", "SportsCar", "AcousticGuitar", "Bathtub", "Sword"]


def add_object(name, collection=None, material=None):
    block = bpy.data.objects.new(name, bpy.data.meshes.new(name))
    (collection or bpy.context.scene.collection).objects.link(block)
    if material:
        block.data.materials.append(bpy.data.materials.new(material))
    return block


def add_collection(name):
    collection = bpy.data.collections.new(name)
    bpy.context.scene.collection.children.link(collection)
    return collection


def furnish():
    bpy.data.batch_remove(list(bpy.data.objects))
    for position, name in enumerate(ROOM):
        add_object(name).location.x = 10 * (position + 1)


def crowd(count):
    """Objects that each have a description of their own."""
    collection, mesh = bpy.data.collections.new("Props"), bpy.data.meshes.new("Shared")
    things = itertools.cycle(["Bolt", "Pipe", "Rock", "Brick", "Cable", "Crate", "Leaf"])
    for number in range(count):
        collection.objects.link(bpy.data.objects.new(f"{next(things)}_{number}", mesh))
    bpy.context.scene.collection.children.link(collection)


def mark(block, description="", tags=(), catalog=None):
    block.asset_mark()
    block.asset_data.description = description
    for tag in tags:
        block.asset_data.tags.new(tag)
    if catalog:
        block.asset_data.catalog_id = catalog
    return block


def write_assets(path, *blocks):
    path.parent.mkdir(parents=True, exist_ok=True)
    bpy.data.libraries.write(str(path), set(blocks), fake_user=True)
    bpy.data.batch_remove(blocks)


def mid_index():
    yield from until(lambda: "Indexing" in Panel().text and Panel().objects)


def assert_no_handles(handles):
    assert not handles


def assert_all_gone(handles):
    assert (user.threads(), user.child_processes(), handles) == ([], [], set())
    assert not user.timer_runs()
    assert not hasattr(bpy.types, "INLAY_PT_search") and not hasattr(bpy.context.window_manager, "inlay_query")
    handlers = [h for name in dir(bpy.app.handlers) if name.endswith("_post") for h in getattr(bpy.app.handlers, name)]
    assert not [handler for handler in handlers if "inlay" in handler.__module__]


def enable_use_disable_enable():
    furnish()
    add_object("Cube", material="PolishedGold")
    add_object("Sphere", add_collection("SolarSystem"))
    add_object("OakChair")
    bpy.context.scene.collection.objects.link(bpy.data.objects.new("Shot4", bpy.data.cameras.new("Shot4")))
    assert f"{user.MODULE}.inlay" not in sys.modules and not user.threads()
    handles = user.watch_handles()
    assert Path(user.module("inlay._native").PATH).is_relative_to(HOME)
    expected = {
        "something to sit on": "OakChair (+1)",
        "keeps food cold": "Refrigerator",
        "musical instrument": "AcousticGuitar",
        "precious metal": "Cube",
        "planets": "Sphere",
        "takes photographs": "Shot4",
    }
    for _ in range(2):
        for query, best in expected.items():
            panel = yield from search(query)
            assert panel.objects[0] == best, (query, panel.objects)
        assert len(handles) == 4 and ("inlay-worker" in user.threads()) == (user.preferences().threads > 1)
        assert panel.click("Shot4") == "FINISHED" and user.selected() == ["Shot4"]
        panel = yield from search("something to sit on")
        assert panel.click("OakChair (+1)") == "FINISHED" and user.selected() == ["OakChair", "OakChair.001"]
        assert not (yield from search(" ")).objects
        user.type_query("left in the field")
        user.disable()
        assert_all_gone(handles)
        # An upgrade replaces a library that is still loaded.
        user.install(ARCHIVE)
        user.enable()
        assert bpy.context.window_manager.inlay_query == ""


def assets():
    furnish()
    library = HOME / "Bibliothèque"
    group = bpy.data.collections.new("Set7")
    group.objects.link(bpy.data.objects.new("Tent", None))
    write_assets(
        library / "props" / "家具.blend",
        mark(add_object("A113"), description="A wooden boat with oars"),
        mark(add_object("B27"), catalog=KITCHEN),
        mark(bpy.data.materials.new("M5"), tags=["rust", "corroded"]),
        mark(group, description="A campsite"),
        add_object("RowingBoatThatIsNoAsset"),
    )
    (library / "blender_assets.cats.txt").write_text(f"# Note: 1\nVERSION 1\n\n{KITCHEN}:Kitchen/Cookware:x\n")
    (library / "broken.blend").write_text("not a blend file")
    user.add_library(library)
    mark(bpy.data.materials.new("Velvet"), description="Soft red fabric")
    mark(bpy.data.objects.new("Banana", None))
    expected = {
        "rowing across a lake": "A113 (家具)",
        "for cooking": "B27 (家具)",
        "old oxidised iron": "M5 (家具)",
        "sleeping outdoors": "Set7 (家具)",
        "cloth": "Velvet",
        "tropical fruit": "Banana",
    }
    for query, best in expected.items():
        panel = yield from search(query)
        assert panel.assets[0] == best and set(panel.assets) == set(expected.values()), (query, panel.assets)
    assert "Skipped broken.blend" in panel.text and not bpy.data.libraries

    bpy.context.scene.cursor.location = 1, 2, 3
    assert panel.click("A113 (家具)") == "FINISHED" and user.selected() == ["A113"]
    boat = bpy.data.objects["A113"]
    assert (tuple(boat.location), boat.library, boat.asset_data) == ((1, 2, 3), None, None)
    assert panel.click("A113 (家具)") == "FINISHED" and user.selected() == ["A113.001"]
    assert panel.click("Set7 (家具)") == "FINISHED" and user.selected()[0].startswith("Tent")
    assert panel.click("M5 (家具)") == "FINISHED" and bpy.data.materials["M5"].library is None
    assert panel.click("Banana") == "FINISHED" and user.selected() == ["Banana"]
    assert panel.click("Velvet") == "FINISHED"

    write_assets(library / "props" / "家具.blend", mark(add_object("Trumpet")))
    assert panel.click("B27 (家具)") == "CANCELLED"
    panel = yield from search("brass instrument")
    assert panel.assets[0] == "Trumpet (家具)" and len(panel.assets) == 3, panel.assets
    bpy.ops.wm.save_as_mainfile(filepath=str(library / "open.blend"))
    (library / "props" / "家具.blend").unlink()
    assert panel.click("Trumpet (家具)") == "CANCELLED"
    assert sorted((yield from search("anything")).assets) == ["Banana", "Velvet"]
    bpy.ops.wm.read_homefile()
    assert (yield from search("cloth")).assets[0] == "Velvet (open)"
    user.preferences().use_libraries = False
    assert not (yield from settled()).assets


def edits():
    armoury = add_collection("Armoury")
    add_object("Sword", armoury)
    write_assets(HOME / "copy.blend", armoury)
    furnish()
    bpy.ops.wm.save_as_mainfile(filepath=str(HOME / "room.blend"))
    bpy.ops.ed.undo_push()
    bpy.ops.ed.undo_push()
    panel = yield from search("something to sit on")
    bpy.data.objects.remove(bpy.data.objects["OakChair"])
    add_object("Stool")
    bpy.context.view_layer.update()
    bpy.ops.ed.undo_push()
    after = yield from settled()
    assert after.objects[0] == "Stool" and "OakChair" not in after.objects
    assert panel.click("OakChair") == "CANCELLED"

    bpy.ops.ed.undo()
    assert after.click("Stool") == "CANCELLED"
    panel = yield from settled()
    assert panel.click(panel.objects[0]) == "FINISHED" and user.selected() == ["OakChair"]
    bpy.data.objects["Sword"].hide_set(True)
    assert panel.click("Sword") == "CANCELLED" and user.selected() == ["OakChair"]

    # A linked object may have the name of a local one.
    with bpy.data.libraries.load(str(HOME / "copy.blend"), link=True) as (_, taken):
        taken.collections = ["Armoury"]
    bpy.context.scene.collection.children.link(taken.collections[0])
    panel = yield from search("sword in the armoury")
    assert panel.objects[:2] == ["Sword", "Sword"]
    del panel.buttons[2]
    assert panel.click("Sword") == "FINISHED" and bpy.context.view_layer.objects.active.library
    bpy.data.libraries.remove(bpy.data.libraries[0])

    # The data goes away while it is being read, and then while it is being embedded.
    crowd(4000)
    user.type_query("something to sit on")
    yield
    bpy.data.batch_remove([*bpy.data.collections["Props"].objects, bpy.data.collections["Props"]])
    bpy.context.view_layer.update()
    assert sorted((yield from settled()).objects) == sorted(ROOM)
    crowd(4000)
    user.type_query("a weapon")
    yield from mid_index()
    bpy.ops.wm.open_mainfile(filepath=str(HOME / "room.blend"))
    assert not Panel().objects
    panel = yield from search("a weapon")
    assert panel.objects[0] == "Sword" and sorted(panel.objects) == sorted(ROOM)


def thousands():
    furnish()
    crowd(2000)
    start = time.perf_counter()
    user.type_query("a weapon")
    yield from mid_index()
    panel = yield from search("something to sit on")
    first = time.perf_counter() - start
    assert panel.objects[0] == "OakChair"
    clock, processor = map(sorted, zip(*user.turns, strict=True))

    embedded, lib = [], user.module("inlay").lib
    embed = lib.mbert_embed
    lib.mbert_embed = lambda engine, args, *rest: embedded.append(args.count) or embed(engine, args, *rest)
    start = time.perf_counter()
    assert (yield from search("keeps food cold")).objects[0] == "Refrigerator"
    print(f"first search {first:.1f} s, next {time.perf_counter() - start:.2f} s")
    print(f"longest stall {clock[-1] * 1e3:.0f} ms; longest turn on the processor {processor[-1] * 1e3:.0f} ms")
    assert embedded == [1]
    # The clock also counts what else the machine is doing, and one turn may hold a garbage collection.
    assert clock[-1] < 0.5 and processor[-2] < 0.02


def disable_while_busy():
    crowd(4000)
    write_assets(HOME / "library" / "a.blend", mark(add_object("Trumpet")))
    user.add_library(HOME / "library")
    handles = user.watch_handles()
    moments = {
        "reading a library": lambda: until(user.child_processes),
        "loading": lambda: until(lambda: handles),
        "indexing": mid_index,
    }
    for name, moment in moments.items():
        user.preferences().threads = 2
        user.type_query("a weapon")
        yield from moment()
        assert user.threads()
        start = time.perf_counter()
        user.disable()
        print(f"disabling while {name} took {(took := time.perf_counter() - start):.2f} s")
        assert took < 5
        assert_all_gone(handles)
        assert not list(Path(os.environ["TMPDIR"]).glob("inlay*"))
        user.enable()
    # Blender quits in the middle of this one. The bpy package has no such moment.
    if bpy.app.binary_path != os.environ.get("BLENDER_STAND_IN"):
        user.type_query("a weapon")
        yield from mid_index()
        atexit.register(assert_no_handles, handles)


def failure(setting, value, device):
    furnish()
    handles, inlay = user.watch_handles(), user.module("inlay")
    assert (yield from search("a weapon")).objects[0] == "Sword"
    setattr(user.preferences(), setting, value)
    panel = yield from settled()
    assert not panel.objects and not handles
    with ThreadPoolExecutor(1) as thread:
        error = thread.submit(inlay.Encoder, user.module("preferences").settings().folder, device).exception()
    assert isinstance(error, inlay.InlayError) and panel.text == str(error)
    user.preferences().property_unset(setting)
    panel.click("")
    assert (yield from settled()).objects[0] == "Sword"
    return panel.text


def bad_folder():
    (HOME / "vide é").mkdir()
    text = yield from failure("model_folder", str(HOME / "vide é"), "cpu")
    assert "vide é" in text and "config.json" in text
    shutil.rmtree(Path(user.module("session").__file__).with_name("model"))
    assert "Choose a model folder" in (yield from search("a weapon")).text


def cuda_without_driver():
    assert "no NVIDIA driver" in (yield from failure("device", "CUDA", "cuda:0"))


def window():
    """Blender's own event loop runs the timer, and its own code draws the panel."""
    furnish()
    mark(bpy.data.materials.new("Velvet"), description="Soft red fabric")
    drawn, draw = [], bpy.types.INLAY_PT_search.draw

    def noting(self, context):
        draw(self, context)
        if isinstance(self.layout, bpy.types.UILayout):
            drawn.append(Panel().objects)

    # A script cannot choose the sidebar's tab, so the panel moves to the first.
    panel_class = bpy.types.INLAY_PT_search
    bpy.utils.unregister_class(panel_class)
    panel_class.bl_category, panel_class.draw = "Tool", noting
    bpy.utils.register_class(panel_class)
    bpy.context.view_layer.objects.active = None
    view = user.viewport()["area"].spaces.active
    view.show_region_ui = True
    bpy.context.preferences.view.smooth_view = 0
    panel = yield from search("something to sit on")
    yield from until(lambda: drawn and drawn[-1][:1] == ["OakChair"])
    assert panel.click("OakChair") == "FINISHED" and user.selected() == ["OakChair"]
    yield from until(lambda: abs(view.region_3d.view_location.x - 10) < 0.01)

    area = next(area for area in user.viewport()["window"].screen.areas if area.type == "DOPESHEET_EDITOR")
    area.ui_type = "ASSETS"
    yield from until(lambda: area.spaces.active.params)
    assert panel.click("Velvet") == "FINISHED"

    def revealed():
        with bpy.context.temp_override(window=user.viewport()["window"], area=area):
            return bpy.context.id == bpy.data.materials["Velvet"]

    yield from until(revealed)


def main():
    user.install(ARCHIVE)
    user.enable()
    yield from globals()[SCENARIO]()


user.play(main())
