"""Makes the node's folder, with the inlay package and the library inside."""

import argparse
import shutil
from pathlib import Path

import inlay
from inlay import _native

NODE = Path(__file__).with_name("inlay_flux")
# Not those for diffusers, whose operators would replace an installed package's.
FLUX_MODULES = ["_block.py", "_layers.py", "_rounding.py", "_weights.py"]


def package(target: Path) -> None:
    client = Path(inlay.__file__).parent
    files = {Path(path.name): path for path in NODE.glob("*.py")}
    sources = [*client.glob("*.py"), *(client / "flux" / name for name in FLUX_MODULES)]
    files |= {path.relative_to(client.parent): path for path in sources}
    files[Path("inlay", _native._FILE)] = Path(_native.PATH)
    target.mkdir(parents=True)
    for name, path in files.items():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target / name)
    (target / "inlay/flux/__init__.py").touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="which must not exist yet")
    package(parser.parse_args().folder)
