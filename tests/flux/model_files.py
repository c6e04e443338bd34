"""A small FLUX model of diffusers', its files in the other forms, and LoRA files for it."""

import copy
import json
import re

import gguf
import numpy as np
import torch
from diffusers import FluxTransformer2DModel
from diffusers.loaders import FluxLoraLoaderMixin

from tests.lm.gguf_files import Contents, encode, random_blocks

HIDDEN, TEXT, POOLED = 256, 64, 32
FP8 = torch.float8_e4m3fn
PEFT_ENDINGS = "lora_A.weight", "lora_B.weight"

_TOP = {
    "img_in": "x_embedder",
    "txt_in": "context_embedder",
    "final_layer.linear": "proj_out",
    "final_layer.adaLN_modulation.1": "norm_out.linear",
    **{
        f"{ours}_in.{layer}_layer": f"time_text_embed.{theirs}_embedder.linear_{number}"
        for ours, theirs in [("time", "timestep"), ("guidance", "guidance"), ("vector", "text")]
        for layer, number in [("in", 1), ("out", 2)]
    },
}
_DOUBLE = {
    "img_mod.lin": "norm1.linear",
    "img_attn.qkv": "attn.to_q attn.to_k attn.to_v",
    "img_attn.proj": "attn.to_out.0",
    "img_mlp.0": "ff.net.0.proj",
    "img_mlp.2": "ff.net.2",
    "img_attn.norm.query_norm": "attn.norm_q",
    "img_attn.norm.key_norm": "attn.norm_k",
    "txt_mod.lin": "norm1_context.linear",
    "txt_attn.qkv": "attn.add_q_proj attn.add_k_proj attn.add_v_proj",
    "txt_attn.proj": "attn.to_add_out",
    "txt_mlp.0": "ff_context.net.0.proj",
    "txt_mlp.2": "ff_context.net.2",
    "txt_attn.norm.query_norm": "attn.norm_added_q",
    "txt_attn.norm.key_norm": "attn.norm_added_k",
}
_SINGLE = {
    "modulation.lin": "norm.linear",
    "linear1": "attn.to_q attn.to_k attn.to_v proj_mlp",
    "linear2": "proj_out",
    "norm.query_norm": "attn.norm_q",
    "norm.key_norm": "attn.norm_k",
}


def small_model(**changes):
    """Its weights are exact in bf16."""
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": HIDDEN // 128, "guidance_embeds": True}
    model = FluxTransformer2DModel(joint_attention_dim=TEXT, pooled_projection_dim=POOLED, **sizes | changes)
    for name, weight in model.requires_grad_(False).named_parameters():
        weight.copy_((weight.uniform_(0.5, 1.5) if ".attn.norm_" in name else 2 * weight).bfloat16())
    return model.eval()


def with_state(model, state):
    changed = copy.deepcopy(model)
    changed.load_state_dict(state)
    return changed


def _stacks(model):
    """Each of BFL's tensors, and those of diffusers that it stacks."""
    modules, state = {ours: [theirs] for ours, theirs in _TOP.items()}, model.state_dict()
    lists = [("double_blocks", "transformer_blocks", _DOUBLE), ("single_blocks", "single_transformer_blocks", _SINGLE)]
    for ours, theirs, table in lists:
        for index in range(len(getattr(model, theirs))):
            for name, parts in table.items():
                modules[f"{ours}.{index}.{name}"] = [f"{theirs}.{index}.{part}" for part in parts.split()]
    for module, parts in modules.items():
        for last in ("weight", "bias"):
            if f"{parts[0]}.{last}" in state:
                yield f"{module}.{'scale' if module.endswith('_norm') else last}", [f"{part}.{last}" for part in parts]


