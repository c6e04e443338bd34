"""One single-stream block of FLUX.1. The weights alone are several times the L2 cache.

The rows named only by FP8 and a length have 8-bit attention.
"""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flux_peer
from inlay import _native as native
from inlay._native import lib
from inlay._torch import Engines
from inlay.flux import Linear, Weights
from inlay.flux._block import arguments, run
from tests.oracles.flux import random_inputs, random_weights, reference
from tests.portable_path import PORTABLE
from timing import Row, Rows, checked_error, current_stream, graph_us

LENGTHS = {"fp8": [4608, 1536], "bf16": [4608]}
# Timed without the peer, to show that nothing depends on the round sizes above.
NEIGHBOURS = {"fp8": [4583, 1280, 8704], "bf16": [4583]}


def tolerance(weights: Weights) -> float:
    return 0.02 if weights.linear1.scale is None else 0.06


def measure(weights: Weights, length: int, paths: dict[str, dict[str, int]], with_peer: bool) -> Row:
    """Errors are those of out - x, since x alone would hide a wrong update."""
    x, vec, positions = inputs = random_inputs(weights, 1, length)
    update, engines = reference(weights, *inputs) - x, Engines("ssb_engine", native.ssb_config)
    row: Row = {"tokens": length}
    for name, fields in paths.items():
        out = torch.full_like(x, torch.nan)
        args, settings = arguments(weights, x, vec, positions, out)
        call = partial(engines.call, lib.ssb_engine_forward, args, x.device, settings | fields, {"max_tokens": length})
        row[f"{name}_us"] = graph_us([call])
        row["error" if name == "ours" else f"{name}_error"] = checked_error(out.float() - x, update, tolerance(weights))
    if with_peer:
        peer = partial(torch.compile(flux_peer.block, dynamic=False), weights, *inputs)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            row |= {"peer_us": graph_us([peer]), "peer_error": checked_error(peer().float() - x, update, 0.1)}
        if float(row["error"]) > 1.25 * float(row["peer_error"]):
            raise ArithmeticError(f"the result is much less accurate than the peer's: {row}")
    return row


def rounding_row(weights: Weights, length: int = 4608) -> Row:
    """From 16-bit weights that each call rounds to FP8, as under `flux.patch(fp8=True)`."""
    x, _, _ = inputs = random_inputs(weights, 1, length)
    call, rounded = partial(run, weights, *inputs, fp8=True), weights.quantised()
    error = checked_error(call().float() - x, reference(rounded, *inputs) - x, tolerance(rounded))
    return {"tokens": length, "ours_us": graph_us([call]), "error": error}


def dll_rows(name: str, weights: Weights, mask: int, length: int = 4608) -> Rows:
    """The Flux DLL's calls. The host's attention is computed beforehand, so it is not in the time."""
    x, vec, positions = random_inputs(weights, 1, length)
    vec, positions, x16, fp8 = vec.half(), positions.half(), x.half(), mask != 0
    update = reference(weights, x, vec, positions) - x
    workspace = torch.empty(lib.ssb_workspace_size(1, length), dtype=torch.uint8, device="cuda")
    qkv, mlp, gate = x16.new_empty(3, 1, 24, length, 128), x16.new_empty(length, 12288), torch.empty_like(vec)
    out, attended = torch.empty_like(x if fp8 else x16), torch.empty_like(x16)

    def pointers(*parts: torch.Tensor | Linear) -> list[int | None]:
        tensors = (t for p in parts for t in ((p.weight, p.scale, p.bias) if isinstance(p, Linear) else (p,)))
        return [None if tensor is None else tensor.data_ptr() for tensor in tensors]

    first, second = pointers(weights.modulation, weights.linear1), pointers(weights.linear2)
    norms = pointers(weights.query_norm, weights.key_norm)

    def forward() -> None:
        lib.ssb_forward(engine, *pointers(x, vec, out, positions), *first, *second, *norms, mask, current_stream())

    def halves() -> None:
        results = pointers(*qkv, mlp, gate)
        lib.ssb_prepare(engine, *pointers(x, vec, positions), *first, *norms, mask, *results, current_stream())
        lib.ssb_finish(engine, *pointers(x16, attended, mlp, gate, out), *second, mask, current_stream())

    with ExitStack() as cleanup:
        engine = lib.ssb_create(1, length, workspace.data_ptr(), len(workspace))
        cleanup.callback(lib.ssb_destroy, engine)
        time, error = graph_us([forward]), checked_error(out.float() - x, update, tolerance(weights))
        yield f"flux-dll-forward-{name}", {"tokens": length, "ours_us": time, "error": error}
        halves()
        attended.copy_(torch.nn.functional.scaled_dot_product_attention(*qkv).transpose(1, 2).flatten(2))
        time = graph_us([halves])
        result = gate * (out.float() + weights.linear2.bias) if fp8 else out.float() - x
        error = checked_error(result, update, tolerance(weights))
        yield f"flux-dll-prepare-finish-{name}", {"tokens": length, "ours_us": time, "error": error}


def rows(with_peer: bool) -> Rows:
    bf16 = random_weights("cuda")
    for name, weights in {"fp8": bf16.quantised(per_row=False), "bf16": bf16}.items():
        for length in LENGTHS[name] + NEIGHBOURS[name]:
            ours = {"attention_8bit": int(name == "fp8")}
            paths = {"ours": ours, "portable": ours | PORTABLE} if length == 4608 else {"ours": ours}
            yield f"flux-{name}-{length}", measure(weights, length, paths, with_peer and length in LENGTHS[name])
    yield "flux-fp8-attention16-4608", measure(bf16.quantised(per_row=False), 4608, {"ours": {}}, with_peer=False)
    yield "flux-fp8-rounding-4608", rounding_row(bf16)
    f16 = random_weights("cuda", torch.float16)
    yield from dll_rows("fp8", replace(f16.quantised(False), modulation=f16.modulation.quantised(False)), 7)
    yield from dll_rows("f16", f16, 0)
