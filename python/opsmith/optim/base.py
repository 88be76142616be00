"""What Adam, AdamW, Lion and Adagrad have in common: everything but their arguments."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch

from opsmith.optim import checkpoints
from opsmith.optim.clipping import check_max_norm, forgetting_scale_on_error
from opsmith.optim.common import CommonOptimizer
from opsmith.optim.hyperparameters import Group, moment_keys, scalar_arguments
from opsmith.optim.launch import REFUSALS, Launch
from opsmith.optim.native import FLOAT_TYPES
from opsmith.optim.roster import Roster
from opsmith.optim.storage import Storage

Params = Iterable[torch.Tensor] | Iterable[Group] | Iterable[tuple[str, torch.Tensor]]


class NativeOptimizer(CommonOptimizer):
    """Keeps each parameter's state on its device."""

    _options = ("state_dtype", "master_weights", "max_grad_norm", "stochastic_rounding", "seed")
    _roster: Roster | None = None
    # Found anew with each roster.
    _partial_norm: str | None = None

    def __init__(
        self,
        params: Params,
        defaults: Group,
        state_dtype: torch.dtype | None,
        master_weights: bool,
        max_grad_norm: float | None,
        stochastic_rounding: bool,
        seed: int,
    ) -> None:
        self.state_dtype = state_dtype
        self.master_weights = master_weights
        self.max_grad_norm = check_max_norm(max_grad_norm)
        self.stochastic_rounding = stochastic_rounding
        self.seed = _check_seed(seed)
        _check_state_dtype(state_dtype)
        super().__init__(params, defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoints.load(self, state_dict, self._rule, self._storage().allocate)

    # The step is already one fused call, and the roster's checks are of identity, which a trace would not keep.
    @torch._disable_dynamo
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """If it raises for a bad argument, no parameter and no state has changed."""
        with forgetting_scale_on_error(self):
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with torch.no_grad():
                if self._roster is None or not self._step_by(self._roster, is_new=False):
                    self._step_by_new_roster()
            return loss

    def _storage(self) -> Storage:
        initial_sum = float(self.defaults.get("initial_accumulator_value", 0))
        return Storage(_check_state_dtype(self.state_dtype), bool(self.master_weights), initial_sum)

    def _step_by_new_roster(self) -> None:
        before = [(state, dict(state)) for state in self.state.values() if isinstance(state, dict)]
        owners = set(map(id, self.state))
        self._roster, self._partial_norm = None, self._why_norm_is_partial()
        try:
            roster = Roster(self, [moment_keys(self._rule, group) for group in self.param_groups], self._storage())
            if not self._step_by(roster, is_new=True):
                raise RuntimeError("the parameters or the state changed during the step\n  fix: step from one thread")
        except REFUSALS:
            # State made for a parameter that was refused would not suit it once it is mended.
            for owner in [owner for owner in self.state if id(owner) not in owners]:
                del self.state[owner]
            for state, contents in before:
                state.clear()
                state.update(contents)
            raise
        self._roster = roster

    def _step_by(self, roster: Roster, is_new: bool) -> bool:
        """False, with nothing changed, if a new roster is needed."""
        scalars = [scalar_arguments(self._rule, group, index) for index, group in enumerate(self.param_groups)]
        max_grad_norm = check_max_norm(self.max_grad_norm)
        seed = _check_seed(self.seed) if self.stochastic_rounding else None
        keys = [moment_keys(self._rule, group) for group in self.param_groups]
        gathered = roster.gather(self, keys, self._storage())
        if gathered is None:
            return False
        if max_grad_norm is not None and self._partial_norm:
            raise ValueError(self._partial_norm)
        launch = Launch(roster, gathered, scalars, seed)
        try:
            self.grad_norm = launch.run(self, max_grad_norm)
        except REFUSALS as error:
            if launch.has_written:
                raise
            if is_new:
                raise launch.blame(self) or error from None
            # Only the op sees that state lies on another device or has a step count of another kind.
            return False
        return True


def _check_state_dtype(dtype: Any) -> torch.dtype | None:
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise ValueError(f"state_dtype is {dtype!r}\n  fix: pass torch.float32, torch.bfloat16, torch.float16 or None")
    return dtype  # type: ignore[no-any-return]


def _check_seed(seed: Any) -> int:
    try:
        return operator.index(seed)
    except TypeError:
        raise ValueError(f"seed is {seed!r}\n  fix: pass an integer") from None
