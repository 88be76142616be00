"""Replaces the `forward` of one module, leaving its class, parameters and state_dict as they are."""

import inspect
import weakref
from typing import Any

from torch import nn

from opsmith.inference.weights import SequenceCount


class ForwardOverride:
    """It refers to its module weakly, so that `del model` frees memory at once.

    A deep copy or a pickle of the module gets an override of its own, which derives everything afresh.
    """

    # The module's other methods that this takes over.
    intercepted: tuple[str, ...] = ("_apply", "_replicate_for_data_parallel")

    def __init__(self, module: nn.Module, sequences: SequenceCount) -> None:
        self._module = weakref.ref(module)
        self.sequences = sequences

    @property
    def __self__(self) -> Any:
        module = self._module()
        if module is None:
            raise ReferenceError("the accelerated module that this method belongs to has been deleted")
        return module

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__self__, self.sequences)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(type(self.__self__).forward.__get__(self.__self__))

    @property
    def __code__(self) -> Any:
        """torch.export reads it."""
        return type(self.__self__).forward.__code__

    def install(self) -> None:
        module = self.__self__
        module.forward = self
        for name in self.intercepted:
            setattr(module, name, getattr(self, name))

    def stock(self, *args: Any, **kwargs: Any) -> Any:
        module = self.__self__
        return type(module).forward(module, *args, **kwargs)

    def release(self) -> None:
        """Drops whatever was derived from the weights."""
        raise NotImplementedError

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        """`.to()`, `.half()` and the like come through here. The old weights must not outlive them."""
        self.release()
        module = self.__self__
        return type(module)._apply(module, *args, **kwargs)

    def _replicate_for_data_parallel(self) -> Any:
        """A replica lasts for one call and has other weights, so it is a stock module."""
        module = self.__self__
        replica = type(module)._replicate_for_data_parallel(module)
        for name in ("forward", *self.intercepted):
            delattr(replica, name)
        return replica


def has_own_forward(module: nn.Module) -> bool:
    """Whether this one object's `forward` is something other than its class's."""
    return "forward" in vars(module) and getattr(module.forward, "__func__", None) is not type(module).forward


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind that only collect outputs for its own `forward`. They do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)
