"""AdamW for a model on the GPU, with its master weights and moments in host memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.optim import Optimizer

from opsmith.optim import checkpoints, clipping, offload_state
from opsmith.optim.hyperparameters import Group, name_parameter, scalar_arguments
from opsmith.optim.native import on_device
from opsmith.optim.offload_memory import ALIGNMENT
from opsmith.optim.offload_pipeline import Pipeline
from opsmith.optim.offload_plan import Job
from opsmith.optim.offload_release import HostGradient, ReleasedGradients, layout_of, remove_hooks

_RULE = "adamw"
_SHARES_MEMORY = "shares its memory with another\n  fix: tie weights by using one Parameter in both places"
_HOST = torch.device("cpu")

Held = dict[torch.Tensor, HostGradient]


class OffloadAdamW(Optimizer):
    """torch.optim.AdamW's arguments, of which `foreach`, `capturable` and `fused` change nothing, and three more.

    max_grad_norm: clips the gradients' total norm inside the step, and leaves the norm in `grad_norm`.
    release_gradients: moves each gradient to the host during backward, so that `.grad` stays None.
    chunk_bytes: how much travels in one copy; a power of two.
    """

    # GradScaler then leaves unscaling and skipping to the step.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        release_gradients: bool = False,
        chunk_bytes: int = 2**23,
    ) -> None:
        if not isinstance(chunk_bytes, int) or chunk_bytes < ALIGNMENT or chunk_bytes.bit_count() != 1:
            raise ValueError(f"chunk_bytes is {chunk_bytes!r}\n  fix: set it to a power of two, {ALIGNMENT} or more")
        self.max_grad_norm = clipping.check_max_norm(max_grad_norm)
        self._releases, self._chunk_bytes = bool(release_gradients), chunk_bytes
        self._start()
        rule = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "decoupled_weight_decay": True}
        switches = {"amsgrad": amsgrad, "maximize": maximize, "differentiable": differentiable}
        super().__init__(params, {**rule, **switches, "foreach": foreach, "capturable": capturable, "fused": fused})

    def _start(self) -> None:
        """Makes all that a copy of the optimizer does not inherit."""
        self.grad_norm: torch.Tensor | None = None
        self._released = ReleasedGradients(self._chunk_bytes, measure=self.max_grad_norm is not None)
        self._pipelines: dict[torch.device, Pipeline] = {}

    def _adopt(self, group: Group) -> None:
        for param in group["params"]:
            remove_hooks(param)
            if self._releases:
                self._released.watch(param)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            scalar_arguments(_RULE, self.defaults | param_group, len(self.param_groups))
        super().add_param_group(param_group)
        self._adopt(self.param_groups[-1])

    def __getstate__(self) -> dict[str, Any]:
        options = {name: getattr(self, name) for name in ("max_grad_norm", "_releases", "_chunk_bytes")}
        return super().__getstate__() | options

    def __setstate__(self, state: dict[str, Any]) -> None:
        """torch calls this for a copy, and for a checkpoint."""
        super().__setstate__(state)
        if not hasattr(self, "_released"):
            self._start()
            for group in self.param_groups:
                self._adopt(group)
        # Their plans would keep the former state alive.
        self._pipelines.clear()

    def state_dict(self) -> dict[str, Any]:
        return checkpoints.save(self)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoints.load(self, state_dict, _RULE, offload_state.allocate)

    def stop_releasing(self) -> None:
        """Leaves gradients on the GPU from now on, as another library's optimizer needs."""
        self._releases = False
        for group in self.param_groups:
            self._adopt(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._released.forget()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with clipping.forgetting_scale_on_error(self):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            # State made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                self._step()
        return loss

    def _step(self) -> None:
        held = self._released.pending()
        if held and hasattr(self, "found_inf"):
            raise ValueError(
                "GradScaler cannot see gradients that were released\n  fix: train in bfloat16 without it, or pass "
                "release_gradients=False"
            )
        groups = [scalar_arguments(_RULE, group, index) for index, group in enumerate(self.param_groups)]
        active = self._check(held)
        if not active:
            return
        scaling = clipping.scaling_for(self, _summarise(active, held), clipping.check_max_norm(self.max_grad_norm))
        self.grad_norm = scaling.norm
        if scaling.skip is not None and scaling.skip:
            return
        fixed = {"grad_factor": on_device(scaling.grad_factor, _HOST), "skip": None, "step": 0, "seed": -1}
        arguments = [
            group | fixed | {"lr_factor": on_device(group["lr_factor"], _HOST), "dry_run": False} for group in groups
        ]
        jobs = [self._make_job(param, group_index, held.get(param)) for param, group_index in active.items()]
        self._run(jobs, arguments)
        for job in jobs:
            job.step.add_(1)
        # model.zero_grad(), which many loops call, cannot reach them.
        self._released.forget()

    def _check(self, held: Held) -> dict[torch.Tensor, int]:
        """The parameters that have a gradient, each with its group's index."""
        active = {}
        addresses = set()
        for group_index, group in enumerate(self.param_groups):
            keys = offload_state.state_keys(group)
            for index, param in enumerate(group["params"]):
                if param.grad is None and param not in held:
                    continue
                fault = (
                    offload_state.find_fault(param, param.grad)
                    or offload_state.find_state_fault(param, self.state.get(param, {}), keys)
                    or _find_conflict(param, held.get(param))
                    or (param in active and "is listed twice\n  fix: list it once")
                    or (param.numel() and (param.device, param.data_ptr()) in addresses and _SHARES_MEMORY)
                )
                if fault:
                    raise ValueError(f"{name_parameter(group, group_index, index)} {fault}")
                active[param] = group_index
                addresses.add((param.device, param.data_ptr()))
        return active

    def _make_job(self, param: torch.Tensor, group_index: int, held: HostGradient | None) -> Job:
        state, keys = self.state[param], offload_state.state_keys(self.param_groups[group_index])
        offload_state.settle(param, state, keys)
        tensors = {name: state[key] for name, key in keys.items()}
        if held is not None:
            return Job(param, group_index, held.pieces, held.dtype, tensors, state["step"])
        assert param.grad is not None
        return Job(param, group_index, param.grad, param.grad.dtype, tensors, state["step"])

    def _run(self, jobs: list[Job], arguments: list[dict[str, Any]]) -> None:
        by_device = defaultdict(list)
        for job in jobs:
            if job.param.numel():
                by_device[job.param.device].append(job)
        # All is allocated before anything is written.
        for device, own in by_device.items():
            if device not in self._pipelines:
                self._pipelines[device] = Pipeline(device, self._chunk_bytes)
            self._pipelines[device].prepare(own)
        for device, own in by_device.items():
            self._pipelines[device].run(own, arguments)


def _find_conflict(param: torch.Tensor, held: HostGradient | None) -> str | None:
    if held is not None and held.layout != layout_of(param):
        return "was moved, cast or reshaped after its gradient was released\n  fix: call optimizer.zero_grad()"
    if held is not None and param.grad is not None:
        return (
            "was given a .grad after its gradient was released, as DistributedDataParallel does\n"
            "  fix: pass release_gradients=False"
        )
    return None


def _summarise(params: Iterable[torch.Tensor], held: Held) -> Iterable[clipping.Gradients]:
    """Host tensors with the gradients' total norm. torch measures on the GPU, so the op needs no CUDA back end."""
    on_host: list[torch.Tensor] = []
    norms: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for param in params:
        if param in held and held[param].norms:
            norms[param.device] += held[param].norms
        elif param in held:
            on_host += held[param].pieces
        elif param.grad is not None and param.is_cpu:
            on_host.append(param.grad)
        else:
            norms[param.device].append(torch.linalg.vector_norm(param.grad, dtype=torch.float32))
    yield clipping.Gradients(on_host + [torch.stack(each).cpu() for each in norms.values()], _HOST)
