"""What can be offloaded, and a parameter's state in host memory."""

from typing import Any

import torch

from opsmith.optim.checkpoints import MASTER, State
from opsmith.optim.hyperparameters import Group, moment_keys, to_number
from opsmith.optim.native import COUNT_TYPE, FLOAT_TYPES, is_capturing
from opsmith.optim.offload_memory import is_dense, is_laid_out_as
from opsmith.optim.shards import is_distributed


def find_fault(param: torch.Tensor, grad: torch.Tensor | None) -> str | None:
    """Why a parameter cannot be stepped, in words that follow its name."""
    if is_distributed(param):
        return "is a DTensor\n  fix: use opsmith.optim.AdamW, with FSDP2's CPUOffloadPolicy to offload it"
    if param.device.type not in ("cpu", "cuda"):
        return f"is on {param.device}\n  fix: move it to a CUDA device or the CPU"
    if is_capturing(param.device):
        return "is stepped by the CPU, which a CUDA graph cannot capture\n  fix: use opsmith.optim.AdamW"
    if param.dtype not in FLOAT_TYPES:
        return f"is {param.dtype}\n  fix: make it float32, float16 or bfloat16"
    if param.layout != torch.strided or not is_dense(param):
        return "does not fill one run of memory\n  fix: param.data = param.data.to_dense().contiguous()"
    if grad is not None and grad.layout != torch.strided:
        return "has a sparse gradient\n  fix: pass sparse=False to its module, or use torch.optim.SparseAdam"
    if grad is not None and (grad.shape != param.shape or grad.device != param.device or grad.dtype not in FLOAT_TYPES):
        return (
            f"has shape {list(param.shape)} on {param.device}, and a {grad.dtype} gradient of shape "
            f"{list(grad.shape)} on {grad.device}\n  fix: call zero_grad() after changing a parameter"
        )
    if param.numel() and any(tensor.data_ptr() == 0 for tensor in (param, grad) if tensor is not None):
        return "or its gradient has no memory\n  fix: step it while its storage is allocated"
    return None


def state_keys(group: Group) -> dict[str, str]:
    """The state's keys, by the names of the op's arguments."""
    return {"masters": MASTER} | {name: key for name, key in moment_keys("adamw", group)._asdict().items() if key}


def find_state_fault(param: torch.Tensor, state: State, keys: dict[str, str]) -> str | None:
    fix = "\n  fix: delete its entry in optimizer.state, to start it afresh"
    for key in keys.values():
        value = state.get(key, param)
        if not isinstance(value, torch.Tensor) or value.shape != param.shape:
            found = f"has shape {list(value.shape)}" if isinstance(value, torch.Tensor) else f"is {value!r}"
            return f"has shape {list(param.shape)}, but its {key} {found}{fix}"
    try:
        to_number("step", state.get("step", 0))
    except ValueError:
        return f"has the step count {state['step']!r}{fix}"
    return None


def allocate(param: torch.Tensor, key: str, _saved: torch.dtype | None = None) -> torch.Tensor:
    if key == "step":
        return torch.empty((), dtype=COUNT_TYPE, device="cpu")
    return torch.empty_like(param, dtype=torch.float32, device="cpu")


def settle(param: torch.Tensor, state: State, keys: dict[str, str]) -> None:
    """Makes what is missing, and brings back what someone has moved, cast or laid out differently.

    A new master is zero. It does not round to the parameter, so the step replaces it with the parameter.
    """
    if not (_is_on_host(state.get("step"), COUNT_TYPE) and state["step"].ndim == 0):
        state["step"] = allocate(param, "step").fill_(float(state.get("step", 0)))
    for key in keys.values():
        if key not in state:
            state[key] = allocate(param, key).zero_()
        elif not (_is_on_host(state[key], torch.float32) and is_laid_out_as(state[key], param)):
            state[key] = allocate(param, key).copy_(state[key])


def _is_on_host(value: Any, dtype: torch.dtype) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cpu and value.dtype == dtype
