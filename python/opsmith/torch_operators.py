"""Registers an op's function as a torch operator, whose schema says which arguments it writes."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from opsmith import _bridge
from opsmith.loads import Load

Kernel = Callable[..., None]

# The name, the type, and whether it is written, optional and a list.
Parameter = tuple[str, str, bool, bool, bool]
# Where None stands in a call's lists: the index of the argument, and that of the item. torch cannot functionalise a
# written list that holds one, so the operator takes its lists without them.
Gaps = tuple[tuple[int, int], ...]

# torch.library.custom_op would cost ten times as much for each call.
_library = torch.library.Library("opsmith", "FRAGMENT")


def _schema(parameters: tuple[Parameter, ...]) -> str:
    """Names are by position, since torch writes them into Python source, where `in` or `self` would not do."""
    declared = []
    for index, (_, kind, written, optional, is_list) in enumerate(parameters):
        marks = f"(a{index}!)" * written + ("[]" if is_list else "?" * optional)
        declared.append(f"{'SymInt' if kind == 'int' else kind}{marks} argument{index}")
    return f"({', '.join(declared)}) -> ()"


def _gap_filler(native: Kernel, gaps: Gaps) -> Kernel:
    def kernel(*args: Any) -> None:
        filled = [list(value) if isinstance(value, (list, tuple)) else value for value in args]
        for argument, item in gaps:
            filled[argument].insert(item, None)
        native(*filled)

    return kernel


def _version_raiser(operator: Kernel, parameters: tuple[Parameter, ...]) -> Kernel:
    """While torch traces, the bridge sees no tensor, and autograd would miss that a saved one was overwritten."""
    written = [(index, is_list) for index, (_, _, is_written, _, is_list) in enumerate(parameters) if is_written]

    def kernel(*args: Any) -> None:
        tensors = [tensor for index, is_list in written for tensor in (args[index] if is_list else [args[index]])]
        torch.autograd.graph.increment_version([tensor for tensor in tensors if tensor is not None])
        with torch._C._AutoDispatchBelowADInplaceOrView():
            operator(*args)

    return kernel


@functools.cache
def register(owner: Load, function: str, parameters: tuple[Parameter, ...], gaps: Gaps) -> str:
    """Returns the operator's name in torch.ops.opsmith. It lasts, and keeps the op loaded, until the process ends."""
    schema = _schema(parameters)
    # torch's caches on disk know an operator by its name alone, and an edit may change what the function writes.
    digest = hashlib.sha256(f"{function}{schema}{gaps}".encode()).hexdigest()[:8]
    readable = function if function.isascii() and function.isidentifier() else "function"
    name = f"{readable}_{owner.token}_{digest}"
    native = _bridge.function(owner.capsule, function)

    _library.define(name + schema, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
    _library.impl(name, _gap_filler(native, gaps) if gaps else native, "CompositeExplicitAutograd")
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    _library.impl(name, _version_raiser(getattr(torch.ops.opsmith, name).default, parameters), "ADInplaceOrView")
    torch.library.register_fake(f"opsmith::{name}", lambda *args: None, lib=_library)
    return name
