"""The transformers models that `init_inference` runs. They are told by name, so nothing has to be imported."""

import json
from types import SimpleNamespace
from typing import Any

from opsmith import _bridge

# The families of src/model, by the module and the name of each one's stack of blocks.
_ROWS = {
    (f"transformers.models.{row.model_type}.modeling_{row.model_type}", f"{row.class_prefix}Model"): row
    for row in json.loads(_bridge.families(), object_hook=lambda fields: SimpleNamespace(**fields))
}
NAMES = " or ".join(", ".join(name for _, name in _ROWS).rsplit(", ", 1))


def stack_class_of(module: object) -> type | None:
    """The class, such as `LlamaModel`, that makes `module` a stack of blocks that we know."""
    return next((kind for kind in type(module).__mro__ if (kind.__module__, kind.__name__) in _ROWS), None)


def row_of(stack_class: type) -> Any:
    """The names and kinds of the family's parts."""
    return _ROWS[stack_class.__module__, stack_class.__name__]


def stacks_in(model: Any) -> list[Any]:
    return list(filter(stack_class_of, model.modules()))
