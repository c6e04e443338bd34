"""Inlay's blocks in the place of diffusers'."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._patching import Replacement, install, remove, unsuitable
from .._torch import is_capturing
from . import _layers, _offload, _operators
from ._block import HEAD, position_table
from ._fp8_linear import Fp8Linear
from ._layers import EPSILON, is_plain_layer_norm, is_tanh_gelu
from ._rounding import were_in_fp8

# A block's modules, by their names in it.
Parts = dict[str, nn.Module]
# FluxAttnProcessor ignores these, so the blocks that an IP-Adapter leaves alone can run.
_IGNORED_OPTIONS = ("ip_hidden_states", "ip_adapter_masks")


def patch(transformer: nn.Module, fp8: bool = False, attention_8bit: bool = False) -> None:
    """Makes the blocks of a diffusers FluxTransformer2DModel run on Inlay.

    The modules and their parameters stay as they are, and every call reads them anew. So the model can still be moved,
    saved, changed and given a LoRA. A call that Inlay cannot honour runs the original block, with one warning for each
    reason.

    With `fp8`, each single-stream block first rounds its two large matrices to FP8, in memory that it gives back;
    `quantise` is faster still. With `attention_8bit`, attention on CUDA is computed in 8 bits. Either is faster and
    less exact, and works alone.
    """
    blocks = _blocks(transformer)
    if fp8 and any(map(_was_widened_from_fp8, blocks)):
        warnings.warn(
            "Inlay finds weights that were in FP8 before, and fp8=True can round away a small change to those, such as "
            "a fused LoRA; call inlay.flux.quantise instead, which keeps it",
            stacklevel=2,
        )

    def replacement(block: nn.Module, warned: set[str]) -> Replacement:
        kind = _SingleStream if type(block).__name__ == "FluxSingleTransformerBlock" else _DoubleStream
        return kind(block, warned, blocks.index(block), fp8, attention_8bit)

    install(transformer, blocks, replacement)


def unpatch(transformer: nn.Module) -> None:
    """Undoes `patch`, and frees what it allocated."""
    remove(transformer)
    _layers.release()


def quantise(transformer: nn.Module) -> None:
    """Rounds the matrices of a FluxTransformer2DModel's blocks to FP8, in place, which halves its memory.

    The model works with or without `patch`, but only that multiplies in FP8. It is saved in 16 bits, with exactly the
    values that it holds. A layer whose weight is changed, as by fusing a LoRA, goes back to 16 bits, with a warning,
    until the next `quantise`.
    """
    layers = [
        layer
        for block in _blocks(transformer)
        for name, layer in block.named_modules()
        if type(layer) in (nn.Linear, Fp8Linear) and layer.bias is not None
        if "lora_" not in name and "processor" not in name
    ]
    if any(map(_offload.is_offloaded, transformer.modules())) or any(layer.bias.is_meta for layer in layers):
        raise ValueError("the transformer's weights are offloaded or not loaded; quantise it before enabling offload")
    for layer in layers:
        kind, dtype = type(layer._parameters["weight"]), layer.weight.dtype
        if kind is not nn.Parameter or dtype not in (torch.bfloat16, torch.float16):
            raise ValueError(f"the transformer has a {kind.__name__} of {dtype}; load it in plain bfloat16 or float16")
    for seed, layer in enumerate(layers):
        Fp8Linear.convert(layer, seed)


def _blocks(transformer: nn.Module) -> list[nn.Module]:
    from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock

    blocks = [
        block for block in transformer.modules() if type(block) in (FluxTransformerBlock, FluxSingleTransformerBlock)
    ]
    if not blocks:
        raise TypeError(f"{type(transformer).__name__} has no blocks of FLUX.1; pass a FluxTransformer2DModel")
    return blocks


def _was_widened_from_fp8(block: nn.Module) -> bool:
    """By one of a single-stream block's matrices, if its values can be read."""
    weight = getattr(getattr(block, "proj_mlp", None), "weight", None)
    return type(weight) is nn.Parameter and weight.element_size() == 2 and not weight.is_meta and were_in_fp8(weight)


