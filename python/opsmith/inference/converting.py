"""Hands a model's matrices to opsmith, and gives them back."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from opsmith.architectures import heads_beside
from opsmith.inference import families, native
from opsmith.inference.calibration import Calibration
from opsmith.inference.patching.override import override_of
from opsmith.quant.formats import find_format, load_op
from opsmith.quant.stored import state_dicts
from opsmith.quant.stored.store import QUANTIZED, SIXTEEN_BITS, Store, is_finite
from opsmith.quant.stored.weight import StoredWeight

FORMATS = (*SIXTEEN_BITS, *QUANTIZED)
# The head is a large share of what a token reads, and its errors reach the logits undamped.
_QUANTIZED_HEAD = "int8"

# A matrix's path in the model, and the module and the name under which it is found.
Place = tuple[str, Any, str]


def check_format(format: object) -> None:
    if format is not None and not (isinstance(format, str) and format in FORMATS):
        raise ValueError(f"weights must be {', '.join(map(repr, FORMATS))} or None, but is {format!r}")


def store_weights(
    model: nn.Module, stacks: Sequence[nn.Module], format: str, dtype: torch.dtype | None, calibration: Calibration
) -> None:
    """The model is to be cast to `dtype`. Checks everything first, and frees each matrix once it is stored."""
    formats = _formats(model, stacks, format)
    for place, wanted in formats.items():
        _check(place, wanted, dtype)
    for device, wanted in {(_at(place).device, wanted) for place, wanted in formats.items() if wanted in QUANTIZED}:
        load_op(find_format(wanted, symmetric=True).op_name).prepare(str(device))

    replace = _replacer(model)

    def store(weight: Tensor, wanted: str, transposed: bool, hessian: object = None) -> None:
        is_read_in_place = not transposed and SIXTEEN_BITS.get(wanted) == (dtype or weight.dtype)
        if _format_of(weight) != wanted and not is_read_in_place:
            values = weight.decoded() if isinstance(weight, StoredWeight) else weight
            stored = StoredWeight.whole(Store.of(values, wanted, transposed=transposed, hessian=hessian))
            for holder in replace(weight, stored.as_parameter(trainable=weight.requires_grad)):
                state_dicts.start_decoding(holder)

    def is_stored(stack: nn.Module) -> bool:
        return all(_format_of(_at(place)) == format for place in matrices(model, stack, format))

    if format == "int4" and not calibration.is_off:
        for projection, hessian in calibration.hessians(model.eval(), [each for each in stacks if not is_stored(each)]):
            store(projection.weight, format, projection.transposed, hessian)
    for place, wanted in formats.items():
        store(_at(place), wanted, isinstance(place[1], Conv1D))


def restore_weights(model: nn.Module) -> None:
    """Makes each stored weight a plain parameter that holds its decoded values."""
    replace = _replacer(model)
    for module in model.modules():
        for name in module._parameters:
            if isinstance(weight := module._parameters[name], StoredWeight):
                trainable = weight.is_trainable()
                weight.store.widen()
                with torch.inference_mode(False):
                    replace(weight, nn.Parameter(weight.decoded().data, trainable))
    for module in model.modules():
        state_dicts.stop_decoding(module)


def _replacer(model: nn.Module) -> Callable[[Tensor, nn.Parameter], list[nn.Module]]:
    """A function that puts a new parameter in every place of an old one, and returns the modules that hold it."""
    places: dict[int, list[tuple[nn.Module, str]]] = {}
    for module in model.modules():
        if (override := override_of(module)) is not None:
            override.release()
        for name in module._parameters:
            places.setdefault(id(module._parameters[name]), []).append((module, name))

    def replace(old: Tensor, new: Any) -> list[nn.Module]:
        # The object itself is kept where torch allows, so that an optimizer or a tie from outside stays with it.
        with contextlib.suppress(AttributeError, RuntimeError):
            torch.utils.swap_tensors(old, new)
            new = old
        for module, name in places[id(old)]:
            module._parameters[name] = new
        return [module for module, _ in places[id(old)]]

    return replace


def decode_in_state_dicts(model: nn.Module, stacks: Sequence[nn.Module]) -> None:
    """Also for codes that a checkpoint brought."""
    holders = [each for each in model.modules() if StoredWeight in map(type, each._parameters.values())]
    # A resize makes a new head, and may tie it to the codes.
    owners = (owner for stack in stacks for owner in model.modules() if stack in owner.children())
    for module in (*holders, *owners) if holders else ():
        state_dicts.start_decoding(module)


def lossless_format(model: nn.Module, stacks: Sequence[nn.Module], dtype: torch.dtype) -> str | None:
    """A 16-bit format that holds every matrix exactly, once the model is cast to `dtype`."""
    if not all(families.family_of(stack).is_supported for stack in stacks):
        return None
    for format, narrow in SIXTEEN_BITS.items():
        with contextlib.suppress(ValueError):
            places = _formats(model, stacks, format)
            for place in places:
                _check(place, format, dtype)
            if narrow == dtype or all(_fits(_at(place).detach(), narrow) for place in places):
                return format
    return None


def _fits(weight: Tensor, narrow: torch.dtype) -> bool:
    return weight.dtype == narrow or torch.equal(weight.to(narrow).to(weight.dtype), weight)


def _format_of(weight: object) -> str | None:
    return weight.store.format if isinstance(weight, StoredWeight) else None


def _at(place: Place) -> Any:
    return place[1]._parameters.get(place[2])


def _formats(model: nn.Module, stacks: Sequence[nn.Module], format: str) -> dict[Place, str]:
    """The head is the largest and comes last, when there is the most room."""
    heads = {part for stack in stacks for _, head in heads_beside(model, stack) for part in head.modules()}
    heads = {part for part in heads if type(part) is nn.Linear}
    linears = [(path, part, "weight") for path, part in model.named_modules() if part in heads]
    formats = {place: format for stack in stacks for place in matrices(model, stack, format)}
    return formats | dict.fromkeys(linears, _QUANTIZED_HEAD if format in QUANTIZED else format)


def _not_plain(name: str, format: str) -> ValueError:
    return ValueError(
        f"{name} cannot be stored as {format}: it is not a plain Linear or Conv1D with a floating-point weight\n"
        "  fix: load the model unquantized, and merge adapters, pruning and parametrizations into its weights"
    )


def matrices(model: nn.Module, stack: nn.Module, format: str) -> list[Place]:
    """Refuses a stack where they are not the stock ones: an adapter's own matrices are Linear too."""
    family, found = families.family_of(stack), []
    paths = {module: name for name, module in model.named_modules()}
    in_blocks = set(getattr(stack, family.row.blocks).modules())
    for parent in stack.modules():
        for name, child in parent.named_children():
            held = family.matrices_in(child, name) if child in in_blocks else None
            if held is not None and not family.is_own(parent):
                raise _not_plain(paths[parent], format)
            if held is None and (isinstance(child, nn.Linear | Conv1D) or hasattr(child, "_apply_gate")):
                raise _not_plain(paths[child], format)
            found += [(paths[child], child, each) for each in held or ()]
    if not found:
        raise _not_plain(f"each matrix of the {type(stack).__name__}", format)
    return found


