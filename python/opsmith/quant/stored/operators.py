"""What a torch operator does to its arguments, for the tensor classes that stand for a stored weight."""

from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_flatten

_Kind = TypeVar("_Kind")


def written(kind: type[_Kind], operator: Any, args: Any, kwargs: Any) -> list[_Kind]:
    """The arguments of this class whose values the operator changes. Raises for a change that cannot be followed."""
    name = operator.overloadpacket.__name__
    # A collective's schema marks no write, and it may write after it has returned.
    if "c10d" in operator.namespace:
        raise RuntimeError(
            f"{name} cannot take a weight that opsmith stores\n"
            "  fix: pass weight.clone(), and assign the result with weight.copy_()"
        )
    found = []
    for index, argument in enumerate(operator._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            values, _ = tree_flatten(args[index] if index < len(args) else kwargs.get(argument.name))
            found += [value for value in values if isinstance(value, kind)]
    if found and torch.Tag.inplace_view in operator.tags:
        raise RuntimeError(
            f"{name} cannot change the shape or the memory of a weight that opsmith stores\n"
            "  fix: assign weight.data, or call opsmith.restore(model) first"
        )
    return found
