"""Qwen3.5's multi-token head: random weights for it, and its equations in float64."""

import json

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.lm import checkpoints

LAYER = "mtp.layers.0."


def add_head(folder, seed=1, is_faithful=False):
    """Gives a tiny Qwen a head. A faithful one often guesses right: it copies a model whose layers do little."""
    path, rng = folder / "model.safetensors", torch.Generator().manual_seed(seed)
    tensors = load_file(path)
    [last_norm] = [name for name in tensors if name in ("model.norm.weight", "model.language_model.norm.weight")]
    width, attending = len(tensors[last_norm]), last_norm.replace("norm.weight", "layers.1.")
    shapes = {name.replace(attending, LAYER): tensors[name].shape for name in sorted(tensors) if attending in name}
    shapes |= {f"mtp.{name}.weight": (width,) for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")}
    for name, shape in (shapes | {"mtp.fc.weight": (width, 2 * width)}).items():
        tensors[name] = torch.randn(shape, generator=rng) * (0.3 if len(shape) == 1 else shape[1] ** -0.5)
    if is_faithful:
        for name in tensors:
            tensors[name] *= 0.02 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
        tensors["mtp.fc.weight"] = torch.eye(width, 2 * width) + 0.05 * tensors["mtp.fc.weight"]
        tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
        tensors["mtp.norm.weight"] = tensors[last_norm]
    save_file({name: it.bfloat16().half().float() for name, it in tensors.items()}, path, {"format": "pt"})
    return folder


class Head:
    """It keeps nothing between calls: every draft comes from the whole sequence."""

    def __init__(self, folder):
        self.model, self.config = checkpoints.oracle(folder), json.loads((folder / "config.json").read_text())
        tensors = load_file(folder / "model.safetensors")
        self.weights = {name.removesuffix(".weight"): it.double().numpy() for name, it in tensors.items()}
        self.table = self.model.get_input_embeddings().weight.detach().double().numpy()
        self.output = self.model.get_output_embeddings().weight.detach().double().numpy()

    def norm(self, x, name):
        return (1 + self.weights[name]) * x / np.sqrt((x * x).mean(-1, keepdims=True) + self.config["rms_norm_eps"])

    def linear(self, x, name):
        return x @ self.weights[LAYER + name].T

    def rotate(self, heads):
        rope = self.config["rope_parameters"]
        pairs = int(self.config["head_dim"] * rope["partial_rotary_factor"]) // 2
        angles = np.arange(len(heads))[:, None, None] * rope["rope_theta"] ** (-np.arange(pairs) / pairs)
        (a, b, rest), cos, sin = np.split(heads, [pairs, 2 * pairs], -1), np.cos(angles), np.sin(angles)
        return np.concatenate([a * cos - b * sin, a * sin + b * cos, rest], -1)

    def attention(self, x):
        length, size = len(x), self.config["head_dim"]
        q, gate = np.split(self.linear(x, "self_attn.q_proj").reshape(length, -1, 2 * size), 2, -1)
        k, v = (self.linear(x, f"self_attn.{name}_proj").reshape(length, -1, size) for name in "kv")
        q = self.rotate(self.norm(q, LAYER + "self_attn.q_norm"))
        k = self.rotate(self.norm(k, LAYER + "self_attn.k_norm"))
        k, v = (shared.repeat(q.shape[1] // shared.shape[1], 1) for shared in (k, v))
        weights = np.tril(np.exp(np.einsum("qhc,khc->hqk", q, k) / size**0.5))
        attended = np.einsum("hqk,khc->qhc", weights / weights.sum(-1, keepdims=True), v)
        return self.linear((attended / (1 + np.exp(-gate))).reshape(length, -1), "self_attn.o_proj")

    def outputs(self, next_tokens, hidden):
        embedded = self.norm(self.table[next_tokens], "mtp.pre_fc_norm_embedding")
        x = np.concatenate([embedded, self.norm(hidden, "mtp.pre_fc_norm_hidden")], 1) @ self.weights["mtp.fc"].T
        x = x + self.attention(self.norm(x, LAYER + "input_layernorm"))
        normed = self.norm(x, LAYER + "post_attention_layernorm")
        gate, up = self.linear(normed, "mlp.gate_proj"), self.linear(normed, "mlp.up_proj")
        return self.norm(x + self.linear(gate / (1 + np.exp(-gate)) * up, "mlp.down_proj"), "mtp.norm")

    @torch.no_grad()
    def hidden_states(self, ids):
        """Those of transformers."""
        return self.model.base_model(torch.tensor(ids)[None], use_cache=False).last_hidden_state[0].double().numpy()

    def logits(self, held, hidden, guesses):
        """A row after each of the guesses, of which the first is the drawn token. `hidden` is the held tokens'."""
        next_tokens, rows = list(held[1:]), []
        for token in guesses:
            next_tokens.append(token)
            last = self.outputs(next_tokens, hidden)[-1]
            hidden = np.vstack([hidden, last])
            rows.append(self.output @ last)
        return np.stack(rows)
