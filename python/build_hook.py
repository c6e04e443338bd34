"""Builds the Rust library and puts it inside the wheel."""

import json
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface[Any]):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        command = ["cargo", "build", "--release", "--locked", "--message-format=json-render-diagnostics"]
        output = subprocess.run(command, cwd=self.root, check=True, stdout=subprocess.PIPE).stdout
        messages = map(json.loads, output.splitlines())
        library = next(m["filenames"][0] for m in messages if m.get("target", {}).get("name") == "inlay")
        build_data["force_include"][library] = f"inlay/{Path(library).name}"
        build_data["pure_python"] = False
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_").replace(".", "_")
