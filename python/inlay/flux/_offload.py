"""Reading a layer's parameters, also when a hook brings them to the device only for the layer's own call."""

from typing import Any

from torch import Tensor, nn

from .._patching import has_hooks

# Those of accelerate's sequential offload, and of diffusers' offload of leaves.
_MOVERS = ("AlignDevicesHook", "GroupOffloadingHook", "LayerExecutionTrackerHook")


def _hooks(layer: nn.Module) -> list[Any]:
    """Those of accelerate and diffusers, outermost first."""
    accelerates, registry = layer.__dict__.get("_hf_hook"), layer.__dict__.get("_diffusers_hook")
    return ([] if accelerates is None else [accelerates]) + (
        [] if registry is None else [*registry.hooks.values()][::-1]
    )


def changes_its_result(layer: nn.Module) -> bool:
    """Whether the layer has a hook that may do more than move its parameters."""
    if not has_hooks(layer):
        return False
    hooks = _hooks(layer)
    return bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or not hooks
        or any(type(hook).__name__ not in _MOVERS for hook in hooks)
        or not hasattr(layer.forward, "__wrapped__")
    )


def is_offloaded(module: nn.Module) -> bool:
    """Whether a hook has its own copy of the module's parameters."""
    return any(getattr(hook, "offload", False) or hasattr(hook, "group") for hook in _hooks(module))


def tensors_of(layer: nn.Module) -> dict[str, Tensor]:
    """Its own parameters and buffers, as its forward would find them."""
    hooks = _hooks(layer)
    for hook in hooks:
        hook.pre_forward(layer)
    tensors = {**layer._parameters, **layer._buffers}
    if hooks:
        # A hook may reuse the memory as soon as the layer's own work is enqueued.
        tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for hook in hooks[::-1]:
        hook.post_forward(layer, None)
    return tensors
