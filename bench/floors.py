"""The least time that a row's work could take on an H100, by its arithmetic or by the bytes that it must move."""

import re
from typing import Any, NamedTuple

# What the card copies, and what it multiplies in 16 bits.
BYTES_PER_US, OPERATIONS_PER_US = 3.0e6, 798e6
# The cost of an operation in 8 bits, as a share of that.
EIGHT_BITS = 798 / 1496
# A large batch writes its states once in this many tokens.
LONGEST_WRITE_INTERVAL = 16


class Work(NamedTuple):
    operations: float
    bytes: float


def _products(name: str, tokens: int, weights: int) -> Work:
    cost, width = (EIGHT_BITS, 1) if re.search("fp8|int8", name) else (1, 2)
    return Work(2 * tokens * weights * cost, weights * width)


def _modernbert(name: str, tokens: int) -> Work:
    """Every third layer attends to the whole sequence, and the others to 129 tokens."""
    layers, hidden, inner = (12, 384, 1536) if "text" in name else (22, 768, 1152)
    # For `ragged` and `text`, about the length of the sequence that the average token is in.
    length = 340 if "ragged" in name else 110 if "text" in name else int(name.rpartition("x")[2])
    whole = len(range(0, layers, 3))
    keys = whole * length + (layers - whole) * min(length, 129)
    operations, moved = _products(name, tokens, layers * hidden * (4 * hidden + 3 * inner))
    return Work(operations + 4 * tokens * keys * hidden, moved)


def _flux(name: str, tokens: int) -> Work:
    hidden, mlp = 3072, 12288
    operations, moved = _products(name, tokens, hidden * (4 * hidden + 2 * mlp))
    return Work(operations + 4 * tokens**2 * hidden * (EIGHT_BITS if "fp8" in name else 1), moved)


def _gated_delta_net(name: str, tokens: int) -> Work:
    """A step reads a state once, and with snapshots writes it for each token."""
    state, kind = 48 * 128 * 128 * 4, name.split("-")[1]
    if kind == "prefill":
        return Work(0, tokens * 2 * (16 + 48) * 128 * 2)
    writes = 1 if kind == "verify" or name.endswith("-1") else 1 / LONGEST_WRITE_INTERVAL
    return Work(0, tokens * state * ((1 if kind == "decode" else 1 / 4) + writes))


def _mamba2(name: str, tokens: int) -> Work:
    heads, groups = (80, 1) if "-1x" in name else (128, 8)
    state, token = heads * 64 * 128 * 4, 2 * (2 * heads * 64 + 2 * groups * 128 + heads)
    if "decode" in name:
        return Work(0, tokens * state * (1 + 1 / LONGEST_WRITE_INTERVAL))
    return Work(0, tokens * token + int(name.split("-")[1].split("x")[0]) * state)


def _mamba3(name: str, tokens: int) -> Work:
    """The projections, and between them the scan's or after them AdamW's traffic. Training has three passes."""
    if "small" in name:
        (hidden, layers), head, keys = (128, 4) if re.search("step|rl", name) else (384, 24), 16, 16
    else:
        (hidden, layers), head, keys = (768, 4) if "step" in name else (2048, 1), 64, 128
    inner = 2 * hidden
    weights = layers * hidden * (3 * inner + 2 * keys + 3 * inner // head + keys // 4)
    state, passes = layers * inner * keys, 3 if re.search("train|m3-step", name) else 1
    stepped = tokens if "small-step" in name else 0
    between = 0 if "small" in name else 32 * weights if "step" in name else passes * tokens * 3 * inner * 2
    operations = passes * tokens * 2 * weights + between * OPERATIONS_PER_US / BYTES_PER_US
    return Work(operations, 2 * weights + stepped * 2 * state * 4)


_FAMILIES = {"mbert": _modernbert, "flux": _flux, "gdn": _gated_delta_net, "ssd": _mamba2, "m3": _mamba3}


def floor_us(name: str, row: dict[str, Any]) -> float:
    """Of a row that has a peer, or that has counted its own."""
    if "floor_us" in row:
        return row["floor_us"]
    operations, moved = _FAMILIES[name.split("-")[0]](name, row["tokens"])
    return max(operations / OPERATIONS_PER_US, moved / BYTES_PER_US)
