"""Inlay's block in the place of diffusers'."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._patching import Replacement, has_hooks, install, remove, unsuitable
from .._torch import aligned
from . import _block
from ._weights import Linear, Weights

_EPSILON = 1e-6


def patch(transformer: nn.Module, fp8: bool = False, attention_8bit: bool = False) -> None:
    """Makes the single-stream blocks of a diffusers FluxTransformer2DModel run on Inlay.

    The modules and their parameters stay as they are, and every call reads them anew. So the model can still be moved,
    saved, changed and given a LoRA. A call that Inlay cannot honour runs the original block, with one warning for each
    reason.

    With `fp8`, each call first rounds its block's two large matrices to FP8, in memory that it gives back. With
    `attention_8bit`, attention on CUDA is computed in 8 bits. Either is faster and less exact, and works alone.
    """
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

    blocks = [module for module in transformer.modules() if type(module) is FluxSingleTransformerBlock]
    if not blocks:
        raise TypeError(f"{type(transformer).__name__} has no single-stream blocks; pass a FluxTransformer2DModel")
    install(transformer, blocks, partial(_Forward, fp8=fp8, attention_8bit=attention_8bit))


def unpatch(transformer: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(transformer)
    _block.release()


class _Forward(Replacement):
    def __init__(self, block: nn.Module, warned: set[str], fp8: bool, attention_8bit: bool) -> None:
        super().__init__(block, warned)
        self.options = {"fp8": fp8, "attention_8bit": attention_8bit}

    @torch.compiler.disable
    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs = [hidden_states, encoder_hidden_states, temb]
        reason = self.obstacle(inputs, image_rotary_emb, joint_attention_kwargs or {})
        if self.declines(reason) or image_rotary_emb is None:
            return self.original(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)

        x = _side_by_side([encoder_hidden_states, hidden_states], 1)
        x = torch.cat([encoder_hidden_states, hidden_states], 1) if x is None else x
        positions = _block.position_table(*image_rotary_emb).to(x.device)
        (weights, later_rows), vec = self.weights(), temb.bfloat16().expand(len(x), -1)
        out = _block.run(weights, x.bfloat16(), vec, positions, later_rows=later_rows, **self.options)
        if x.dtype == torch.float16:
            out = out.half().clamp(-65504, 65504)
        text = encoder_hidden_states.shape[1]
        return out[:, :text], out[:, text:]

    def obstacle(self, inputs: list[Tensor], rotary: Sequence[Tensor] | None, options: dict[str, Any]) -> str | None:
        from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

        block, parameters = self.module, list(self.module.parameters())
        modules, processor = list(block.modules())[1:], block.attn.processor
        if (
            self.is_overridden()
            or any(map(has_hooks, modules))
            or any(type(linear) is not nn.Linear for linear in self.linears())
            or any(type(parameter) is not nn.Parameter for parameter in parameters)
        ):
            return "its layers have adapters, hooks or quantised weights; fuse and unload a LoRA to get the speed back"
        if not self.is_as_built():
            return "its norms, its activation or its biases are not those of FLUX"
        if given := sorted(name for name, value in options.items() if value is not None):
            return f"the call has {' and '.join(given)}"
        if type(processor) is not FluxAttnProcessor or getattr(processor, "_parallel_config", None):
            return f"attention goes through {type(processor).__name__}, or is split over devices"
        if rotary is None:
            return "the call has no image_rotary_emb"
        if block.attn.head_dim != _block.HEAD or block.mlp_hidden_dim % _block.HEAD:
            return (
                f"its head size is {block.attn.head_dim} and its MLP's {block.mlp_hidden_dim}, not 128 and a multiple"
            )
        if not _have_usual_shapes(inputs, rotary, block.proj_out.out_features):
            return "its inputs do not have the shapes that FLUX gives them"
        return unsuitable(inputs + parameters, inputs + parameters)

    def stacked(self) -> list[nn.Module]:
        """The linears that make up the first product."""
        attn = self.module.attn
        return [*([attn.to_qkv] if attn.fused_projections else [attn.to_q, attn.to_k, attn.to_v]), self.module.proj_mlp]

    def linears(self) -> list[nn.Module]:
        return [self.module.norm.linear, *self.stacked(), self.module.proj_out]

    def is_as_built(self) -> bool:
        """Whether all that the kernels take for granted holds."""
        norm, attn, activation = self.module.norm, self.module.attn, self.module.act_mlp
        kinds = [type(part) for part in (norm.silu, norm.norm, activation, attn.norm_q, attn.norm_k)]
        return (
            (type(norm).__name__, type(attn).__name__) == ("AdaLayerNormZeroSingle", "FluxAttention")
            and kinds == [nn.SiLU, nn.LayerNorm, nn.GELU, nn.RMSNorm, nn.RMSNorm]
            and activation.approximate == "tanh"
            and norm.norm.eps == attn.norm_q.eps == attn.norm_k.eps == _EPSILON
            and norm.norm.weight is None
            and all(linear.bias is not None for linear in self.linears())
        )

    def weights(self) -> tuple[Weights, list[Tensor]]:
        """With only q's rows in the first product's matrix, and those of k, v and the MLP."""
        block, (*attention, mlp) = self.module, self.stacked()
        projections = attention[0].weight.chunk(3) if len(attention) == 1 else [part.weight for part in attention]
        query, *later_rows = map(aligned, [*projections, mlp.weight])
        weights = Weights(
            Linear(aligned(block.norm.linear.weight), aligned(block.norm.linear.bias)),
            Linear(query, torch.cat([part.bias for part in (*attention, mlp)])),
            Linear(aligned(block.proj_out.weight), aligned(block.proj_out.bias)),
            aligned(block.attn.norm_q.weight),
            aligned(block.attn.norm_k.weight),
        )
        return weights, later_rows


def _have_usual_shapes(inputs: list[Tensor], rotary: Sequence[Tensor], hidden: int) -> bool:
    """The original refuses most others, and broadcasts the rest."""
    image, text, temb = inputs
    if image.ndim != 3 or text.ndim != 3 or not image.numel():
        return False
    batch, table = len(image), (text.shape[1] + image.shape[1], _block.HEAD)
    return (
        image.shape[::2] == text.shape[::2] == (batch, hidden)
        and temb.shape in ((batch, hidden), (1, hidden))
        and [part.shape for part in rotary] == [table, table]
    )


def _side_by_side(parts: list[Tensor], axis: int) -> Tensor | None:
    """The dense tensor of which `parts` are consecutive slices, if they are."""
    first = parts[0].detach()
    shape = [*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :]]
    strides, offset = torch.empty(shape, device="meta").stride(), first.storage_offset()
    for part in parts:
        place = part.untyped_storage().data_ptr(), part.storage_offset(), part.stride()
        if place != (first.untyped_storage().data_ptr(), offset, strides) or not part.numel():
            return None
        offset += part.shape[axis] * strides[axis]
    return first.as_strided(shape, strides)