def _swapped(name, tensor):
    return tensor.roll(len(tensor) // 2, 0) if "adaLN" in name else tensor


def bfl_state(model):
    state = model.state_dict()
    return {name: _swapped(name, torch.cat([state[part] for part in parts])) for name, parts in _stacks(model)}


def with_bfl_state(model, tensors):
    old, state = model.state_dict(), {}
    for name, parts in _stacks(model):
        rows = _swapped(name, tensors[name].float()).split([len(old[part]) for part in parts])
        state |= zip(parts, rows, strict=True)
    return with_state(model, state)


def scaled(state, ending="weight_scale", per_row=False, dtype=FP8):
    """The state with its blocks' matrices in FP8, and the weights that this stands for."""
    stored, true = dict(state), dict(state)
    for name, weight in state.items():
        if weight.ndim == 2 and "blocks." in name:
            scale = (weight.abs().amax(1, keepdim=True) if per_row else weight.abs().amax()) / 448
            stored[name], stored[name.removesuffix("weight") + ending] = (weight / scale).to(dtype), scale
            true[name] = stored[name].float() * scale
    return stored, true


def layer_formats(stored, **settings):
    """The metadata of ComfyUI's newer files."""
    modules = [name.removesuffix(".weight") for name, tensor in stored.items() if tensor.dtype == FP8]
    layers = {module: {"format": "float8_e4m3fn", **settings} for module in modules}
    return {"_quantization_metadata": json.dumps({"format_version": "1.0", "layers": layers})}


def write_gguf(model, path, kind, architecture="flux"):
    """As city96's converter does: BFL's names, vectors in F32, and only the blocks quantised. Gives the true model.

    The gguf package cannot round to the K types, so those matrices are random.
    """
    rng, tensors, true = np.random.default_rng(0), {}, {}
    for name, weight in bfl_state(model).items():
        own = "F32" if weight.ndim == 1 else "F16" if "blocks." not in name else kind(name) if callable(kind) else kind
        is_random = own.endswith("_K")
        tensors[name] = random_blocks(rng, weight.shape, own, float(weight.std())) if is_random else encode(weight, own)
        true[name] = torch.tensor(gguf.dequantize(*tensors[name]))
    Contents({"general.architecture": architecture, "general.quantization_version": 2}, tensors).write(path)
    return with_bfl_state(model, true)


def random_adapters(state, seed=0, only=""):
    """Down, up and alpha for each linear whose name matches, of varied ranks."""
    generator, adapters = torch.Generator().manual_seed(seed), {}
    for name, weight in state.items():
        if weight.ndim == 2 and re.search(only, name):
            rank = 2 + len(adapters) % 3
            down, up = (
                torch.randn(shape, generator=generator) for shape in [(rank, weight.shape[1]), (len(weight), rank)]
            )
            adapters[name.removesuffix(".weight")] = down / weight.shape[1] ** 0.5, up / 4, 1.0 + len(adapters) % 2
    return adapters


def spelt(adapters, start, endings=("lora_down.weight", "lora_up.weight", "alpha")):
    """A start that ends in an underscore makes underscores of the dots. With two endings there is no alpha."""
    return {
        f"{start}{name.replace('.', '_') if start.endswith('_') else name}.{ending}": torch.as_tensor(tensor)
        for name, tensors in adapters.items()
        for ending, tensor in zip(endings, tensors, strict=False)
    }


def xlabs_lora(model):
    names = {"img_attn.qkv": "qkv_lora1", "img_attn.proj": "proj_lora1", "txt_attn.qkv": "qkv_lora2"}
    names |= {"txt_attn.proj": "proj_lora2", "linear1": "qkv_lora", "linear2": "proj_lora"}
    adapters = {}
    for name, (down, up, _) in random_adapters(bfl_state(model), only=r"_attn\.|\.linear\d").items():
        blocks, index, module = name.split(".", 2)
        adapters[f"{blocks}.{index}.processor.{names[module]}"] = down, up[: 3 * HIDDEN].clone()
    return spelt(adapters, "", ("down.weight", "up.weight"))


def _from_kohya(keys):
    """By diffusers' converter, around what it gets wrong or can do only at the real width."""
    keys, split = dict(keys), {}
    for key in [name.removesuffix(".alpha") for name in keys if re.search(r"(final_layer.*|linear1)\.alpha", name)]:
        # It ignores the final layer's alphas.
        down, up = keys[f"{key}.lora_down.weight"], f"{key}.lora_up.weight"
        keys[up] = keys[up] * keys.pop(f"{key}.alpha") / len(down)
        if block := re.search(r"(\d+)_linear1", key):
            ups, _ = keys.pop(up).split([HIDDEN] * 3 + [4 * HIDDEN]), keys.pop(f"{key}.lora_down.weight")
            parts = {part: (down, rows) for part, rows in zip(_SINGLE["linear1"].split(), ups, strict=True)}
            split |= spelt(parts, f"single_transformer_blocks.{block[1]}.", PEFT_ENDINGS)
    # It leaves the prefix off the layers outside the blocks, which loading would then drop.
    state = FluxLoraLoaderMixin.lora_state_dict(keys) | split
    return {f"transformer.{name.removeprefix('transformer.')}": tensor for name, tensor in state.items()}


def adapted(model, *loras):
    """A copy into which diffusers has loaded each source at its strength. A source is a file, or kohya's tensors."""
    model = copy.deepcopy(model)
    for index, (source, _) in enumerate(loras):
        source = _from_kohya(source) if isinstance(source, dict) else str(source)
        state, metadata = FluxLoraLoaderMixin.lora_state_dict(source, return_lora_metadata=True)
        model.load_lora_adapter(state, metadata=metadata, adapter_name=f"lora{index}")
    model.set_adapters([f"lora{index}" for index in range(len(loras))], [strength for _, strength in loras])
    return model
