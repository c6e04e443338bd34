"""From a path or a hub name to a path."""

import functools
import glob
import os
import re
import sys
from pathlib import Path
from typing import Any

# The ONNX and OpenVINO exports that many repositories also hold are left out.
_FILES = ["*.json", "*.jinja", "model.safetensors", "*/model.safetensors", "*model*-*-of-*.safetensors"]
# A pipeline of diffusers has these too.
_FILES += ["tokenizer*/merges.txt", "*/diffusion_pytorch_model.safetensors"]


def checkpoint_folder(name: str | os.PathLike[str], revision: str | None = None, **options: Any) -> str:
    """A string of the form owner/model that names nothing on disk is fetched from the Hugging Face hub.

    So is owner/model/file.gguf, with the other parts of a split file. The result is then that file.
    `options` are those of `snapshot_download`.
    """
    path = Path(name).expanduser()
    found = re.fullmatch(r"(\w[\w.-]*/\w[\w.-]*)(?<!\.gguf)(?:/(.+\.gguf))?", name) if isinstance(name, str) else None
    if not found or path.exists() or (found[2] and Path(found[1]).exists()):
        return str(path)
    from huggingface_hub import snapshot_download  # slow to import, and not needed for a folder

    name, file = found.groups()
    download = functools.partial(snapshot_download, name, revision=revision, **options)
    if file:
        parts = re.sub(r"-\d{5}(-of-\d{5}\.gguf)$", r"-?????\1", glob.escape(file))
        return str(Path(download(allow_patterns=[parts]), file))
    folder = download(allow_patterns=_FILES)
    if not any(Path(folder).glob("model*.safetensors")) and not Path(folder, "model_index.json").exists():
        # The library then says how to convert it.
        download(allow_patterns=["pytorch_model*.bin"])
    return folder


if __name__ == "__main__":
    print(checkpoint_folder(sys.argv[1]))
