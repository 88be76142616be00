"""An op's functions: the bridge's callables, in a form that torch.compile can see into. This imports no torch."""

from __future__ import annotations

import itertools
import weakref

from opsmith import _bridge

# Importing `typing` would take longer than loading a cached op.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    Function = Callable[..., Any]

_serials = itertools.count()
_by_token: weakref.WeakValueDictionary[str, Functions] = weakref.WeakValueDictionary()


def is_traced() -> bool:
    """True in code that torch.compile is tracing."""
    return False


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without torch."""
    function.__dict__["_dynamo_marked_constant"] = True
    return function


# The tracer follows this in the function's place. Asking torch would need it imported, and would slow every call.
is_traced.__dict__["_torchdynamo_inline"] = lambda: True


class Functions:
    """Those of one `opsmith.load`. Traced code names it by `token`, so a compiled graph never runs another's code."""

    def __init__(self, capsule: _bridge.OpCapsule) -> None:
        self.capsule = capsule
        self.token = f"load{next(_serials)}"
        _by_token[self.token] = self

    def make(self, name: str) -> Function:
        function = traceable(self, name, _bridge.function(self.capsule, name))
        # torch.compile keeps its graphs, and counts recompilations, for each code object.
        function.__code__ = function.__code__.replace(co_name=name)
        function.__name__ = function.__qualname__ = name
        return function


def find(token: str) -> Functions:
    return _by_token[token]


def traceable(owner: Functions, name: str, native: Function | None) -> Function:
    """Traced code cannot make the bridge's callable, so it passes None for `native`."""

    def function(*args: Any, **kwargs: Any) -> Any:
        if not is_traced():
            return (native or _bridge.function(owner.capsule, name))(*args, **kwargs)
        from opsmith import tracing

        obstacle = tracing.record_call(owner.token, name, args, kwargs)
        if obstacle is None:
            return None
        tracing.break_graph(obstacle)
        return tracing.call_untraced(owner.token, name, args, kwargs)

    return function
