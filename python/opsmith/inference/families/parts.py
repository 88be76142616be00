"""Reads the parts of a block. Each function raises UnsupportedError unless its part computes what a stock one does."""

import functools
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from opsmith.inference import native
from opsmith.inference.description import BlockDescription, Norm, Projection, UnsupportedError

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
# What each should compute, to tell whether a module still does.
_MEANINGS: dict[str, Any] = {
    "identity": torch.clone,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "silu": functional.silu,
}
_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")

ATTENTION_CLASSES = ("Attention", "SdpaAttention", "FlashAttention2")
SCALARS = (bool, int, float, str)


class StockClasses:
    """The classes that transformers defines beside a stack's, by what follows the prefix that their names share."""

    package: str | None = None  # whose code counts as shipped too

    def __init__(self, stack_class: type) -> None:
        self._module = stack_class.__module__
        self.prefix = stack_class.__name__.removesuffix("Model")

    def is_own(self, part: Any) -> bool:
        """Whether it is no adapter or wrapper that another library put there."""
        return type(part).__module__.startswith("transformers.")

    def named(self, name: str) -> Any:
        return getattr(sys.modules[self._module], self.prefix + name)

    def require(self, part: Any, *names: str) -> Any:
        """It goes by the class's own name, since some libraries bind transformers' names to their classes."""
        kind = type(part)
        if kind.__module__ != self._module or kind.__name__.removeprefix(self.prefix) not in names:
            raise UnsupportedError(f"a {self.prefix}{names[0]} was replaced by a {kind.__name__}")
        return part


class DeclaredClasses(StockClasses):
    """A declared stack's parts may have any class of its package or of transformers. The trial judges them."""

    def __init__(self, stack_class: type) -> None:
        super().__init__(stack_class)
        self.package = self._module.partition(".")[0]

    def is_own(self, part: Any) -> bool:
        return type(part).__module__.partition(".")[0] in (self.package, "transformers")

    def named(self, name: str) -> Any:
        """No model has this class: what a package puts around its stack is unknown."""
        return type(f"transformers {name}", (), {})

    def require(self, part: Any, *names: str) -> Any:
        if not self.is_own(part) and type(part) is not getattr(nn, names[0], None):
            raise UnsupportedError(f"its {names[0]} is a {type(part).__name__} from another package")
        return part


def require_class(part: Any, expected: type) -> Any:
    if type(part) is not expected:
        raise UnsupportedError(f"a {expected.__name__} was replaced by a {type(part).__name__}")
    return part


def parameter(part: nn.Module, name: str) -> nn.Parameter:
    found = part._parameters.get(name)
    if found is None or name in vars(part) or not native.can_read(found):
        raise UnsupportedError("its weights are not all plain float32, float16 or bfloat16 parameters on a CPU or GPU")
    return found


def projection(part: Any, expected: type, *, transposed: bool) -> Projection:
    bias = None if require_class(part, expected).bias is None else parameter(part, "bias")
    return Projection(parameter(part, "weight"), bias, transposed)


def layer_norm(part: Any) -> Norm:
    return Norm(parameter(require_class(part, nn.LayerNorm), "weight"), parameter(part, "bias"), part.eps)


def table(part: Any) -> Projection:
    if require_class(part, nn.Embedding).max_norm is not None:
        raise UnsupportedError("an embedding has a max_norm")
    return Projection(parameter(part, "weight"), None, transposed=False)


def activation(part: Any) -> str:
    kind = type(part)
    name = _ACTIVATIONS.get(kind.__name__)
    if kind is nn.GELU:
        name = "gelu_tanh" if part.approximate == "tanh" else "gelu"
    if name is None or kind.__module__ not in ("transformers.activations", nn.ReLU.__module__):
        raise UnsupportedError(f"there is no kernel for the activation {kind.__name__}")
    # Some keep their function or a constant in an attribute, where it can be replaced.
    probe = torch.linspace(-6, 6, 25, dtype=torch.float32, device="cpu")
    if not torch.allclose(part(probe.clone()), _MEANINGS[name](probe), rtol=1e-5, atol=1e-5):
        raise UnsupportedError(f"its {kind.__name__} was changed into another activation")
    return name


def implementation_of(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def require_stock_attention(attention: Any, layer: int, config: Any) -> None:
    if implementation_of(config) not in _IMPLEMENTATIONS or not getattr(attention, "is_causal", True):
        raise UnsupportedError("its attention function was replaced")
    if vars(getattr(attention, "config", config)) != vars(config):
        raise UnsupportedError("a block has a config of its own")
    # It names the block's layer of the cache.
    if attention.layer_idx != layer:
        raise UnsupportedError(f"block {layer} has the layer_idx {attention.layer_idx}")


def require_one_stack(blocks: Sequence[BlockDescription], parts: Iterable[nn.Module]) -> None:
    if len({block.heads for block in blocks}) != 1:
        raise UnsupportedError("its blocks do not all have the same heads")
    if len({each.device for part in parts for each in part.parameters(recurse=False)}) != 1:
        raise UnsupportedError("its blocks are spread over several devices")
