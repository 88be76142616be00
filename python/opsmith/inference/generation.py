"""A model's `generate`, with the C++ engine in the place of its loop. transformers still reads the options."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from opsmith.inference import versions
from opsmith.inference.caches import forms
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import Ends, UnsupportedError
from opsmith.inference.engine_loop import Loop
from opsmith.inference.families import parts
from opsmith.inference.generation_options import CACHE_NAMES, Prompts, decoding_of
from opsmith.inference.patching import provenance, stand_in, untouched
from opsmith.inference.patching.forward import StackForward
from opsmith.inference.patching.override import Override, has_own_method, override_of
from opsmith.inference.patching.watch import Watch

# From the rows' ids, embeddings and mask. It raises UnsupportedError if the model's `forward` would do something else.
Describe = Callable[[Tensor, Tensor | None, Tensor | None], tuple[Ends, Prompts]]


def _cannot_follow(option: str) -> RuntimeError:
    return RuntimeError(
        "a logits processor, stopping criterion or streamer has changed the model's modules or hooks, or the last "
        f"tokens, which opsmith cannot follow with {option}"
        "\n  fix: call type(model).generate(model, ...), which takes transformers' loop"
    )


class _Decode:
    """One call of a decoding method. Making one raises UnsupportedError if the stock method has to run."""

    def __init__(
        self, model: Any, forward: StackForward, describe: Describe, name: str, ids: Tensor, arguments: dict[str, Any]
    ) -> None:
        self._model, self._method = model, getattr(type(model), name)
        scorer = arguments["beam_scorer"]
        scoring = [] if scorer is None else [(type(scorer), "process"), (type(scorer), "finalize")]
        code = provenance.provenance_of([(type(model), name), *provenance.calling(type(model)), *scoring])
        untouched.require_shipped_code([model], code)
        decoding = decoding_of(model, ids, arguments)
        if "hidden_states" in decoding.outputs and getattr(model.config, "tie_last_hidden_states", None) is False:
            raise UnsupportedError("its last hidden state is to come before the final norm")
        cache = next(filter(lambda each: each is not None, map(arguments.get, CACHE_NAMES)), None)
        ends, prompts = describe(ids, arguments.get("inputs_embeds"), arguments.get("attention_mask"))
        self._loop = Loop(forward, ends, prompts, decoding)
        self._dialect = forward.family.dialect
        form = forms.form_of(cache, returns_tuples=self._dialect.returns_tuples)
        if form is None:
            raise UnsupportedError(f"its cache is a {type(cache).__name__} that manages its own memory")
        self._form, self._stock_cache = form, None
        self._stock_states: tuple[Any, ...] = ()
        self._watch = Watch(model) if self._loop.runs_users_code else None

    def _cache_from(self, dense: Tensor) -> Any:
        shape = self._loop.stack.cache_shape(dense.shape[2], self._form.limits(len(dense)))
        return self._form.write(KvCache.copied_from(shape, list(dense), dense.shape[4]))

    def _logits_after_a_change(self, ids: Tensor) -> Tensor | None:
        """Once the user's code has changed the model or the last tokens, its `forward` takes the other steps."""
        model, loop = self._model, self._loop
        if (edited := loop.was_edited()) and loop.penalizes:
            raise _cannot_follow("a repetition penalty")
        if self._stock_cache is None:
            if self._watch is None or (self._watch.unchanged(model) and not (edited or untouched.is_hooked(model))):
                return None
            if loop.decoding.beams or loop.decoding.guidance:
                raise _cannot_follow("beams or guidance")
            self._stock_cache = self._cache_from(loop.dense_cache())
        mask, cache_name = loop.mask_with(ids.shape[1] - loop.prompts.ids.shape[1]), self._dialect.cache_name
        inputs = {"attention_mask": mask, "position_ids": mask.sum(1, keepdim=True) - 1, cache_name: self._stock_cache}
        inputs["output_hidden_states"] = "hidden_states" in loop.outputs
        output = model(input_ids=ids[:, -1:], use_cache=True, return_dict=True, **inputs)
        self._stock_states += (output.hidden_states,)
        self._stock_cache = output[cache_name]
        logits: Tensor = output.logits[:, -1]
        return logits

    def run(self) -> Any:
        loop = self._loop
        sequences = loop.run(self._logits_after_a_change)
        if not loop.outputs:
            return sequences
        classes, beams = sys.modules[self._method.__module__], loop.decoding.beams
        scores, logits, hidden_states = map(loop.outputs.get, ("scores", "logits", "hidden_states"))
        if hidden_states and self._stock_states:
            hidden_states = hidden_states[: -len(self._stock_states)] + self._stock_states
        cache = self._cache_from(loop.outputs["cache"]) if self._stock_cache is None else self._stock_cache
        # By position, as the cache's name varies.
        rest = (None, hidden_states, cache)
        if beams is None:
            return classes.GenerateDecoderOnlyOutput(sequences, scores, logits, *rest)
        _, totals, rows = zip(*loop.hypotheses, strict=True)
        width = sequences.shape[1] if beams.like_scorer else max(map(len, rows))
        dtype = torch.int64 if beams.like_scorer else torch.int32
        indices = sequences.new_tensor([each + [-1] * (width - len(each)) for each in rows], dtype=dtype)
        sequence_scores = scores and sequences.new_tensor(totals, dtype=torch.float32)
        traced = None if beams.like_scorer and not scores else indices
        return classes.GenerateBeamDecoderOnlyOutput(sequences, sequence_scores, scores, logits, traced, *rest)


