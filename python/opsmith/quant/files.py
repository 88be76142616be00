"""Quantized and plain tensors in a safetensors file. docs/quantization.md describes what is stored."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from opsmith.quant.formats import FLOAT_TYPES
from opsmith.quant.tensor import Device, QuantizedTensor

Entry = QuantizedTensor | torch.Tensor

_VERSION = 1
_VERSION_KEY = "opsmith.quant.version"
_CONTENTS_KEY = "opsmith.quant.contents"
_PARTS = ("codes", "scales", "offsets", "tensor_scale")
_FIELD_TYPES = {"format": str, "symmetric": bool, "group_size": int, "shape": list, "dtype": str}
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_TYPES}


def _import_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(
            f'saving and loading need safetensors: {error}\n  fix: pip install "opsmith[quant]"'
        ) from None
    return safetensors


def _describe(entry: Entry) -> dict[str, Any] | None:
    if isinstance(entry, torch.Tensor):
        return None
    return {field: getattr(entry, field) for field in _FIELD_TYPES} | {"dtype": str(entry.dtype).removeprefix("torch.")}


def _parts_of(name: object, entry: object) -> dict[str, torch.Tensor]:
    if not isinstance(name, str):
        raise TypeError(f"the name {name!r} must be a string")
    if isinstance(entry, QuantizedTensor):
        return {f"{name}.{part}": tensor for part in _PARTS if (tensor := getattr(entry, part)) is not None}
    if not isinstance(entry, torch.Tensor):
        raise TypeError(f"{name!r} is a {type(entry).__name__}, and must be a QuantizedTensor or a tensor")
    if name == "__metadata__":
        raise ValueError(f"safetensors keeps the name {name!r} for itself\n  fix: rename that tensor")
    return {name: entry}


def _flatten(entries: Mapping[str, Entry]) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    storages = set()
    for name, entry in entries.items():
        for key, part in _parts_of(name, entry).items():
            if key in flat:
                raise ValueError(f"a tensor and a part of a quantized one are both named {key!r}\n  fix: rename one")
            tensor = part.detach().resolve_conj().resolve_neg().contiguous()
            # safetensors refuses tensors that share memory, as tied weights do.
            storage = (tensor.device, tensor.untyped_storage().data_ptr())
            flat[key] = tensor.to("cpu", copy=True) if storage in storages else tensor
            storages.add(storage)
    return flat


@contextlib.contextmanager
def _replacing(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a file to write, which takes the place of `path` only once it is whole."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise OSError(f"{os.fspath(path)!r} is not a regular file\n  fix: give the name of a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"there is no folder {str(target.parent)!r} to save in\n  fix: make it first")
    with tempfile.TemporaryDirectory(prefix=".opsmith-", dir=target.parent) as folder:
        # safetensors may make its file private, so the usual permissions are taken from another.
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        usual.touch()
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        shutil.copymode(target if target.exists() else usual, draft)
        draft.replace(target)


def save(tensors: Mapping[str, Entry], path: str | os.PathLike[str]) -> None:
    """Writes named tensors, quantized or plain. If it fails, what was at `path` is still there."""
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors is a {type(tensors).__name__}, and must map names to tensors\n"
            "  fix: call save({name: tensor}, path)"
        )
    safetensors = _import_safetensors()
    flat = _flatten(tensors)
    contents = json.dumps({name: _describe(entry) for name, entry in tensors.items()})
    with _replacing(path) as draft:
        try:
            safetensors.torch.save_file(flat, str(draft), {_VERSION_KEY: str(_VERSION), _CONTENTS_KEY: contents})
        except safetensors.SafetensorError as error:
            raise OSError(f"cannot write {os.fspath(path)!r}: {error}") from None


def _damaged(reason: object) -> ValueError:
    return ValueError(f"it is damaged: {reason}\n  fix: copy it or save it again")


def _read_contents(metadata: Mapping[str, str]) -> dict[str, Any]:
    version = metadata.get(_VERSION_KEY)
    if version is None:
        raise ValueError("opsmith.quant did not write it\n  fix: read it with safetensors.torch.load_file")
    if version != str(_VERSION):
        raise ValueError(
            f"its format version is {version!r}, and this opsmith reads {_VERSION}\n  fix: upgrade opsmith"
        )
    try:
        contents = json.loads(metadata.get(_CONTENTS_KEY, "null"))
    except (ValueError, RecursionError) as error:
        raise _damaged(f"{_CONTENTS_KEY} is not JSON ({error})") from None
    if not isinstance(contents, dict):
        raise _damaged(f"{_CONTENTS_KEY} lists no tensors")
    return contents


def _assemble(name: str, fields: Any, parts: dict[str, Any]) -> QuantizedTensor:
    if not isinstance(fields, dict) or {field: type(value) for field, value in fields.items()} != _FIELD_TYPES:
        needed = ", ".join(f"{field} ({kind.__name__})" for field, kind in _FIELD_TYPES.items())
        raise _damaged(f"{name!r} is described by {fields!r}, and needs {needed}")
    arguments: dict[str, Any] = parts | fields | {"dtype": _DTYPES.get(fields["dtype"], fields["dtype"])}
    try:
        return QuantizedTensor(**arguments)
    except (TypeError, ValueError) as error:
        # The constructor's advice is for its callers.
        reason = str(error).partition("\n")[0]
        raise _damaged(f"in {name!r}, {reason}") from None


def _read(file: Any, device: torch.device) -> dict[str, Entry]:
    contents = _read_contents(file.metadata() or {})
    plain = {name for name, fields in contents.items() if fields is None}
    unread = set(file.keys())
    if missing := plain - unread:
        raise _damaged(f"{min(missing)!r} is missing")
    unread -= plain

    def read(key: str) -> Any:
        # safetensors maps the file, and whatever overwrote it later would change the tensor.
        return file.get_tensor(key).to(device, copy=True)

    entries: dict[str, Entry] = {}
    for name, fields in contents.items():
        if fields is None:
            entries[name] = read(name)
            continue
        keys = {part: f"{name}.{part}" for part in _PARTS}
        entries[name] = _assemble(
            name, fields, {part: read(key) if key in unread else None for part, key in keys.items()}
        )
        unread.difference_update(keys.values())
    if unread:
        raise _damaged(f"{min(unread)!r} is not in its list of tensors")
    return entries


def load(path: str | os.PathLike[str], device: Device = "cpu") -> dict[str, Entry]:
    """Reads what `save` wrote, in the same order. Raises ValueError for any other file."""
    safetensors = _import_safetensors()
    # safetensors misreports a folder or a file that may not be read.
    Path(path).open("rb").close()
    try:
        with safetensors.safe_open(os.fspath(path), framework="pt") as file:
            return _read(file, torch.device(device))
    except safetensors.SafetensorError as error:
        reason = f"it is truncated, or is not a safetensors file ({error})\n  fix: copy it or save it again"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot load {os.fspath(path)!r}: {reason}")


def load_one(path: str | os.PathLike[str], device: Device) -> QuantizedTensor:
    entries = list(load(path, device).values())
    if len(entries) != 1 or not isinstance(entries[0], QuantizedTensor):
        quantized = sum(isinstance(entry, QuantizedTensor) for entry in entries)
        raise ValueError(
            f"{os.fspath(path)!r} holds {quantized} quantized and {len(entries) - quantized} plain tensors, "
            "not a single quantized one\n  fix: read it with opsmith.quant.load"
        )
    return entries[0]