class _Positions:
    """Hands the position table from each block to the next, so that it is made once in a step."""

    def __init__(self) -> None:
        self.last: tuple[tuple[int, ...], Tensor, list[weakref.ref[Tensor]]] | None = None

    def table(self, block: int, cos: Tensor, sin: Tensor) -> Tensor:
        # PyTorch counts no changes to an inference tensor, and a graph must not depend on what was made outside it.
        if torch.compiler.is_compiling() or cos.is_inference() or sin.is_inference() or is_capturing(cos.device):
            return position_table(cos, sin)
        sources, last = (id(cos), cos._version, id(sin), sin._version), self.last
        table = last[1] if last and last[0] == (block - 1, *sources) else position_table(cos, sin)
        self.last = (block, *sources), table, [weakref.ref(source, self.forget) for source in (cos, sin)]
        return table

    def forget(self, _source: object) -> None:
        self.last = None


_positions = _Positions()


class _Block(Replacement):
    CLASSES: ClassVar[dict[str, str]]
    """The names of the classes of its parts that have no settings."""
    LAYER_NORMS: ClassVar[list[str]]
    HEAD_NORMS: ClassVar[list[str]]
    LEAST_TEXT: ClassVar[int]

    def __init__(self, block: nn.Module, warned: set[str], index: int, fp8: bool, attention_8bit: bool) -> None:
        super().__init__(block, warned)
        self.index, self.fp8, self.attention_8bit = index, fp8, attention_8bit

    def linears(self, fused: bool) -> list[str]:
        """In the order in which the operator takes them."""
        raise NotImplementedError

    def has_its_activations(self, parts: Parts) -> bool:
        raise NotImplementedError

    def run(self, *arguments: Any) -> Tensor:
        raise NotImplementedError

    def __call__(
        self,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        temb: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor] | None = None,
        joint_attention_kwargs: dict[str, Any] | None = None,
    ) -> tuple[Tensor, Tensor]:
        inputs, parts = [encoder_hidden_states, hidden_states, temb], dict(self.module.named_modules())
        names = self.linears(getattr(parts["attn"], "fused_projections", False))
        reason = self.obstacle(parts, names, inputs, image_rotary_emb, joint_attention_kwargs or {})
        if not self.declines(reason) and image_rotary_emb is not None:
            layers = [_offload.tensors_of(parts[name]) for name in names]
            norms = [_offload.tensors_of(parts[name])["weight"] for name in self.HEAD_NORMS]
            weights, biases = [layer["weight"] for layer in layers], [layer["bias"] for layer in layers]
            scales = [layer.get("scales") if layer["weight"].dtype == torch.uint8 else None for layer in layers]
            wide = [weight for weight, scale in zip(weights, scales, strict=True) if scale is None]
            if not self.declines(unsuitable(inputs + weights + biases + norms, inputs + wide + biases + norms)):
                positions = _positions.table(self.index, *image_rotary_emb).to(hidden_states.device)
                out = self.run(*inputs, positions, weights, biases, scales, norms)
                text = encoder_hidden_states.shape[1]
                return out[:, :text], out[:, text:]
        return self.original(hidden_states, encoder_hidden_states, temb, image_rotary_emb, joint_attention_kwargs)

    def obstacle(
        self,
        parts: Parts,
        linears: list[str],
        inputs: list[Tensor],
        rotary: Sequence[Tensor] | None,
        options: dict[str, Any],
    ) -> str | None:
        from diffusers.models.transformers.transformer_flux import FluxAttnProcessor

        layers = [parts.get(name) for name in linears + self.HEAD_NORMS]
        if (
            self.is_overridden()
            or any(_offload.changes_its_result(part) for name, part in parts.items() if name)
            or any(type(parts.get(name)) not in (nn.Linear, Fp8Linear) for name in linears)
            or not all(_has_plain_parameters(layer) for layer in layers if layer is not None)
        ):
            return (
                "its layers have adapters, hooks or another library's quantised weights; fuse and unload a LoRA to get "
                "the speed back"
            )
        if not self.is_as_built(parts, linears):
            return "its norms, its activation or its biases are not those of FLUX"
        if given := [name for name, value in options.items() if value is not None and name not in _IGNORED_OPTIONS]:
            return f"the call has {' and '.join(sorted(given))}"
        attention, last = parts["attn"], parts[linears[-1]]
        if type(attention.processor) is not FluxAttnProcessor or getattr(attention.processor, "_parallel_config", None):
            return f"attention goes through {type(attention.processor).__name__}, or is split over devices"
        if rotary is None:
            return "the call has no image_rotary_emb"
        if attention.head_dim != HEAD or attention.heads * HEAD != last.out_features or last.in_features % HEAD:
            return f"its heads, of {attention.head_dim} channels, or its MLP are not made of runs of 128"
        if not _have_usual_shapes(inputs, rotary, last.out_features) or inputs[0].shape[1] < self.LEAST_TEXT:
            return "its inputs do not have the shapes that FLUX gives them"
        return None

    def is_as_built(self, parts: Parts, linears: list[str]) -> bool:
        """Whether all that the kernels take for granted holds."""
        return (
            all(type(parts.get(name)).__name__ == kind for name, kind in self.CLASSES.items())
            and all(type(parts.get(name)) is nn.LayerNorm for name in self.LAYER_NORMS)
            and all(is_plain_layer_norm(parts[name]) for name in self.LAYER_NORMS)
            and all(type(parts.get(name)) is nn.RMSNorm and parts[name].eps == EPSILON for name in self.HEAD_NORMS)
            and all(parts[name].weight is not None for name in self.HEAD_NORMS)
            and all(parts[name].bias is not None for name in linears)
            and self.has_its_activations(parts)
        )


