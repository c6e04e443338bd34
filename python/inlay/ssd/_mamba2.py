"""Inlay's layer in the place of transformers' Mamba-2 mixer."""

from typing import Any

import torch
from torch import Tensor, nn

from .._patching import install, remove
from .._pools import Batch
from .._transformers import RecurrentForward
from ._layer import Layer, release


def patch(model: nn.Module) -> None:
    """Makes the mixers of a transformers Mamba-2 model run on Inlay.

    The projections and the cache stay transformers' own. A call that Inlay cannot honour runs the original mixer, with
    one warning for each reason.
    """
    mixers = [module for module in model.modules() if type(module).__name__ == "Mamba2Mixer"]
    if not mixers:
        raise TypeError(f"{type(model).__name__} has no Mamba2Mixer; pass a Mamba-2 model")
    install(model, mixers, _Forward)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(model)
    release()


class _Forward(RecurrentForward):
    @torch.compiler.disable
    def __call__(
        self, hidden_states: Tensor, cache_params: Any = None, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        mixer = self.module
        state = [mixer.num_heads, mixer.head_dim, mixer.ssm_state_size]
        reason = self.obstacle(hidden_states, cache_params, attention_mask, state, options)
        kept = None
        if not reason and attention_mask is not None and not (attention_mask == 1).all():
            kept = attention_mask.bool()
            # Leaving out padding equals masking it only where nothing comes before it.
            if self.continues(cache_params) or mixer.use_bias or (kept[:, :-1] > kept[:, 1:]).any():
                reason = "the batch is padded other than on the left of a prompt, or in_proj has a bias"
            elif (attention_mask != kept).any():
                reason = "the mask has values other than 0 and 1"
        if mixer.head_dim % 16 or mixer.ssm_state_size % 16:
            reason = f"its head and state sizes are {mixer.head_dim} and {mixer.ssm_state_size}, not multiples of 16"
        if self.declines(reason):
            return self.original(hidden_states, cache_params, attention_mask, **options)

        layer = Layer(
            mixer.A_log,
            mixer.dt_bias,
            mixer.D,
            head_size=mixer.head_dim,
            state_size=mixer.ssm_state_size,
            groups=mixer.n_groups,
            conv_weight=mixer.conv1d.weight,
            conv_bias=mixer.conv1d.bias,
            norm_weight=mixer.norm.weight,
            # transformers' norm spans all groups.
            norm_groups=1,
            norm_epsilon=mixer.norm.variance_epsilon,
            dt_limit=tuple(mixer.time_step_limit),
        )
        width, keys = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
        projected = mixer.in_proj(hidden_states if kept is None else hidden_states[kept])
        z, x, b, c, dt = projected.split([width, width, keys, keys, mixer.num_heads], -1)
        pool = self.pool(hidden_states, cache_params, state)
        if kept is None:
            return mixer.out_proj((layer.decode if x.shape[1] == 1 else layer.prefill)(pool, x, dt, b, c, z))
        out = x.new_zeros(*kept.shape, width)
        out[kept] = layer.prefill(pool, x, dt, b, c, z, Batch(nn.functional.pad(kept.sum(1).cumsum(0), (1, 0)).int()))
        return mixer.out_proj(out)
