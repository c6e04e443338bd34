"""Packs what a GPU machine without Rust or a network needs for the tests and benchmarks. See `make pack`."""

import argparse
import importlib.metadata
import subprocess
import tarfile
from pathlib import Path

from inlay._hub import checkpoint_folder

ROOT = Path(__file__).parent.parent
CHECKPOINTS = [
    "ibm-granite/granite-embedding-small-english-r2",
    "answerdotai/ModernBERT-base",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
]
# The oracles that images with PyTorch and transformers tend to lack. They are plain Python.
PACKAGES = ["diffusers", "gguf", "importlib_metadata", "zipp"]
# Without these, their tests are skipped by name.
IF_BUILT = [
    "build/flux-dll/libssb.so",
    "build/vulkan/include/vk_video",
    "build/vulkan/include/vulkan/vk_platform.h",
    "build/vulkan/include/vulkan/vulkan_core.h",
]


def contents(library, kernels, checkpoints):
    listed = subprocess.run(
        ["git", "ls-files", "-zco", "--exclude-standard"], cwd=ROOT, capture_output=True, check=True
    )
    files = {name: ROOT / name for name in listed.stdout.decode().split("\0") if (ROOT / name).is_file()}
    files |= {"packed/libinlay.so": library, "build/kernel-cache": kernels}
    built = (path for pattern in IF_BUILT for path in ROOT.glob(pattern))
    files |= {str(path.relative_to(ROOT)): path for path in built}
    files |= {f"packed/models/{name.split('/')[1]}": checkpoint_folder(name) for name in checkpoints}
    for package in map(importlib.metadata.distribution, PACKAGES):
        own = (file for file in package.files if file.parts[0] != ".." and file.suffix != ".pyc")
        files |= {f"packed/site/{file}": file.locate() for file in own}
    return files


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("library", "kernels", "archive"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--no-checkpoints", action="store_true")
    options = parser.parse_args()
    # The hub's cache is made of links.
    with tarfile.open(options.archive, "w", dereference=True) as archive:
        for name, path in contents(
            options.library, options.kernels, [] if options.no_checkpoints else CHECKPOINTS
        ).items():
            archive.add(path, f"inlay/{name}")
