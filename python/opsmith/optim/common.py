"""What all of opsmith's optimizers do alike, wherever they keep their state."""

from typing import Any, ClassVar

import torch
from torch.optim import Optimizer

from opsmith.optim import checkpoints
from opsmith.optim.hyperparameters import Group, name_parameter, scalar_arguments
from opsmith.optim.offload_release import remove_hooks


class CommonOptimizer(Optimizer):
    """A public class also derives from torch's class of its name, since accelerate and others pick an update rule by
    `isinstance`. None of that class's code runs: this one comes first, and calls `Optimizer` directly.

    `grad_norm` is the last step's gradient norm, unscaled and before clipping, if `max_grad_norm` is set.
    """

    _rule: ClassVar[str]
    # The attributes that a copy or a pickle keeps, beside torch's.
    _options: ClassVar[tuple[str, ...]]
    # GradScaler then leaves unscaling and skipping to the step.
    _step_supports_amp_scaling = True
    grad_norm: torch.Tensor | None = None

    def __init__(self, params: Any, defaults: Group) -> None:
        self._given: set[int] = set()
        Optimizer.__init__(self, params, defaults)

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in self._options}
        return Optimizer.__getstate__(self) | options | {checkpoints.FORMAT_KEY: checkpoints.FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls this for a copy, and for a checkpoint."""
        checkpoints.require_known_format(state)
        Optimizer.__setstate__(self, {name: value for name, value in state.items() if name != checkpoints.FORMAT_KEY})
        if not hasattr(self, "_given"):
            self._given = {id(param) for group in self.param_groups for param in group["params"]}

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            scalar_arguments(self._rule, self.defaults | param_group, len(self.param_groups))
        Optimizer.add_param_group(self, param_group)
        for param in self.param_groups[-1]["params"]:
            self._given.add(id(param))
            remove_hooks(param)

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.save(self)

    def _why_norm_is_partial(self) -> str | None:
        """An error's text if other ranks hold the rest of the gradients, with no device mesh to reach them by."""
        if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
            return None
        problem = "max_grad_norm would see only this rank's gradients"
        fix = "\n  fix: set max_grad_norm to None, and "
        for group_index, group in enumerate(self.param_groups):
            # It copies the keywords for its inner optimizer into the groups.
            if "max_grad_norm" in group:
                return f"{problem} under ZeroRedundancyOptimizer{fix}call torch.nn.utils.clip_grad_norm_"
            for index, param in enumerate(group["params"]):
                if getattr(param, "_is_flat_param", False) or getattr(param, "_fsdp_flattened", False):
                    kind, remedy = "a shard of FullyShardedDataParallel", "call the model's clip_grad_norm_"
                elif type(param) is torch.Tensor and param.ndim == 1 and id(param) not in self._given:
                    kind, remedy = "a flat partition, such as ZeRO swaps in", "set DeepSpeed's gradient_clipping"
                else:
                    continue
                return f"{problem}: {name_parameter(group, group_index, index)} is {kind}{fix}{remedy}"
        return None
