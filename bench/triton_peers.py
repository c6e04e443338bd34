"""Makes the Triton kernels of vLLM, SGLang, mamba-ssm and flash-linear-attention importable without the rest of them.

Their packages import compiled extensions and a whole server. The kernels need only a few facts about the platform,
which `install` provides. INLAY_PEERS names the folder that holds them; `make bench` fills the default one.
"""

import contextlib
import functools
import importlib
import logging
import os
import site
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

FOLDER = Path(os.environ.get("INLAY_PEERS") or Path(__file__).parent.parent / "build/peers")


def bare_package(name: str, **members: Any) -> ModuleType:
    """Registers a package without running its __init__.py or those above it."""
    if name not in sys.modules:
        sys.modules[name] = ModuleType(name)
        sys.modules[name].__path__ = [str(FOLDER.joinpath(*name.split(".")))]
        if "." in name:
            parent, last = name.rsplit(".", 1)
            setattr(bare_package(parent), last, sys.modules[name])
    vars(sys.modules[name]).update(members)
    return sys.modules[name]


class Platform:
    def __init__(self) -> None:
        self.gpu = torch.cuda.get_device_properties(0)

    def __getattr__(self, question: str) -> Any:
        answers = {
            "is_cuda": True,
            "is_cuda_alike": True,
            "is_arch_support_pdl": self.gpu.major >= 9,
            "get_device_name": self.gpu.name,
            "get_device_capability": self.gpu,
        }
        if question.startswith("is_device_capability"):
            return lambda capability, *_: capability == 10 * self.gpu.major + self.gpu.minor
        return lambda *_, **__: answers.get(question, False)


def quiet_logger(name: str) -> SimpleNamespace:
    log = logging.getLogger(name).debug
    return SimpleNamespace(**{level + once: log for level in ("debug", "info", "warning") for once in ("", "_once")})


@functools.cache
def install() -> None:
    import triton
    from triton.language.extra import libdevice

    site.addsitedir(str(FOLDER))
    os.environ.update(
        FLASHINFER_CUDA_ARCH_LIST="9.0a", FLASHINFER_DISABLE_VERSION_CHECK="1", FLASHINFER_NO_DOWNLOAD="1"
    )
    platform = Platform()
    for name in ("vllm.model_executor.layers.mamba.ops", "vllm.third_party.flash_linear_attention.ops", "mamba_ssm"):
        bare_package(name)
    bare_package("vllm.platforms", current_platform=platform)
    bare_package("vllm.logger", init_logger=quiet_logger)
    bare_package("vllm.envs", VLLM_TRITON_USE_TD=None, VLLM_TUNED_CONFIG_FOLDER=None)
    bare_package("vllm.v1.attention.backends.utils", PAD_SLOT_ID=-1, NULL_BLOCK_ID=0)
    bare_package(
        "vllm.utils.platform_utils",
        num_compute_units=lambda *_: platform.gpu.multi_processor_count,
        get_device_name_as_file_name=lambda *_: "_".join(platform.gpu.name.split()),
        cuda_get_device_properties=lambda _, names, *__, **___: [getattr(platform.gpu, name) for name in names],
    )
    bare_package("sglang.kernels.ops.attention.linear")
    bare_package("sglang.kernels.ops.attention.fla.utils", is_tf32_supported=True)
    bare_package("sglang.srt.utils", is_gfx95_supported=lambda: False)
    utilities = bare_package(
        "vllm.triton_utils", HAS_TRITON=True, triton=triton, tl=triton.language, tldevice=libdevice
    )
    descriptors = importlib.import_module("vllm.triton_utils.tensor_descriptor")
    vars(utilities).update({name: value for name, value in vars(descriptors).items() if "tensor_descriptor" in name})


@functools.cache
def install_quack() -> None:
    """QuACK 0.6.5 makes a cache key of all that an epilogue refers to, and fails on an object of CuTe DSL 4.9."""
    install()
    identity = vars(importlib.import_module("quack.gemm_runtime.identity"))
    strict = identity["semantic_value_key"]

    def lenient(value: object, *others: object) -> object:
        with contextlib.suppress(TypeError):
            return strict(value, *others)
        return (type(value).__name__,)

    identity["semantic_value_key"] = lenient
