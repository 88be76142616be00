"""The transformers models that `init_inference` runs. They are told by name, so nothing has to be imported."""

from typing import Any

# Each model type, and how the names of its classes start.
_PREFIXES = {"gpt2": "GPT2", "llama": "Llama", "mistral": "Mistral", "qwen2": "Qwen2", "qwen3": "Qwen3"}
NAMES = "GPT2Model, LlamaModel, MistralModel, Qwen2Model or Qwen3Model"

_STACKS = {(f"transformers.models.{kind}.modeling_{kind}", f"{prefix}Model") for kind, prefix in _PREFIXES.items()}


def stack_class_of(module: object) -> type | None:
    """The class, such as `LlamaModel`, that makes `module` a stack of blocks that we know."""
    return next((kind for kind in type(module).__mro__ if (kind.__module__, kind.__name__) in _STACKS), None)


def stacks_in(model: Any) -> list[Any]:
    return list(filter(stack_class_of, model.modules()))
