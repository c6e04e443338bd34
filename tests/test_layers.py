"""The source's folders import in one direction."""

import re

from tests.support import ROOT

# From the bottom. Folders of one layer do not import each other.
LAYERS = [
    ["host"],
    ["cuda", "checkpoint"],
    ["device"],
    ["ops", "weights"],
    ["flux", "gdn", "mamba3", "mbert", "ssd"],
    ["abi"],
]


def test_each_folder_imports_only_from_lower_layers():
    height = {folder: index for index, layer in enumerate(LAYERS) for folder in layer}
    assert {path.name for path in (ROOT / "src").iterdir()} == {*height, "lib.rs"}
    for folder in height:
        for path in (ROOT / "src" / folder).rglob("*.rs"):
            imported = set(re.findall(r"\bcrate::(\w+)", path.read_text(encoding="utf-8"))) - {folder}
            assert not {other for other in imported if height[other] >= height[folder]}, path
