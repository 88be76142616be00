"""Quantized and plain tensors in a safetensors file. docs/quantization.md describes what is stored."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch

from opsmith.drafts import replacing
from opsmith.quant.formats import FLOAT_TYPES

Quantized = TypeVar("Quantized")

_VERSION = 1
_VERSION_KEY = "opsmith.quant.version"
_CONTENTS_KEY = "opsmith.quant.contents"
_PARTS = ("codes", "scales", "offsets", "tensor_scale")
_FIELD_TYPES = {"format": str, "symmetric": bool, "group_size": int, "shape": list, "dtype": str}
# What defines a quantized tensor: the names of its attributes, and of its constructor's arguments.
ATTRIBUTES = (*_PARTS, *_FIELD_TYPES)
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in FLOAT_TYPES}


def _import_safetensors() -> Any:
    try:
        import safetensors.torch
    except ImportError as error:
        raise ImportError(
            f"saving and loading need safetensors: {error}\n  fix: pip install safetensors numpy packaging"
        ) from None
    return safetensors


def _describe(entry: Any) -> dict[str, Any] | None:
    if isinstance(entry, torch.Tensor):
        return None
    return {field: getattr(entry, field) for field in _FIELD_TYPES} | {"dtype": str(entry.dtype).removeprefix("torch.")}


def _parts_of(name: str, entry: object) -> dict[str, torch.Tensor]:
    if not isinstance(entry, torch.Tensor):
        return {f"{name}.{part}": tensor for part in _PARTS if (tensor := getattr(entry, part)) is not None}
    if name == "__metadata__":
        raise ValueError(f"safetensors keeps the name {name!r} for itself\n  fix: rename that tensor")
    return {name: entry}


def _flatten(entries: Mapping[str, object]) -> dict[str, torch.Tensor]:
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


def write(tensors: Mapping[str, object], path: str | os.PathLike[str]) -> None:
    """Whatever is not a plain tensor has the `ATTRIBUTES`."""
    safetensors = _import_safetensors()
    flat = _flatten(tensors)
    contents = json.dumps({name: _describe(entry) for name, entry in tensors.items()})
    with replacing(path) as draft:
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


def _assemble(name: str, fields: Any, parts: dict[str, Any], make: Callable[..., Quantized]) -> Quantized:
    if not isinstance(fields, dict) or {field: type(value) for field, value in fields.items()} != _FIELD_TYPES:
        needed = ", ".join(f"{field} ({kind.__name__})" for field, kind in _FIELD_TYPES.items())
        raise _damaged(f"{name!r} is described by {fields!r}, and needs {needed}")
    arguments: dict[str, Any] = parts | fields | {"dtype": _DTYPES.get(fields["dtype"], fields["dtype"])}
    try:
        return make(**arguments)
    except (TypeError, ValueError) as error:
        # The constructor's advice is for its callers.
        reason = str(error).partition("\n")[0]
        raise _damaged(f"in {name!r}, {reason}") from None


def _read(file: Any, device: torch.device, make: Callable[..., Quantized]) -> dict[str, Quantized | torch.Tensor]:
    contents = _read_contents(file.metadata() or {})
    plain = {name for name, fields in contents.items() if fields is None}
    unread = set(file.keys())
    if missing := plain - unread:
        raise _damaged(f"{min(missing)!r} is missing")
    unread -= plain

    def fetch(key: str) -> Any:
        # safetensors maps the file, and whatever overwrote it later would change the tensor.
        return file.get_tensor(key).to(device, copy=True)

    entries: dict[str, Quantized | torch.Tensor] = {}
    for name, fields in contents.items():
        if fields is None:
            entries[name] = fetch(name)
            continue
        keys = {part: f"{name}.{part}" for part in _PARTS}
        entries[name] = _assemble(
            name, fields, {part: fetch(key) if key in unread else None for part, key in keys.items()}, make
        )
        unread.difference_update(keys.values())
    if unread:
        raise _damaged(f"{min(unread)!r} is not in its list of tensors")
    return entries


def read(
    path: str | os.PathLike[str], device: torch.device, make: Callable[..., Quantized]
) -> dict[str, Quantized | torch.Tensor]:
    """`make` is given a quantized tensor's `ATTRIBUTES` by name, and raises if they do not fit together."""
    safetensors = _import_safetensors()
    source = Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib refuses a name like "~old")
    # safetensors misreports a folder or a file that may not be read, and Windows calls a folder forbidden.
    if source.is_dir():
        raise IsADirectoryError(f"{str(source)!r} is a folder\n  fix: give the name of a file")
    source.open("rb").close()
    try:
        with safetensors.safe_open(str(source), framework="pt") as file:
            return _read(file, device, make)
    except safetensors.SafetensorError as error:
        reason = f"it is truncated, or is not a safetensors file ({error})\n  fix: copy it or save it again"
    except ValueError as error:
        reason = str(error)
    raise ValueError(f"cannot load {os.fspath(path)!r}: {reason}")
