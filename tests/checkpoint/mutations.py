"""Seeded damage to a file: to its bytes, its JSON's values, and the header and tensors of safetensors or GGUF."""

import hashlib
import json
import math
import re
import struct
from dataclasses import dataclass

_NUMBERS = [0, 1, -1, 2, 3, 8, 255, 4096, 65536, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, -(2**63), 2**64 - 1]
_NUMBERS += [2**64, 0.5, -0.5, 1e-45, 1e-320, 3e38, 1e308, -1e308]
_TEXTS = ["", " ", "\0", ".", "..", "/", "(", ".*", "🌊", "\ud800", "A", "B", "x" * 5000]
_OTHERS = [None, True, False, [], {}, [[]], [None], {"": {}}, math.nan]
_FLOATS = [math.nan, math.inf, -math.inf, 3e38, -3e38, -1.0, 0.0, 1e-45]
# Stands for what Python could not write without running out of stack itself.
_NESTED = "<nested>"


def of_bytes(rng, data, within=None):
    """Flips a bit, cuts the end, or inserts, drops or overwrites some bytes, in the first `within`."""
    at, count = rng.randrange(within or len(data)), rng.choice([1, 1, 4, 8, 64])
    kind, new, end = rng.choice(
        [
            ("flip", bytes([data[at] ^ 1 << rng.randrange(8)]), at + 1),
            ("cut", b"", len(data)),
            ("insert", rng.randbytes(count), at),
            ("drop", b"", at + count),
            ("overwrite", rng.choice([b"\0", b"\xff", b"9"]) * count, at + count),
        ]
    )
    return data[:at] + new + data[end:], f"{kind} at byte {at}"


def _descend(rng, parent, key, path=""):
    """A random place. Each level is chosen apart, so that a vocabulary is no likelier than the option beside it."""
    value = parent[key]
    if not isinstance(value, dict | list) or not value or (path and rng.random() < 0.15):
        return parent, key, path
    inner = rng.choice(list(value)) if isinstance(value, dict) else rng.randrange(len(value))
    return _descend(rng, value, inner, f"{path}/{inner}")


def _replacement(rng, root, old):
    """Mostly of the same type, which gets past the parser."""
    parent, key, _ = _descend(rng, root, 0)
    others = [*_OTHERS, _NESTED, rng.choice(_NUMBERS), rng.choice(_TEXTS), parent[key]]
    match old:
        case bool():
            alike = [not old]
        case int() | float():
            alike = [*_NUMBERS, old + 1, old - 1, old * 2, -old]
        case str():
            alike = [*_TEXTS, old * 2, old[:-1], old[1:], *map(str, rng.sample(_NUMBERS, 6))]
        case list():
            alike = [old * 2, old * 40, old[1:], old[::-1]]
        case _:
            alike = others
    return json.loads(json.dumps(rng.choice(alike if rng.random() < 0.7 else others)))


def of_json(rng, text):
    """Replaces or removes up to three values."""
    root, changes = [json.loads(text)], []
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        parent, key, path = _descend(rng, root, 0)
        if parent is not root and rng.random() < 0.12:
            del parent[key]
            changes.append(f"without {path!a}")
        else:
            parent[key] = _replacement(rng, root, parent[key])
            changes.append(f"{path!a} = {parent[key]!a:.60}")
    depth = rng.choice([100, 100_000])
    return json.dumps(root[0]).replace(f'"{_NESTED}"', "[" * depth + "]" * depth), ", ".join(changes)


@dataclass
class Safetensors:
    header: dict
    data: bytearray

    @classmethod
    def parse(cls, content):
        end = 8 + int.from_bytes(content[:8], "little")
        return cls(json.loads(content[8:end]), bytearray(content[end:]))

    @property
    def notes(self):
        return self.header.get("__metadata__", {})

    @property
    def tensors(self):
        return {name: entry for name, entry in self.header.items() if name != "__metadata__"}

    def join(self, header=None):
        text = (header or json.dumps(self.header)).encode()
        return len(text).to_bytes(8, "little") + text + self.data

    def seal(self, label=None):
        """Recomputes the checksums of a file of the library's own, so that a change gets past them."""
        if "inlay" in self.notes:
            spans = {name: slice(*entry["data_offsets"]) for name, entry in self.tensors.items()}
            digests = {name: hashlib.sha256(self.data[span]).hexdigest() for name, span in spans.items()}
            label = label or json.dumps(json.loads(self.notes["inlay"]) | {"sha256": digests})
            self.notes.update(inlay=label, inlay_sha256=hashlib.sha256(label.encode()).hexdigest())
        return self.join()

    def resize(self, name, dtype, shape, size):
        """Keeps the offsets right."""
        start, end = self.header[name]["data_offsets"]
        self.data[start:end] = self.data[start:end].ljust(size, b"\0")[:size]
        for entry in self.tensors.values():
            if entry["data_offsets"][0] >= end:
                entry["data_offsets"] = [offset + size - (end - start) for offset in entry["data_offsets"]]
        self.header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}


