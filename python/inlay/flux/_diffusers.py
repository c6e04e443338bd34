"""Inlay's block in the place of diffusers'."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._patching import Replacement, install, remove, unsuitable
from .._torch import aligned
from . import _block
from ._weights import Linear, Weights

_CHANGED = "its layers have adapters, hooks or quantised weights; fuse and unload a LoRA to get the speed back"


def patch(transformer: nn.Module, fp8: bool = False) -> None:
    """Makes the single-stream blocks of a diffusers FluxTransformer2DModel run on Inlay.

    The modules and their parameters stay, so the model can still be moved, saved and given a LoRA. A call that Inlay
    cannot honour runs the original block, with one warning for each reason.

    With `fp8`, each block keeps an FP8 copy of its two large matrices. It is remade when a parameter is replaced or
    changed in place, except through `.data`, which PyTorch does not track: after that, call `patch` again.
    """
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock

    blocks = [module for module in transformer.modules() if type(module) is FluxSingleTransformerBlock]
    if not blocks:
        raise TypeError(f"{type(transformer).__name__} has no single-stream blocks; pass a FluxTransformer2DModel")
    install(transformer, blocks, partial(_Forward, fp8=fp8))


def unpatch(transformer: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(transformer)
    _block.release()


class _Forward(Replacement):
    def __init__(self, block: nn.Module, warned: set[str], fp8: bool) -> None:
        super().__init__(block, warned)
        self.block, self.fp8 = block, fp8
        self.quantised: tuple[object, Weights] | None = None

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
            self.quantised = None if reason == _CHANGED or not self.active else self.quantised
            return self.original(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)

        x = _side_by_side([encoder_hidden_states, hidden_states], 1)
        x = torch.cat([encoder_hidden_states, hidden_states], 1) if x is None else x
        positions = _block.position_table(*image_rotary_emb).to(x.device)
        out = _block.forward(self.weights(), x.bfloat16(), temb.bfloat16().expand(len(x), -1), positions)
        if x.dtype == torch.float16:
            out = out.half().clamp(-65504, 65504)
        text = encoder_hidden_states.shape[1]
        return out[:, :text], out[:, text:]

    def obstacle(self, inputs: list[Tensor], rotary: object, options: dict[str, Any]) -> str | None:
        from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

        block, parameters = self.block, list(self.block.parameters())
        modules, processor = list(block.modules())[1:], block.attn.processor
        if (
            self.hooked
            or any(
                module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module) for module in modules
            )
            or any(type(linear) is not nn.Linear for linear in [block.norm.linear, *self.stacked(), block.proj_out])
            or any(type(parameter) is not nn.Parameter for parameter in parameters)
        ):
            return _CHANGED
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
        return unsuitable(inputs + parameters, inputs + parameters)

    def stacked(self) -> list[nn.Module]:
        """The linears that make up the first product."""
        attn = self.block.attn
        return [*([attn.to_qkv] if attn.fused_projections else [attn.to_q, attn.to_k, attn.to_v]), self.block.proj_mlp]

    def weights(self) -> Weights:
        block = self.block
        for parameter in (parameter for parameter in block.parameters() if parameter.data_ptr() % 16):
            parameter.data = aligned(parameter.data)
        state = [(p.data_ptr(), p.dtype, None if p.is_inference() else p._version) for p in block.parameters()]
        if self.quantised and self.quantised[0] == state:
            return self.quantised[1]
        stack = torch.cat if self.fp8 else _share_storage
        weights = Weights(
            Linear(block.norm.linear.weight, block.norm.linear.bias),
            Linear(stack([part.weight for part in self.stacked()]), stack([part.bias for part in self.stacked()])),
            Linear(block.proj_out.weight, block.proj_out.bias),
            block.attn.norm_q.weight,
            block.attn.norm_k.weight,
        )
        if self.fp8:
            weights = weights.quantised()
            self.quantised = state, weights
        return weights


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


def _share_storage(parameters: list[Tensor]) -> Tensor:
    """Stacks parameters and makes each a slice of the result, so that it costs no memory and sees their changes."""
    whole = _side_by_side(parameters, 0)
    if whole is None:
        with torch.inference_mode(parameters[0].is_inference()), torch.no_grad():
            whole = torch.cat(parameters)
            for parameter, part in zip(parameters, whole.split([len(p) for p in parameters]), strict=True):
                parameter.data = part
    return whole
