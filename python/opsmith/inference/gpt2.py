"""The GPT-2 family: where a `GPT2Model` keeps its parts."""

from typing import Any

from torch import nn
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP, GPT2Attention, GPT2Block
from transformers.pytorch_utils import Conv1D

from opsmith.inference import native
from opsmith.inference.family import BlockDescription, Projection, StackDescription, UnsupportedError
from opsmith.inference.override import has_own_forward, is_hooked
from opsmith.inference.weights import lay_out

# The attributes, of parts and of the config, that `describe` reads.
SETTINGS = (
    "eps",
    "p",
    "training",
    "scaling",
    "scale_attn_weights",
    "scale_attn_by_inverse_layer_idx",
    "layer_idx",
    "is_causal",
    "_attn_implementation_internal",
)

# By class name, as the classes come and go between versions.
_ACTIVATIONS = {
    "NewGELUActivation": "gelu_tanh",
    "FastGELUActivation": "gelu_tanh",
    "AccurateGELUActivation": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "GELUTanh": "gelu_tanh",
    "GELUActivation": "gelu",
    "QuickGELUActivation": "quick_gelu",
    "ReLU": "relu",
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "LinearActivation": "identity",
}
_ATTENTION_CLASSES = ("GPT2Attention", "GPT2SdpaAttention", "GPT2FlashAttention2")


_IMPLEMENTATIONS = ("eager", "sdpa", "flash_attention", "flex_attention")


def _require_class(part: Any, expected: type) -> Any:
    if type(part) is not expected:
        raise UnsupportedError(f"a {expected.__name__} was replaced by a {type(part).__name__}")
    return part


def _parameters_of(part: nn.Module) -> tuple[nn.Parameter, nn.Parameter]:
    weight, bias = part._parameters.get("weight"), part._parameters.get("bias")
    if weight is None or bias is None or not (native.can_read(weight) and native.can_read(bias)):
        raise UnsupportedError("its weights are not all plain float32, float16 or bfloat16 parameters on a CPU or GPU")
    return weight, bias


def _norm(part: Any) -> nn.LayerNorm:
    norm: nn.LayerNorm = _require_class(part, nn.LayerNorm)
    _parameters_of(norm)
    return norm


def _projection(part: Any) -> Projection:
    return Projection(*_parameters_of(_require_class(part, Conv1D)), transposed=True)


def _activation(part: Any) -> str:
    kind = type(part)
    if kind is nn.GELU:
        return "gelu_tanh" if part.approximate == "tanh" else "gelu"
    if kind.__module__ not in ("transformers.activations", nn.ReLU.__module__) or kind.__name__ not in _ACTIVATIONS:
        raise UnsupportedError(f"there is no kernel for the activation {kind.__name__}")
    return _ACTIVATIONS[kind.__name__]


def _scale(attention: Any, implementation: str) -> float:
    if hasattr(attention, "scaling"):
        return float(attention.scaling)
    # The versions without that attribute apply the two scaling options in eager attention only.
    if implementation != "eager":
        return float(attention.head_dim**-0.5)
    scale: float = attention.head_dim**-0.5 if attention.scale_attn_weights else 1.0
    return scale / (attention.layer_idx + 1) if attention.scale_attn_by_inverse_layer_idx else scale


def _require_no_dropout(*parts: Any) -> None:
    for part in parts:
        if type(part) is not nn.Identity and _require_class(part, nn.Dropout).training and part.p > 0:
            raise UnsupportedError("it is in training mode")


def _block(block: Any, implementation: str) -> BlockDescription:
    attention = _require_class(block, GPT2Block).attn
    if type(attention).__module__ != GPT2Attention.__module__ or type(attention).__name__ not in _ATTENTION_CLASSES:
        _require_class(attention, GPT2Attention)
    if not implementation.startswith(_IMPLEMENTATIONS) or not getattr(attention, "is_causal", True):
        raise UnsupportedError("its attention function was replaced")
    mlp = _require_class(block.mlp, GPT2MLP)
    _require_no_dropout(attention.attn_dropout, attention.resid_dropout, mlp.dropout)
    return BlockDescription(
        attention_norm=_norm(block.ln_1),
        qkv=_projection(attention.c_attn),
        output=_projection(attention.c_proj),
        scale=_scale(attention, implementation),
        mlp_norm=_norm(block.ln_2),
        up=_projection(mlp.c_fc),
        down=_projection(mlp.c_proj),
        activation=_activation(mlp.act),
    )


def describe(model: Any) -> StackDescription:
    """Raises UnsupportedError unless the blocks compute what stock ones do."""
    hooked_everywhere = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    parts = (*model.h.modules(), model.ln_f)
    if hooked_everywhere or any(map(is_hooked, parts)):
        raise UnsupportedError("a part of a block is hooked")
    if any(map(has_own_forward, parts)):
        raise UnsupportedError("the forward method of a part of a block was replaced")
    implementation = getattr(model.config, "_attn_implementation", None) or "eager"
    blocks = [_block(block, implementation) for block in model.h]
    final_norm = _norm(model.ln_f)
    shapes = {(block.attn.num_heads, block.attn.head_dim) for block in model.h}
    if len(shapes) != 1:
        raise UnsupportedError("its blocks do not all have the same heads")
    if len({parameter.device for part in parts for parameter in part.parameters(recurse=False)}) != 1:
        raise UnsupportedError("its blocks are spread over several devices")
    return StackDescription(blocks, final_norm, *shapes.pop())


def restore_layout(model: nn.Module) -> None:
    for part in model.modules():
        if type(part) is Conv1D and native.can_read(part._parameters.get("weight")):
            lay_out(part.weight)
