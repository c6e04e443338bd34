"""Running a block."""

import functools
from collections.abc import Sequence

import torch

from .. import _native as native
from .._native import lib
from .._torch import Engines, address, aligned, precision, scratch
from ._rounding import FP8
from ._weights import Weights

HEAD = 128
_engines = Engines("ssb_engine", native.ssb_config)


def position_table(cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """From diffusers' two [length, 128] tables, in which each value stands twice, to the one that `forward` takes."""
    return torch.stack([cos[..., ::2], sin[..., ::2]], -1).float()


def arguments(
    weights: Weights,
    x: torch.Tensor,
    vec: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor,
    later_rows: Sequence[torch.Tensor] = (),
) -> tuple[native.ssb_forward_args, dict[str, int]]:
    """The call, and the settings of an engine that can run it.

    `later_rows` are the matrices of k, v and the MLP, if `weights.linear1.weight` is only that of q.
    """
    hidden, joined = weights.linear2.weight.shape
    if x.ndim != 3 or hidden % HEAD:
        raise ValueError(f"x is {list(x.shape)} for a hidden size of {hidden}; it must be [batch, length, 128 * heads]")
    batch, length, _ = x.shape
    half, per_item = weights.query_norm.dtype, positions.ndim == 4
    tensors = {
        "x": (x, [batch, length, hidden], torch.bfloat16),
        "out": (out, [batch, length, hidden], torch.bfloat16),
        "vec": (vec, [batch, hidden], torch.bfloat16),
        "positions": (positions, [batch] * per_item + [length, HEAD // 2, 2], torch.float32),
        "query_norm": (weights.query_norm, [HEAD], half),
        "key_norm": (weights.key_norm, [HEAD], half),
    }
    fields = {"batch": batch, "length": length, "positions_per_item": int(per_item)}
    shapes = {"modulation": [3 * hidden, hidden], "linear1": [2 * hidden + joined, hidden], "linear2": [hidden, joined]}
    for name, shape in shapes.items():
        linear = getattr(weights, name)
        tensors[f"{name}_weight"] = linear.weight, shape, half if linear.scale is None else FP8
        tensors[f"{name}_bias"] = linear.bias, shape[:1], half
        if linear.scale is not None:
            per_row = linear.scale.numel() > 1
            tensors[f"{name}_scale"] = linear.scale.view(-1), shape[:1] if per_row else [1], torch.float32
            fields[f"{name}_format"] = native.WEIGHT_FORMATS["fp8_per_row" if per_row else "fp8"]
    if later_rows:
        names, counts = ["linear1", "key", "value", "mlp"], [hidden, hidden, hidden, joined - hidden]
        for name, rows, count in zip(names, [weights.linear1.weight, *later_rows], counts, strict=True):
            tensors[f"{name}_weight"] = rows, [count, hidden], half if weights.linear1.scale is None else FP8
    fields |= {name: address(name, *expected, x.device) for name, expected in tensors.items()}
    settings = {"heads": hidden // HEAD, "mlp_size": joined - hidden, "precision": precision("query_norm", half)}
    return native.make(native.ssb_forward_args, **fields), settings


def forward(
    weights: Weights,
    x: torch.Tensor,
    vec: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    attention_8bit: bool = False,
) -> torch.Tensor:
    """Runs one block on the tensors' device and PyTorch's current stream, without gradients.

    Args:
        weights: On the same device.
        x: bfloat16 [batch, length, hidden], text tokens first.
        vec: bfloat16 [batch, hidden], before SiLU.
        positions: float32 [length, 64, 2] or [batch, length, 64, 2], cos and sin.
        out: Receives the result; it may be `x`. By default a new tensor.
        attention_8bit: Computes attention in 8 bits on CUDA, which is faster and less exact. The CPU ignores it.
    """
    return run(weights, x, vec, positions, out, attention_8bit=attention_8bit)


def run(
    weights: Weights,
    x: torch.Tensor,
    vec: torch.Tensor,
    positions: torch.Tensor,
    out: torch.Tensor | None = None,
    *,
    later_rows: Sequence[torch.Tensor] = (),
    fp8: bool = False,
    attention_8bit: bool = False,
) -> torch.Tensor:
    """`forward`, also for weights as diffusers keeps them. With `fp8`, the call rounds the large matrices first."""
    x, vec, positions = aligned(x), aligned(vec), aligned(positions)
    out = torch.empty_like(x) if out is None else out
    args, settings = arguments(weights, x, vec, positions, out, later_rows)
    if fp8:
        rounded = scratch(_fp8_scratch_size(**settings), x.device)
        args.fp8_scratch = rounded.data_ptr()
    if x.numel():
        capacities = {"max_batch": args.batch, "max_tokens": args.batch * args.length}
        settings["attention_8bit"] = int(attention_8bit)
        _engines.call(lib.ssb_engine_forward, args, x.device, settings, capacities)
    return out


@functools.cache
def _fp8_scratch_size(**settings: int) -> int:
    return int(
        lib.ssb_engine_fp8_scratch_size(native.make(native.ssb_config, device=native.DEVICES["cpu"], **settings))
    )


def release() -> None:
    """Frees the workspaces that `forward` keeps for its next call, except those that a CUDA graph has captured."""
    _engines.release()
