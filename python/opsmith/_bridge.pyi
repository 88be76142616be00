from collections.abc import Callable
from typing import Any, NewType, final

OpCapsule = NewType("OpCapsule", object)

VERSION: str

@final
class Handle:
    """What an op keeps between calls. It keeps the arguments of the call that made it alive."""

def open_op(name_or_folder: bytes, progress: Callable[[str], object], /) -> OpCapsule:
    """Reads the op's manifest. `progress` is called with each line about a later build."""

def folder(op: OpCapsule, /) -> str:
    """The absolute path of the folder with the op's manifest."""

def prepare(op: OpCapsule, device: str, /) -> None:
    """Loads the back end for a device, building it if need be."""

def function(op: OpCapsule, name: str, /) -> Callable[..., Any]:
    """A callable that picks its back end from the device of its arguments."""

def signature(
    op: OpCapsule, name: str, device: str, /
) -> tuple[tuple[tuple[str, str, bool, bool, bool], ...], str | None]:
    """For each parameter its name, its type and whether it is written, optional and a list; then the result's type.

    Loads the back end for the device, building it if need be.
    """

def fingerprint(objects: tuple[object, ...], /) -> int:
    """A hash of each object's type and, by identity, of a dict's or list's contents or another object's `__dict__`.

    For a plain tensor it covers the address, type, device, shape and strides.
    """

def families() -> str:
    """A JSON list with an object for each model family: the names and kinds of its parts."""
