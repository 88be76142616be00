"""Makes `state_dict` give what a stock model's gives, since savers need tensors with real memory."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from opsmith.quant.stored.decoded import DecodedWeight
from opsmith.quant.stored.store import Store
from opsmith.quant.stored.weight import StoredWeight

# The keys that each store has been decoded for. Searching the state instead would be quadratic in the experts.
_KEYS: WeakKeyDictionary[Store, set[str]] = WeakKeyDictionary()


def start_decoding(module: nn.Module) -> None:
    if decode_state not in module._state_dict_hooks.values():
        module._register_state_dict_hook(decode_state)


def stop_decoding(module: nn.Module) -> None:
    for key in [key for key, hook in module._state_dict_hooks.items() if hook is decode_state]:
        del module._state_dict_hooks[key]


def decode_state(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name, weight in module.named_parameters(remove_duplicate=False):
        entry = state.get(prefix + name)
        # With keep_vars the entry is the parameter itself.
        if isinstance(entry, StoredWeight) and id(entry) != id(weight) and not entry.is_meta:
            state[prefix + name] = _decoded(entry, prefix + name, state)


def _decoded(weight: StoredWeight, key: str, state: dict[str, Any]) -> Tensor:
    """A copy is on the CPU, as the GPU may be too small. Savers know tied weights by their shared memory."""
    store = weight.store
    if store.format is None or not weight.is_whole():
        return weight.decoded()
    keys = _KEYS.setdefault(store, set())
    for entry in map(state.get, tuple(keys)):
        if type(entry) is DecodedWeight and entry.store() is store:
            return entry
    keys.add(key)
    return DecodedWeight.of(store, torch.device("cpu"))
