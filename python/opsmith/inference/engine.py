"""`init_inference`, and the engine that it returns."""

from typing import Any

import torch
from torch import nn

from opsmith import architectures
from opsmith.inference import generation, generation_options, native, quantizing, rotary, xtts
from opsmith.inference.forward import StackForward, accelerate_stack
from opsmith.inference.head import accelerate_head


class Engine(nn.Module):
    """Stands for the accelerated model, which is `module`."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.train(module.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Takes and returns what the model's `generate` does. Plain greedy search and sampling run in a faster loop."""
        model: Any = self.module
        runner = generation.runner_for(model)
        options = None if runner is None else generation_options.resolve(model, args, kwargs)
        if runner is None or options is None or not runner.reaches(options.longest_input, cached=options.use_cache):
            return model.generate(*args, **kwargs)
        # Resizing the vocabulary makes a new head.
        accelerate_head(model.lm_head, runner.sequences)
        return generation.generate(model, runner, options)


def init_inference(model: nn.Module, dtype: torch.dtype | None = None, weights: str | None = None) -> Engine:
    """Speeds up, in place, every GPT-2, Llama, Mistral, Qwen2 and Qwen3 inside `model`, and the `lm_head` beside each.

    The model is put in evaluation mode, and cast to `dtype` if one is given. It stays on its device.
    `weights` stores the blocks' matrices as "fp8_e4m3", "fp6_e3m2", "int8" or "int4", and the head as int8.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"init_inference needs a torch.nn.Module, but got a {type(model).__name__}")
    if dtype is not None and dtype not in native.FLOAT_TYPES:
        raise ValueError(f"dtype must be torch.float32, torch.float16, torch.bfloat16 or None, but is {dtype!r}")
    quantizing.check_format(weights)
    stacks = architectures.stacks_in(model)
    if not stacks:
        raise ValueError(f"{type(model).__name__} holds no transformers {architectures.NAMES}")

    # A build error should come now, before the model has changed.
    for device in {next(stack.parameters()).device for stack in stacks}:
        native.prepare(device)
    if weights is not None:
        quantizing.quantize_model(model, stacks, weights)
    quantizing.decode_in_state_dicts(model, stacks)
    if dtype is not None:
        with rotary.frequencies_kept(stacks):
            model.to(dtype)
    model.eval()
    for stack in stacks:
        accelerate_stack(stack)
    for parent in model.modules():
        xtts.accelerate_generate(parent)
        head = getattr(parent, "lm_head", None)
        for child in parent.children():
            if isinstance(head, nn.Module) and isinstance(child.forward, StackForward):
                accelerate_head(head, child.forward.sequences)
    return Engine(model)
