"""Replaces one method of one module, leaving its class, parameters and state_dict as they are."""

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable
from itertools import islice
from typing import Any, ClassVar, TypeVar

from torch import nn

from opsmith.errors import FallbackWarning
from opsmith.inference import native
from opsmith.inference.description import UnsupportedError
from opsmith.inference.patching.provenance import Provenance
from opsmith.inference.patching.watch import Watch
from opsmith.inference.stats import Stats

_PICKLE_VERSION = 2
_ATTRIBUTE = "_opsmith"

_Kind = TypeVar("_Kind", bound="Override")
_Bound = TypeVar("_Bound")


class Override:
    """It refers to its module weakly, so that `del model` frees memory at once.

    A copy or a pickle of the module gets an override of its own, which derives everything afresh.
    """

    method: ClassVar[str] = "forward"
    # Pickles hold this in the place of the class's name.
    label: ClassVar[str]

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        self.stats = Stats()
        # False after `uninstall`, since whoever has wrapped the method still calls it.
        self.active = True
        # With what was derived from the module, or the reason why it needs the stock code.
        self._binding: tuple[Watch, Any] | None = None
        self._lock = threading.Lock()

    @classmethod
    def on(cls: type[_Kind], module: nn.Module) -> _Kind:
        """Installs one, unless the module has one. Its other attributes need not exist yet."""
        override = override_of(module)
        if not isinstance(override, cls):
            override = cls(module)
            vars(module).update(override._attributes())
        return override

    def _attributes(self) -> dict[str, object]:
        return {
            _ATTRIBUTE: self,
            self.method: self,
            "_apply": self._apply,
            "_replicate_for_data_parallel": self._replicate_for_data_parallel,
            "__reduce_ex__": self._reduce_module,
        }

    def _remove_from(self, table: dict[str, Any]) -> dict[str, Any]:
        for name, value in self._attributes().items():
            if table.get(name) == value:
                del table[name]
        return table

    def uninstall(self) -> None:
        self._remove_from(vars(self.__self__))
        self.active = False
        self.release()

    def release(self) -> None:
        """Drops whatever was derived from the weights."""
        self._binding = None

    def _bound(
        self, code_of: Callable[[Any], Provenance], bind: Callable[[Any, Provenance], _Bound]
    ) -> tuple[Watch, _Bound]:
        """What `bind` returns or its UnsupportedError, which are kept until the module or its code changes."""
        module = self.__self__
        with self._lock:
            binding = self._binding
            if binding is None or not binding[0].unchanged(module):
                binding = self._binding = None
                # Not kept, since this cause goes away without the watch seeing it.
                if not all(map(native.may_synchronize, islice(module.parameters(), 1))):
                    raise UnsupportedError("its first call came while a CUDA graph was being captured")
                code = code_of(module)
                try:
                    bound: Any = bind(module, code)
                except UnsupportedError as reason:
                    bound = str(reason)
                binding = self._binding = Watch(module, code), bound
        if isinstance(binding[1], str):
            raise UnsupportedError(binding[1])
        return binding

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        return getattr(type(module), self.method)(module, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("the accelerated module that this method belongs to has been deleted")
        return module

    @property
    def __name__(self) -> str:
        return self.method

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self.__self__), self.method).__get__(self.__self__))

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return getattr(type(self.__self__), self.method).__code__

    def __reduce__(self) -> tuple[Any, ...]:
        return unpickle_override, (_PICKLE_VERSION, self.label, self.__self__)

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        """Leaves this override out of the module's state, or `copy.copy` would give a module that runs the original."""
        module = self.__self__
        kind: Any = type(module)
        rebuild, arguments, *rest = kind.__reduce_ex__(module, protocol)
        if rest and isinstance(rest[0], dict):
            rest[0] = self._remove_from(dict(rest[0]))
        return unpickle_module, (_PICKLE_VERSION, self.label, rebuild, arguments), *rest

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`.to()`, `.half()` and the like come through here. The old weights must not outlive them."""
        self.release()
        module = self.__self__
        return type(module)._apply(module, *args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        """A replica lasts for one call and has other weights, so it is a stock module."""
        module = self.__self__
        replica = type(module)._replicate_for_data_parallel(module)
        self._remove_from(vars(replica))
        return replica


def warn_of_fallback(kind: type, slower: str, reason: str) -> None:
    message = f"opsmith leaves this {kind.__name__} {slower}, which is slower, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=4)


def override_of(module: object) -> Override | None:
    found: Override | None = getattr(module, "__dict__", {}).get(_ATTRIBUTE)
    return found


def has_own_method(module: nn.Module, name: str) -> bool:
    """Whether this one object's method is something other than its class's."""
    if name not in vars(module):
        return False
    method = vars(module)[name]
    is_bound_to_it = getattr(method, "__self__", None) is module
    return not (is_bound_to_it and getattr(method, "__func__", None) is getattr(type(module), name))


def unpickle_override(version: int, label: str, module: nn.Module) -> Override:
    if version != _PICKLE_VERSION:
        raise ValueError(
            f"the file's accelerated model has format version {version}, and this opsmith reads up to {_PICKLE_VERSION}"
            "\n  fix: upgrade opsmith"
        )
    return next(kind for kind in Override.__subclasses__() if kind.label == label).on(module)


def unpickle_module(version: int, label: str, rebuild: Callable[..., nn.Module], arguments: Any) -> nn.Module:
    module = rebuild(*arguments)
    unpickle_override(version, label, module)
    return module
