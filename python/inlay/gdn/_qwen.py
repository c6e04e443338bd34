"""Inlay's layer in the place of transformers'."""

from typing import Any

import torch
from torch import Tensor, nn

from .._patching import install, remove
from .._transformers import RecurrentForward
from ._layer import Layer, release

_CLASSES = ("Qwen3NextGatedDeltaNet", "Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")


def patch(model: nn.Module) -> None:
    """Makes the Gated DeltaNet layers of a transformers Qwen3-Next or Qwen3.5 model run on Inlay.

    The projections and the cache stay transformers' own. A call that Inlay cannot honour runs the original layer, with
    one warning for each reason.
    """
    layers = [module for module in model.modules() if type(module).__name__ in _CLASSES]
    if not layers:
        raise TypeError(f"{type(model).__name__} has no Gated DeltaNet layers; pass a Qwen3-Next or Qwen3.5 model")
    install(model, layers, _Forward)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(model)
    release()


class _Forward(RecurrentForward):
    def layer(self) -> Layer:
        module = self.module
        interleaved = hasattr(module, "in_proj_qkvz")
        weights = module.conv1d.weight, module.A_log, module.dt_bias, module.norm.weight
        return Layer(
            *weights, key_heads=module.num_k_heads, interleaved=interleaved, norm_epsilon=module.norm.variance_epsilon
        )

    @torch.compiler.disable
    def __call__(
        self, hidden_states: Tensor, cache_params: Any = None, attention_mask: Tensor | None = None, **options: Any
    ) -> Tensor:
        module = self.module
        state = [module.num_v_heads, module.head_k_dim, module.head_v_dim]
        reason = self.obstacle(hidden_states, cache_params, attention_mask, state, options)
        if module.conv1d.bias is not None:
            reason = "its convolution has a bias"
        if self.declines(reason):
            return self.original(hidden_states, cache_params, attention_mask, **options)

        hidden, layer = hidden_states, self.layer()
        if attention_mask is not None:
            hidden = (hidden * attention_mask[..., None]).to(hidden.dtype)
        # Before the cache is touched, since the projections may refuse the input.
        if layer.interleaved:
            qkv, z, a, b = module.in_proj_qkvz(hidden), None, None, module.in_proj_ba(hidden)
        else:
            qkv, z, a, b = (getattr(module, f"in_proj_{name}")(hidden) for name in ("qkv", "z", "a", "b"))
        run = layer.decode if hidden.shape[1] == 1 else layer.prefill
        out = run(self.pool(hidden, cache_params, state), qkv, z, a, b)
        return module.out_proj(out.view(*hidden.shape[:2], -1))
