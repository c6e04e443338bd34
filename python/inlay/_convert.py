"""From PyTorch's pickled weights to safetensors, without running any code from the file."""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file


def _pickles(folder: Path) -> list[Path]:
    """The one file, or else the shards. Others, such as pytorch_model.fp16.bin, hold other weights."""
    if (single := folder / "pytorch_model.bin").exists():
        return [single]
    return sorted(path for path in folder.glob("*.bin") if re.fullmatch(r"pytorch_model-\d+-of-\d+", path.stem))


def _load(path: Path) -> dict[str, torch.Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        raise ValueError(
            f"{path} is damaged, or holds more than weights ({type(error).__name__}); download it again"
        ) from error
    if not isinstance(tensors, dict) or not all(isinstance(value, torch.Tensor) for value in tensors.values()):
        raise ValueError(f"{path} is not a state dict: it must map names to tensors")
    return tensors


def convert(checkpoint: Path) -> Iterator[Path]:
    """Converts the folder and those of its modules, and yields each new file. No existing file is changed."""
    folders = [checkpoint, *sorted({path.parent for path in checkpoint.glob("*/*.bin")})]
    folders = [folder for folder in folders if _pickles(folder) and not (folder / "model.safetensors").exists()]
    if not folders:
        raise ValueError(f"{checkpoint} is no folder with a pytorch_model.bin that lacks a model.safetensors")
    for folder in folders:
        tensors = {name: tensor for path in _pickles(folder) for name, tensor in _load(path).items()}
        # Safetensors takes no two tensors in one storage, which tied weights are.
        for name, tensor in tensors.items():
            tensors[name] = tensor.detach().clone(memory_format=torch.contiguous_format)
        with tempfile.TemporaryDirectory(dir=folder) as partial:
            try:
                save_file(tensors, Path(partial, "weights"), {"format": "pt"})
            except SafetensorError as error:
                raise OSError(f"cannot write to {folder}: {error}") from error
            target = Path(partial, "weights").replace((folder / "model.safetensors").resolve())
        yield target
