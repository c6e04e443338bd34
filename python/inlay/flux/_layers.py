"""Both kinds of block, on the layers of a model that another library holds. Nothing is kept from call to call."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .. import _native as native
from .._native import lib
from .._torch import Engines, address, aligned, precision
from . import _block
from ._block import HEAD
from ._rounding import FP8
from ._weights import Linear, Weights

EPSILON = 1e-6
_engines = Engines("flux_blocks", native.flux_blocks_config)


def is_plain_layer_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) and module.eps == EPSILON and module.weight is None


def is_tanh_gelu(module: nn.Module) -> bool:
    return type(module) is nn.GELU and module.approximate == "tanh"


def single_stream(
    x: Tensor,
    vec: Tensor,
    positions: Tensor,
    linears: Sequence[Linear],
    norms: Sequence[Tensor],
    fp8: bool,
    attention_8bit: bool,
) -> Tensor:
    """A new tensor of x's type.

    `linears` are the modulation, those that make up the first product, and the second. `norms` are q's and k's.
    """
    modulation, *first, second = map(_aligned, linears)
    [(stack, later_rows)] = _stacked([_in_one_format(first)])
    weights, vec = Weights(modulation, stack, second, *map(aligned, norms)), vec.bfloat16().expand(len(x), -1)
    out = _block.run(
        weights, x.bfloat16(), vec, positions, later_rows=later_rows, fp8=fp8, attention_8bit=attention_8bit
    )
    return _narrowed(out, x.dtype)


def double_stream(
    text: Tensor,
    image: Tensor,
    vec: Tensor,
    positions: Tensor,
    linears: Sequence[Linear],
    norms: Sequence[Tensor],
    attention_8bit: bool,
) -> Tensor:
    """A new tensor with both streams, text first, which a single-stream block can take as it is.

    `linears` are the text's and then the image's: the modulation, q, k and v as one or three, the projection, and the
    MLP's two. `norms` are q's and k's, in the same order.
    """
    (batch, text_length, hidden), length = text.shape, text.shape[1] + image.shape[1]
    device, half, mlp, count = image.device, image.dtype, len(linears[-2].bias), len(linears) // 2
    linears, norms, positions = [*map(_aligned, linears)], [*map(aligned, norms)], aligned(positions)
    products = _in_one_format([*linears[1:count], *linears[count + 1 :]])
    of_streams = products[: count - 1], products[count - 1 :]
    stacks = _stacked([own[:-3] for own in of_streams])

    settings = {"heads": hidden // HEAD, "mlp_size": mlp, "precision": precision("image", half)}
    settings["attention_8bit"] = int(attention_8bit)
    capacities = {"max_tokens": length}

    vec = aligned(vec.bfloat16().expand(batch, -1))
    modulations = torch.empty(2, batch, 6 * hidden, dtype=torch.float32, device=device)
    modulate = native.make(native.flux_blocks_modulate_args, batch=batch)
    modulate.vec = address("vec", vec, [batch, hidden], torch.bfloat16, device)
    for matrix, finished in zip(linears[::count], modulations, strict=True):
        _lend(modulate.matrix, "modulation", [6 * hidden, hidden], half, device, matrix)
        modulate.out = finished.data_ptr()
        _engines.call(lib.flux_blocks_modulate, modulate, device, settings, capacities)

    args = native.make(native.flux_double_args)
    streams = args.text, args.image
    for index, stream in enumerate(streams):
        projection, mlp_in, mlp_out = of_streams[index][-3:]
        _lend(stream.qkv, "qkv", [3 * hidden, hidden], half, device, *stacks[index])
        _lend(stream.projection, "projection", [hidden, hidden], half, device, projection)
        _lend(stream.mlp_in, "mlp_in", [mlp, hidden], half, device, mlp_in)
        _lend(stream.mlp_out, "mlp_out", [hidden, mlp], half, device, mlp_out)
        stream.query_norm = address("query_norm", norms[2 * index], [HEAD], half, device)
        stream.key_norm = address("key_norm", norms[2 * index + 1], [HEAD], half, device)

    # Within an item the streams are dense, even as slices of the block before's result.
    out = torch.empty(batch, length, hidden, dtype=_stream_type(device), device=device)
    for item, joined in enumerate(out):
        table = positions[item] if positions.ndim == 4 else positions
        args.positions = address("positions", table, [length, HEAD // 2, 2], torch.float32, device)
        inputs = [aligned(x[item].to(out.dtype)) for x in (text, image)]
        results = joined[:text_length], joined[text_length:]
        for stream, x, result, finished in zip(streams, inputs, results, modulations, strict=True):
            stream.length, stream.x = len(x), address("x", x, result.shape, out.dtype, device)
            stream.out, stream.modulation = result.data_ptr(), finished[item].data_ptr()
        _engines.call(lib.flux_blocks_double, args, device, settings, capacities)
    return _narrowed(out, half)


def release() -> None:
    """Frees the workspaces that are kept for the next call, except those that a CUDA graph has captured."""
    _engines.release()
    _block.release()


def _stream_type(device: torch.device) -> torch.dtype:
    """That of x and out in `flux_blocks_double`."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def _narrowed(out: Tensor, half: torch.dtype) -> Tensor:
    return out.half().clamp_(-65504, 65504) if half == torch.float16 else out.to(half)


