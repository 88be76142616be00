"""What torch.compile traces in place of a call to an op's function."""

from typing import Any

import torch

from opsmith import _bridge, loads, torch_operators
from opsmith.torch_operators import Gaps, Parameter

# Older versions cannot functionalise every kind of written argument, or keep the strides that the op was given.
_CAN_RECORD = torch.__version__ >= "2.8"

# What the bridge takes for each type, NumPy's scalars aside.
_TYPES: dict[str, tuple[type, ...]] = {
    "Tensor": (torch.Tensor,),
    "bool": (bool,),
    "int": (int,),
    "float": (int, float),
    "str": (str,),
}

break_graph: Any = torch._dynamo.graph_break if _CAN_RECORD else id


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _parameters_of(token: str, name: str, device: str) -> tuple[Parameter, ...] | str:
    """Or why a graph cannot hold the function. Builds the back end if need be."""
    try:
        parameters, result = _bridge.signature(loads.find(token).capsule, name, device)
    except (AttributeError, RuntimeError, ValueError) as error:
        # The tracer would report it as its own fault. The untraced call raises it again.
        return str(error)
    if result is not None or any(kind == "Handle" for _, kind, *_ in parameters):
        return f"{name} returns a value or takes a handle, which a graph cannot hold"
    if not any(written for _, _, written, *_ in parameters):
        return f"{name} writes no tensor, so a graph would drop the call"
    return parameters


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _operator_for(token: str, name: str, device: str, gaps: Gaps) -> str:
    owner = loads.find(token)
    return torch_operators.register(owner, name, _bridge.signature(owner.capsule, name, device)[0], gaps)


def _is_list(value: Any) -> bool:
    return isinstance(value, (list, tuple))


def _device_of(values: list[Any]) -> str | None:
    for value in values:
        for item in value if _is_list(value) else [value]:
            if isinstance(item, torch.Tensor):
                return str(item.device)
    return None


def _fits(value: Any, parameter: Parameter) -> bool:
    _, kind, _, optional, is_list = parameter
    if is_list != _is_list(value):
        return False
    return all(optional if item is None else isinstance(item, _TYPES[kind]) for item in (value if is_list else [value]))


def record_call(token: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Puts the call into the graph, or returns why it cannot. A wrong call is left for the bridge to explain."""
    if not _CAN_RECORD:
        return "opsmith's ops need torch 2.8 or newer to be part of a graph"
    device = _device_of([*args, *kwargs.values()])
    if device is None:
        return f"{name} was given no torch tensor"
    parameters = _parameters_of(token, name, device)
    if isinstance(parameters, str):
        return parameters

    values = [*args, *[kwargs[parameter[0]] for parameter in parameters[len(args) :] if parameter[0] in kwargs]]
    if not len(values) == len(parameters) == len(args) + len(kwargs):
        return f"{name} takes the arguments {', '.join([parameter[0] for parameter in parameters])}"
    for value, parameter in zip(values, parameters, strict=True):
        if not _fits(value, parameter):
            return f"{name} needs {'a list of ' * parameter[4]}{parameter[1]} for {parameter[0]}"

    gaps = []
    for index, value in enumerate(values):
        if _is_list(value):
            gaps += [(index, place) for place, item in enumerate(value) if item is None]
            values[index] = [item for item in value if item is not None]
    operator = _operator_for(token, name, device, tuple(gaps))
    # As in an eager call, autograd records nothing, and a parameter may be written.
    with torch.no_grad():
        getattr(torch.ops.opsmith, operator).default(*values)
    return None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def call_untraced(token: str, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return _bridge.function(loads.find(token).capsule, name)(*args, **kwargs)