def of_safetensors(rng, content):
    file, kind = Safetensors.parse(content), rng.choice(["bytes", "header", "notes", "notes", "tensor", "value"])
    name = rng.choice(list(file.tensors))
    if kind == "bytes":
        return of_bytes(rng, content, rng.choice([8, len(content) - len(file.data), None]))
    if kind == "notes" and "inlay" in file.notes:
        label = json.loads(file.notes["inlay"])
        # Nearly all of a label is checksums.
        part = rng.choice(["content", "content", "content", *label])
        text, what = of_json(rng, json.dumps(label[part]))
        return file.seal(json.dumps(label | {part: "<part>"}).replace('"<part>"', text)), f"label, {part}: {what}"
    if kind == "notes" and len(file.notes) > 1:
        key = rng.choice(list(file.notes))
        is_json = file.notes[key].startswith("{")
        file.notes[key], what = of_json(rng, file.notes[key]) if is_json else (str(rng.choice(_NUMBERS + _TEXTS)), "")
        return file.join(), f"note {key}: {what or ascii(file.notes[key][:60])}"
    if kind == "tensor":
        old, (dtype, size) = file.header[name]["shape"], rng.choice([("F32", 4), ("F32", 4), ("BF16", 2), ("U8", 1)])
        shape = rng.choice([old, old[::-1], old[1:], [], [0], [1, *old], [1, *old[1:]], [0, *old[1:]], [2**40, 0]])
        file.resize(name, dtype, shape, size * math.prod(shape))
        return file.seal(), f"{name} as {dtype} {shape}"
    start, end = file.header[name]["data_offsets"]
    if kind == "value" and end - start >= 4:
        value = rng.choice(_FLOATS)
        struct.pack_into("<f", file.data, start + 4 * rng.randrange((end - start) // 4), value)
        return file.seal(), f"{value} in {name}"
    header, what = of_json(rng, json.dumps(file.header))
    return file.join(header), f"header: {what}"


def fields_of_gguf(content):
    """The offset and the size of each number and text in a header, by what it belongs to, and where the header ends."""
    fields, at = {}, 8

    def take(owner, size):
        nonlocal at
        fields.setdefault(owner, []).append((at, size))
        at += size
        return content[at - size : at]

    def number(owner, size=8):
        return int.from_bytes(take(owner, size), "little")

    def name():
        length = int.from_bytes(content[at : at + 8], "little")
        owner = content[at + 8 : at + 8 + length].decode()
        take(owner, number(owner))
        return owner

    def value(owner, kind):
        if kind == 9:
            inner = number(owner, 4)
            for _ in range(number(owner)):
                value(owner, inner)
        else:
            take(owner, number(owner) if kind == 8 else [1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8][kind])

    tensors, keys = number("counts"), number("counts")
    for _ in range(keys):
        key = name()
        value(key, number(key, 4))
    for _ in range(tensors):
        tensor = name()
        for size in [*[8] * number(tensor, 4), 4, 8]:
            number(tensor, size)
    return fields, at


def of_gguf(rng, content):
    """Mostly changes one field in place, since a shift would spoil all that follows it."""
    (fields, end), kind = fields_of_gguf(content), rng.choice(["bytes", "data", *["field"] * 6])
    if kind == "bytes":
        return of_bytes(rng, content, rng.choice([24, end, None]))
    if kind == "data":
        at, new = rng.randrange(end, len(content) - 4) & ~1, rng.choice([b"\x00\x7c", b"\xff\x7b", rng.randbytes(4)])
        return content[:at] + new + content[at + len(new) :], f"{new} at byte {at}"
    owner = rng.choice([owner for owner in fields if not owner.startswith("blk.") or rng.random() < 0.3])
    at, size = rng.choice(rng.choice([fields[owner], fields[owner][-1:]]))
    old = int.from_bytes(content[at : at + size], "little")
    numbers = [old + 1, old - 1, old * 2, old // 2, old ^ 1 << rng.randrange(8 * size or 1), rng.randrange(42)]
    numbers += [int(rng.choice(_NUMBERS)), int.from_bytes(struct.pack("<f", rng.choice(_FLOATS)), "little")]
    new = (rng.choice(numbers) % 256**size).to_bytes(size, "little")
    return content[:at] + new + content[at + size :], f"{owner}: {new!a:.60} at byte {at}"


def of_template(rng, text):
    """Replaces a word, a number or a whole tag by another of the template's, or by an extreme."""
    found = list(re.finditer(rng.choice([r"\w+", r"\d+", r"{%.*?%}", r"{{.*?}}", r'"[^"]*"']), text))
    old, new = (
        rng.choice(found),
        rng.choice([rng.choice(found)[0], rng.choice(found)[0], str(rng.choice(_NUMBERS)), ""]),
    )
    return text[: old.start()] + new + text[old.end() :], f"{new!a:.60} for {old[0]!a:.60} at {old.start()}"


def mutate(rng, name, content):
    """The damaged content of the file with this name, and what was done to it."""
    if name.endswith(".safetensors"):
        return of_safetensors(rng, content)
    if name.endswith(".gguf"):
        return of_gguf(rng, content)
    if rng.random() < 0.2 or name.endswith(".txt"):
        return of_bytes(rng, content)
    text, what = of_template(rng, content.decode()) if name.endswith(".jinja") else of_json(rng, content)
    return text.encode(), what
