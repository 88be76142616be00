"""Replaces a model's matrices by quantized ones."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers.pytorch_utils import Conv1D

from opsmith.inference import families, native
from opsmith.inference.override import ForwardOverride
from opsmith.inference.quantized_weight import QuantizedWeight, is_finite, quantized_parameter
from opsmith.quant.formats import find_format, load_op

FORMATS = ("fp8_e4m3", "fp6_e3m2", "int8", "int4")
# The head is a large share of what a token reads, and its errors reach the logits undamped.
_HEAD_FORMAT = "int8"


def check_format(format: object) -> None:
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(f"weights must be {', '.join(map(repr, FORMATS))} or None, but is {format!r}")


def quantize_model(model: nn.Module, stacks: Sequence[nn.Module], format: str) -> None:
    """Checks everything first. Then each matrix is freed as soon as its codes exist."""
    names = {module: name for name, module in model.named_modules()}
    owners = _owners(model, stacks)
    heads = [owner.lm_head for owner in owners if isinstance(getattr(owner, "lm_head", None), nn.Module)]
    formats: dict[Any, str] = {part: format for stack in stacks for part in _projections(stack, names)}
    # The head is the largest and comes last, when there is the most room.
    formats |= {part: _HEAD_FORMAT for head in heads for part in head.modules() if type(part) is nn.Linear}
    for module, wanted in formats.items():
        _check(module, names[module], wanted)
    for device, wanted in {(module.weight.device, wanted) for module, wanted in formats.items()}:
        load_op(find_format(wanted, symmetric=True).op_name).prepare(str(device))

    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in names:
        if isinstance(module.forward, ForwardOverride):
            module.forward.release()
        for name in module._parameters:
            places.setdefault(id(module._parameters[name]), []).append((module, name))

    for module, wanted in formats.items():
        if not isinstance(module.weight, QuantizedWeight):
            sharers = places[id(module.weight)]
            weight = quantized_parameter(module.weight, wanted, transposed=isinstance(module, Conv1D))
            for sharer, name in sharers:
                sharer._parameters[name] = weight
                _decode_in_state_dict(sharer)


def decode_in_state_dicts(model: nn.Module, stacks: Sequence[nn.Module]) -> None:
    """Also for codes that a checkpoint brought."""
    holders = [each for each in model.modules() if QuantizedWeight in map(type, each._parameters.values())]
    # A resize makes a new head, and may tie it to the codes.
    for module in (*holders, *_owners(model, stacks)) if holders else ():
        _decode_in_state_dict(module)


def _owners(model: nn.Module, stacks: Sequence[nn.Module]) -> list[Any]:
    return [module for module in model.modules() if any(child in stacks for child in module.children())]


def _not_plain(name: str) -> ValueError:
    return ValueError(
        f"{name} cannot be quantized: it is not a plain Linear or Conv1D with a floating-point weight\n"
        "  fix: load the model unquantized, and merge adapters, pruning and parametrizations into its weights"
    )


def _projections(stack: nn.Module, names: dict[nn.Module, str]) -> list[nn.Module]:
    """Refuses a stack where they are not the stock ones: an adapter's own matrices are Linear too."""
    found = families.projections(stack)
    for parent in stack.modules():
        for child in parent.children():
            if child in found and not type(parent).__module__.startswith("transformers."):
                raise _not_plain(names[parent])
            if child not in found and isinstance(child, nn.Linear | Conv1D):
                raise _not_plain(names[child])
    if not found:
        raise _not_plain(f"each matrix of the {type(stack).__name__}")
    return found


def _check(module: nn.Module, name: str, format: str) -> None:
    weight = module._parameters.get("weight")
    if isinstance(weight, QuantizedWeight):
        if weight.quantized.format != format:
            raise ValueError(
                f"{name} is already stored as {weight.quantized.format}, and {format} would add its error to that\n"
                "  fix: load the original model again"
            )
        return
    is_plain = type(weight) is nn.Parameter and weight.is_floating_point() and weight.layout == torch.strided
    if weight is None or not is_plain:
        raise _not_plain(name)
    if weight.device.type not in native.MOST_TOKENS:
        raise ValueError(
            f"{name} cannot be quantized on the device {weight.device}\n  fix: load the whole model on the CPU or a GPU"
        )
    if not is_finite(weight.detach()):
        raise ValueError(f"{name}.weight holds NaN or infinity, which {format} weights cannot store")


def _decode_in_state_dict(module: nn.Module) -> None:
    if decode_state not in module._state_dict_hooks.values():
        module._register_state_dict_hook(decode_state)


def decode_state(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    """Savers need plain tensors. They are on the CPU, as the GPU may be too small. Saved models name this function."""
    for name, weight in module.named_parameters(remove_duplicate=False):
        entry = state.get(prefix + name)
        # With keep_vars the entry is the parameter itself.
        if isinstance(entry, QuantizedWeight) and id(entry) != id(weight) and not entry.is_meta:
            state[prefix + name] = _decoded_once(vars(weight), entry, state)


def _decoded_once(notes: dict[str, Any], weight: QuantizedWeight, state: dict[str, Any]) -> Tensor:
    """Savers know tied weights by their shared memory."""
    earlier: Tensor | None = notes["last_decoded"]() if "last_decoded" in notes else None
    if earlier is not None and any(entry is earlier for entry in state.values()):
        return earlier
    decoded = weight.cpu().clone(memory_format=torch.contiguous_format)
    notes["last_decoded"] = weakref.ref(decoded)
    return decoded


def _warn_of_frozen_weights(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if any(type(each) is QuantizedWeight for group in optimizer.param_groups for each in group["params"]):
        warnings.warn(
            "this optimizer holds quantized weights, which it cannot change: only the other parameters are trained",
            stacklevel=3,
        )


register_optimizer_step_pre_hook(_warn_of_frozen_weights)
