"""Lists the assets of the user's libraries. Runs on a worker.

Only Blender's main thread can read a .blend file, and cannot be interrupted, so a second Blender does the reading.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Generator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from .items import ASSET_KINDS, Asset
from .worker import Steps


class Listing(NamedTuple):
    assets: Sequence[Asset]
    catalogs: dict[str, str]
    """Paths by id."""
    problems: Sequence[str]


EMPTY = Listing((), {}, ())


class _Version(NamedTuple):
    path: str
    modified: int
    size: int


class Libraries:
    """Reads a file again only when it has changed."""

    def __init__(self, blender: str) -> None:
        self._blender = blender
        self._known: dict[_Version, list[Asset] | str] = {}

    def scan(self, folders: Sequence[Path], open_file: Path | None) -> Steps[Listing]:
        """Leaves out the open file, whose assets are read from memory, but not the catalogues beside it."""
        own = open_file and open_file.resolve()
        versions: dict[_Version, None] = {}
        for folder in folders:
            for parent, _, names in os.walk(folder):
                for path in sorted(Path(parent, name) for name in names if name.endswith(".blend")):
                    with suppress(OSError):  # a dangling link, or just deleted
                        facts, real = path.stat(), path.resolve()
                        if real != own:
                            versions[_Version(str(real), facts.st_mtime_ns, facts.st_size)] = None
                yield None
        while unread := [version for version in versions if version not in self._known]:
            yield from self._read(unread)
        self._known = {version: self._known[version] for version in versions}

        assets: list[Asset] = []
        problems = []
        for version, answer in self._known.items():
            if isinstance(answer, str):
                problems.append(f"Skipped {Path(version.path).name}: {answer}")
            else:
                assets += answer
        roots = [open_file.parent, *folders] if open_file else folders
        yield Listing(assets, {key: path for root in roots for key, path in read_catalogs(root).items()}, problems)

    def _read(self, versions: Sequence[_Version]) -> Generator[None, None, None]:
        """Gets at least one file further, or raises."""
        with tempfile.TemporaryDirectory(prefix="inlay-search-") as scratch:
            request, answers = Path(scratch, "request.json"), Path(scratch, "answers.jsonl")
            request.write_text(json.dumps({"paths": [v.path for v in versions], "kinds": list(ASSET_KINDS)}))
            script = Path(__file__).with_name("asset_reader.py")
            options = ["--background", "--factory-startup", "--disable-autoexec", "--python-exit-code", "1"]
            with subprocess.Popen(
                [self._blender, *options, "--python", script, "--", request, answers],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                # A Blender that is killed or crashes leaves temporary files.
                env={**os.environ, "TMPDIR": scratch, "TEMP": scratch},
            ) as reader:
                try:
                    while reader.returncode is None:
                        yield
                        with suppress(subprocess.TimeoutExpired):
                            reader.wait(0.05)
                finally:
                    reader.kill()
            if not answers.exists():
                raise RuntimeError(f"{self._blender} ended with code {reader.returncode} before it read any assets")
            lines = answers.read_text().split("\n")[:-1]
        for version, line in zip(versions, lines, strict=False):
            self._known[version] = _parse(version.path, json.loads(line))
        if len(lines) < len(versions):
            self._known[versions[len(lines)]] = f"Blender ended with code {reader.returncode} while reading it"


def _parse(path: str, answer: list[dict[str, Any]] | str) -> list[Asset] | str:
    if isinstance(answer, str):
        return answer
    return [Asset(path, **{**fields, "tags": tuple(fields["tags"])}) for fields in answer]


def read_catalogs(folder: Path) -> dict[str, str]:
    try:
        text = (folder / "blender_assets.cats.txt").read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return {}
    rows = (line.strip().split(":") for line in text.splitlines() if not line.startswith("#"))
    return {row[0]: row[1] for row in rows if len(row) > 1}
