"""Changes FastGen's Python in memory, wherever in its package a version keeps a name."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


class Package:
    def __init__(self, root: ModuleType) -> None:
        prefix = f"{root.__name__}."
        self._modules = [root, *(module for name, module in list(sys.modules.items()) if name.startswith(prefix))]

    def __getitem__(self, name: str) -> Any:
        for module in self._modules:
            if name in vars(module):
                return vars(module)[name]
        raise AttributeError(f"FastGen has no {name}")

    def replace(self, name: str, value: object) -> None:
        """In every module that has imported it, too."""
        for module in self._modules:
            if name in vars(module):
                setattr(module, name, value)


def wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`wrapper` gets the original, and then the call's arguments."""

    @functools.wraps(original)
    def call(*arguments: Any, **options: Any) -> Any:
        return wrapper(original, *arguments, **options)

    return call


def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    setattr(owner, name, wrapped(getattr(owner, name), wrapper))


class Except:
    """Reads as `target` does, but for the given attributes."""

    def __init__(self, target: object, **attributes: object) -> None:
        vars(self).update(attributes, _target=target)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._target, name)
