"""The node, and how it puts itself into each pass through the model."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .blocks import Inputs, Pass, is_flux_1

Replacement = Callable[[Inputs, dict[str, Any]], Inputs]
_WRAPPER = "diffusion_model", "inlay"


class InlayFlux:
    CATEGORY = "advanced/model"
    DESCRIPTION = "Runs the double-stream and single-stream blocks of a FLUX.1 model on Inlay."
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        def switch(default: bool, tooltip: str) -> tuple[str, dict[str, Any]]:
            return "BOOLEAN", {"default": default, "tooltip": tooltip}

        return {
            "required": {
                "model": ("MODEL",),
                "fp8_products": switch(True, "Multiply in FP8 where the weights are e4m3. Faster and less exact."),
                "attention_8bit": switch(False, "Compute attention in 8 bits. Faster and less exact."),
            }
        }

    def patch(self, model: Any, fp8_products: bool = True, attention_8bit: bool = False) -> tuple[Any]:
        transformer = model.get_model_object("diffusion_model")
        if not is_flux_1(transformer):
            raise ValueError(
                f"model is a {type(model.model).__name__}, whose blocks are not those of FLUX.1; connect FLUX.1 dev, "
                "schnell, Kontext, Fill or a model tuned from them, or bypass this node"
            )
        warned: set[str] = set()

        def warn(reason: str) -> None:
            if reason not in warned:
                warned.add(reason)
                logging.warning("Inlay runs ComfyUI's own block, because %s", reason)

        # A function, since ComfyUI makes deep copies of the options that hold it.
        def one_pass(proceed: Any, *arguments: Any, **keywords: Any) -> Tensor:
            *inputs, options = arguments
            blocks = Pass(fp8_products, attention_8bit, warn)
            return proceed(*inputs, _with_replacements(options, proceed.class_obj, blocks), **keywords)

        patched = model.clone()
        patched.remove_wrappers_with_key(*_WRAPPER)
        patched.add_wrapper_with_key(*_WRAPPER, one_pass)
        return (patched,)


def _with_replacements(options: dict[str, Any], transformer: nn.Module, blocks: Pass) -> dict[str, Any]:
    """A copy of the pass's options. Only now is it known which blocks other nodes replace, and whose weights run."""
    all_replacements = options.get("patches_replace", {})
    replacements = dict(all_replacements.get("dit", {}))
    for kind, modules, run in [
        ("double_block", transformer.double_blocks, blocks.double_stream),
        ("single_block", transformer.single_blocks, blocks.single_stream),
    ]:
        for index, module in enumerate(modules):
            replacements[kind, index] = partial(_replacement, partial(run, module), replacements.get((kind, index)))
    return options | {"patches_replace": all_replacements | {"dit": replacements}}


@torch.compiler.disable
def _replacement(
    run: Callable[[Inputs], Inputs | None], other: Replacement | None, inputs: Inputs, extras: dict[str, Any]
) -> Inputs:
    """Another node's replacement stays in charge, and gets Inlay's block as its original."""

    def block(inputs: Inputs) -> Inputs:
        return run(inputs) or extras["original_block"](inputs)

    return other(inputs, extras | {"original_block": block}) if other else block(inputs)
