"""Notices when a tree of modules changes. It is asked for every token, so no Python runs for each module."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from opsmith.inference.quantized_weight import QuantizedWeight

_codes_of = operator.attrgetter("codes")
_version_of = operator.attrgetter("_version")


class Watch:
    """Covers parts and parameters that are replaced or moved, and hooks.

    In-place writes are covered for float32 matrices, the only parameters that may have been copied.
    """

    def __init__(self, root: nn.Module, settings: Iterable[str] = (), config: object = None) -> None:
        modules = list(root.modules())
        members = chain.from_iterable((module._modules, module._parameters) for module in modules)
        self._member_tables: list[Any] = [table for table in members if table]
        self._members = list(map(dict, self._member_tables))

        # Nothing here may refer to the root, which owns the watch.
        inner = modules[1:]
        self._hook_tables: list[Any] = [
            nn.modules.module._global_forward_hooks,
            nn.modules.module._global_forward_pre_hooks,
        ]
        self._hook_tables += chain.from_iterable((module._forward_hooks, module._forward_pre_hooks) for module in inner)
        self._attribute_tables = list(map(vars, inner))
        holders = self._attribute_tables if config is None else [*self._attribute_tables, vars(config)]
        present = [(table, name) for table in holders for name in settings if name in table]
        self._setting_tables = [table for table, _ in present]
        self._setting_names = [name for _, name in present]
        self._last_hook = RemovableHandle.next_id
        # Copies, since a list such as the layers' types can be edited in place.
        self._details = [each.copy() if type(each) is list else each for each in self._current_details()]

        self.parameters = list(root.parameters())
        self._placed = [each for each in self.parameters if type(each) is nn.Parameter and each.layout == torch.strided]
        self._counted = [
            each for each in self._placed if each.dtype == torch.float32 and each.dim() > 1 and not each.is_inference()
        ]
        self._quantized = [each for each in self.parameters if isinstance(each, QuantizedWeight)]
        self._weights = self._current_weights()

    def _same_members(self) -> bool:
        # Identical objects count as equal without being compared. Comparing two tensors has no truth value.
        try:
            return self._member_tables == self._members
        except RuntimeError:
            return False

    def _current_weights(self) -> list[int]:
        stored = chain(self._placed, map(_codes_of, self._quantized))
        return [*map(Tensor.data_ptr, stored), *map(_version_of, self._counted)]

    def _current_details(self) -> list[object]:
        return [
            *map(len, chain(self._hook_tables, self._attribute_tables)),
            *map(dict.get, self._setting_tables, self._setting_names),
        ]

    def unchanged(self, *, thorough: bool = True) -> bool:
        """Only a thorough look, which takes twice as long, covers added attributes, removed hooks and settings."""
        last_hook = RemovableHandle.next_id
        if (thorough or last_hook != self._last_hook) and self._current_details() != self._details:
            return False
        self._last_hook = last_hook
        return self._same_members() and self._current_weights() == self._weights
