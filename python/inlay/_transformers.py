"""What replacing a recurrent layer of transformers needs: its cache as a pool, and the calls that must be declined."""

from typing import Any

import torch
from torch import Tensor, nn

from ._patching import Replacement, unsuitable
from ._pools import Pool


class RecurrentForward(Replacement):
    def obstacle(self, hidden: Tensor, cache: Any, options: dict[str, Any]) -> str | None:
        module: nn.Module = self.module
        if self.hooked or any("forward" in vars(part) or part._forward_hooks for part in (module.conv1d, module.norm)):
            return "it has hooks"
        if any(options.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")):
            return "the call packs several sequences into a row"
        if cache is not None and cache.layers[module.layer_idx].record_past:
            return "the cache records its past"
        if module.activation not in ("silu", "swish"):
            return f"its activation is {module.activation}"
        return unsuitable([hidden, *module.parameters()], [hidden, module.conv1d.weight])

    def continues(self, cache: Any) -> bool:
        return cache is not None and bool(cache.has_previous_state(self.module.layer_idx))

    def pool(self, hidden: Tensor, cache: Any, state: list[int]) -> Pool:
        """The cache's own tensors, so that the original layer can take over at any call."""
        layer = None if cache is None else cache.layers[self.module.layer_idx]
        if layer is None or not self.continues(cache):
            states = hidden.new_zeros(len(hidden), *state, dtype=torch.float32)
            conv_states = hidden.new_zeros(len(hidden), *self.module.conv1d.weight.shape[::2])
            if layer is None:
                return Pool(states, conv_states)
            layer.update_conv_state(conv_states), layer.update_recurrent_state(states)
        layer.recurrent_states[0] = layer.recurrent_states[0].contiguous()
        return Pool(layer.recurrent_states[0], layer.conv_states[0])
