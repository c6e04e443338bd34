"""A small transformer of diffusers, to be patched."""

import copy

import peft
import torch
from diffusers import FluxTransformer2DModel

from inlay import flux
from tests.tensors import error


class Model:
    """A transformer with both kinds of block, its inputs, and an unpatched twin in FP32."""

    def __init__(self, device, dtype=torch.bfloat16, heads=2, double_blocks=1, single_blocks=3):
        torch.manual_seed(0)
        shape = {"num_layers": double_blocks, "num_single_layers": single_blocks, "num_attention_heads": heads}
        with torch.device(device):
            self.net = FluxTransformer2DModel(**shape, joint_attention_dim=32, pooled_projection_dim=32).to(dtype)
            # Untrained gates are nearly shut, which would hide the blocks, and untrained norms are all alike.
            for name, parameter in self.net.named_parameters():
                if "blocks" in name and name.endswith(".linear.bias"):
                    parameter.data.normal_(std=2 if name.startswith("single") else 1)
                elif ".attn.norm_" in name:
                    parameter.data.normal_(1, 0.3)
            sizes = {"hidden_states": (2, 70, 64), "encoder_hidden_states": (2, 9, 32), "pooled_projections": (2, 32)}
            self.inputs = {name: torch.randn(size).to(dtype) for name, size in sizes.items()}
            self.inputs |= {"timestep": torch.tensor([0.25, 0.5]), "img_ids": torch.randint(8, (70, 3)).float()}
            self.inputs["txt_ids"] = torch.zeros(9, 3)
        self.twin = copy.deepcopy(self.net).float()

    def __call__(self, **more):
        return self.net(**self.inputs, **more).sample

    def blocks(self):
        return [*self.net.transformer_blocks, *self.net.single_transformer_blocks]

    def expected(self, **more):
        return self.twin(**{name: tensor.float() for name, tensor in self.inputs.items()}, **more).sample

    def error(self, fp8=False):
        """Against the twin with the same dequantised weights. `fp8` is that of `patch`."""
        state = self.net.state_dict()
        for name, matrix in state.items():
            if fp8 and name.startswith("single") and matrix.ndim == 2 and ".norm." not in name:
                state[name] = flux.Linear(matrix, matrix[:, 0]).quantised().dequantised()
        self.twin.load_state_dict(state)
        return error(self(), self.expected())


def add_a_lora(net, alpha=64):
    """On a part of each stack of matrices."""
    modules = ["proj_mlp", "to_v", "add_k_proj"]
    net.add_adapter(peft.LoraConfig(r=4, lora_alpha=alpha, target_modules=modules, init_lora_weights=False))


def fuse_a_lora(net, alpha=64):
    add_a_lora(net, alpha)
    net.fuse_lora(), net.unload_lora()