def generate(model: Any, forward: StackForward, args: Sequence[Any], kwargs: dict[str, Any], describe: Describe) -> Any:
    """What the `generate` of the model's class returns. `forward` is that of its stack."""
    kind, blocks, decoded = type(model), forward.__self__, []
    try:
        around = (each for child in model.children() if child is not blocks for each in child.modules())
        untouched.require_no_hooks([model, *around])
        if given := [name for name in (*CACHE_NAMES, "position_ids") if kwargs.get(name) is not None]:
            raise UnsupportedError(f"it was given {', '.join(given)}")
    except UnsupportedError as reason:
        forward.stats.count("generate", "stock", str(reason))
        return kind.generate(model, *args, **kwargs)

    def decode(name: str, positional: Sequence[Any], keywords: dict[str, Any], add_cache: Any) -> Any:
        decoded.append(name)
        ids, scorer, *_ = *positional, None
        # Before 4.41 there is a method for each way to decode, and it gets no config.
        implied = {"beam_scorer": scorer} | (
            {} if "generation_config" in keywords else {"do_sample": name == "_sample"}
        )
        try:
            ours = _Decode(model, forward, describe, name, ids, implied | keywords)
        except UnsupportedError as reason:
            forward.stats.count("generate", "stock", str(reason))
        else:
            forward.stats.count("generate", "opsmith")
            return ours.run()
        add_cache(keywords)
        return getattr(kind, name)(model, *positional, **keywords)

    result = stand_in.generate_with(decode, model, args, kwargs)
    if not decoded:
        forward.stats.count("generate", "stock", "its way of decoding is not greedy search, sampling or beam search")
    return result


def _forward_in(model: Any) -> StackForward | None:
    """That of the stack, if the model is a family's own language model."""
    for name, child in model.named_children():
        if isinstance(forward := override_of(child), StackForward) and name == (row := forward.family.row).base:
            is_own = not row.like and any(forward.family.is_stock(kind, row.generator) for kind in type(model).__mro__)
            return forward if is_own else None
    return None


def _has_stack_for_images(model: Any) -> bool:
    """Whether it is a family's own model of text and images."""
    for forward in map(override_of, model.modules()):
        if isinstance(forward, StackForward) and (whole := forward.family.row.multimodal):
            return any(forward.family.is_stock(kind, whole["generator"]) for kind in type(model).__mro__)
    return False


def _without_hybrid_cache(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Gemma 3's published configs ask for one, which would leave every step to the stock code."""
    if not versions.OBEYS_HYBRID_DEFAULT or type(model).generate is not transformers.GenerationMixin.generate:
        return kwargs
    if any(kwargs.get(name) is not None for name in ("cache_implementation", *CACHE_NAMES)):
        return kwargs
    configs = (*args[1:2], kwargs.get("generation_config"), model.generation_config, model.config.get_text_config())
    asked = next(filter(None, (getattr(each, "cache_implementation", None) for each in configs)), None)
    return kwargs | {"cache_implementation": "dynamic"} if asked == "hybrid" else kwargs


class ModelGenerate(Override):
    method = "generate"
    label = "generate"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.__self__
        if not self.active:
            return self.stock(*args, **kwargs)
        forward, kwargs = _forward_in(model), _without_hybrid_cache(model, args, kwargs)
        if forward is None:
            return self.stock(*args, **kwargs)
        try:
            # Other code might hand the loop positions, a cache or rows that differ from those that the engine assumes.
            untouched.require_shipped_code([model], provenance.provenance_of([(type(model), "generate")]), inside=model)
        except UnsupportedError as reason:
            forward.stats.count("generate", "stock", str(reason))
            return self.stock(*args, **kwargs)

        def describe(ids: Tensor, embeddings: Tensor | None, mask: Tensor | None) -> tuple[Ends, Prompts]:
            if embeddings is not None and ids.shape[1:] not in ((0,), embeddings.shape[1:2]):
                raise UnsupportedError("its token ids and embeddings differ in length")
            ends = forward.family.ends(forward.__self__, parts.projection(model.lm_head), model.config)
            untouched.require_untouched([model.lm_head])
            return ends, Prompts(ids, embeddings, mask)

        return generate(model, forward, args, kwargs, describe)


def accelerate_generate(model: nn.Module) -> None:
    """Does nothing unless `model` is a family's own language model."""
    if not isinstance(model, transformers.GenerationMixin) or has_own_method(model, "generate"):
        return
    if _forward_in(model) or (versions.OBEYS_HYBRID_DEFAULT and _has_stack_for_images(model)):
        ModelGenerate.on(model)
