"""The stacks of blocks that `init_inference` runs. They are told by name, so nothing has to be imported."""

import json
from types import SimpleNamespace
from typing import Any

from opsmith import _bridge

_FAMILIES = {row["model_type"]: row for row in json.loads(_bridge.families())}
# The families of src/model, by the module and the name of each one's stack of blocks.
_STOCK = {
    (f"transformers.models.{row.package}.modeling_{row.package}", row.class_prefix + row.stack): row
    for row in (SimpleNamespace(**each, like=None) for each in _FAMILIES.values())
}
NAMES = " or ".join(", ".join(name for _, name in _STOCK).rsplit(", ", 1))
_TOKENS = ("bos_token_id", "eos_token_id", "pad_token_id")

_NAMES_OF_ONE = (
    *("token_table", "blocks", "final_norm"),
    *("attention_norm", "attention", "mlp_norm", "mlp", "output", "down"),
)
# How many names each may hold.
_NAMES_OF_SEVERAL = {"qkv": (1, 3), "head_norms": (0, 2), "up": (1, 2)}
_CHOICES: dict[str, tuple[object, ...]] = {"windows": ("none", "all", "by_layer"), "mrope": (False, True)}


def _declared_row(like: object, changes: dict[str, Any]) -> SimpleNamespace:
    if not isinstance(like, str) or like not in _FAMILIES:
        raise ValueError(f"like must be one of {', '.join(map(repr, _FAMILIES))}, but is {like!r}")
    for key, value in changes.items():
        if key in _NAMES_OF_ONE:
            fits, needed = isinstance(value, str) and value != "", "the name of an attribute"
        elif key in _NAMES_OF_SEVERAL:
            counts = _NAMES_OF_SEVERAL[key]
            fits = isinstance(value, list | tuple) and len(value) in counts and all(type(x) is str for x in value)
            needed = f"a list of {counts[0]} or {counts[1]} names"
        elif key in _CHOICES:
            fits, needed = value in _CHOICES[key], f"one of {', '.join(map(repr, _CHOICES[key]))}"
        else:
            known = ", ".join((*_NAMES_OF_ONE, *_NAMES_OF_SEVERAL, *_CHOICES))
            raise TypeError(f"declare_stack has no argument {key!r}\n  fix: use {known}")
        if not fits:
            raise ValueError(f"{key} must be {needed}, but is {value!r}")
    return SimpleNamespace(**(_FAMILIES[like] | {"mrope": False} | changes), like=like)


QWEN3_TTS = "qwen_tts.core.models.modeling_qwen3_tts"
# By class, or by its module and name.
_ROWS: dict[object, SimpleNamespace] = {
    **dict[object, SimpleNamespace](_STOCK.items()),
    (QWEN3_TTS, "Qwen3TTSTalkerModel"): _declared_row("qwen3", {"windows": "all", "mrope": True}),
    (QWEN3_TTS, "Qwen3TTSTalkerCodePredictorModel"): _declared_row("qwen3", {}),
}


def declare_stack(stack_class: type, like: str, **differences: Any) -> None:
    """Tells `init_inference` that a class computes what the stack of the family `like`, such as "llama", does.

    `differences` name the parts that it keeps under other attributes, as in `blocks="decoder_layers"`. A model of the
    class gets the kernels only if they agree with its own code in a trial.
    """
    if not (isinstance(stack_class, type) and hasattr(stack_class, "forward")):
        raise TypeError(f"declare_stack needs a subclass of torch.nn.Module, but got {stack_class!r}")
    if (stack_class.__module__, stack_class.__name__) in _STOCK:
        raise ValueError(f"{stack_class.__name__} needs no declaration")
    _ROWS[stack_class] = _declared_row(like, differences)


def row_of(kind: type) -> Any:
    """The names and kinds of the family's parts, or None. Its `like` is None unless the class was declared."""
    return _ROWS.get(kind) or _ROWS.get((kind.__module__, kind.__name__))


def stack_class_of(module: object) -> type | None:
    """The class, such as `LlamaModel`, that makes `module` a stack of blocks that we know."""
    return next(filter(row_of, type(module).__mro__), None)


def stacks_in(model: Any) -> list[Any]:
    return list(filter(stack_class_of, model.modules()))


def heads_beside(model: Any, stack: object) -> list[tuple[Any, Any]]:
    """Each module with an `lm_head` for the stack, and that head. A model of images and text has a module between."""
    base = row_of(stack_class_of(stack) or object).base
    owners = [each for each in model.modules() if each._modules.get("lm_head") is not None]
    children = [(*each.children(), *(each._modules.get(base) or each).children()) for each in owners]
    return [(each, each.lm_head) for each, near in zip(owners, children, strict=True) if stack in near]


def checkpoint_names(row: Any, path: str, parameter: Any) -> list[str]:
    """A checkpoint's names for a parameter or a buffer. A 3-D one of experts is their matrices, one after the other."""
    names = row.experts
    if names is None:
        return [path]
    path = path.replace(f".{row.mlp}.", f".{names['old_mlp'] or row.mlp}.")
    owner, _, leaf = path.rpartition(".")
    own = {names["stacked_up"]: names["up"], names["stacked_down"]: [names["down"]]}.get(leaf)
    return [path] if own is None else [f"{owner}.{x}.{name}.weight" for x in range(len(parameter)) for name in own]


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of config.json; or of its text model, if it is that of a model of text and images."""
    for name, row in _FAMILIES.items():
        if row["multimodal"] and row["multimodal"]["model_type"] == settings.get("model_type"):
            tokens = {key: value for key, value in settings.items() if key in _TOKENS and value is not None}
            return {**settings.get("text_config", {}), **tokens, "model_type": name}
    return settings
