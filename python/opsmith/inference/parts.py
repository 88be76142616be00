"""Reads the parts of a block. Each function raises UnsupportedError unless its part computes what a stock one does."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from opsmith.inference import native
from opsmith.inference.family import BlockDescription, Projection, UnsupportedError
from opsmith.inference.override import has_own_forward, is_hooked

# By class name, as the classes come and go between versions.
_ACTIVATIONS = {
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "GELUActivation": "gelu",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "LinearActivation": "identity",
}
_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention", "flex_attention")

ATTENTION_CLASSES = ("Attention", "SdpaAttention", "FlashAttention2")


class StockClasses:
    """The classes that transformers defines beside a stack's, by what follows the prefix that their names share."""

    def __init__(self, stack_class: type) -> None:
        self._module = stack_class.__module__
        self.prefix = stack_class.__name__.removesuffix("Model")

    def named(self, name: str) -> Any:
        return getattr(sys.modules[self._module], self.prefix + name)

    def require(self, part: Any, *names: str) -> Any:
        """It goes by the class's own name, since some libraries bind transformers' names to their classes."""
        kind = type(part)
        if kind.__module__ != self._module or kind.__name__.removeprefix(self.prefix) not in names:
            raise UnsupportedError(f"a {self.prefix}{names[0]} was replaced by a {kind.__name__}")
        return part


def require_class(part: Any, expected: type) -> Any:
    if type(part) is not expected:
        raise UnsupportedError(f"a {expected.__name__} was replaced by a {type(part).__name__}")
    return part


def parameter(part: nn.Module, name: str) -> nn.Parameter:
    found = part._parameters.get(name)
    if found is None or not native.can_read(found):
        raise UnsupportedError("its weights are not all plain float32, float16 or bfloat16 parameters on a CPU or GPU")
    return found


def projection(part: Any, expected: type, *, transposed: bool) -> Projection:
    bias = None if require_class(part, expected).bias is None else parameter(part, "bias")
    return Projection(parameter(part, "weight"), bias, transposed)


def activation(part: Any) -> str:
    kind = type(part)
    if kind is nn.GELU:
        return "gelu_tanh" if part.approximate == "tanh" else "gelu"
    if kind.__module__ not in ("transformers.activations", nn.ReLU.__module__) or kind.__name__ not in _ACTIVATIONS:
        raise UnsupportedError(f"there is no kernel for the activation {kind.__name__}")
    return _ACTIVATIONS[kind.__name__]


def implementation_of(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def require_stock_attention(attention: Any, config: Any) -> None:
    if not implementation_of(config).startswith(_IMPLEMENTATIONS) or not getattr(attention, "is_causal", True):
        raise UnsupportedError("its attention function was replaced")


def require_untouched(parts: Sequence[nn.Module]) -> None:
    hooked_everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    if hooked_everywhere or any(map(is_hooked, parts)):
        raise UnsupportedError("a part of a block is hooked")
    if any(map(has_own_forward, parts)):
        raise UnsupportedError("the forward method of a part of a block was replaced")


def require_one_stack(blocks: Sequence[BlockDescription], parts: Iterable[nn.Module]) -> None:
    if len({block.heads for block in blocks}) != 1:
        raise UnsupportedError("its blocks do not all have the same heads")
    if len({each.device for part in parts for each in part.parameters(recurse=False)}) != 1:
        raise UnsupportedError("its blocks are spread over several devices")


def look_up(table: Any, ids: Tensor) -> Tensor:
    """For ids that are known to be in range. On a GPU, `embedding` copies up to 16 rows one after another."""
    is_plain = type(table) is nn.Embedding and type(table.weight) is nn.Parameter and table.max_norm is None
    quick = ids.is_cuda and ids.numel() > 4 and is_plain and not is_hooked(table) and not has_own_forward(table)
    rows: Tensor = table.weight[ids] if quick else table(ids)
    return rows
