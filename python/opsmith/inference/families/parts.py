"""Reads the parts of a block. Each function raises UnsupportedError unless its part computes what a stock one does."""

import functools
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from opsmith.inference import native
from opsmith.inference.description import Norm, Projection, UnsupportedError

# By the op's names for them.
ACTIVATION_FUNCTIONS: dict[str, Any] = {
    "identity": torch.clone,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": torch.relu,
    "silu": functional.silu,
}
_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")


def require_class(part: Any, expected: type) -> Any:
    if type(part) is not expected:
        raise UnsupportedError(f"a {expected.__name__} was replaced by a {type(part).__name__}")
    return part


def parameter(part: nn.Module, name: str) -> nn.Parameter:
    found = part._parameters.get(name)
    if found is None or name in vars(part) or not native.can_read(found):
        raise UnsupportedError("its weights are not all plain float32, float16 or bfloat16 parameters on a CPU or GPU")
    return found


def projection(part: Any, expected: type = nn.Linear) -> Projection:
    bias = None if require_class(part, expected).bias is None else parameter(part, "bias")
    return Projection(parameter(part, "weight"), bias, transposed=expected is Conv1D)


def layer_norm(part: Any) -> Norm:
    return Norm(parameter(require_class(part, nn.LayerNorm), "weight"), parameter(part, "bias"), part.eps)


def table(part: Any, expected: type = nn.Embedding) -> Projection:
    if require_class(part, expected).max_norm is not None:
        raise UnsupportedError("an embedding has a max_norm")
    return Projection(parameter(part, "weight"), None, transposed=False)


@functools.cache
def _probe() -> tuple[Tensor, Tensor]:
    """Inputs, some large enough to show a clip, and each activation's results."""
    inputs = torch.tensor([-1e30, *(step / 2 for step in range(-12, 13)), 1e30], dtype=torch.float32, device="cpu")
    return inputs, torch.stack([function(inputs) for function in ACTIVATION_FUNCTIONS.values()])


def activation(mlp: Any) -> str:
    """It goes by results: transformers' classes come and go, and some keep their function in an attribute."""
    part: Any = next((getattr(mlp, name) for name in ("act_fn", "activation_fn", "act") if hasattr(mlp, name)), None)
    kind, (inputs, results) = type(part), _probe()
    if kind in (nn.GELU, nn.ReLU, nn.SiLU) or (kind.__module__ == "transformers.activations" and not part._parameters):
        matches = torch.isclose(part(inputs.clone()), results, rtol=1e-5, atol=1e-5).all(1).tolist()
        for name in compress(ACTIVATION_FUNCTIONS, matches):
            return name
    raise UnsupportedError(f"there is no kernel for what its activation, a {kind.__name__}, computes")


def implementation_of(config: Any) -> str:
    return getattr(config, "_attn_implementation", None) or "eager"


def require_stock_attention(attention: Any, layer: int, config: Any) -> None:
    if implementation_of(config) not in _IMPLEMENTATIONS:
        raise UnsupportedError("its attention function was replaced")
    if not getattr(attention, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        raise UnsupportedError("its attention looks both ways")
    if getattr(attention, "attn_logit_softcapping", None) is not None:
        raise UnsupportedError("its attention scores are soft-capped")
    if vars(getattr(attention, "config", config)) != vars(config):
        raise UnsupportedError("a block has a config of its own")
    # It names the block's layer of the cache.
    if attention.layer_idx != layer:
        raise UnsupportedError(f"block {layer} has the layer_idx {attention.layer_idx}")
    # Where there is one, eager attention takes its mask from it.
    mask = attention._buffers.get("bias")
    is_read = mask is not None and implementation_of(config) == "eager" and not mask.is_meta
    if is_read and not torch.equal(mask, torch.ones_like(mask).tril()):
        raise UnsupportedError("the causal mask that a block holds was changed")


def scale_of(attention: Any, config: Any) -> float:
    if hasattr(attention, "scaling"):
        return float(attention.scaling)
    # The versions without that attribute apply the two scaling options in eager attention only.
    if implementation_of(config) != "eager" or not hasattr(attention, "scale_attn_weights"):
        return float(attention.head_dim**-0.5)
    scale: float = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    return scale / (attention.layer_idx + 1) if attention.scale_attn_by_inverse_layer_idx else scale


def require_no_noise(*owners: nn.Module) -> None:
    """Dropout, as a module or as a rate, and a router's jitter."""
    for owner in owners:
        for name, part in (owner._modules | vars(owner)).items():
            if not name.endswith(("drop", "dropout", "jitter_noise")) or part is None or type(part) is nn.Identity:
                continue
            holder, rate = (owner, part) if isinstance(part, int | float) else (part, require_class(part, nn.Dropout).p)
            if holder.training and rate > 0:
                raise UnsupportedError("it is in training mode")
