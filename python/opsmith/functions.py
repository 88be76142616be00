"""An op's functions: the bridge's callables, in a form that torch.compile can see into. This imports no torch."""

from __future__ import annotations

from opsmith import _bridge

# Importing `typing` would take longer than loading a cached op.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from opsmith.loads import Load

    Function = Callable[..., Any]


def is_traced() -> bool:
    """True in code that torch.compile is tracing."""
    return False


# The tracer follows this in the function's place. Asking torch would need it imported, and would slow every call.
is_traced.__dict__["_torchdynamo_inline"] = lambda: True


def make_function(owner: Load, name: str) -> Function:
    function = traceable(owner, name, _bridge.function(owner.capsule, name))
    # torch.compile keeps its graphs, and counts recompilations, for each code object.
    function.__code__ = function.__code__.replace(co_name=name)
    function.__name__ = function.__qualname__ = name
    return function


def traceable(owner: Load, name: str, native: Function | None) -> Function:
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
