"""Which family a model belongs to."""

import functools

from torch import nn

from opsmith.architectures import row_of, stack_class_of
from opsmith.inference.families.family import Family
from opsmith.inference.families.gpt2 import Gpt2
from opsmith.inference.families.llama import LlamaShaped


@functools.cache
def _family(stack_class: type) -> Family:
    return Gpt2(stack_class) if row_of(stack_class).position_table else LlamaShaped(stack_class)


def family_of(model: nn.Module) -> Family:
    stack_class = stack_class_of(model)
    if stack_class is None:
        raise TypeError(f"{type(model).__name__} is no stack of blocks that opsmith can run")
    return _family(stack_class)
