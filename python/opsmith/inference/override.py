"""Replaces the `forward` of one module, leaving its class, parameters and state_dict as they are."""

import inspect
import weakref
from typing import Any

from torch import nn

from opsmith.inference.weights import SequenceCount


class _BoundWeakly:
    """An attribute of a module that refers back to it. The reference is weak, so that `del model` frees memory."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)

    @property
    def __self__(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("the accelerated module that this method belongs to has been deleted")
        return module


class ForwardOverride(_BoundWeakly):
    """A copy or a pickle of the module gets an override of its own, which derives everything afresh."""

    def __init__(self, module: nn.Module, sequences: SequenceCount) -> None:
        super().__init__(module)
        self.sequences = sequences

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__, self.sequences)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.__self__).forward.__get__(self.__self__))

    def install(self) -> None:
        module = self.__self__
        module.forward = self
        module._apply = _ReleasingApply(module, self)

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        return type(module).forward(module, *args, **kwargs)

    def release(self) -> None:
        """Drops whatever was derived from the weights."""
        raise NotImplementedError


class _ReleasingApply(_BoundWeakly):
    """`.to()`, `.half()` and the like go through `_apply`. The old weights must not outlive it."""

    def __init__(self, module: nn.Module, override: ForwardOverride) -> None:
        super().__init__(module)
        self._override = override

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__, self._override)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._override.release()
        module = self.__self__
        return type(module)._apply(module, *args, **kwargs)


def has_own_forward(module: nn.Module) -> bool:
    """Whether this one object's `forward` is something other than its class's."""
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind that only collect outputs for its own `forward`. They do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
