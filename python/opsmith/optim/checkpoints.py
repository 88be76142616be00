"""Saving and loading, in torch's format. An optimizer's `state_dict` and `load_state_dict` call these."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from opsmith.optim import shards
from opsmith.optim.hyperparameters import Group, MomentKeys, moment_keys, name_parameter, scalar_arguments, to_number
from opsmith.optim.native import COUNT_TYPE

FORMAT_KEY = "opsmith_format"
FORMAT = 1
MASTER = "master_weight"

State = dict[str, Any]

# Given a parameter, a state key and the type that was saved, returns an uninitialised tensor to load it into:
# 0-d for "step", else of the parameter's shape. None drops the value.
Allocate = Callable[[torch.Tensor, str, torch.dtype], torch.Tensor | None]

_MOMENTS = frozenset({"exp_avg", "exp_avg_sq", "sum"})
_SAME_MODEL = "\n  fix: load it into the same kind of optimizer, made from the same parameters in the same groups"


def save(optimizer: Optimizer) -> dict[str, Any]:
    """As in torch, the moments are the optimizer's own tensors and the step counts are float32 on the CPU.

    Only a count that float32 cannot hold stays float64.
    """

    def finish(_: Optimizer, saved: dict[str, Any]) -> None:
        # Not in the groups, where torch.distributed.checkpoint would demand it of torch's own checkpoints too.
        saved[FORMAT_KEY] = FORMAT
        for key, state in saved["state"].items():
            if isinstance(state, dict) and isinstance(state.get("step"), torch.Tensor):
                count = state["step"].cpu()
                saved["state"][key] = {**state, "step": count.float() if count.max() < 2**24 else count}

    with optimizer.register_state_dict_post_hook(finish, prepend=True):
        return Optimizer.state_dict(optimizer)


def load(optimizer: Optimizer, checkpoint: dict[str, Any], rule: str, allocate: Allocate) -> None:
    """Copies a checkpoint in, or raises ValueError and changes nothing. A master weight may be absent afterwards.

    torch would cast every moment to its parameter's type. So the state is taken out after the user's last pre-hook,
    and put in before their first post-hook.
    """
    loaded: dict[torch.Tensor, State] = {}

    def take_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
        groups = _read_groups(optimizer, saved, rule)
        unclaimed = dict(saved["state"])
        for group_index, (group, own) in enumerate(zip(groups, optimizer.param_groups, strict=True)):
            keys = moment_keys(rule, group)
            for index, (key, param) in enumerate(zip(group["params"], own["params"], strict=True)):
                if state := unclaimed.pop(key, None):
                    try:
                        loaded[param] = _read_state(state, param, keys, allocate)
                    except ValueError as error:
                        name = name_parameter(own, group_index, index)
                        raise ValueError(f"in the checkpoint's state for {name}, {error}") from None
        return {**saved, "state": unclaimed, "param_groups": groups}

    if not isinstance(checkpoint, dict):
        raise ValueError(f"the checkpoint is a {type(checkpoint).__name__}\n  fix: pass an optimizer's state_dict()")
    with (
        optimizer.register_load_state_dict_pre_hook(take_state),
        optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state.update(loaded), prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, checkpoint)


def require_known_format(saved: dict[str, Any]) -> None:
    """Other libraries' checkpoints and the first release's pickles have no number."""
    if (version := saved.get(FORMAT_KEY, FORMAT)) != FORMAT:
        raise ValueError(
            f"the checkpoint has format {version!r}, and this opsmith reads format {FORMAT}\n  fix: upgrade opsmith"
        )


def _read_groups(optimizer: Optimizer, saved: dict[str, Any], rule: str) -> list[Group]:
    require_known_format(saved)
    if not isinstance(saved.get("state"), dict) or not isinstance(saved.get("param_groups"), (list, tuple)):
        raise ValueError("the checkpoint lacks 'state' or 'param_groups'\n  fix: pass an optimizer's state_dict()")
    found, needed = len(saved["param_groups"]), len(optimizer.param_groups)
    if found != needed:
        raise ValueError(f"the checkpoint has {found} parameter groups, and the optimizer has {needed}{_SAME_MODEL}")
    groups = []
    for index, (theirs, own) in enumerate(zip(saved["param_groups"], optimizer.param_groups, strict=True)):
        # What the checkpoint's writer did not have stays as it is.
        group = {key: own[key] for key in optimizer.defaults if key in own} | theirs
        found, needed = len(group.get("params", ())), len(own["params"])
        if found != needed:
            raise ValueError(
                f"group {index} has {found} parameters in the checkpoint, and {needed} in the optimizer{_SAME_MODEL}"
            )
        try:
            # A schedule that has run to its end can leave a negative rate, which the next one replaces.
            scalar_arguments(rule, group | {"lr": 0.0}, index)
        except ValueError as error:
            raise ValueError(f"the checkpoint is invalid: {error}") from None
        groups.append(group)
    return groups


def _read_state(saved: State, param: torch.Tensor, keys: MomentKeys, allocate: Allocate) -> State:
    needed = {key for key in (keys.first, keys.second) if key}
    # Lion's maths has no step count, so other libraries save none.
    if not isinstance(saved, dict) or _MOMENTS & saved.keys() != needed or (keys.second and "step" not in saved):
        found = list(saved) if isinstance(saved, dict) else type(saved).__name__
        raise ValueError(f"there is {found}, but this optimizer keeps {['step', *sorted(needed)]}{_SAME_MODEL}")
    saved = dict(saved)
    saved["step"] = torch.tensor(to_number("step", saved.get("step", 0)), dtype=COUNT_TYPE, device="cpu")
    if keys.peak and keys.second:
        # DeepSpeed accepts amsgrad and keeps no peak.
        saved.setdefault(keys.peak, saved[keys.second])
    if getattr(saved.get(MASTER), "dtype", None) != torch.float32:
        # torch has rounded it to the parameter's type, and has not kept it up to date.
        saved.pop(MASTER, None)

    state = {}
    for key, value in saved.items():
        if key not in {*needed, "step", "max_exp_avg_sq", MASTER}:
            state[key] = copy.deepcopy(value)
            continue
        if key != "step":
            _require_fit(key, value, param)
        if (home := allocate(param, key, value.dtype)) is not None:
            shards.local(home).copy_(shards.local(value).detach())
            state[key] = home
    return state


def _require_fit(key: str, value: Any, param: torch.Tensor) -> None:
    if not isinstance(value, torch.Tensor):
        raise ValueError(f"{key} is a {type(value).__name__}, not a tensor{_SAME_MODEL}")
    if not value.is_floating_point() or value.layout != torch.strided or value.is_meta:
        found = f"{value.dtype}, {value.layout}, on {value.device}"
        raise ValueError(f"{key} is {found}, but must hold dense floating-point values{_SAME_MODEL}")
    if value.shape != param.shape:
        raise ValueError(f"{key} has shape {list(value.shape)}, but the parameter has {list(param.shape)}{_SAME_MODEL}")
    theirs, own = ((shards.placements_of(tensor), list(shards.local(tensor).shape)) for tensor in (value, param))
    if theirs != own:
        raise ValueError(
            f"{key} has the placements and local shape {theirs}, but the parameter has {own}\n"
            "  fix: load it with torch.distributed.checkpoint.state_dict.set_optimizer_state_dict, which reshards"
        )
