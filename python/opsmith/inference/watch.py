"""Notices when a tree of modules changes. It is asked for every token, so no Python runs for each module."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

_version_of = operator.attrgetter("_version")


class Watch:
    """Covers parts and parameters that are replaced or moved, hooks, added attributes and the named `settings`.

    In-place writes are covered for float32 matrices, the only parameters that may have been copied.
    """

    def __init__(self, root: nn.Module, settings: Iterable[str] = ()) -> None:
        modules = list(root.modules())
        # Nothing here may refer to the root, which owns the watch.
        inner = modules[1:]
        members = chain.from_iterable((module._modules, module._parameters) for module in modules)
        self._member_tables: list[Any] = [table for table in members if table]
        self._members = list(self._current_members())

        self._sized: list[Any] = [nn.modules.module._global_forward_hooks, nn.modules.module._global_forward_pre_hooks]
        for module in inner:
            self._sized += [vars(module), module._forward_hooks, module._forward_pre_hooks]
        present = [(vars(module), name) for module in inner for name in settings if name in vars(module)]
        self._setting_tables = [table for table, _ in present]
        self._setting_names = [name for _, name in present]

        self.parameters = list(root.parameters())
        self._placed = [each for each in self.parameters if type(each) is nn.Parameter and each.layout == torch.strided]
        self._counted = [
            each for each in self._placed if each.dtype == torch.float32 and each.dim() > 1 and not each.is_inference()
        ]
        self._state = self._current_state()

    def _current_members(self) -> Iterable[object]:
        return chain.from_iterable(map(dict.values, self._member_tables))

    def _current_state(self) -> list[object]:
        return [
            *map(len, self._member_tables),
            *map(len, self._sized),
            *map(dict.get, self._setting_tables, self._setting_names),
            *map(Tensor.data_ptr, self._placed),
            *map(_version_of, self._counted),
        ]

    def unchanged(self) -> bool:
        return all(map(operator.is_, self._current_members(), self._members)) and self._current_state() == self._state
