"""`save` and `load`, for files of several tensors."""

import os
from collections.abc import Mapping

import torch

from opsmith.quant import file_format
from opsmith.quant.tensor import Device, QuantizedTensor

Entry = QuantizedTensor | torch.Tensor


def save(tensors: Mapping[str, Entry], path: str | os.PathLike[str]) -> None:
    """Writes named tensors, quantized or plain. If it fails, what was at `path` is still there."""
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}, and must map names to tensors\n"
            "  fix: call save({name: tensor}, path)"
        )
    for name, entry in tensors.items():
        if not isinstance(name, str):
            raise TypeError(f"the name {name!r} must be a string")
        if not isinstance(entry, (QuantizedTensor, torch.Tensor)):
            raise TypeError(f"{name!r} is a {type(entry).__name__}, and must be a QuantizedTensor or a tensor")
    file_format.write(tensors, path)


def load(path: str | os.PathLike[str], device: Device = "cpu") -> dict[str, Entry]:
    """Reads what `save` wrote, in the same order. Raises ValueError for any other file."""
    return file_format.read(path, torch.device(device), QuantizedTensor)
