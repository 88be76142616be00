"""`save_quantized`: hands a transformers model's tensors to the writer that `opsmith quantize` uses."""

import contextlib
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from opsmith import _bridge, architectures
from opsmith.inference import Engine, converting, families
from opsmith.llm.loading import type_name
from opsmith.llm.progress import Stages
from opsmith.llm.saving import WEIGHTS, new_checkpoint
from opsmith.quant.stored.decoded import DecodedWeight
from opsmith.quant.stored.weight import StoredWeight

_TYPES = {
    **{torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16", torch.bool: "BOOL"},
    **{torch.int64: "I64", torch.int32: "I32", torch.int16: "I16", torch.int8: "I8", torch.uint8: "U8"},
}
_GENERATION = "generation_config.json"


def _on_host(tensor: Tensor) -> Tensor:
    """A stored weight is decoded there, as the GPU may have no room."""
    if isinstance(tensor, StoredWeight) and tensor.store.format is not None and tensor.is_whole():
        return DecodedWeight.of(tensor.store, torch.device("cpu")).plain()
    return (tensor.decoded() if isinstance(tensor, StoredWeight) else tensor.detach()).cpu().contiguous()


def _plain_tensors(names: list[str], tensor: Tensor) -> Iterator[tuple[object, ...]]:
    if tensor.is_meta or tensor.dtype not in _TYPES:
        raise ValueError(f"{names[0]} cannot be saved: it is {tensor.dtype} on the device {tensor.device}")
    parts = [tensor] if len(names) == 1 else tensor.detach().flatten(0, 1).chunk(len(names))
    for name, part in zip(names, parts, strict=True):
        size = part.numel() * part.element_size()
        yield name, _TYPES[part.dtype], part.shape, size, functools.partial(_on_host, part)


def _is_linear(module: nn.Module) -> bool:
    """In the checkpoint. transformers 5 has classes of their own for routers."""
    return isinstance(module, nn.Linear) or type(module).__name__.endswith("TopKRouter")


def _coded_matrices(names: list[str], weight: StoredWeight) -> Iterator[tuple[object, ...]]:
    """Experts' matrices lie one after the other."""
    if weight.store.input_order is not None or weight.is_meta or not weight.is_whole():
        raise ValueError(f"{names[0]} cannot be saved as codes: it has desc_act's order, is a view, or has no memory")
    codes = weight.quantized
    pieces = (part.view(len(names), -1, part.shape[-1]) for part in (codes.codes, codes.scales))
    for name, *parts in zip(names, *pieces, strict=True):
        layout = (codes.format, len(parts[0]), codes.shape[-1], codes.group_size, weight.store.transposed)
        yield name.removesuffix(".weight"), *layout, *(functools.partial(_on_host, part) for part in parts)


def save_quantized(model: Any, folder: str | os.PathLike[str]) -> None:
    """Saves a model whose matrices are int4, int8 or fp8_e4m3, or its engine, as a compressed-tensors checkpoint.

    The folder need not exist, and must hold no model. A quantized head is saved with its decoded values.
    """
    model = model.module if isinstance(model, Engine) else model
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"save_quantized needs a transformers model, but got a {type(model).__name__}")
    stacks = architectures.stacks_in(model)
    held = (each for stack in stacks for each in converting.matrices(model, stack, "codes"))
    weights = {f"{path}.{name}": getattr(module, name) for path, module, name in held}
    coded = {path: each for path, each in weights.items() if isinstance(each, StoredWeight) and each.store.is_quantized}
    if not coded:
        raise ValueError('the model has no quantized matrices\n  fix: call init_inference(model, weights="int4") first')
    head, is_tied = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    is_tied = is_tied and isinstance(head, nn.Linear) and head.weight is model.get_input_embeddings().weight
    skipped = {*coded, *(f"{path}.weight" for path, module in model.named_modules() if is_tied and module is head)}
    names_of = functools.partial(architectures.checkpoint_names, families.family_of(stacks[0]).row)
    state = {path: each for path, each in model.state_dict(keep_vars=True).items() if path not in skipped}
    tensors = tuple(part for path, each in state.items() for part in _plain_tensors(names_of(path, each), each))
    matrices = tuple(part for path, each in coded.items() for part in _coded_matrices(names_of(path, each), each))
    # The head is listed even where the model has none, since a class with one may load the checkpoint.
    linears = (path for path, module in model.named_modules() if _is_linear(module) and f"{path}.weight" not in coded)
    plain = {"lm_head", *(names_of(f"{path}.weight", None)[0].removesuffix(".weight") for path in linears)}

    config, dtype = json.loads(model.config.to_json_string()), next(iter(coded.values())).dtype
    config |= {"architectures": [type(model).__name__], **dict.fromkeys(("dtype", "torch_dtype"), type_name(dtype))}
    generation = getattr(model, "generation_config", None)
    with (
        new_checkpoint(folder, config, [_GENERATION] * bool(generation)) as draft,
        contextlib.closing(Stages(True)) as stages,
    ):
        file = os.fsencode(draft.folder / WEIGHTS)
        draft.quantization_config = _bridge.write_quantized(dtype, tensors, matrices, sorted(plain), file, stages.show)
        if generation:
            generation.to_json_file(draft.folder / _GENERATION)
