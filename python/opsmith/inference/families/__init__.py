"""What the engine asks of a model family, and which family a model belongs to."""

import functools
from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from opsmith.architectures import stack_class_of
from opsmith.inference.description import StackDescription
from opsmith.inference.families.call import Call, Dialect
from opsmith.inference.families.gpt2 import Gpt2
from opsmith.inference.families.llama import LlamaShaped


class Family(Protocol):
    """`model` is always the stack of blocks, such as a `LlamaModel`."""

    stack_class: Any
    generator_class: Any  # the stack with a language model's head
    since: tuple[int, int]  # the oldest transformers whose code the kernels stand in for

    @property
    def dialect(self) -> Dialect:
        """Ask only while the class's `forward` is the shipped one."""

    def is_supported(self) -> bool: ...

    def describe(self, model: Any) -> StackDescription:
        """Raises UnsupportedError unless the blocks compute what stock ones do."""

    def projections(self, model: Any) -> list[nn.Module]:
        """The stock Linear or Conv1D modules of the blocks."""

    def call(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Call: ...

    def tables(self, model: Any) -> tuple[Any, ...]:
        """The embedding of tokens, and that of positions if there is one."""

    def embed(self, model: Any, ids: Tensor, positions: Tensor) -> Tensor:
        """The first block's input."""


@functools.cache
def _family(stack_class: type) -> Family:
    return Gpt2(stack_class) if stack_class.__name__ == "GPT2Model" else LlamaShaped(stack_class)


def family_of(model: nn.Module) -> Family:
    stack_class = stack_class_of(model)
    if stack_class is None:
        raise TypeError(f"{type(model).__name__} is no stack of blocks that opsmith can run")
    return _family(stack_class)