class _SingleStream(_Block):
    CLASSES: ClassVar = {"norm": "AdaLayerNormZeroSingle", "norm.silu": "SiLU", "attn": "FluxAttention"}
    LAYER_NORMS: ClassVar = ["norm.norm"]
    HEAD_NORMS: ClassVar = ["attn.norm_q", "attn.norm_k"]
    LEAST_TEXT = 0

    def linears(self, fused: bool) -> list[str]:
        qkv = ["attn.to_qkv"] if fused else ["attn.to_q", "attn.to_k", "attn.to_v"]
        return ["norm.linear", *qkv, "proj_mlp", "proj_out"]

    def has_its_activations(self, parts: Parts) -> bool:
        return is_tanh_gelu(parts.get("act_mlp"))

    def run(self, *arguments: Any) -> Tensor:
        return _operators.single_stream(*arguments, self.attention_8bit, self.fp8)


class _DoubleStream(_Block):
    CLASSES: ClassVar = {
        "norm1": "AdaLayerNormZero",
        "norm1.silu": "SiLU",
        "norm1_context": "AdaLayerNormZero",
        "norm1_context.silu": "SiLU",
        "attn": "FluxAttention",
        "ff": "FeedForward",
        "ff.net.0": "GELU",
        "ff_context": "FeedForward",
        "ff_context.net.0": "GELU",
    }
    LAYER_NORMS: ClassVar = ["norm1.norm", "norm2", "norm1_context.norm", "norm2_context"]
    HEAD_NORMS: ClassVar = ["attn.norm_added_q", "attn.norm_added_k", "attn.norm_q", "attn.norm_k"]
    LEAST_TEXT = 1

    def linears(self, fused: bool) -> list[str]:
        text_qkv = ["attn.to_added_qkv"] if fused else ["attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj"]
        image_qkv = ["attn.to_qkv"] if fused else ["attn.to_q", "attn.to_k", "attn.to_v"]
        text = ["norm1_context.linear", *text_qkv, "attn.to_add_out", "ff_context.net.0.proj", "ff_context.net.2"]
        return [*text, "norm1.linear", *image_qkv, "attn.to_out.0", "ff.net.0.proj", "ff.net.2"]

    def has_its_activations(self, parts: Parts) -> bool:
        dropouts = [parts.get(name) for name in ("attn.to_out.1", "ff.net.1", "ff_context.net.1")]
        return (
            all(parts[f"{mlp}.net.0"].approximate == "tanh" for mlp in ("ff", "ff_context"))
            and all(isinstance(part, nn.Dropout) and not (part.p and part.training) for part in dropouts)
            and not any(name in parts for name in ("ff.net.3", "ff_context.net.3", "norm1.emb", "norm1_context.emb"))
        )

    def run(self, *arguments: Any) -> Tensor:
        return _operators.double_stream(*arguments, self.attention_8bit)


def _has_plain_parameters(layer: nn.Module) -> bool:
    return all(parameter is None or type(parameter) is nn.Parameter for parameter in layer._parameters.values())


def _have_usual_shapes(inputs: list[Tensor], rotary: Sequence[Tensor], hidden: int) -> bool:
    """The original refuses most others, and broadcasts the rest."""
    text, image, temb = inputs
    if image.ndim != 3 or text.ndim != 3 or not image.numel():
        return False
    batch, table = len(image), (text.shape[1] + image.shape[1], HEAD)
    return (
        image.shape[::2] == text.shape[::2] == (batch, hidden)
        and temb.shape in ((batch, hidden), (1, hidden))
        and [part.shape for part in rotary] == [table, table]
    )
