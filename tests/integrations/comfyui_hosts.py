"""A small FLUX model in a stand-in for ComfyUI, or in its real source tree, behind the same few verbs."""

import copy
import functools
import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import nn

FP8 = torch.float8_e4m3fn
WIDTH, MLP, DEPTH = 256, 512, 2
BATCH, TEXT, IMAGE = 2, 5, 12


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def fill(transformer, storage):
    """`storage` is the type of all parameters, or "scaled" for FP8 matrices with a scale each."""
    for seed, (name, layer) in enumerate(transformer.named_modules()):
        if hasattr(layer, "scale") and isinstance(layer.scale, torch.Tensor):
            layer.scale = nn.Parameter((1 + 0.3 * normal(seed, 128)).bfloat16())
        if getattr(layer, "weight", None) is None:
            continue
        weight = normal(seed, *layer.weight.shape) / layer.weight.shape[1] ** 0.5
        bias = normal(seed, len(weight)) * (0.5 if "mod" in name else 0.1)
        if storage == "scaled":
            layer.scale_weight = nn.Parameter(weight.abs().max() / 100)
            layer.weight, layer.bias = (
                nn.Parameter((weight / layer.scale_weight).to(FP8)),
                nn.Parameter(bias.bfloat16()),
            )
        else:
            layer.weight, layer.bias = nn.Parameter(weight.to(storage)), nn.Parameter(bias.to(storage))
    transformer.requires_grad_(False)


class Patcher:
    """What a node sees of a model. Clones share the weights."""

    def __init__(self, transformer):
        self.model = SimpleNamespace(diffusion_model=transformer)
        self.model_options, self.wrappers, self.changes = {"transformer_options": {}}, {}, {}

    def clone(self):
        return copy.deepcopy(self, {id(self.model): self.model})

    def get_model_object(self, name):
        return getattr(self.model, name)

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers.setdefault((kind, key), []).append(wrapper)

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def set_model_patch_replace(self, replacement, name, kind, index):
        replacements = self.model_options["transformer_options"].setdefault("patches_replace", {})
        replacements.setdefault(name, {})[kind, index] = replacement


class StandIn:
    def __init__(self, monkeypatch):
        monkeypatch.syspath_prepend(Path(__file__).with_name("comfyui_stand_in"))

    def model(self, storage):
        from comfy.ldm.flux.model import Flux

        patcher = Patcher(Flux(WIDTH, MLP, DEPTH))
        fill(patcher.model.diffusion_model, storage)
        patcher.model.dtype = torch.float16 if storage == torch.float16 else torch.bfloat16
        return patcher

    def with_lora(self, patcher, factors):
        patcher = patcher.clone()
        patcher.changes = {name: up @ down for name, (down, up) in factors.items()}
        return patcher

    def sample(self, patcher, low_memory=False, control=None, mask=None):
        """LoRAs are merged into new tensors for this run, or with little memory left to each call."""
        transformer, backup = patcher.model.diffusion_model, {}
        for name, change in patcher.changes.items():
            layer = transformer.get_submodule(name)
            backup[layer], change = layer.weight, change if layer.scale_weight is None else change / layer.scale_weight
            layer.weight_function = [lambda weight, change=change: (weight.float() + change).to(weight.dtype)]
            if not low_memory:
                layer.weight = nn.Parameter(layer.weight_function.pop()(layer.weight), requires_grad=False)
        proceed = functools.partial(transformer)
        for wrapper in (wrapper for wrappers in patcher.wrappers.values() for wrapper in wrappers):
            proceed.class_obj = transformer
            proceed = functools.partial(lambda wrapper, inner, *a, **k: wrapper(inner, *a, **k), wrapper, proceed)
        shapes = [(IMAGE, WIDTH), (TEXT, WIDTH), (WIDTH,)]
        inputs = [normal(seed, BATCH, *shape).to(patcher.model.dtype) for seed, shape in enumerate(shapes)]
        out = proceed(*inputs, control, patcher.model_options["transformer_options"], attention_mask=mask)
        for layer, weight in backup.items():
            layer.weight, layer.weight_function = weight, []
        return out


class SourceTree:
    """Runs ComfyUI's own loader of LoRAs, model patcher and sampler."""

    def __init__(self, monkeypatch, folder):
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        import comfy.cli_args

        comfy.cli_args.args.cpu = comfy.cli_args.args.use_pytorch_cross_attention = True
        import comfy.sample
        import comfy.sd

        self.comfy, self.monkeypatch = comfy, monkeypatch

    def model(self, storage):
        sizes = {"hidden_size": WIDTH, "mlp_ratio": MLP / WIDTH, "num_heads": WIDTH // 128, "depth": DEPTH}
        sizes |= {"depth_single_blocks": DEPTH, "vec_in_dim": 32, "context_in_dim": 32}
        fixed = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "axes_dim": [16, 56, 56], "theta": 10000}
        config = self.comfy.supported_models.Flux(
            {"image_model": "flux", "guidance_embed": True, "qkv_bias": True, **sizes, **fixed}
        )
        config.scaled_fp8 = FP8 if storage == "scaled" else None
        stored = torch.bfloat16 if storage == "scaled" else storage
        config.set_inference_dtype(stored, torch.bfloat16 if stored.itemsize == 1 else None)
        model, cpu = config.get_model({}), torch.device("cpu")
        fill(model.diffusion_model, storage)
        return self.comfy.model_patcher.ModelPatcher(model, cpu, cpu)

    def with_lora(self, patcher, factors):
        lora = {
            f"lora_unet_{name.replace('.', '_')}.lora_{which}.weight": factor
            for name, pair in factors.items()
            for which, factor in zip(("down", "up"), pair, strict=True)
        }
        return self.comfy.sd.load_lora_for_models(patcher, None, lora, 1, 0)[0]

    def sample(self, patcher, low_memory=False, control=None, mask=None):
        """What two steps add to the noise."""

        def load(*_models, **_options):
            # On the CPU, ComfyUI by itself never finds memory short.
            patcher.patch_model(torch.device("cpu"), lowvram_model_memory=300_000 if low_memory else 0)
            assert patcher.model.model_lowvram == low_memory

        def with_extras(apply_model, call):
            extras = {"control": control} | ({} if mask is None else {"attention_mask": mask})
            return apply_model(call["input"], call["timestep"], **call["c"] | extras)

        patcher = patcher.clone()
        patcher.set_model_unet_function_wrapper(with_extras)
        self.monkeypatch.setattr(self.comfy.model_management, "load_models_gpu", load)
        noise, prompt = normal(0, BATCH, 16, 6, 8), [[normal(1, 1, TEXT, 32), {"pooled_output": normal(2, 1, 32)}]]
        latent = torch.zeros_like(noise)
        out = self.comfy.sample.sample(
            patcher, noise, 2, 1, "euler", "simple", prompt, prompt, latent, disable_pbar=True
        )
        patcher.unpatch_model(torch.device("cpu"))
        return patcher.model.process_latent_in(out) - noise
