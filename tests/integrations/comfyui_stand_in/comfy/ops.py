"""Layers whose weights may be stored in another type, or wait for their LoRAs. They follow ComfyUI's conventions."""

import math

import torch
from torch import nn

# Layers that are not resident all arrive in this memory, one after another.
TRANSFER = torch.empty(1 << 20, dtype=torch.uint8)


def cast_bias_weight(layer, dtype, device, bias_dtype):
    weight, bias = layer.weight.to(device, dtype), layer.bias.to(device, bias_dtype)
    for function in layer.weight_function:
        changed = function(weight)
        weight = TRANSFER[: changed.nbytes].view(dtype).view(changed.shape).copy_(changed)
    return weight, bias


class Linear(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / math.sqrt(inputs))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.weight_function, self.bias_function, self.scale_weight = [], [], None

    def forward(self, x):
        weight, bias = cast_bias_weight(self, x.dtype, x.device, x.dtype)[:2]
        return x @ (weight if self.scale_weight is None else weight * self.scale_weight).T + bias
