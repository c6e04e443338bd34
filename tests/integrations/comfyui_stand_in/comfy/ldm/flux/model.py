"""The blocks in a row, with the places where a node and a ControlNet come in. It has no embedders."""

import torch
from torch import nn

from .layers import DoubleStreamBlock, SingleStreamBlock


class Flux(nn.Module):
    def __init__(self, width, mlp, depth):
        super().__init__()
        self.double_blocks = nn.ModuleList(DoubleStreamBlock(width, mlp) for _ in range(depth))
        self.single_blocks = nn.ModuleList(SingleStreamBlock(width, mlp) for _ in range(depth))

    def forward(self, image, text, vec, control, options, attention_mask=None):
        length = text.shape[1]
        # Each item has positions of its own.
        angles = torch.arange(len(image) * (length + image.shape[1]) * 64.0).view(len(image), 1, -1, 64)
        rotations = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
        shared = {"vec": vec, "pe": rotations, "attn_mask": attention_mask, "transformer_options": options}

        def run(kind, index, block, streams):
            replacement = options.get("patches_replace", {}).get("dit", {}).get((kind, index))
            return replacement(streams | shared, {"original_block": block}) if replacement else block(streams | shared)

        streams = {"txt": text, "img": image}
        for index, block in enumerate(self.double_blocks):
            streams = run("double_block", index, block, streams)
            if control and control["input"][index] is not None:
                streams["img"] += control["input"][index]
        x = torch.cat([streams["txt"], streams["img"]], 1)
        for index, block in enumerate(self.single_blocks):
            x = run("single_block", index, block, {"img": x})["img"]
            if control and control["output"][index] is not None:
                x[:, length:] += control["output"][index]
        return x[:, length:]
