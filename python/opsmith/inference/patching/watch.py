"""Notices when a tree of modules changes. It is asked for every token, so no Python runs for each module."""

import operator
from collections.abc import Iterator
from itertools import filterfalse, repeat

from torch import Tensor, nn

from opsmith import _bridge
from opsmith.inference.patching.provenance import Provenance
from opsmith.quant.stored.weight import StoredWeight

_SCALARS = (bool, int, float, str)
_version_of = operator.attrgetter("_version")
_tables_of = operator.attrgetter("_modules", "_parameters", "_forward_hooks", "_forward_pre_hooks")


def _is_rope(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name in (*module._buffers, *vars(module)))


def held_by(parameter: Tensor) -> Iterator[object]:
    yield parameter
    if isinstance(parameter, StoredWeight):
        yield from (vars(parameter), vars(parameter.store), *parameter.store.tensors())


def _methods_of(module: nn.Module) -> list[object]:
    """What each callable attribute runs, and on what. It holds no reference to the module."""
    found = list(filter(callable, vars(module).values()))
    owners = map(getattr, found, repeat("__self__"), repeat(None))
    return [*map(getattr, found, repeat("__func__"), repeat(None)), *map(id, owners)]


class Watch:
    """Covers the classes, attributes, hooks and configs of the modules, and where and how their tensors lie.

    It need not cover a parameter's values, which the kernels read in place. Of the root, which owns the watch, and of
    RoPE modules, which update themselves and are read in each call, it covers the attributes' names, the methods and
    the amplitudes.
    With the `code` that the modules run, it covers that and the root's public scalars. Without, the root may get new
    attributes that are not methods.
    """

    def __init__(self, root: nn.Module, code: Provenance | None = None) -> None:
        self._code = code
        inner = list(root.modules())[1:]
        self._ropes = list(filter(_is_rope, inner))
        steady = list(filterfalse(_is_rope, inner))
        configs = {id(each.config): each.config for each in (root, *inner) if hasattr(each, "config")}
        settings = [vars(config) for config in configs.values() if hasattr(config, "__dict__")]
        buffers = [each for module in steady for each in module._buffers.values() if each is not None]
        self._counted = [each for each in buffers if not each.is_inference()]
        self._tensors = [*root.parameters(), *buffers]
        self._objects = (
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
            root._modules,
            root._parameters,
            *inner,
            *(table for module in inner for table in _tables_of(module)),
            *(table for module in steady for table in (vars(module), module._buffers)),
            *settings,
            *(value for table in settings for value in table.values() if isinstance(value, dict | list)),
            *(held for tensor in self._tensors for held in held_by(tensor)),
        )
        # The fingerprint holds addresses, which no other object may take.
        self._pinned = [configs, *(each.copy() for each in self._objects if isinstance(each, dict | list))]
        self._state = self._current(root)

    def _current(self, root: nn.Module) -> list[object]:
        own = vars(root)
        return [
            _bridge.fingerprint(self._objects),
            type(root),
            *map(id, map(own.get, ("_modules", "_parameters", "config"))),
            *map(tuple, (own if self._code else (), *map(vars, self._ropes))),
            self._code and [value for name, value in own.items() if type(value) in _SCALARS and name[0] != "_"],
            [value for rope in self._ropes for value in vars(rope).values() if type(value) is float],
            *map(_methods_of, (root, *self._ropes)),
            *map(_version_of, self._counted),
        ]

    def unchanged(self, root: nn.Module) -> bool:
        return self._current(root) == self._state and (self._code is None or self._code.unchanged())

    def tensors(self) -> Iterator[Tensor]:
        """Every parameter and buffer."""
        yield from self._tensors
        for rope in self._ropes:
            yield from rope.buffers()
