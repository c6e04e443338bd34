"""Mamba-3 as its recurrence in PyTorch, token by token, and random weights for it. In float64 it is the oracle."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from inlay.mamba3 import Shape, StatePieces

Weights = dict[str, Tensor]
Scan = Callable[..., tuple[Tensor, Tensor]]


def rms(values: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    return gain * values * torch.rsqrt(values.square().mean(-1, keepdim=True) + epsilon)


def turned(values: Tensor, angles: Tensor) -> Tensor:
    """Turns the first adjacent pairs of the last axis."""
    width = 2 * angles.shape[-1]
    even, odd, cos, sin = values[..., 0:width:2], values[..., 1:width:2], angles.cos(), angles.sin()
    pairs = torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)
    return torch.cat([pairs, values[..., width:].expand(*pairs.shape[:-1], -1)], -1)


def by_token(ssm: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    ys = []
    for log_decay, earlier, own, v, k, x, key, query in zip(*(part.unbind(1) for part in steps), strict=True):
        ssm = log_decay.exp()[..., None, None] * (ssm + (earlier[..., None] * v)[..., None] * k[:, :, None])
        ssm = ssm + (own[..., None] * x)[..., None] * key[:, :, None]
        ys.append((ssm @ query[..., None])[..., 0])
    return torch.stack(ys, 1), ssm


def by_block(ssm: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
    """The same sums for 256 tokens at a time, which real sizes need."""
    ys = []
    for log_decay, earlier, own, v, k, x, key, query in zip(
        *(part.transpose(1, 2).split(256, 2) for part in steps), strict=True
    ):
        sums = log_decay.cumsum(-1)
        decays = (sums[..., None] - sums[..., None, :]).clamp(max=0).exp().tril()
        added = [((log_decay.exp() * earlier)[..., None] * v, k), (own[..., None] * x, key)]
        ys.append(
            sums.exp()[..., None] * (query @ ssm.mT)
            + sum((decays * (query @ keys.mT)) @ values for values, keys in added)
        )
        ssm = sums[..., -1, None, None].exp() * ssm + sum(
            (decays[..., -1, :, None] * values).mT @ keys for values, keys in added
        )
    return torch.cat(ys, 2).transpose(1, 2), ssm


def mixer(
    shape: Shape, weights: Weights, inputs: Tensor, state: StatePieces | None = None, scan: Scan = by_token
) -> tuple[Tensor, StatePieces]:
    """`inputs` is [sequences, length, hidden_size], and the state's pieces [sequences, heads, ...]."""
    heads, channels, keys, count = shape.heads, shape.head_size, shape.state_size, len(inputs)
    widths = [heads * channels] * 2 + [shape.groups * keys] * 2 + [heads] * 3 + [shape.angles]
    z, x, b, c, dt, a, trap, theta = (inputs @ weights["in_proj.weight"].T).split(widths, -1)
    zeros = [inputs.new_zeros(count, heads, *sizes) for sizes in ([channels, keys], [channels], [keys], [shape.angles])]
    ssm, v, k, angle = state or zeros
    x, delta, blend = x.unflatten(-1, (heads, channels)), functional.softplus(dt + weights["dt_bias"]), trap.sigmoid()
    size = functional.softplus(a) if shape.a_activation == "softplus" else torch.where(a >= 0, 1 + a, 1 / (1 + a.abs()))
    log_decay = -size.clamp(min=shape.a_floor) * delta
    angles = angle[:, None] + (math.pi * theta.tanh()[:, :, None] * delta[..., None]).cumsum(1)

    def per_head(raw: Tensor, name: str) -> Tensor:
        normed = rms(raw.unflatten(-1, (shape.groups, keys)), weights[f"{name}_norm.weight"], shape.mixer_epsilon)
        return turned(normed.repeat_interleave(heads // shape.groups, 2) + weights[f"{name}_bias"][:, 0], angles)

    key, query = per_head(b, "B"), per_head(c, "C")
    # The first token takes the carried v and k as the token before it.
    values, keys_so_far = torch.cat([v[:, None], x], 1), torch.cat([k[:, None], key], 1)
    steps = [log_decay, (1 - blend) * delta, blend * delta, values[:, :-1], keys_so_far[:, :-1], x, key, query]
    y, ssm = scan(ssm, *steps) if x.shape[1] else (x, ssm)
    y = y + weights["D"][:, None] * x
    if shape.output_norm:
        y = rms(y, weights["norm.weight"].view(heads, channels), shape.mixer_epsilon)
    final = StatePieces(ssm, values[:, -1], keys_so_far[:, -1], angles[:, -1] if x.shape[1] else angle)
    return (y.flatten(2) * functional.silu(z)) @ weights["out_proj.weight"].T, final


def under(prefix: str, weights: Weights) -> Weights:
    return {name.removeprefix(prefix): value for name, value in weights.items() if name.startswith(prefix)}


def model(
    shape: Shape, weights: Weights, inputs: Tensor, states: StatePieces | None = None, scan: Scan = by_token
) -> tuple[Tensor, StatePieces]:
    """The logits, or without a head the final norm's result. Pieces are [sequences, layers, heads, ...]."""
    backbone, finals = under("backbone.", weights), []
    residual = backbone["embedding.weight"][inputs.long()] if shape.vocabulary_size else inputs
    if shape.input_size:
        residual = residual @ backbone["input_proj.weight"].T + backbone["input_proj.bias"]
    for layer in range(shape.layers):
        own, state = under(f"layers.{layer}.", backbone), states and StatePieces(*(piece[:, layer] for piece in states))
        mixed, final = mixer(
            shape, under("mixer.", own), rms(residual, own["norm.weight"], shape.norm_epsilon), state, scan
        )
        residual = residual + mixed
        finals.append(final)
        if shape.mlp_size:
            value, gate = (rms(residual, own["norm2.weight"], shape.norm_epsilon) @ own["mlp.fc1.weight"].T).chunk(
                2, -1
            )
            residual = residual + (value * functional.silu(gate)) @ own["mlp.fc2.weight"].T
    outputs = rms(residual, backbone["norm_f.weight"], shape.norm_epsilon)
    if shape.logits_size:
        outputs = outputs @ (backbone["embedding.weight"] if shape.tie_embeddings else weights["lm_head.weight"]).T
    return outputs, StatePieces(*(torch.stack(piece, 1) for piece in zip(*finals, strict=True)))


def random_weights(shape: Shape, device: str = "cpu", seed: int = 0) -> Weights:
    """At the authors' initial scales, but with no two gains or biases alike. Matrices are exact in bf16."""
    generator = torch.Generator(device).manual_seed(seed)
    width, inner, heads, keys = shape.hidden_size, shape.heads * shape.head_size, shape.heads, shape.state_size

    def uniform(low: float, high: float, *sizes: int) -> Tensor:
        return torch.empty(sizes, device=device).uniform_(low, high, generator=generator)

    def matrix(rows: int, columns: int, depth: int = 1) -> Tensor:
        return (uniform(-1, 1, rows, columns) / math.sqrt(max(columns, 1) * depth)).bfloat16().float()

    weights = {
        "backbone.embedding.weight": matrix(shape.vocabulary_size, width),
        "backbone.input_proj.weight": matrix(width, shape.input_size),
        "backbone.input_proj.bias": uniform(-0.5, 0.5, width * (shape.input_size > 0)),
        "backbone.norm_f.weight": uniform(0.5, 1.5, width),
        "lm_head.weight": matrix(shape.logits_size * (not shape.tie_embeddings), width),
    }
    for layer in range(shape.layers):
        own = {
            "norm.weight": uniform(0.5, 1.5, width),
            "mixer.in_proj.weight": matrix(2 * inner + 2 * shape.groups * keys + 3 * heads + shape.angles, width),
            "mixer.out_proj.weight": matrix(width, inner, shape.layers),
            "mixer.dt_bias": uniform(math.log(1e-3), math.log(0.1), heads).exp().expm1().log(),
            "mixer.D": uniform(0.5, 1.5, heads),
            **{f"mixer.{name}_norm.weight": uniform(0.5, 1.5, keys) for name in "BC"},
            **{f"mixer.{name}_bias": uniform(0.5, 1.5, heads, 1, keys) for name in "BC"},
            "mixer.norm.weight": uniform(0.5, 1.5, inner * shape.output_norm),
            "norm2.weight": uniform(0.5, 1.5, width * (shape.mlp_size > 0)),
            "mlp.fc1.weight": matrix(2 * shape.mlp_size, width),
            "mlp.fc2.weight": matrix(width, shape.mlp_size, shape.layers),
        }
        weights |= {f"backbone.layers.{layer}.{name}": value for name, value in own.items()}
    return {name: value for name, value in weights.items() if value.numel()}


def in_float64(weights: Weights, device: str | torch.device) -> Weights:
    return {name: value.to(device, torch.float64) for name, value in weights.items()}


def save_labelled(path: Path, shape: Shape, weights: Weights) -> Path:
    """Any shape, in the trainer's format, as docs/mamba3-training.md describes it."""
    fields, tensors = (
        dataclasses.asdict(shape) | {"inner_size": shape.heads * shape.head_size},
        {name: value.cpu() for name, value in weights.items()},
    )
    digests = {name: hashlib.sha256(value.numpy().tobytes()).hexdigest() for name, value in tensors.items()}
    label = json.dumps({"format": "mamba3-model", "version": 1, "content": {"shape": fields}, "sha256": digests})
    save_file(tensors, path, {"inlay": label, "inlay_sha256": hashlib.sha256(label.encode()).hexdigest()})
    return path


def official_shape(width: int, layers: int, vocabulary: int = 128256) -> Shape:
    return Shape(
        width, layers, mlp_size=2 * width, vocabulary_size=vocabulary, logits_size=vocabulary, tie_embeddings=True
    )


def save_official(folder: Path, shape: Shape, weights: Weights) -> Path:
    """As the authors publish a language model, but in safetensors."""
    mixer_config = {
        "layer": "Mamba3",
        "d_state": shape.state_size,
        "expand": shape.heads * shape.head_size / shape.hidden_size,
        "headdim": shape.head_size,
        "ngroups": shape.groups,
        "rope_fraction": shape.rope_fraction,
        "A_floor": shape.a_floor,
        "chunk_size": 64,
        "is_mimo": False,
        "mimo_rank": 4,
        "is_outproj_norm": shape.output_norm,
    }
    config = {
        "d_model": shape.hidden_size,
        "d_intermediate": shape.mlp_size,
        "n_layer": shape.layers,
        "vocab_size": shape.vocabulary_size,
        "ssm_cfg": mixer_config,
        "attn_layer_idx": [],
        "attn_cfg": {},
        "pad_vocab_size_multiple": 16,
        "tie_embeddings": shape.tie_embeddings,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    save_file(
        {name: (value.bfloat16() if value.dim() == 2 else value).cpu() for name, value in weights.items()},
        folder / "model.safetensors",
    )
    return folder
