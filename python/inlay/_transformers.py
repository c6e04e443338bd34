"""What replacing a recurrent layer of transformers needs: its cache as a pool, and the calls that must be declined."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from ._native import InlayError
from ._patching import Replacement, has_hooks, unsuitable
from ._pools import Pool
from ._recurrent import RecurrentLayer


class RecurrentForward(Replacement, ABC):
    @abstractmethod
    def layer(self) -> RecurrentLayer:
        """Ours, on the weights and settings that the module has now."""

    def obstacle(
        self, hidden: Tensor, cache: Any, mask: Tensor | None, state: list[int], options: dict[str, Any]
    ) -> str | None:
        """`state` is the shape of one sequence's."""
        module: nn.Module = self.module
        if self.is_overridden() or has_hooks(module.conv1d) or has_hooks(module.norm):
            return "it has hooks"
        if not self.knows_norm():
            return f"its norm is a {type(module.norm).__name__}"
        if hidden.ndim != 3 or not hidden.numel() or (mask is not None and mask.shape != hidden.shape[:2]):
            return "its input is not [batch, length, hidden] with a mask of [batch, length]"
        if cache is not None and not self.fits(cache.layers[module.layer_idx], len(hidden), state):
            return "the cache is for another batch or another layer"
        if any(options.get(name) is not None for name in ("cu_seq_lens_q", "seq_idx")):
            return "the call packs several sequences into a row"
        if cache is not None and cache.layers[module.layer_idx].record_past:
            return "the cache records its past"
        if others := {module.activation, getattr(module.norm, "activation", "silu")} - {"silu", "swish"}:
            return f"its activation is {min(others)}"
        return unsuitable([hidden, *module.parameters()], [hidden, module.conv1d.weight]) or self.exceeded_limit

    @cached_property
    def exceeded_limit(self) -> str | None:
        try:
            self.layer()._records_size()
        except InlayError as error:
            return f"it is past a limit: {error}"
        return None

    def knows_norm(self) -> bool:
        return type(self.module.norm).__module__ == type(self.module).__module__

    def fits(self, layer: Any, batch: int, state: list[int]) -> bool:
        if not hasattr(layer, "recurrent_states"):
            return False
        kept = [(layer.recurrent_states[0], state), (layer.conv_states[0], self.module.conv1d.weight.shape[::2])]
        return all(tensor is None or tensor.shape == (batch, *shape) for tensor, shape in kept)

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
            layer.update_conv_state(conv_states)
            layer.update_recurrent_state(states)
        layer.recurrent_states[0] = layer.recurrent_states[0].contiguous()
        return Pool(layer.recurrent_states[0], layer.conv_states[0])
