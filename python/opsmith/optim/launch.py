"""One step's calls of the op. All of them are checked before the first one runs."""

import re
from itertools import chain
from typing import Any

import torch
from torch.optim import Optimizer

from opsmith.optim import shards
from opsmith.optim.checkpoints import MASTER
from opsmith.optim.clipping import Gradients, scaling_for
from opsmith.optim.hyperparameters import name_parameter
from opsmith.optim.native import load_op, on_device
from opsmith.optim.roster import Call, Lists, Roster

_WRITTEN = ("params", "first", "second", "peak", "masters")

# What the bridge and the op raise for an argument that they refuse.
REFUSALS = (TypeError, ValueError)


class Launch:
    """`scalars` holds each group's `scalar_arguments`. A `seed` of None rounds to nearest."""

    def __init__(self, roster: Roster, gathered: list[Lists], scalars: list[dict[str, Any]], seed: int | None) -> None:
        self._roster, self._gathered = roster, gathered
        self._arguments = [
            {
                **(_local_lists(lists) if call.sharding else lists),
                **scalars[call.group_index],
                "lr_factor": on_device(scalars[call.group_index]["lr_factor"], call.device),
                "grad_factor": None,
                "skip": None,
                "trust_masters": False,
                "step": 1,
                "seed": -1 if seed is None else call.seed(seed),
            }
            for call, lists in zip(roster.calls, gathered, strict=True)
        ]
        self.has_written = False

    def run(self, optimizer: Optimizer, max_grad_norm: float | None) -> torch.Tensor | None:
        """Returns the gradients' norm, if there is a limit and a gradient."""
        if not self._arguments:
            return None
        pairs = list(zip(self._roster.calls, self._arguments, strict=True))
        # The first call checks its own arguments, so the largest goes first and is spared a dry run.
        first = 0 if self._roster.order_matters else max(range(len(pairs)), key=lambda i: len(pairs[i][0].params))
        batches = [Gradients(arguments["grads"], call.device, call.sharding) for call, arguments in pairs]
        pairs.insert(0, pairs.pop(first))
        scaling = scaling_for(optimizer, batches, max_grad_norm)
        for call, arguments in pairs:
            arguments["grad_factor"] = on_device(scaling.grad_factor, call.device)
            arguments["skip"] = on_device(scaling.skip, call.device)
        for call, arguments in pairs[1:]:
            _step(call, arguments, dry_run=True)
        for call, arguments in pairs:
            _step(call, arguments, dry_run=False)
            self.has_written = True
        for call, lists in zip(self._roster.calls, self._gathered, strict=True):
            if call.sharding:
                shards.mark_written(list(chain.from_iterable(lists[name] for name in _WRITTEN)))
        return scaling.norm

    def blame(self, optimizer: Optimizer) -> Exception | None:
        """After a refusal, the same error in the user's terms, if one parameter alone brings it about."""
        for call, arguments in zip(self._roster.calls, self._arguments, strict=True):
            for place, index in enumerate(call.indices):
                alone = {
                    name: value[place : place + 1] if isinstance(value, list) else value
                    for name, value in arguments.items()
                }
                try:
                    _step(call, alone, dry_run=True)
                except REFUSALS as error:
                    name = name_parameter(optimizer.param_groups[call.group_index], call.group_index, index)
                    return type(error)(f"cannot step {name}: {_in_users_terms(str(error), call)}")
        return None


def _step(call: Call, arguments: dict[str, Any], *, dry_run: bool) -> None:
    """The op needs aligned elements, so a parameter that is mapped from a file at an odd byte is stepped on a copy."""
    if not call.has_unaligned:
        load_op().step(**arguments, dry_run=dry_run)
        return
    params = arguments["params"]
    stepped = [each.clone() if each.data_ptr() % each.element_size() else each for each in params]
    load_op().step(**arguments | {"params": stepped}, dry_run=dry_run)
    for param, values in zip(params, stepped, strict=True):
        if values is not param and not dry_run:
            param.copy_(values)


def _local_lists(lists: Lists) -> Lists:
    parts = {name: shards.locals_of(lists[name]) for name in _WRITTEN}
    return {**lists, **parts, "grads": shards.local_gradients(lists["params"], lists["grads"])}


def _in_users_terms(message: str, call: Call) -> str:
    keys = {**call.keys._asdict(), "masters": MASTER, "steps": "step"}
    terms = {"params": "the parameter", "grads": "its gradient"} | {name: f"its {key}" for name, key in keys.items()}
    return re.sub(rf"\b({'|'.join(terms)})\[0\]", lambda match: terms[match[1]], message)
