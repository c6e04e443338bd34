"""What an Encoder keeps of a folder that the library has accepted: its settings, and how to find it again."""

import json
import os
import re
from pathlib import Path
from typing import Any

from ._hub import checkpoint_folder
from ._native import InlayError, Status

# The files that can change a vector.
_READ = re.compile(r".*\.safetensors(\.index\.json)?|(modules|.*config.*|.*token.*)\.json")


class SentenceFolder:
    def __init__(self, name: str | os.PathLike[str], folder: str) -> None:
        """`folder` is what `checkpoint_folder` made of `name`."""
        self._path = Path(folder).absolute()
        self._hub_name = None if Path(name).expanduser() == Path(folder) else name
        modules, self._parts = self._path / "modules.json", [self._path]
        self.settings: dict[str, Any] = {}
        """Those of config_sentence_transformers.json, which counts only beside a modules.json."""
        if modules.exists():
            self._parts = [self._path / module.get("path", "") for module in _read(modules)]
            if (settings := self._path / "config_sentence_transformers.json").exists():
                self.settings = _read(settings)
        self._stamps = self._current_stamps()

    def names_own_code(self) -> bool:
        """Whether `trust_remote_code` would make transformers run another model than its own."""
        return "AutoModel" in (_read(self._parts[0] / "config.json").get("auto_map") or {})

    def find_again(self) -> str:
        """The same files, perhaps on another machine. A folder of the hub's is named after its commit."""
        if self._hub_name is not None:
            return str(self._path) if self._path.exists() else checkpoint_folder(self._hub_name, self._path.name)
        if changed := self._current_stamps().items() ^ self._stamps.items():
            raise InlayError(
                f"{min(changed)[0]} is missing, new or modified since the original of this Encoder was loaded, so the "
                "copy might give other vectors; create an Encoder from the folder",
                Status.BAD_FILE,
            )
        return str(self._path)

    def _current_stamps(self) -> dict[Path, tuple[int, int]]:
        files = (file for part in {self._path, *self._parts} for file in part.glob("*") if _READ.fullmatch(file.name))
        found = {file: file.stat() for file in files if file.is_file()}
        return {file: (status.st_size, status.st_mtime_ns) for file, status in found.items()}


def _read(path: Path) -> Any:
    """From bytes, `json` takes the encodings that the library does."""
    return json.loads(path.read_bytes())
