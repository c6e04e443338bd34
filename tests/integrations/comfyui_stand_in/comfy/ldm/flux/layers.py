"""FLUX.1's blocks, under the names that Black Forest Labs' checkpoints give their parts."""

import torch
from comfy.ops import Linear
from torch import nn
from torch.nn import functional


def group(**parts):
    module = nn.Module()
    for name, part in parts.items():
        setattr(module, name, part)
    return module


def head_norms():
    return group(**{name: group(scale=nn.Parameter(torch.ones(128))) for name in ("query_norm", "key_norm")})


def layer_norm(width):
    return nn.LayerNorm(width, 1e-6, elementwise_affine=False)


def terms(modulation, vec, count):
    return modulation.lin(functional.silu(vec))[:, None].chunk(count, -1)


def heads_of(qkv, norms):
    """[3, batch, heads, tokens, 128]"""
    q, k, v = qkv.unflatten(-1, (3, -1, 128)).permute(2, 0, 3, 1, 4)
    scales = norms.query_norm.scale.to(q), norms.key_norm.scale.to(q)
    return torch.stack(
        [functional.rms_norm(q, [128], scales[0], 1e-6), functional.rms_norm(k, [128], scales[1], 1e-6), v]
    )


def attend(heads, inputs):
    pairs = heads[:2].float().unflatten(-1, (64, 2, 1))
    q, k = (inputs["pe"] @ pairs).flatten(-3).to(heads)
    return functional.scaled_dot_product_attention(q, k, heads[2], inputs["attn_mask"]).transpose(1, 2).flatten(2)


class DoubleStreamBlock(nn.Module):
    def __init__(self, width, mlp):
        super().__init__()
        self.hidden_size, self.num_heads = width, width // 128
        for stream in ("txt", "img"):
            parts = {
                "mod": group(lin=Linear(width, 6 * width)),
                "norm1": layer_norm(width),
                "attn": group(qkv=Linear(width, 3 * width), norm=head_norms(), proj=Linear(width, width)),
                "norm2": layer_norm(width),
                "mlp": nn.Sequential(Linear(width, mlp), nn.GELU("tanh"), Linear(mlp, width)),
            }
            for name, part in parts.items():
                self.add_module(f"{stream}_{name}", part)

    def forward(self, inputs):
        def part(name):
            return self.get_submodule(f"{stream}_{name}")

        heads, modulations, results = [], {}, {}
        for stream in ("txt", "img"):
            shift, scale, *modulations[stream] = terms(part("mod"), inputs["vec"], 6)
            normed = part("norm1")(inputs[stream]) * (1 + scale) + shift
            heads.append(heads_of(part("attn.qkv")(normed), part("attn.norm")))
        attended = attend(torch.cat(heads, 3), inputs).tensor_split([inputs["txt"].shape[1]], 1)
        for stream, own in zip(modulations, attended, strict=True):
            gate, shift, scale, mlp_gate = modulations[stream]
            x = inputs[stream] + gate * part("attn.proj")(own)
            results[stream] = x + mlp_gate * part("mlp")(part("norm2")(x) * (1 + scale) + shift)
        return results


class SingleStreamBlock(nn.Module):
    def __init__(self, width, mlp):
        super().__init__()
        self.hidden_size, self.num_heads = width, width // 128
        self.modulation, self.pre_norm, self.norm = group(lin=Linear(width, 3 * width)), layer_norm(width), head_norms()
        self.linear1, self.mlp_act, self.linear2 = (
            Linear(width, 3 * width + mlp),
            nn.GELU("tanh"),
            Linear(width + mlp, width),
        )

    def forward(self, inputs):
        x, (shift, scale, gate) = inputs["img"], terms(self.modulation, inputs["vec"], 3)
        qkv, mlp = self.linear1(self.pre_norm(x) * (1 + scale) + shift).tensor_split([3 * self.hidden_size], -1)
        joined = torch.cat([attend(heads_of(qkv, self.norm), inputs), self.mlp_act(mlp)], -1)
        return {"img": x + gate * self.linear2(joined)}
