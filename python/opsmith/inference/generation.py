"""Our own loop for greedy search and sampling."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import generation_options, versions
from opsmith.inference.caches import forms
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import Rotation, UnsupportedError
from opsmith.inference.families.call import check_indices, too_long
from opsmith.inference.generation_options import Options
from opsmith.inference.patching import modes, provenance, untouched
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.head import accelerate_head
from opsmith.inference.patching.override import override_of
from opsmith.inference.runner import Request, Runner
from opsmith.inference.sampling import Progress, Sampler

# What each step needs is made for so many steps at once, as a limit may be far beyond the stop token.
_STEPS_AT_ONCE = 256


def runner_for(model: Any, forward: StackForward) -> Runner:
    """Raises UnsupportedError unless only shipped code would run in the model's `generate`, with nobody watching."""
    stack = forward.__self__
    if modes.is_transforming() or vars(stack).get("forward") is not forward:
        raise UnsupportedError("it is being traced, or its stack's forward was replaced")
    runner: Runner = forward.bind()[1]
    around = [model, *(each for child in model.children() if child is not stack for each in child.modules())]
    untouched.require_no_hooks([stack, *around])
    # transformers finds its decoding method by a string.
    methods = [(type(model), name) for name in ("generate", "_sample", "_greedy_search") if hasattr(model, name)]
    code = provenance.provenance_of([*methods, *provenance.calling(type(model))])
    untouched.require_shipped_code([model], code)
    return runner


def _language_model_runner(model: Any, forward: StackForward) -> Runner:
    """The same for a model that our loop also embeds tokens and makes logits for."""
    if not isinstance(model, forward.family.generator_class):
        raise UnsupportedError(f"it is not a {forward.family.generator_class.__name__}")
    runner = runner_for(model, forward)
    head, tables = model.lm_head, forward.family.tables(forward.__self__)
    if type(head) is not nn.Linear or any(type(table) is not nn.Embedding for table in tables):
        raise UnsupportedError("its head or an embedding was replaced")
    untouched.require_shipped_code([head], provenance.provenance_of(provenance.calling(nn.Linear)))
    if getattr(model.config, "is_causal", None) is False:
        raise UnsupportedError("its attention looks both ways")
    if runner.stack.rope is not None:
        runner.stack.rope.require_usable()
    return runner


def generate(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What `model.generate` returns, from our loop where that computes the same."""
    forward = override_of(getattr(model, "base_model", None))
    if isinstance(forward, StackForward) and override_of(model) is None:
        try:
            runner = _language_model_runner(model, forward)
            options = generation_options.resolve(model, args, kwargs)
            if not runner.reaches(options.longest_input, cached=options.use_cache):
                raise UnsupportedError("its window or RoPE scaling needs transformers' handling of the cache")
        except UnsupportedError as reason:
            forward.stats.count("generate", "stock", str(reason))
        else:
            forward.stats.count("generate", "opsmith")
            # Resizing the vocabulary makes a new head.
            accelerate_head(model.lm_head)
            return _generate(model, forward, runner, options)
    return model.generate(*args, **kwargs)


class _Steps:
    """Feeds the model a prompt and then its own tokens. Each call gives the next logits and the cache."""

    def __init__(self, model: Any, forward: StackForward, runner: Runner, options: Options, prompt: Tensor) -> None:
        self._model, self._forward, self._runner, self._prompt = model, forward, runner, prompt
        self._stack, self._family = forward.__self__, forward.family
        self._may_change = options.may_change_the_model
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
        self._length = 0

    def first(self) -> tuple[Tensor, Any]:
        return self._advance(self._prompt, self._prompt_positions, None)

    def after(self, step: int, picked: Tensor, past: Any) -> tuple[Tensor, Any]:
        if step % _STEPS_AT_ONCE == 0:
            ahead = torch.arange(step + 1, step + 1 + _STEPS_AT_ONCE, device=picked.device)
            self._positions = (self._last_positions + ahead[:, None, None]).contiguous().unbind()
            if self._mask is not None:
                self._mask = torch.cat([self._mask, self._mask.new_ones((len(picked), _STEPS_AT_ONCE))], dim=1)
        if self._pad_to_hide is not None:
            picked = picked.masked_fill(picked == self._pad_to_hide, 0)
        return self._advance(picked.unsqueeze(1), self._positions[step % _STEPS_AT_ONCE], past)

    def _advance(self, ids: Tensor, positions: Tensor, past: Any) -> tuple[Tensor, Any]:
        if self._may_change and not (isinstance(past, KvCache | None) and self._is_unchanged()):
            return self._call_model(ids, positions, past)
        x = self._family.embed(self._stack, ids, positions)
        length = ids.shape[1] + (0 if past is None else past.length)
        result = self._runner.run(Request(x, self._mask, past, self._rotation_at(x, positions, length)))
        return self._model.lm_head(result.hidden.select(1, -1)), result.kv_cache

    def _is_unchanged(self) -> bool:
        self._rotation = None
        try:
            return _language_model_runner(self._model, self._forward) is self._runner
        except UnsupportedError:
            return False

    def _call_model(self, ids: Tensor, positions: Tensor, past: Any) -> tuple[Tensor, Any]:
        """The step as transformers' loop makes it."""
        dialect = self._family.dialect
        if isinstance(past, KvCache):
            self._length = past.length
            past = forms.TupleForm((), returns_tuples=dialect.returns_tuples).write(past)
        self._length += ids.shape[1]
        mask = ids.new_ones((len(ids), self._length)) if self._mask is None else self._mask[:, : self._length].long()
        inputs = {"attention_mask": mask, "position_ids": positions, dialect.cache_name: past}
        output = self._model(input_ids=ids, use_cache=True, return_dict=True, **inputs)
        return output.logits[:, -1], output[dialect.cache_name]

    def _rotation_at(self, x: Tensor, positions: Tensor, length: int) -> Rotation | None:
        rope, last = self._runner.stack.rope, self._rotation
        if rope is None:
            return None
        if last is not None and length < rope.steady_below:
            return Rotation(positions, last.frequencies, last.amplitude)
        self._rotation = rope.at(x, positions)
        return self._rotation


@torch.no_grad()
def _generate(model: Any, forward: StackForward, runner: Runner, options: Options) -> Tensor:
    prompt = options.prompt.to(runner.stack.device)
    steps = _Steps(model, forward, runner, options, prompt)
    # The last token is never fed back, so it needs no position. Only a table of positions has an end.
    needed = steps.longest + options.most_tokens - 1
    _, *position_tables = forward.family.tables(forward.__self__)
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
    # A GPU starts on the next step before the host knows whether it is needed.
    runs_ahead = prompt.is_cuda and not options.may_change_the_model
    for step in range(steps):
        if step % _STEPS_AT_ONCE == 0:
            chunks.append(prompt.new_empty((_STEPS_AT_ONCE, len(prompt))))
        picked = chunks[-1][step % _STEPS_AT_ONCE]
        sampler.pick(logits.contiguous(), picked, forbid_stop=step < options.fewest_tokens)
        progress.mark_pick()
        ahead = after(step, picked, cache) if runs_ahead and step + 1 < steps else None
        progress.read(picked)
        if progress.finished or step + 1 == steps:
            break
        logits, cache = ahead or after(step, picked, cache)

    if options.streamer is not None:
        options.streamer.end()
    tokens = torch.cat(chunks)[: progress.length]
    return torch.cat([prompt, tokens.t()], dim=1).to(options.prompt.device), progress.finished
