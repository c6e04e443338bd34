"""Makes the add-on's zip, with the inlay package, the library and optionally a model inside."""

import argparse
import zipfile
from pathlib import Path

import inlay
from inlay import _hub, _native

ADDON = Path(__file__).with_name("inlay_search")
MANIFEST = "blender_manifest.toml"


def package(target: Path, model: Path | None) -> None:
    files = {path.name: path for path in ADDON.glob("*.py")}
    files |= {f"inlay/{path.name}": path for path in Path(inlay.__file__).parent.glob("*.py")}
    files[f"inlay/{_native._FILE}"] = Path(_native.PATH)
    if model:
        inlay.Encoder(model).close()  # refuses what the add-on could not load
        wanted = (path for path in model.rglob("*") if path.suffix in (".json", ".safetensors"))
        files |= {f"model/{path.relative_to(model).as_posix()}": path for path in wanted}
    target.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        # Only with this entry does Blender 3 delete an installed copy, rather than write over its loaded library.
        archive.write(ADDON, ADDON.name)
        manifest = f'version = "{inlay.__version__}"\n' + (ADDON / MANIFEST).read_text(encoding="utf-8")
        archive.writestr(f"{ADDON.name}/{MANIFEST}", manifest)
        for name, path in sorted(files.items()):
            archive.write(path, f"{ADDON.name}/{name}", zipfile.ZIP_STORED if path.suffix == ".safetensors" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("zip", type=Path)
    parser.add_argument("--model", help="a folder or a name on the hub; without one, each user chooses a folder")
    arguments = parser.parse_args()
    package(arguments.zip, Path(_hub.checkpoint_folder(arguments.model)) if arguments.model else None)
