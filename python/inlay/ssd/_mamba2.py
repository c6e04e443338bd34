"""Inlay's layer in the place of transformers' Mamba-2 mixers."""

from typing import Any

import torch
from torch import Tensor, nn

from .._patching import install, remove
from .._pools import Batch
from .._transformers import RecurrentForward
from ._layer import Layer, release


def patch(model: nn.Module) -> None:
    """Makes the Mamba-2 mixers of a transformers model run on Inlay.

    It takes Mamba-2, Bamba, Granite 4.0-H, Nemotron-H, Falcon-H1 and Zamba2. The projections and the cache stay
    transformers' own. A call that Inlay cannot honour runs the original mixer, with one warning for each reason.
    """
    mixers = [module for module in model.modules() if type(module).__name__ in _FORWARDS]
    if not mixers:
        names = "Mamba-2, Bamba, Granite 4.0-H, Nemotron-H, Falcon-H1 or Zamba2"
        raise TypeError(f"{type(model).__name__} has no Mamba-2 mixer that Inlay knows; pass a {names} model")
    for kind in map(type, mixers):
        # The code in a checkpoint's repository has the same names, but other arithmetic and another cache.
        if not _is_from_transformers(kind):
            source = f"{kind.__name__} is from {kind.__module__} and not from transformers"
            raise TypeError(f"{source}; load the model without trust_remote_code")
    install(model, mixers, lambda mixer, warned: _FORWARDS[type(mixer).__name__](mixer, warned))


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(model)
    release()


def _is_from_transformers(kind: type) -> bool:
    return kind.__module__.startswith("transformers.models.")


class _Forward(RecurrentForward):
    """Mamba-2's, Bamba's and Granite's, whose norm follows the gate and spans all groups."""

    def norm_groups(self) -> int:
        return 1

    def norm_options(self) -> dict[str, Any]:
        norm = self.module.norm
        return {"norm_weight": norm.weight, "norm_groups": self.norm_groups(), "norm_epsilon": norm.variance_epsilon}

    def layer(self, is_decode: bool = False) -> Layer:
        mixer = self.module
        return Layer(
            mixer.A_log,
            mixer.dt_bias,
            mixer.D,
            head_size=mixer.head_dim,
            state_size=mixer.ssm_state_size,
            groups=mixer.n_groups,
            conv_weight=mixer.conv1d.weight,
            conv_bias=mixer.conv1d.bias,
            # transformers clamps the time steps of a prefill, and not those of a decode.
            dt_limit=Layer.dt_limit if is_decode else tuple(mixer.time_step_limit),
            **self.norm_options(),
        )

    def project(self, hidden: Tensor) -> Tensor:
        return self.module.in_proj(hidden)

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
            # Leaving out padding equals masking it only while the state is zero.
            if self.continues(cache_params) or (kept[:, :-1] > kept[:, 1:]).any():
                reason = "the batch is padded other than on the left of a prompt"
            elif (attention_mask != kept).any():
                reason = "the mask has values other than 0 and 1"
        if self.declines(reason):
            return self.original(hidden_states, cache_params=cache_params, attention_mask=attention_mask, **options)

        layer = self.layer(is_decode=hidden_states.shape[1] == 1 and self.continues(cache_params))
        width, keys = mixer.intermediate_size, mixer.n_groups * mixer.ssm_state_size
        parts = [width, width, keys, keys, mixer.num_heads]
        # Before the cache is touched, since the projection may refuse the input.
        projected = self.project(hidden_states if kept is None else hidden_states * kept[..., None])
        pool = self.pool(hidden_states, cache_params, state)
        z, x, b, c, dt = (projected if kept is None else projected[kept]).split(parts, -1)
        if kept is None:
            return mixer.out_proj((layer.decode if x.shape[1] == 1 else layer.prefill)(pool, x, dt, b, c, z))
        lengths, out = kept.sum(1), x.new_zeros(*kept.shape, width)
        if pool.conv_states is not None:
            _keep_padding(pool.conv_states, projected[:, 0, width : -mixer.num_heads], kept.shape[1] - lengths)
        out[kept] = layer.prefill(pool, x, dt, b, c, z, Batch(nn.functional.pad(lengths.cumsum(0), (1, 0)).int()))
        return mixer.out_proj(out)


def _keep_padding(conv_states: Tensor, padding: Tensor, counts: Tensor) -> None:
    """The convolution also sees each row's `counts` tokens of padding, which are `in_proj`'s bias if it has one."""
    ages = torch.arange(conv_states.shape[-1], 0, -1, device=counts.device)
    conv_states.copy_(torch.where(ages <= counts[:, None, None], padding[..., None], 0))


class _ZambaForward(_Forward):
    """Zamba2's and Nemotron-H's, which share a norm within groups."""

    def knows_norm(self) -> bool:
        kind = type(self.module.norm)
        return kind.__name__ == "Zamba2RMSNormGated" and _is_from_transformers(kind)

    def norm_groups(self) -> int:
        return self.module.intermediate_size // self.module.norm.group_size


class _FalconForward(_Forward):
    """Its norm may come before the gate or be absent, and its projection has multipliers."""

    def knows_norm(self) -> bool:
        return not self.module.mamba_rms_norm or type(self.module.norm).__name__ == "FalconH1RMSNormGated"

    def norm_groups(self) -> int:
        return self.module.norm.n_groups if self.module.mamba_rms_norm else 1

    def norm_options(self) -> dict[str, Any]:
        if not self.module.mamba_rms_norm:
            return {}
        return super().norm_options() | {"gate_after_norm": bool(self.module.norm.norm_before_gate)}

    def project(self, hidden: Tensor) -> Tensor:
        mixer = self.module
        return (mixer.in_proj(hidden * mixer.ssm_in_multiplier) * mixer.mup_vector).to(hidden.dtype)


_FORWARDS = {
    "Mamba2Mixer": _Forward,
    "BambaMixer": _Forward,
    "GraniteMoeHybridMambaLayer": _Forward,
    "NemotronHMamba2Mixer": _ZambaForward,
    "Zamba2MambaMixer": _ZambaForward,
    "FalconH1Mixer": _FalconForward,
}
