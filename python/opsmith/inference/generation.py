"""Our own loop for greedy search and sampling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GPT2LMHeadModel

from opsmith.inference import versions
from opsmith.inference.family import UnsupportedError
from opsmith.inference.forward import StackForward
from opsmith.inference.generation_options import Options
from opsmith.inference.gpt2_call import check_indices, too_long
from opsmith.inference.override import is_hooked
from opsmith.inference.runner import Request, Runner
from opsmith.inference.sampling import Progress, Sampler

# What the loop does in the model's place.
REPLACED_METHODS = (
    "forward",
    "generate",
    "prepare_inputs_for_generation",
    "_get_logits_processor",
    "_get_stopping_criteria",
    "_update_model_kwargs_for_generation",
    "_sample",
)


def runner_for(model: Any) -> Runner | None:
    """None unless the model generates exactly as a stock GPT2LMHeadModel does."""
    if not isinstance(model, GPT2LMHeadModel):
        return None
    stack: Any = model.transformer
    customised = any(
        name in vars(model) or getattr(type(model), name, None) is not getattr(GPT2LMHeadModel, name, None)
        for name in REPLACED_METHODS
    )
    if customised or is_hooked(model) or is_hooked(stack) or getattr(model.config, "is_causal", None) is False:
        return None
    if not isinstance(stack.forward, StackForward) or not all(
        isinstance(each, nn.Embedding) for each in (stack.wte, stack.wpe)
    ):
        return None
    try:
        return stack.forward.bind()[1]
    except UnsupportedError:
        return None


@torch.no_grad()
def generate(model: Any, runner: Runner, options: Options) -> Tensor:
    stack, device = model.transformer, runner.stack.device
    prompt = options.prompt.to(device)
    sequences, length = prompt.shape
    check_indices(stack.wte, prompt, "token")
    kept = torch.ones_like(prompt, dtype=torch.bool) if options.mask is None else options.mask.to(device)
    counted = kept.cumsum(-1) - 1
    prompt_positions = counted.masked_fill(~kept, 0 if versions.COUNTS_FROM_LAST_POSITION else 1)
    last_positions = (prompt_positions if versions.COUNTS_FROM_LAST_POSITION else counted)[:, -1]
    longest = length if options.mask is None else int(counted.max()) + 1
    limit = stack.wpe.num_embeddings
    if longest > limit:
        raise too_long(longest, limit)

    # The last token is never fed back, so it needs no position.
    steps = min(options.most_tokens, limit - longest + 1)
    positions = last_positions + torch.arange(1, steps + 1, device=device)[:, None]
    mask = None if options.mask is None else torch.cat([kept, kept.new_ones((sequences, steps))], dim=1)

    def advance(ids: Tensor, at: Tensor, past: Any) -> tuple[Tensor, Any]:
        result = runner.run(Request(stack.drop(stack.wte(ids) + stack.wpe(at)), mask, past))
        return model.lm_head(result.hidden[:, -1]), result.key_values

    def after(step: int, picked: Tensor, past: Any) -> tuple[Tensor, Any]:
        fed = picked if pad_is_a_token else picked.masked_fill(picked == options.pad_token, 0)
        return advance(fed[:, None], positions[step, :, None], past)

    pad_is_a_token = 0 <= options.pad_token < stack.wte.num_embeddings
    result, finished = decode(runner, options, prompt, steps, lambda: advance(prompt, prompt_positions, None), after)
    if not finished and steps < options.most_tokens:
        raise too_long(longest + options.most_tokens - 1, limit)
    return result


def decode(
    runner: Runner,
    options: Options,
    prompt: Tensor,
    steps: int,
    first: Callable[[], tuple[Tensor, Any]],
    after: Callable[[int, Tensor, Any], tuple[Tensor, Any]],
) -> tuple[Tensor, bool]:
    """The prompt with up to `steps` more tokens, and whether every sequence has stopped.

    `first()` and `after(step, its tokens, cache)` give the next logits and cache.
    """
    tokens = prompt.new_empty((steps, len(prompt)))
    if options.streamer is not None:
        options.streamer.put(prompt.cpu())
    logits, cache = first()
    sampler = Sampler(runner.stack.op, options, prompt, logits.shape[-1])
    progress = Progress(options.streamer)
    for step in range(steps):
        picked = tokens[step]
        sampler.pick(logits.contiguous(), picked, forbid_stop=step < options.fewest_tokens)
        progress.add(picked, sampler.status)
        if progress.finished or step + 1 == steps:
            break
        logits, cache = after(step, picked, cache)
    progress.catch_up()

    if options.streamer is not None:
        options.streamer.end()
    return torch.cat([prompt, tokens[: progress.length].t()], dim=1).to(options.prompt.device), progress.finished
