"""A FLUX transformer's tensors under BFL's names, and the smallest file of them. Needs no PyTorch."""

import numpy as np
from safetensors.numpy import save_file


def shapes(hidden=128, mlp=128, doubles=1, singles=1, inputs=64, text=64, pooled=8):
    linears = {"img_in": (hidden, inputs), "txt_in": (hidden, text), "final_layer.linear": (64, hidden)}
    linears["final_layer.adaLN_modulation.1"] = 2 * hidden, hidden
    for name, width in {"time_in": 256, "guidance_in": 256, "vector_in": pooled}.items():
        linears |= {f"{name}.in_layer": (hidden, width), f"{name}.out_layer": (hidden, hidden)}
    streams = [f"double_blocks.{index}.{stream}_" for index in range(doubles) for stream in ("img", "txt")]
    blocks = [f"single_blocks.{index}." for index in range(singles)]
    for stream in streams:
        rows = {"mod.lin": 6 * hidden, "attn.qkv": 3 * hidden, "attn.proj": hidden, "mlp.0": mlp}
        linears |= {stream + name: (count, hidden) for name, count in rows.items()} | {f"{stream}mlp.2": (hidden, mlp)}
    for block in blocks:
        linears |= {f"{block}modulation.lin": (3 * hidden, hidden), f"{block}linear1": (3 * hidden + mlp, hidden)}
        linears[f"{block}linear2"] = hidden, hidden + mlp
    attentions = [f"{stream}attn." for stream in streams] + blocks
    tensors = {f"{start}norm.{name}_norm.scale": (128,) for start in attentions for name in ("query", "key")}
    for name, shape in linears.items():
        tensors |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return tensors


def tensors(**sizes):
    rng = np.random.default_rng(0)
    return {name: rng.normal(0, 0.05, shape).astype(np.float16) for name, shape in shapes(**sizes).items()}


def save(path, **sizes):
    save_file(tensors(**sizes), path)
    return path


def save_lora(path):
    """With both kinds of alpha."""
    down, up = np.full((2, 128), 0.1, np.float16), np.full((128, 2), 0.1, np.float16)
    kohya, peft = "lora_unet_double_blocks_0_img_attn_proj", "transformer.single_transformer_blocks.0.attn.to_k"
    keys = {f"{kohya}.lora_down.weight": down, f"{kohya}.lora_up.weight": up, f"{kohya}.alpha": np.array(1)}
    keys |= {f"{peft}.lora_A.weight": down, f"{peft}.lora_B.weight": up}
    settings = '{"transformer.lora_alpha": 4, "transformer.alpha_pattern": {"to_[qk]": 2}, "use_rslora": true}'
    save_file(keys, path, {"lora_adapter_metadata": settings})
    return path
