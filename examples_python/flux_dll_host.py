"""Drives the Flux DLL's seven exports through plain ctypes, with PyTorch's attention in between.

python flux_dll_host.py PATH_TO_LIBINLAY
"""

import ctypes
import sys
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import torch

BATCH, LENGTH, HIDDEN, HEADS, MLP = 1, 1280, 3072, 24, 12288
ALL_FP8 = 7

dll = ctypes.CDLL(sys.argv[1])
dll.ssb_workspace_size.restype, dll.ssb_workspace_size.argtypes = c_size_t, [c_int, c_int]
dll.ssb_create.restype, dll.ssb_create.argtypes = c_void_p, [c_int, c_int, c_void_p, c_size_t]
dll.ssb_destroy.argtypes = [c_void_p]
dll.ssb_prepare.argtypes = [*[c_void_p] * 12, c_int, *[c_void_p] * 6]
dll.ssb_finish.argtypes = [*[c_void_p] * 9, c_int, c_void_p]
dll.ssb_forward.argtypes = [*[c_void_p] * 16, c_int, c_void_p]
dll.ssb_last_error.restype = c_char_p


def call(name: str, *arguments: torch.Tensor | int | None) -> None:
    values = [value.data_ptr() if isinstance(value, torch.Tensor) else value for value in arguments]
    if getattr(dll, name)(engine, *values, torch.cuda.current_stream().cuda_stream) != 0:
        raise RuntimeError(dll.ssb_last_error().decode())


def random_linear(outputs: int, inputs: int) -> list[torch.Tensor]:
    """An e4m3 weight, its scale and an f16 bias. A real host takes them from a checkpoint."""
    return [
        torch.randn(outputs, inputs).to(torch.float8_e4m3fn),
        torch.tensor([0.02]),
        torch.randn(outputs).half() / 10,
    ]


torch.set_default_device("cuda")
modulation, linear1 = random_linear(3 * HIDDEN, HIDDEN), random_linear(3 * HIDDEN + MLP, HIDDEN)
linear2, norms = random_linear(HIDDEN, HIDDEN + MLP), [torch.ones(128).half()] * 2
x, vec = torch.randn(BATCH, LENGTH, HIDDEN).bfloat16(), torch.randn(BATCH, HIDDEN).half()
angles = torch.arange(LENGTH)[:, None] * 10000 ** (-torch.arange(64) / 64)
positions = torch.stack([angles.cos(), angles.sin()], -1).half()

# One engine for each size serves all 38 blocks.
workspace = torch.empty(dll.ssb_workspace_size(BATCH, LENGTH), dtype=torch.uint8)
engine = dll.ssb_create(BATCH, LENGTH, workspace.data_ptr(), len(workspace))
if not engine:
    raise RuntimeError(dll.ssb_last_error().decode())

q, k, v = vec.new_empty(3, BATCH, HEADS, LENGTH, 128)
mlp, gate, z = vec.new_empty(BATCH, LENGTH, MLP), torch.empty_like(vec), torch.empty_like(x)
call("ssb_prepare", x, vec, positions, *modulation, *linear1, *norms, ALL_FP8, q, k, v, mlp, gate)
attended = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).contiguous()
call("ssb_finish", None, attended, mlp, None, z, *linear2, ALL_FP8)
# With FP8 weights, finish leaves the bias, the gate and the residual to the host.
update = gate[:, None] * (z.float() + linear2[2])

whole = torch.empty_like(x)
call("ssb_forward", x, vec, whole, positions, *modulation, *linear1, *linear2, *norms, ALL_FP8)
print("ssb_forward differs from prepare, attention and finish by", float((whole - (x + update)).norm() / update.norm()))
dll.ssb_destroy(engine)
