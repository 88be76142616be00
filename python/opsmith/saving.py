"""`save_quantized`: hands a transformers model's tensors to the writer that `opsmith quantize` uses."""

import contextlib
import functools
import json
import os
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from opsmith import _bridge, architectures
from opsmith.inference import Engine, converting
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


def _plain_tensor(name: str, tensor: Tensor) -> tuple[object, ...]:
    if tensor.is_meta or tensor.dtype not in _TYPES:
        raise ValueError(f"{name} cannot be saved: it is {tensor.dtype} on the device {tensor.device}")
    size = tensor.numel() * tensor.element_size()
    return name, _TYPES[tensor.dtype], tensor.shape, size, functools.partial(_on_host, tensor)


def _coded_matrix(name: str, weight: StoredWeight) -> tuple[object, ...]:
    if weight.store.input_order is not None or weight.is_meta or not weight.is_whole():
        raise ValueError(f"{name} cannot be saved as codes: it has desc_act's order, is a view, or has no memory")
    codes = weight.quantized
    readers = (functools.partial(_on_host, part) for part in (codes.codes, codes.scales))
    return name, codes.format, *codes.shape, codes.group_size, weight.store.transposed, *readers


def save_quantized(model: Any, folder: str | os.PathLike[str]) -> None:
    """Saves a model whose matrices are int4, int8 or fp8_e4m3, or its engine, as a compressed-tensors checkpoint.

    The folder need not exist, and must hold no model. A quantized head is saved with its decoded values.
    """
    model = model.module if isinstance(model, Engine) else model
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"save_quantized needs a transformers model, but got a {type(model).__name__}")
    names = {module: name for name, module in model.named_modules()}
    coded = {
        names[module]: module.weight
        for stack in architectures.stacks_in(model)
        for module in converting.projections(stack, names, "codes")
        if isinstance(module.weight, StoredWeight) and module.weight.store.is_quantized
    }
    if not coded:
        raise ValueError('the model has no quantized matrices\n  fix: call init_inference(model, weights="int4") first')
    skipped = {f"{name}.weight" for name in coded}
    head, is_tied = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    if is_tied and isinstance(head, nn.Linear) and head.weight is model.get_input_embeddings().weight:
        skipped.add(f"{names[head]}.weight")
    state = {name: each for name, each in model.state_dict(keep_vars=True).items() if name not in skipped}
    tensors, matrices = (
        tuple(map(_plain_tensor, state, state.values())),
        tuple(map(_coded_matrix, coded, coded.values())),
    )
    # The head is listed even where the model has none, since a class with one may load the checkpoint.
    plain = {"lm_head", *(name for module, name in names.items() if isinstance(module, nn.Linear))} - coded.keys()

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
