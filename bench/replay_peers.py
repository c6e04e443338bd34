"""ReplaySSM's kernels in vLLM and SGLang, which keep a ring of tokens and write the state when it is full.

Each function returns the steps of one whole ring on one set of inputs, so their mean time includes the write.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import triton_peers
from inlay import gdn, ssd
from recurrent_rows import numbers

RING = 16
Steps = list[Callable[[], Tensor]]


def ring(slots: int, heads: int, *width: int) -> Tensor:
    """Of vectors in bf16, or without a width of numbers in f32."""
    return torch.zeros(slots, heads, RING, *width, dtype=torch.bfloat16 if width else torch.float32, device="cuda")


def gdn_rings(slots: int) -> list[Tensor]:
    return [ring(slots, 48, 128), ring(slots, 16, 128), ring(slots, 48)]


def around_the_ring(step: Callable[..., Tensor], count: int) -> Steps:
    return [
        partial(step, write_pos=numbers(place).repeat(count), is_flush=numbers(place == RING - 1).repeat(count).char())
        for place in range(RING)
    ]


def vllm_ssd(layer: ssd.Layer, states: Tensor, operands: list[Tensor]) -> Steps:
    """`operands` are x, dt, A, B, C, D and dt's bias, in the shapes of mamba-ssm's update. Slot 0 is not used."""
    triton_peers.install()
    from vllm.model_executor.layers.mamba.ops.selective_state_update_replayssm_output_only import (
        selective_state_update_replayssm_output_only as update,
    )

    (slots, heads, size, keys), out = states.shape, torch.empty_like(operands[0])
    kept = {
        "x_cache": ring(slots, heads, size),
        "dt_cache": ring(slots, heads),
        "B_cache": ring(slots, layer.groups, keys),
        "bc_pre": ring(slots - 1, layer.groups),
        "state_batch_indices": numbers(*range(1, slots)),
    }

    def step(**place: Tensor) -> Tensor:
        update(states, *operands, dt_softplus=True, out=out, **kept, **place)
        return out

    return around_the_ring(step, slots - 1)


def vllm_gdn(layer: gdn.Layer, states: Tensor, qkv: Tensor, a: Tensor, b: Tensor) -> Steps:
    """One token of each sequence, after the convolution. Slot 0 is not used."""
    triton_peers.install()
    from vllm.third_party.flash_linear_attention.ops.fused_recurrent_replayssm import (
        fused_recurrent_gated_delta_rule_replayssm as update,
    )

    out, slots = qkv.new_empty(len(qkv), 1, 48, 128), numbers(*range(1, len(states)))
    operands = qkv, a, b, layer.a_log, layer.dt_bias, 128**-0.5, states, *gdn_rings(len(states)), out, slots
    return around_the_ring(lambda **place: update(*operands, use_qk_l2norm_in_kernel=True, **place)[0], len(qkv))


def sglang_gdn(layer: gdn.Layer, states: Tensor, qkv: Tensor, a: Tensor, b: Tensor) -> Steps:
    """A window of each sequence, all accepted. It chooses when to write: after three windows or four."""
    triton_peers.install()
    from sglang.kernels.ops.attention.linear import gdn_replayssm_spec_decode as kernels

    count = len(states) - 1
    window, slots = len(qkv) // count, numbers(*range(1, count + 1))
    q, k, v = (part.contiguous() for part in qkv.unflatten(1, (-1, 128)).split([16, 16, 48], 1))
    out, offsets, accepted = torch.empty_like(v), window * numbers(*range(count + 1)), torch.full_like(slots, window)
    cursors = [torch.zeros(count + 1, dtype=dtype, device="cuda") for dtype in (torch.int32, torch.int32, torch.int8)]
    kept = states, *gdn_rings(count + 1), *gdn_rings(count + 1)

    def step() -> Tensor:
        inputs = q, k, v, a, b, layer.a_log, layer.dt_bias
        kernels.gdn_replayssm_spec_decode(*inputs, *kept, out, offsets, slots, slots, *cursors, RING, window)
        kernels.commit_gdn_replayssm_spec(*cursors, accepted, slots, slots, RING, window)
        return out

    return [step] * 12
