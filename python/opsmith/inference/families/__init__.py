"""Which family a model belongs to."""

import functools

from torch import nn

from opsmith.architectures import row_of, stack_class_of
from opsmith.inference.families.declared import Declared
from opsmith.inference.families.family import Family


@functools.cache
def _family(stack_class: type, _declaration: str) -> Family:
    """A class may be declared anew, so its row is part of the key."""
    return (Declared if row_of(stack_class).like else Family)(stack_class)


def family_of(model: nn.Module) -> Family:
    stack_class = stack_class_of(model)
    if stack_class is None:
        raise TypeError(
            f"{type(model).__name__} is no stack of blocks that opsmith can run\n"
            "  fix: call opsmith.declare_stack for its class first"
        )
    return _family(stack_class, repr(row_of(stack_class)))
