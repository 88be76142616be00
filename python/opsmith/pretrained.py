"""`from_pretrained`: a transformers model whose weights are read by the same code as `LLM`'s."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opsmith import _bridge, architectures
from opsmith.inference import init_inference, native
from opsmith.inference.engine import keeping_fork_safe
from opsmith.llm.files import Hub, read_settings
from opsmith.llm.loading import type_name
from opsmith.quant import QuantizedTensor
from opsmith.quant.stored.store import Store, is_finite
from opsmith.quant.stored.weight import StoredWeight

_Result = TypeVar("_Result")


def _apart(work: Callable[..., _Result], *arguments: Any, **keywords: Any) -> _Result:
    """On a thread of its own, so that the caller may still fork, and outside the caller's modes."""
    return keeping_fork_safe(nn.Module(), torch.inference_mode(False)(lambda: work(*arguments, **keywords)))


def _memory(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.nbytes


class _Reader:
    """Makes parameters from the entries of `describe_checkpoint`."""

    def __init__(self, checkpoint: _bridge.CheckpointCapsule, dtype: torch.dtype, device: torch.device) -> None:
        self._checkpoint, self._dtype, self._device = checkpoint, dtype, device

    def _floats(self, entry: dict[str, Any]) -> Tensor:
        values = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]), device="cpu")
        _bridge.read_floats(self._checkpoint, entry["name"], _memory(values))
        if values.dtype != self._dtype and not is_finite(values, self._dtype):
            fault = f"holds NaN, infinity or a value that is too large for {type_name(self._dtype)}"
            raise ValueError(f"{json.dumps(entry['name'])} {fault}")
        return values.to(self._device, self._dtype)

    def floats(self, entries: list[dict[str, Any]], shape: torch.Size) -> nn.Parameter:
        parts = list(map(self._floats, entries))
        return nn.Parameter(parts[0] if len(shape) < 3 else torch.cat(parts).view(shape))

    def codes(self, entry: dict[str, Any], modules: list[str], shape: torch.Size, *, transposed: bool) -> nn.Parameter:
        """Several `modules` are experts' matrices, which are all like `entry`."""
        *leading, columns = shape = torch.Size(shape[:: -1 if transposed else 1])
        codes = torch.empty(*leading, entry["row_bytes"], dtype=torch.uint8, device="cpu")
        scales = torch.empty(*leading, entry["groups"], dtype=torch.float32, device="cpu")
        order = torch.empty(columns * entry["is_reordered"], dtype=torch.int32, device="cpu")
        for module, *parts in zip(modules, codes.view(len(modules), -1), scales.view(len(modules), -1), strict=True):
            _bridge.read_codes(self._checkpoint, module, *map(_memory, (*parts, order)))
        layout = {key: entry[key] for key in ("format", "group_size")}
        matrix = QuantizedTensor(codes, scales, shape=shape, dtype=self._dtype, **layout).to(self._device)
        store = Store.of_codes(matrix, transposed=transposed, dtype=self._dtype)
        store.input_order = order.to(self._device) if entry["is_reordered"] else None
        return StoredWeight.whole(store).as_parameter(trainable=True)

    def fill(self, model: nn.Module, entries: dict[str, dict[str, Any]]) -> None:
        """Tied parameters have one entry, and become one object."""
        made: dict[str, nn.Parameter] = {}
        row = architectures.row_of(type(architectures.stacks_in(model)[0]))
        for path, empty in list(model.named_parameters(remove_duplicate=False)):
            names, (owner, _, leaf) = architectures.checkpoint_names(row, path, empty), path.rpartition(".")
            entry, module = entries[names[0]], model.get_submodule(owner)
            if entry["name"] not in made and "format" in entry:
                modules, transposed = [name.removesuffix(".weight") for name in names], isinstance(module, Conv1D)
                made[entry["name"]] = _apart(self.codes, entry, modules, empty.shape, transposed=transposed)
            elif entry["name"] not in made:
                made[entry["name"]] = _apart(self.floats, [entries[name] for name in names], empty.shape)
            module._parameters[leaf] = made[entry["name"]]


def _model_without_weights(folder: Path, dtype: torch.dtype, *, is_tied: bool) -> Any:
    """Its parameters are on the meta device. Its buffers, which no checkpoint holds, are real."""
    settings = architectures.text_settings(read_settings(folder / "config.json"))
    for key in ("quantization_config", "compression_config"):
        settings.pop(key, None)
    config = transformers.AutoConfig.for_model(**settings)
    config.tie_word_embeddings = is_tied
    setattr(config, "dtype" if "dtype" in vars(config) else "torch_dtype", dtype)
    thread = threading.get_ident()

    def to_meta(_module: nn.Module, _name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_ours = threading.get_ident() == thread and not parameter.is_meta
        return nn.Parameter(torch.empty_like(parameter, device="meta")) if is_ours else None

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
    if generation := read_settings(folder / "generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
        # transformers 4 tells by this whether the user has changed it, and sets it only in its own loader.
        model.generation_config._original_object_hash = hash(model.generation_config)
    return model


def from_pretrained(
    model: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    device: torch.device | str | int | None = None,
    *,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    token: str | bool | None = None,
) -> Any:
    """A transformers model, accelerated as by `init_inference`, from a folder or a name on the Hugging Face Hub.

    The matrices of an AWQ, GPTQ, compressed-tensors or FP8 checkpoint stay quantized. `dtype` is by default the
    checkpoint's, and `device` a GPU if torch has one.
    """
    if dtype not in (None, "auto") and getattr(torch, type_name(dtype), None) not in native.FLOAT_TYPES:
        raise ValueError(f"dtype must be float32, float16, bfloat16 or None, but is {dtype!r}")
    if device is None or device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if torch.device(device).type not in native.DEVICES:
        raise ValueError(f"device must be the CPU or a CUDA device, but is {device!r}")
    folder = Hub(revision, cache_dir, token).find(model, weights=True, tokenizer=False)
    checkpoint = _bridge.open_checkpoint(os.fsencode(folder))
    facts = json.loads(_bridge.describe_checkpoint(checkpoint))
    wanted = getattr(torch, facts["dtype"] if dtype in (None, "auto") else type_name(dtype))
    place = torch.empty(0, device=device).device
    native.prepare(place)

    loaded = _apart(_model_without_weights, folder, wanted, is_tied=facts["is_tied"])
    loaded.name_or_path = loaded.config.name_or_path = os.fspath(model)
    _Reader(checkpoint, wanted, place).fill(loaded, facts["parameters"])
    return init_inference(_apart(loaded.to, place)).module