def _aligned(linear: Linear) -> Linear:
    return Linear(aligned(linear.weight), aligned(linear.bias), linear.scale)


def _in_one_format(linears: list[Linear]) -> list[Linear]:
    """All in FP8 or all in 16 bits, since one kernel takes them."""
    if len({linear.scale is None for linear in linears}) == 1:
        return linears
    return [linear.widened() for linear in linears]


def _stacked(stacks: list[list[Linear]]) -> list[tuple[Linear, list[Tensor]]]:
    """Each stack with only q's rows in its matrix, and its other matrices.

    The library takes the matrices apart, but their biases and scales side by side. One kernel joins them all.
    """
    if len(stacks[0]) == 1:
        return [(whole, []) for [whole] in stacks]
    half, hidden = stacks[0][0].bias.dtype, stacks[0][0].weight.shape[1]
    vectors = [part.bias for stack in stacks for part in stack]
    vectors += [part.scale.view(half) for stack in stacks for part in stack if part.scale is not None]
    joined, outputs = torch.cat(vectors), sum(part.weight.shape[0] for part in stacks[0])
    results = []
    for index, (first, *others) in enumerate(stacks):
        bias, scale = joined[index * outputs : (index + 1) * outputs], None
        if first.scale is not None:
            start = (len(stacks) + 2 * index) * outputs
            scale = joined[start : start + 2 * outputs].view(torch.float32)
        matrices = [*first.weight.split(hidden), *(part.weight for part in others)]
        results.append((Linear(matrices[0], bias, scale), matrices[1:]))
    return results


def _lend(
    lent: native.flux_linear,
    name: str,
    shape: list[int],
    half: torch.dtype,
    device: torch.device,
    linear: Linear,
    later_rows: Sequence[Tensor] = (),
) -> None:
    (outputs, inputs), stored = shape, half if linear.scale is None else FP8
    fields = ["weight", "key_weight", "value_weight"] if later_rows else ["weight"]
    for field, rows in zip(fields, [linear.weight, *later_rows], strict=True):
        setattr(lent, field, address(name, rows, [outputs // len(fields), inputs], stored, device))
    lent.bias = address(f"the bias of {name}", linear.bias, [outputs], half, device)
    lent.format = native.WEIGHT_FORMATS["half"]
    if linear.scale is not None:
        per_row = linear.scale.numel() > 1
        lent.scale = address(f"the scale of {name}", linear.scale, [outputs if per_row else 1], torch.float32, device)
        lent.format = native.WEIGHT_FORMATS["fp8_per_row" if per_row else "fp8"]
