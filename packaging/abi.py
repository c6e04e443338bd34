"""Holds a header to the record of the released ABI, to which it may only add.

The record has a line for each constant, type and function. A struct's line lists its fields in order, which fixes its
layout; fields may follow the released ones. Parameters keep their names, so that two of one type cannot trade places.
"""

import argparse
import re
import sys
from pathlib import Path

Abi = dict[str, str]

_DIRECTIVE = re.compile(r"#(ifn?def \w+|endif|include <\w+\.h>|(define|undef) \w+|pragma (push|pop)_macro\(\S+\))")
# Each declaration must have one of these forms, so that an attribute that changes a layout or a call cannot go unseen.
_ENUM = re.compile(r"typedef enum (\w+) \{((?: \w+ = -?\w+,)+) \} \1;")
_FORMS = {
    "handle": re.compile(r"typedef struct (?P<name>\w+) (?P=name);"),
    "struct": re.compile(r"typedef struct (?P<name>\w+) \{ (?P<rest>[\w *;\[\]]+) \} (?P=name);"),
    "callback": re.compile(r"typedef (?P<result>[\w *]+?) ?\(\*(?P<name>\w+)\)(?P<rest>\([\w *,]+\));"),
    "function": re.compile(r"(?P<result>[\w *]+?) ?\b(?P<name>\w+)(?P<rest>\([\w *,]+\));"),
}


def parse_header(header: str) -> Abi:
    abi: Abi = {}
    header = re.sub(r"//.*|/\*[\s\S]*?\*/", "", header)
    header = re.sub(r"#ifdef __cplusplus\n.*\n#(endif|else)", "", header)
    for directive in map(str.strip, re.findall(r"(?m)^ *#.*", header)):
        if constant := re.fullmatch(r"#define (\w+) (.+)", directive):
            abi[f"constant {constant[1]}"] = constant[2]
        elif not _DIRECTIVE.fullmatch(directive):
            raise ValueError(f"cannot tell what this does to the ABI: {directive}")
    code = " ".join(re.sub(r"(?m)^ *#.*", "", header).split())
    for declaration in re.findall(r"[^ ;{][^;{]*(?:\{[^}]*\}[^;]*)?;", code):
        abi |= _parse_declaration(declaration)
    return abi


def _parse_declaration(declaration: str) -> Abi:
    if enum := _ENUM.fullmatch(declaration):
        members = re.findall(r"(\w+) = (-?\w+)", enum[2])
        return {f"enum {enum[1]}": "", **{f"constant {name}": value for name, value in members}}
    for kind, form in _FORMS.items():
        if found := form.fullmatch(declaration):
            parts = found.groupdict()
            return {f"{kind} {parts['name']}": (parts.get("result", "") + parts.get("rest", "")).replace("struct ", "")}
    raise ValueError(f"cannot tell what this does to the ABI: {declaration}")


def parse_record(record: str) -> Abi:
    lines = (line.partition(":") for line in record.splitlines() if not line.startswith("#"))
    return {item: form.strip() for item, _, form in lines}


def format_record(abi: Abi) -> str:
    lines = (f"{item}: {form}".strip() + "\n" for item, form in sorted(abi.items()))
    return "# The released ABI. `make abi` adds to it.\n" + "".join(lines)


def named(abi: Abi, kind: str) -> dict[str, str]:
    return {item.split()[1]: form for item, form in abi.items() if item.split()[0] == kind}


def fields(struct: str) -> list[str]:
    return struct.removesuffix(";").split("; ")


def signature(form: str) -> list[str]:
    """The result of a function or callback, and then its parameters."""
    result, parameters = form.removesuffix(")").split("(")
    return [result, *(parameter.strip() for parameter in parameters.split(",") if parameter != "void")]


def breaks(released: Abi, current: Abi) -> list[str]:
    found = []
    for item, old in released.items():
        new = current.get(item)
        if new is None:
            found.append(f"{item} was removed")
        elif item.startswith("struct "):
            pairs = zip(fields(old), [*fields(new), "nothing"], strict=False)
            found += [f"{item} has `{now}` where `{was}` was" for was, now in pairs if was != now][:1]
        elif new != old and not (item == "constant INLAY_ABI_VERSION" and int(new) > int(old)):
            found.append(f"{item} was `{old}` and is `{new}`")
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("header", type=Path)
    parser.add_argument("released", type=Path)
    parser.add_argument("--record", action="store_true", help="if nothing is broken, add what the header has gained")
    arguments = parser.parse_args()
    current = parse_header(arguments.header.read_text(encoding="utf-8"))
    if found := breaks(parse_record(arguments.released.read_text(encoding="utf-8")), current):
        sys.exit("\n".join(["The header breaks the released ABI, which may only grow:", *found]))
    if arguments.record:
        arguments.released.write_text(format_record(current), encoding="utf-8")


if __name__ == "__main__":
    main()
