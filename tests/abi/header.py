"""What include/inlay.h declares in C."""

import re
from pathlib import Path

HEADER = re.sub(r"//.*|/\*[\s\S]*?\*/", "", (Path(__file__).parents[2] / "include/inlay.h").read_text())
HEADER = re.sub(r"#ifdef __cplusplus\n.*\n#(endif|else)", "", HEADER)
# The names of each function's parameters, and of each struct's fields.
EXPORTS = {
    name: [] if parameters == "void" else re.findall(r"(\w+)(?:,|$)", parameters)
    for name, parameters in re.findall(r"\b(\w+)\(([^)]*)\);", HEADER)
}
STRUCTS = {
    name: re.findall(r"(\w+)(?:\[\d+\])?;", body)
    for name, body in re.findall(r"typedef struct (\w+) \{([^}]*)\}", HEADER)
}
