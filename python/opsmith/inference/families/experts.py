"""Binds a mixture of experts. transformers 4 has a list of MLPs, and transformers 5 two 3-D parameters."""

from typing import Any

from torch import nn

from opsmith.inference import native
from opsmith.inference.description import Mixture, Projection, UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.matrix import bind_listed_experts, bind_matrices, bind_stacked_experts

# They differ only in rounding.
_IMPLEMENTATIONS = (None, "auto", "eager", "batched_mm", "grouped_mm")
_PLAIN_FLAGS = {"has_gate": True, "is_concatenated": True} | dict.fromkeys(
    ("has_bias", "has_post_expert_norm", "is_transposed", "_is_expert_parallel"), False
)


def _require_plain(experts: Any, config: Any) -> None:
    if vars(experts.config) != vars(config) or config._experts_implementation not in _IMPLEMENTATIONS:
        raise UnsupportedError(f"its experts run the implementation {experts.config._experts_implementation!r}")
    if changed := [name for name, value in _PLAIN_FLAGS.items() if getattr(experts, name, value) != value]:
        raise UnsupportedError(f"the {changed[0]} of its experts was changed")


def bind_experts(family: Any, mlp: Any, norm: Any, config: Any) -> tuple[Any, Mixture]:
    """The op's layer, without any shared expert."""
    names = family.row.experts
    gate, experts = getattr(mlp, names["router"]), getattr(mlp, names["list"])
    if type(experts) is nn.ModuleList:
        mlps = [family.require(each, "MLP", "BlockSparseTop2MLP") for each in experts]
        router, routing, count = parts.projection(gate), mlp, mlp.num_experts
        up = [parts.projection(getattr(each, name)) for name in names["up"] for each in mlps]
        down = [parts.projection(getattr(each, names["down"])) for each in mlps]
        bind = bind_listed_experts
    else:
        mlps = [family.require(experts, "Experts")]
        _require_plain(experts, config)
        routing, count = family.require(gate, "TopKRouter"), experts.num_experts
        places = ((gate, "weight"), (experts, names["stacked_up"]), (experts, names["stacked_down"]))
        (router,), up, down = ([Projection(parts.parameter(*place), None, transposed=False)] for place in places)
        bind = bind_stacked_experts
    shared = [getattr(mlp, names["shared"])] if names["shared"] else []
    activation, *others = {parts.activation(each) for each in (*mlps, *shared)}
    if others or count != router.shape[0]:
        raise UnsupportedError("its experts differ in their activation, or are not as many as its num_experts")
    normalizes = bool(getattr(routing, names["normalizes"]["key"], names["normalizes"]["otherwise"]))
    matrices = (*bind_matrices([router]), bind(up, 2), *bind(down, 1))
    layer = native.load_op().experts_of(norm, *matrices, activation, routing.top_k, normalizes)
    return layer, Mixture(router, up, down, routing.top_k, activation)
