from collections.abc import Callable
from typing import Any, NewType, final

OpCapsule = NewType("OpCapsule", object)

VERSION: str

@final
class Handle:
    """What an op keeps between calls. It keeps the arguments of the call that made it alive."""

def open_op(name_or_folder: bytes, progress: Callable[[str], object], /) -> OpCapsule:
    """Reads the op's manifest. `progress` is called with each line about a later build."""

def prepare(op: OpCapsule, device: str, /) -> None:
    """Loads the back end for a device, building it if need be."""

def function(op: OpCapsule, name: str, /) -> Callable[..., Any]:
    """A callable that picks its back end from the device of its arguments."""