def _check(place: Place, format: str, dtype: torch.dtype | None) -> None:
    name, weight = place[0], _at(place)
    if isinstance(weight, StoredWeight) and weight.store.is_quantized and weight.store.format != format:
        raise ValueError(
            f"{name} is already stored as {weight.store.format}, and cannot also be stored as {format}\n"
            "  fix: load the original model again"
        )
    is_plain = type(weight) in (nn.Parameter, StoredWeight)
    if weight is None or not (is_plain and weight.is_floating_point() and weight.layout == torch.strided):
        raise _not_plain(name, format)
    narrow, final = SIXTEEN_BITS.get(format), dtype or weight.dtype
    if narrow is not None and final.itemsize == 2 and final != narrow:
        raise ValueError(
            f"weights={format!r} does not suit a model in {final}\n  fix: pass dtype=torch.float32 or dtype={narrow}"
        )
    if _format_of(weight) == format:
        return
    if weight.device.type not in native.DEVICES:
        raise ValueError(
            f"{name} cannot be stored as {format} on the device {weight.device}\n"
            "  fix: load the whole model on the CPU or a GPU"
        )
    if not is_finite(weight.detach(), narrow or torch.float32):
        raise ValueError(f"{name}.{place[2]} holds NaN, infinity or a value that is too large for {format} weights")
