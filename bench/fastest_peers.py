"""Times the fastest peers that are known, each checked against the reference of its row."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

import flux_peer
import gdn_rows
import mbert_peer
import mbert_rows
import replay_peers
import ssd_rows
import triton_peers
from recurrent_rows import copies, numbers, randomised, rotation_us
from tests.oracles.flux import random_inputs, random_weights, reference
from tests.oracles.recurrent import delta_rule, gdn_inputs, gdn_layer, ssd_layer, ssd_reference
from timing import Row, Rows, checked_error, graph_us

SEQUENCES = 64


def modernbert(batch: str, parts: mbert_peer.Parts) -> Row:
    if parts.quack:
        triton_peers.install_quack()
    model = mbert_rows.random_model()
    work = mbert_rows.Work(model, mbert_rows.BATCHES[batch])
    peer = partial(mbert_peer.packed_forward(model.half(), work.lengths, parts), work.ids)
    tolerance = mbert_rows.TOLERANCES["fp8"] if parts.fp8 else mbert_rows.PEER_TOLERANCE
    return {"error": checked_error(peer(), work.reference, tolerance), "us": graph_us([peer])}


def flux_block(length: int) -> Row:
    weights = random_weights("cuda").quantised(per_row=False)
    x, _, _ = inputs = random_inputs(weights, 1, length)
    peer = partial(flux_peer.block_with_fp8_attention(weights), *inputs)
    return {"error": checked_error(peer().float() - x, reference(weights, *inputs) - x, 0.1), "us": graph_us([peer])}


def gdn_prefill(count: int, length: int) -> Row:
    """The peer is given exp(g), which spares it a small kernel."""
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    q, k, v, g, beta = gdn_rows.prefill_inputs(count, length)
    states, alpha = torch.zeros(count, 48, 128, 128, device="cuda"), g.exp()
    expected = delta_rule(states, q, k, v, alpha, beta)[0].flatten(0, 1)
    q, k, v, alpha, beta = (part.flatten(0, 1) for part in (q, k, v, alpha, beta))
    results = {"output": torch.empty_like(v), "output_state": states, "output_final_state": True}
    spans = {"cu_seqlens": length * numbers(*range(count + 1)).long(), "max_seqlen": length}
    peer = partial(chunk_gated_delta_rule, q, k, v, g=alpha, beta=beta, use_cp=False, **results, **spans)
    return {"error": checked_error(peer()[0], expected, 2 * gdn_rows.TOLERANCE), "us": rotation_us([peer])}


def whole_rings(rings: list[replay_peers.Steps], expected: Tensor) -> Row:
    """`expected` is the result of the first step after a ring."""
    for step in rings[0]:
        step()
    error = checked_error(rings[0][0]().view_as(expected), expected, 2 * gdn_rows.TOLERANCE)
    return {"error": error, "us": graph_us([step for steps in zip(*rings, strict=True) for step in steps])}


def gdn_window(peer: Callable[..., replay_peers.Steps], window: int) -> Row:
    """Without the convolution and the norm, which these peers leave to other kernels."""
    layer = gdn_layer("cuda", keys_innermost=True)
    qkv, _, a, b = (part.contiguous() for part in gdn_inputs(layer, SEQUENCES * window))
    start = randomised(layer.new_pool(SEQUENCES + 1)).states
    rings = [peer(layer, start.clone(), qkv, a, b) for _ in range(copies(start.nbytes))]
    qkv, a, b = (part.double().view(SEQUENCES, window, -1).repeat(1, len(rings[0]) + 1, 1) for part in (qkv, a, b))
    q, k, v = qkv.unflatten(2, (-1, 128)).split([16, 16, 48], 2)
    alpha = (-layer.a_log.exp() * functional.softplus(a + layer.dt_bias)).exp()
    q, k = (functional.normalize(part, dim=-1) for part in (q, k))
    return whole_rings(rings, delta_rule(start[1:].mT, q, k, v, alpha, b.sigmoid())[0][:, -window:].contiguous())


def ssd_decode() -> Row:
    layer = ssd_layer("cuda", ssd_rows.NEMOTRON[0], groups=ssd_rows.NEMOTRON[1])
    start, inputs = randomised(layer.new_pool(SEQUENCES + 1)), ssd_rows.inputs_for(layer, SEQUENCES)
    steps = replay_peers.vllm_ssd(layer, start.states.clone(), ssd_rows.update_operands(layer, inputs))
    repeated = (part[:, None].expand(-1, len(steps) + 1, -1) for part in inputs)
    return whole_rings([steps], ssd_reference(layer, start[1:], *repeated)[0][:, -1])


_FA4 = mbert_peer.Parts(mbert_peer.flash_attention_4, quack=True)
_FP8 = mbert_peer.Parts(mbert_peer.cudnn_and_flex_attention, fp8=True)
_TUNED = mbert_peer.Parts(mbert_peer.cudnn_and_flex_attention, compile_mode="max-autotune-no-cudagraphs")
PEERS: dict[str, tuple[str, Callable[[], Row]]] = {
    **{
        f"mbert-{batch}": ("FlashAttention-4 and QuACK", partial(modernbert, batch, _FA4))
        for batch in ("64x512", "ragged", "4x8192")
    },
    "mbert-1x32": ("`max-autotune`", partial(modernbert, "1x32", _TUNED)),
    "mbert-fp8-64x512": ("compiled FP8", partial(modernbert, "64x512", _FP8)),
    **{f"flux-fp8-{n}": ("compiled FP8 and FlashAttention-3", partial(flux_block, n)) for n in (4608, 1536)},
    "gdn-prefill-8192": ("FlashInfer", partial(gdn_prefill, 1, 8192)),
    "gdn-prefill-8x2048": ("FlashInfer", partial(gdn_prefill, 8, 2048)),
    "gdn-decode-64": ("vLLM's ReplaySSM", partial(gdn_window, replay_peers.vllm_gdn, 1)),
    "gdn-replay-64": ("SGLang's ReplaySSM", partial(gdn_window, replay_peers.sglang_gdn, 4)),
    "ssd-decode-64": ("vLLM's ReplaySSM", ssd_decode),
}


def rows(with_peer: bool) -> Rows:
    for name, (peer, measure) in PEERS.items() if with_peer else ():
        triton_peers.install()
        torch.compiler.reset()
        yield name, {"peer": peer, **measure()}
