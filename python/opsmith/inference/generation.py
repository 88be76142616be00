"""Our own loop for greedy search and sampling."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import versions
from opsmith.inference.call import check_indices, too_long
from opsmith.inference.family import Rotation, UnsupportedError
from opsmith.inference.forward import StackForward
from opsmith.inference.generation_options import Options
from opsmith.inference.key_values import KeyValues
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
# What each step needs is made for so many steps at once, as a limit may be far beyond the stop token.
_STEPS_AT_ONCE = 256


def runner_for(model: Any) -> Runner | None:
    """None unless the model generates exactly as its family's stock language model does."""
    stack: Any = getattr(model, "base_model", None)
    forward = getattr(stack, "forward", None)
    if not isinstance(forward, StackForward) or not isinstance(model, forward.family.generator_class):
        return None
    customised = any(
        name in vars(model)
        or getattr(type(model), name, None) is not getattr(forward.family.generator_class, name, None)
        for name in REPLACED_METHODS
    )
    if customised or is_hooked(model) or is_hooked(stack) or getattr(model.config, "is_causal", None) is False:
        return None
    if not all(isinstance(table, nn.Embedding) for table in forward.family.tables(stack)):
        return None
    try:
        return forward.bind()[1]
    except UnsupportedError:
        return None


class _Steps:
    """Feeds the model a prompt and then its own tokens. Each call gives the next logits and the cache."""

    def __init__(self, model: Any, runner: Runner, options: Options, prompt: Tensor) -> None:
        self._stack, self._head, self._runner, self._prompt = model.base_model, model.lm_head, runner, prompt
        self._family = self._stack.forward.family
        table = self._family.tables(self._stack)[0]
        check_indices(table, prompt, "token")
        self._pad_to_hide = None if 0 <= options.pad_token < table.num_embeddings else options.pad_token

        self._mask = None if options.mask is None else options.mask.to(prompt.device)
        kept = torch.ones_like(prompt, dtype=torch.bool) if self._mask is None else self._mask
        counted = kept.cumsum(-1) - 1
        self._prompt_positions = counted.masked_fill(~kept, 0 if versions.COUNTS_FROM_LAST_POSITION else 1).contiguous()
        self._last_positions = (self._prompt_positions if versions.COUNTS_FROM_LAST_POSITION else counted)[:, -1:]
        self.longest = prompt.shape[1] if self._mask is None else int(counted.max()) + 1
        self._positions: tuple[Tensor, ...] = ()
        self._rotation: Rotation | None = None

    def first(self) -> tuple[Tensor, Any]:
        return self._advance(self._prompt, self._prompt_positions, None)

    def after(self, step: int, picked: Tensor, past: KeyValues) -> tuple[Tensor, Any]:
        if step % _STEPS_AT_ONCE == 0:
            ahead = torch.arange(step + 1, step + 1 + _STEPS_AT_ONCE, device=picked.device)
            self._positions = (self._last_positions + ahead[:, None, None]).contiguous().unbind()
            if self._mask is not None:
                self._mask = torch.cat([self._mask, self._mask.new_ones((len(picked), _STEPS_AT_ONCE))], dim=1)
        if self._pad_to_hide is not None:
            picked = picked.masked_fill(picked == self._pad_to_hide, 0)
        return self._advance(picked.unsqueeze(1), self._positions[step % _STEPS_AT_ONCE], past)

    def _advance(self, ids: Tensor, positions: Tensor, past: KeyValues | None) -> tuple[Tensor, Any]:
        x = self._family.embed(self._stack, ids, positions)
        length = ids.shape[1] + (0 if past is None else past.length)
        result = self._runner.run(Request(x, self._mask, past, self._rotation_at(x, positions, length)))
        return self._head(result.hidden.select(1, -1)), result.key_values

    def _rotation_at(self, x: Tensor, positions: Tensor, length: int) -> Rotation | None:
        rotary, last = self._runner.stack.rotary, self._rotation
        if rotary is None:
            return None
        if last is not None and length < rotary.steady_below:
            return Rotation(positions, last.frequencies, last.amplitude)
        self._rotation = rotary.at(x, positions, length)
        return self._rotation


@torch.no_grad()
def generate(model: Any, runner: Runner, options: Options) -> Tensor:
    prompt = options.prompt.to(runner.stack.device)
    steps = _Steps(model, runner, options, prompt)
    # The last token is never fed back, so it needs no position. Only a table of positions has an end.
    needed = steps.longest + options.most_tokens - 1
    _, *position_tables = model.base_model.forward.family.tables(model.base_model)
    limit = min([needed, *(table.num_embeddings for table in position_tables)])
    if steps.longest > limit:
        raise too_long(steps.longest, limit)
    result, finished = decode(runner, options, prompt, limit - steps.longest + 1, steps.first, steps.after)
    if not finished and limit < needed:
        raise too_long(needed, limit)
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
    chunks: list[Tensor] = []
    if options.streamer is not None:
        options.streamer.put(prompt.cpu())
    logits, cache = first()
    sampler = Sampler(runner.stack.op, options, prompt, logits.shape[-1])
    progress = Progress(options.streamer, sampler.status)
    for step in range(steps):
        if step % _STEPS_AT_ONCE == 0:
            chunks.append(prompt.new_empty((_STEPS_AT_ONCE, len(prompt))))
        picked = chunks[-1][step % _STEPS_AT_ONCE]
        sampler.pick(logits.contiguous(), picked, forbid_stop=step < options.fewest_tokens)
        progress.mark_pick()
        # A GPU starts on the next step before the host knows whether it is needed.
        ahead = after(step, picked, cache) if picked.is_cuda and step + 1 < steps else None
        progress.read(picked)
        if progress.finished or step + 1 == steps:
            break
        logits, cache = ahead or after(step, picked, cache)

    if options.streamer is not None:
        options.streamer.end()
    tokens = torch.cat(chunks)[: progress.length]
    return torch.cat([prompt, tokens.t()], dim=1).to(options.prompt.device), progress.finished
