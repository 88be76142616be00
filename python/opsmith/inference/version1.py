"""Opens the pickled models, weights and caches of format version 1, which name modules that no longer exist."""

import functools
import sys
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.head import HeadForward
from opsmith.inference.patching.override import Override
from opsmith.inference.speech.xtts import XttsGenerate
from opsmith.quant.stored.state_dicts import decode_state
from opsmith.quant.stored.store import Store
from opsmith.quant.stored.weight import StoredWeight, unpickle_weight


class _Unused:
    """Takes the state of an object that nothing reads any more."""


def _override(kind: type[Override], module: nn.Module, *_: object) -> Override:
    """It is called while the module's state is being read. That state also asks the override for a `train` method."""
    override = kind.on(module)
    if kind is StackForward:
        vars(override)["train"] = None
        vars(module)["__setstate__"] = functools.partial(_set_state, module, override)
    return override


def _set_state(module: nn.Module, override: Override, state: dict[str, Any]) -> None:
    del vars(module)["__setstate__"], vars(override)["train"]
    module.__setstate__({name: value for name, value in state.items() if name != "train"})


def make_contiguous(model: nn.Module, *_: object) -> None:
    """A `state_dict` hook. GPT-2's weights were pickled transposed, which the kernels can read but savers cannot."""
    for parameter in model.parameters():
        if vars(parameter).pop("_opsmith_transposed", False):
            parameter.data = parameter.data.contiguous()


def unpickle(version: int, quantized: Any, transposed: bool, dtype: torch.dtype, is_parameter: bool) -> Tensor:
    weight = StoredWeight.whole(Store(quantized, quantized.format, transposed, dtype))
    return weight.as_parameter(trainable=True) if is_parameter else weight


def register() -> None:
    modules: dict[str, dict[str, object]] = {
        "forward": {"StackForward": functools.partial(_override, StackForward), "_before_state_dict": make_contiguous},
        "head": {"HeadForward": functools.partial(_override, HeadForward)},
        "key_values": {"KeyValues": _Unused, "CacheShape": _Unused},
        "quantized_weight": {"unpickle": unpickle},
        "quantizing": {"decode_state": decode_state},
        "weights": {"SequenceCount": _Unused},
        "xtts": {"_Generate": functools.partial(_override, XttsGenerate)},
    }
    for name, contents in modules.items():
        module = ModuleType(f"opsmith.inference.{name}")
        vars(module).update(contents)
        sys.modules[module.__name__] = module
    unpickle.__module__ = "opsmith.inference.quantized_weight"
    # Their arguments are plain values and tensors, so torch.load may call them without trusting the file.
    if hasattr(torch.serialization, "add_safe_globals"):
        torch.serialization.add_safe_globals([unpickle, unpickle_weight])
