"""Which parameters go into which call of the op.

Working that out takes microseconds a parameter, so it is kept while it stays true. Each step confirms it, and fetches
every gradient and state tensor anew, with `map` alone: a loop's body, a tensor's hash or its `.device` would each cost
more than the step of a small parameter.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from operator import attrgetter, is_, itemgetter
from typing import Any

import torch
from torch.optim import Optimizer

from opsmith.optim import shards
from opsmith.optim.checkpoints import MASTER, State
from opsmith.optim.hyperparameters import MomentKeys, name_parameter
from opsmith.optim.offload_release import reclaim
from opsmith.optim.overlap import find_overlaps
from opsmith.optim.storage import Storage

# The op's list arguments, by name.
Lists = dict[str, list[Any]]
# A group's index, and a parameter's index in it.
Place = tuple[int, int]

_GRAD = attrgetter("grad")
_PARAMS = itemgetter("params")


def _same(left: Sequence[Any], right: Sequence[Any]) -> bool:
    """Comparing lists with == would compare the values of tensors that are not the same."""
    return len(left) == len(right) and all(map(is_, left, right))


def _absences(values: Sequence[Any]) -> list[bool]:
    return list(map(is_, values, repeat(None)))


def _pick(values: list[Any], places: list[int] | slice) -> list[Any]:
    return values[places] if isinstance(places, slice) else list(map(values.__getitem__, places))


def _compact(places: list[int]) -> list[int] | slice:
    start, stop = places[0], places[0] + len(places)
    return slice(start, stop) if places == list(range(start, stop)) else places


@dataclass
class Call:
    """Parameters of one group, on one device, sharded alike and apart in memory."""

    group_index: int
    number: int  # among its group's calls
    device: torch.device
    sharding: shards.Sharding | None
    keys: MomentKeys
    indices: list[int] = field(default_factory=list)  # in the group
    params: list[torch.Tensor] = field(default_factory=list)
    addresses: list[int] = field(default_factory=list)
    lacks_master: list[bool] = field(default_factory=list)
    has_unaligned: bool = False

    def seed(self, base: int) -> int:
        """Ranks that hold copies of one shard get the same seed, so the copies stay equal."""
        source = (base, self.group_index, self.number, self.sharding.coordinate() if self.sharding else ())
        return int.from_bytes(hashlib.blake2b(repr(source).encode(), digest_size=8).digest(), "little") >> 1

    def gather(self, grads: list[Any], states: list[State], with_masters: bool) -> Lists | None:
        """None if a parameter has moved or lost its master. The lists may hold DTensors."""
        params = shards.locals_of(self.params) if self.sharding else self.params
        masters = list(map(dict.get, states, repeat(MASTER))) if with_masters else []
        if list(map(torch.Tensor.data_ptr, params)) != self.addresses:
            return None
        if with_masters and _absences(masters) != self.lacks_master:
            return None
        keys = {**self.keys._asdict(), "steps": "step"}
        lists = {name: list(map(itemgetter(key), states)) if key else [] for name, key in keys.items()}
        return {"params": self.params, "grads": grads, "masters": masters, **lists}


class Roster:
    """Making one completes the state of every parameter that has a gradient. It holds no gradient and no state."""

    def __init__(self, optimizer: Optimizer, keys: list[MomentKeys], storage: Storage) -> None:
        self._keys, self._storage = keys, storage
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]
        self._params = list(chain.from_iterable(map(_PARAMS, optimizer.param_groups)))
        self._lacks_grad = _absences(list(map(_GRAD, self._params)))
        self.calls: list[Call] = []
        parts = {place: part for index in range(len(keys)) for place, part in self._prepare(optimizer, index)}
        overlaps = find_overlaps(parts)
        # Parameters that share memory are stepped one after another, in torch's order.
        self.order_matters = bool(overlaps)
        turns = {place: turn for cluster in overlaps for turn, place in enumerate(cluster)}
        for group_index in range(len(keys)):
            self._enrol(optimizer, group_index, turns)

        self._owners = list(optimizer.state)
        state_place = {id(owner): place for place, owner in enumerate(self._owners)}
        self._places = [
            (
                _compact([sum(self._sizes[: call.group_index]) + index for index in call.indices]),
                _compact([state_place[id(param)] for param in call.params]),
            )
            for call in self.calls
        ]

    def gather(self, optimizer: Optimizer, keys: list[MomentKeys], storage: Storage) -> list[Lists] | None:
        """Each call's tensors as they now are, or None if the roster is out of date."""
        listed = list(map(_PARAMS, optimizer.param_groups))
        if (keys, storage, list(map(len, listed))) != (self._keys, self._storage, self._sizes):
            return None
        if not all(map(is_, chain.from_iterable(listed), self._params)):
            return None
        grads = list(map(_GRAD, self._params))
        if _absences(grads) != self._lacks_grad or not _same(list(optimizer.state), self._owners):
            return None
        states = list(optimizer.state.values())
        gathered = []
        for call, (grad_places, state_places) in zip(self.calls, self._places, strict=True):
            try:
                lists = call.gather(_pick(grads, grad_places), _pick(states, state_places), storage.master_weights)
            except KeyError:
                return None
            if lists is None:
                return None
            gathered.append(lists)
        return gathered

    def _prepare(self, optimizer: Optimizer, group_index: int) -> Iterator[tuple[Place, torch.Tensor]]:
        """Completes the state of a group's parameters that have a gradient, and yields this rank's part of each."""
        group = optimizer.param_groups[group_index]
        for index, param in enumerate(group["params"]):
            if param.grad is None:
                continue
            reclaim(param)
            try:
                self._storage.complete(param, optimizer.state[param], self._keys[group_index])
            except (TypeError, ValueError) as error:
                raise type(error)(f"cannot step {name_parameter(group, group_index, index)}: {error}") from None
            yield (group_index, index), shards.local(param)

    def _enrol(self, optimizer: Optimizer, group_index: int, turns: dict[Place, int]) -> None:
        """Adds a group's calls, in the order of their turns."""
        group, keys = optimizer.param_groups[group_index], self._keys[group_index]
        calls: dict[tuple[int, torch.device, shards.Sharding | None], Call] = {}
        for index, param in enumerate(group["params"]):
            if param.grad is None:
                continue
            part = shards.local(param)
            device, address, sharding = part.device, part.data_ptr(), shards.sharding_of(param)
            place = turns.get((group_index, index), 0), device, sharding
            if place not in calls:
                calls[place] = Call(group_index, len(calls), device, sharding, keys)
            call = calls[place]
            call.indices.append(index)
            call.params.append(param)
            call.addresses.append(address)
            call.has_unaligned |= address % part.element_size() != 0
            call.lacks_master.append(not self._storage.has_master(param))
        self.calls += [calls[place] for place in sorted(calls, key=itemgetter(0))]
