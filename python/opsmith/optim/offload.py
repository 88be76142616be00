"""AdamW for a model on the GPU, with its master weights and moments in host memory."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from opsmith.optim import checkpoints, clipping, offload_state
from opsmith.optim.common import CommonOptimizer
from opsmith.optim.hyperparameters import Group, name_parameter, scalar_arguments
from opsmith.optim.native import on_device
from opsmith.optim.offload_gradient import HostGradient, ReleasedGradient
from opsmith.optim.offload_memory import ALIGNMENT
from opsmith.optim.offload_pipeline import Pipeline
from opsmith.optim.offload_plan import Job
from opsmith.optim.offload_release import Releaser, reclaim, remove_hooks
from opsmith.optim.overlap import find_overlaps

_HOST = torch.device("cpu")


class _Active(NamedTuple):
    """A parameter that has a gradient."""

    param: torch.Tensor
    group_index: int
    grad: torch.Tensor | HostGradient


class OffloadAdamW(CommonOptimizer, torch.optim.AdamW):
    """torch.optim.AdamW's arguments, of which `foreach`, `capturable` and `fused` change nothing, and three more.

    max_grad_norm: clips the gradients' total norm inside the step, and leaves the norm in `grad_norm`.
    release_gradients: moves each gradient to the host during backward, and leaves in `.grad` a tensor with no memory.
    chunk_bytes: how much travels in one copy; a power of two.
    """

    _rule = "adamw"
    _options = ("max_grad_norm", "_releases", "_chunk_bytes")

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
        self._releaser = Releaser(self._chunk_bytes)
        self._pipelines: dict[torch.device, Pipeline] = {}

    def _params(self) -> list[torch.Tensor]:
        return [param for group in self.param_groups for param in group["params"]]

    def _watch(self, params: Iterable[torch.Tensor]) -> None:
        for param in params if self._releases else ():
            self._releaser.watch(param)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._watch(self.param_groups[-1]["params"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_releaser"):
            self._start()
            for param in self._params():
                remove_hooks(param)
            self._watch(self._params())
        # Their plans would keep the former state alive.
        self._pipelines.clear()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        checkpoints.load(self, state_dict, self._rule, offload_state.allocate)

    def stop_releasing(self) -> None:
        """Brings the gradients back to the GPU, and leaves them there from now on."""
        self._releases = False
        for param in self._params():
            remove_hooks(param)
            reclaim(param)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._drop_released()
        super().zero_grad(set_to_none)

    def _drop_released(self) -> None:
        self._releaser.drain()
        for param in self._params():
            # One from backward(create_graph=True) stayed on the device, but is cleared with the rest.
            has_graph = self._releases and param.grad is not None and param.grad.requires_grad
            if has_graph or isinstance(param.grad, ReleasedGradient):
                param.grad = None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with clipping.forgetting_scale_on_error(self):
            with torch.enable_grad():
                loss = None if closure is None else closure()
            # State made in inference mode could not be written outside it.
            with torch.inference_mode(False), torch.no_grad():
                self._step()
                self._drop_released()
        return loss

    def _step(self) -> None:
        self._releaser.drain()
        groups = [scalar_arguments(self._rule, group, index) for index, group in enumerate(self.param_groups)]
        max_grad_norm = clipping.check_max_norm(self.max_grad_norm)
        if max_grad_norm is not None and (partial := self._why_norm_is_partial()):
            raise ValueError(partial)
        active = self._check()
        if not active:
            return
        scaling = clipping.scaling_for(self, _summarise(active), max_grad_norm)
        self.grad_norm = scaling.norm
        if scaling.skip is not None and scaling.skip:
            return
        fixed = {"grad_factor": on_device(scaling.grad_factor, _HOST), "skip": None, "step": 0, "seed": -1}
        arguments = [
            group | fixed | {"lr_factor": on_device(group["lr_factor"], _HOST), "dry_run": False} for group in groups
        ]
        jobs = [self._make_job(*each) for each in active]
        self._run(jobs, arguments)
        for job in jobs:
            job.step.add_(1)

    def _check(self) -> list[_Active]:
        active = {}
        for group_index, group in enumerate(self.param_groups):
            keys = offload_state.state_keys(group)
            for index, param in enumerate(group["params"]):
                if (grad := self._releaser.gradient_of(param)) is None:
                    continue
                fault = offload_state.find_fault(param, grad if isinstance(grad, torch.Tensor) else None)
                if fault := fault or offload_state.find_state_fault(param, self.state.get(param, {}), keys):
                    raise ValueError(f"{self._name(group_index, index)} {fault}")
                active[group_index, index] = _Active(param, group_index, grad)
        for one, other, *_ in find_overlaps({place: each.param for place, each in active.items()}):
            if active[one].param is active[other].param:
                raise ValueError(f"{self._name(*other)} is listed twice\n  fix: list it once")
            raise ValueError(
                f"{self._name(*other)} shares its memory with another\n"
                "  fix: tie weights by using one Parameter in both places"
            )
        return list(active.values())

    def _name(self, group_index: int, index: int) -> str:
        return name_parameter(self.param_groups[group_index], group_index, index)

    def _make_job(self, param: torch.Tensor, group_index: int, grad: torch.Tensor | HostGradient) -> Job:
        state, keys = self.state[param], offload_state.state_keys(self.param_groups[group_index])
        offload_state.settle(param, state, keys)
        tensors = {name: state[key] for name, key in keys.items()}
        if isinstance(grad, HostGradient):
            return Job(param, group_index, grad.buffer.pieces, grad.buffer.like.dtype, tensors, state["step"])
        return Job(param, group_index, grad, grad.dtype, tensors, state["step"])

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


def _summarise(active: Iterable[_Active]) -> Iterable[clipping.Gradients]:
    """Host tensors with the gradients' total norm. torch measures on the GPU, so the op needs no CUDA back end."""
    on_host: list[torch.Tensor] = []
    norms: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
    for param, _, grad in active:
        if isinstance(grad, HostGradient):
            norms[param.device] += grad.norms
        elif grad.is_cpu:
            on_host.append(grad)
        else:
            norms[param.device].append(torch.linalg.vector_norm(grad, dtype=torch.float32))
    yield clipping.Gradients(on_host + [torch.stack(each).cpu() for each in norms.values() if each], _HOST)
