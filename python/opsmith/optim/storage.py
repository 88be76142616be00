"""A parameter's state, kept on the parameter's device and laid out as it is."""

from typing import NamedTuple

import torch

from opsmith.optim import shards
from opsmith.optim.checkpoints import MASTER, State
from opsmith.optim.hyperparameters import MomentKeys, to_number
from opsmith.optim.native import COUNT_TYPE, FLOAT_TYPES, is_capturing


def can_step(param: torch.Tensor) -> bool:
    return param.dtype in FLOAT_TYPES and param.layout == torch.strided


class Storage(NamedTuple):
    state_dtype: torch.dtype | None
    master_weights: bool
    initial_sum: float

    def has_master(self, param: torch.Tensor) -> bool:
        return self.master_weights and param.dtype != torch.float32

    def moment_dtype(self, param: torch.Tensor, key: str, saved_dtype: torch.dtype | None) -> torch.dtype:
        """Saved moments are narrowed only if `state_dtype` asks for it.

        In float16, the square of a gradient below 2e-4 is zero, and a step divided by it runs away. So a sum of squares
        is never float16, and a first moment only on request.
        """
        if self.state_dtype is not None:
            return torch.float32 if self.state_dtype == torch.float16 and key != "exp_avg" else self.state_dtype
        narrow = param.dtype == torch.bfloat16 and not self.master_weights and saved_dtype in (None, param.dtype)
        return torch.bfloat16 if narrow else torch.float32

    def allocate(self, param: torch.Tensor, key: str, saved_dtype: torch.dtype | None = None) -> torch.Tensor | None:
        """A `checkpoints.Allocate`."""
        if key == "step":
            return torch.empty((), dtype=COUNT_TYPE, device=shards.local(param).device)
        if key == MASTER:
            return torch.empty_like(param, dtype=torch.float32) if self.has_master(param) else None
        return torch.empty_like(param, dtype=self.moment_dtype(param, key, saved_dtype))

    def complete(self, param: torch.Tensor, state: State, keys: MomentKeys) -> None:
        """Adds what `state` lacks, and moves it to wherever the parameter now is. No tensor is written."""
        if not can_step(param):
            raise TypeError(
                f"it is {param.dtype} and {param.layout}, but must be dense float32, float16 or bfloat16\n"
                "  fix: convert it, or give it to one of torch's optimizers"
            )
        device = shards.local(param).device
        step = state.get("step", 0)
        if not isinstance(step, torch.Tensor) or step.device != device or step.dtype != COUNT_TYPE:
            self._renew(param, state, "step").fill_(to_number("its step count", step))
        if not self.has_master(param):
            state.pop(MASTER, None)
        for key in (*filter(None, keys), *[MASTER] * self.has_master(param)):
            value = state.get(key)
            if value is None:
                self._start(param, state, key)
            elif not isinstance(value, torch.Tensor):
                raise TypeError(f"its state's {key} is a {type(value).__name__}\n  fix: make it a tensor, or delete it")
            elif shards.local(value).shape == shards.local(param).shape:
                # An optimizer that the first release pickled may bring float16 moments.
                is_half = value.dtype == torch.float16 and key != MASTER
                dtype = self.moment_dtype(param, key, value.dtype) if is_half else value.dtype
                if (dtype, device) != (value.dtype, shards.local(value).device):
                    moved = torch.empty_like(param, dtype=dtype)
                    shards.local(moved).copy_(shards.local(value))
                    state[key] = moved

    def _start(self, param: torch.Tensor, state: State, key: str) -> None:
        value = self._renew(param, state, key)
        if key == MASTER:
            value.copy_(shards.local(param))
        elif key == "max_exp_avg_sq" and shards.local(state["exp_avg_sq"]).shape == value.shape:
            value.copy_(shards.local(state["exp_avg_sq"]))
        else:
            value.fill_(self.initial_sum if key == "sum" else 0)

    def _renew(self, param: torch.Tensor, state: State, key: str) -> torch.Tensor:
        if is_capturing(shards.local(param).device):
            raise ValueError(
                f"its {key} would be made inside a CUDA graph, and so be reset at every replay\n"
                "  fix: take one step before the capture"
            )
        state[key] = self.allocate(param, key)
        return shards.local(state[key])
