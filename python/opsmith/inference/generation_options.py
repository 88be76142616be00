"""What a generation is to do, and how that is read from the arguments of transformers' decoding methods."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers
from torch import Tensor

from opsmith.inference.description import UnsupportedError

CACHE_NAMES = ("cache", "past_key_values")
# Of a decoding method, and of the model that it calls. Any other that is not None needs the stock loop.
_UNDERSTOOD = frozenset(
    {"beam_scorer", "generation_config", "logits_processor", "logits_warper", "stopping_criteria", "streamer"}
    | {"do_sample", "eos_token_id", "pad_token_id", "return_dict_in_generate", "sequential", "synced_gpus", "tokenizer"}
    | {"output_attentions", "output_hidden_states", "output_logits", "output_scores", *CACHE_NAMES}
    | {"attention_mask", "inputs_embeds", "logits_to_keep", "num_logits_to_keep", "position_ids", "use_cache"}
)


@dataclass(frozen=True)
class Prompts:
    ids: Tensor  # int64 [rows, length]: what logits processors see, and the input unless there are embeddings
    embeddings: Tensor | None = None  # [rows, any, width]
    mask: Tensor | None = None  # of the input
    # The learned position of the first new token, if the input has its own. If not, the table counts from the start.
    next_position: int | None = None
    penalized_once: bool = False  # from the second new token on, processors see only the new ones

    @property
    def shape(self) -> torch.Size:
        return (self.ids if self.embeddings is None else self.embeddings).shape[:2]


@dataclass(frozen=True)
class Guidance:
    """Classifier-free: scores = negative + scale * (positive - negative)."""

    negative: Prompts
    scale: float
    normalizes: bool  # mixes logprobs, not logits


@dataclass(frozen=True)
class Beams:
    """As BeamOptions in src/engine/generation_plan.hpp."""

    count: int
    returned: int
    length_penalty: float
    early_stopping: bool | str
    like_scorer: bool = False
    sorts_draws: bool = True


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    processors: Sequence[Callable[..., Any]] = ()
    do_sample: bool = False
    stop_tokens: Sequence[int] = ()
    pad_token: int | None = None
    guidance: Guidance | None = None
    criteria: Sequence[Callable[..., Any]] = ()  # other than the length and the stop tokens
    streamer: Any = None
    copies: int = 1  # the rows come in runs of so many equal ones
    beams: Beams | None = None
    outputs: Sequence[str] = ()  # of "cache", "scores", "logits" and "hidden_states"


def token_list(value: Any) -> list[int]:
    return [] if value is None else torch.as_tensor(value, device="cpu").long().flatten().tolist()


def _guidance_of(processor: Any, model: Any, ids: Tensor) -> Guidance | None:
    """None leaves it to be called. It gives padding positions, which the engine does not."""
    kind: Any = transformers.UnbatchedClassifierFreeGuidanceLogitsProcessor
    if type(processor) is not kind or vars(processor.model) is not vars(model) or processor.guidance_scale == 1:
        return None
    context = processor.unconditional_context
    negative, mask = ids[:, -1:] if context["input_ids"] is None else context["input_ids"], context["attention_mask"]
    is_plain = negative.dim() == 2 and len(negative) == len(ids) and negative.numel() and (mask is None or mask.all())
    return Guidance(Prompts(negative), processor.guidance_scale, True) if is_plain and context["first_pass"] else None


def _with_beams(decoding: Decoding, model: Any, scorer: Any, config: Any, rows: int) -> Decoding:
    if scorer is None:
        sorts = "sort" in model._get_top_k_continuations.__code__.co_names
        settings = (config.num_beams, config.num_return_sequences, config.length_penalty, config.early_stopping)
        beams = Beams(*settings, sorts_draws=sorts)
        pad_token = decoding.pad_token or [*decoding.stop_tokens, -1][0]
        ends_each_prompt = hasattr(model, "_check_early_stop_heuristic")
    else:
        settings = (scorer.num_beams, scorer.num_beam_hyps_to_keep, scorer.length_penalty, scorer.do_early_stopping)
        beams, pad_token = Beams(*settings, like_scorer=True), decoding.pad_token or 0
        ends_each_prompt = not decoding.outputs
    if decoding.criteria:
        raise UnsupportedError("its beams have other stopping criteria than a length and stop tokens")
    if rows > beams.count and not ends_each_prompt:
        raise UnsupportedError("this transformers has its own way with a prompt whose beams end before the others'")
    return replace(decoding, beams=beams, copies=beams.count, pad_token=pad_token)


def decoding_of(model: Any, ids: Tensor, arguments: dict[str, Any]) -> Decoding:
    """From the keywords of `_sample`, `_beam_search` or the like. Raises UnsupportedError if that has to run."""
    given = {name: value for name, value in arguments.items() if value is not None}
    config = given.get("generation_config")

    def setting(name: str) -> Any:
        return given.get(name, getattr(config, name, None))

    def special(kind: str) -> list[int]:
        return token_list(getattr(config, f"_{kind}_token_tensor", setting(f"{kind}_token_id")))

    returns_more = setting("return_dict_in_generate")
    refused = ["synced_gpus", "sequential", "low_memory", *(["output_attentions"] if returns_more else [])]
    if unknown := given.keys() - _UNDERSTOOD | set(filter(setting, refused)):
        raise UnsupportedError(f"it was given {', '.join(sorted(unknown))}")
    outputs = ["cache", *(name for name in ("scores", "logits", "hidden_states") if setting(f"output_{name}"))]
    if returns_more and not (given.get("use_cache") and isinstance(setting("output_hidden_states"), bool | None)):
        raise UnsupportedError("it is to return no cache, or only some hidden states")

    # Before 4.40 the method itself looks for stop tokens.
    eos_criterion = getattr(transformers.generation, "EosTokenCriteria", None)
    scorer, criteria = given.get("beam_scorer"), given["stopping_criteria"]
    has_beams = scorer is not None or (setting("num_beams") or 1) > 1
    stop_tokens = special("eos") if has_beams or eos_criterion is None else []
    lengths, others = [], []
    for criterion in criteria:
        if type(criterion) is transformers.MaxLengthCriteria:
            lengths.append(criterion.max_length)
        elif type(criterion) is eos_criterion and not (has_beams and token_list(criterion.eos_token_id) != stop_tokens):
            stop_tokens = stop_tokens if has_beams else stop_tokens + token_list(criterion.eos_token_id)
        else:
            others.append(criterion)
    pads = bool(stop_tokens) or any(hasattr(criterion, "eos_token_id") for criterion in others)
    pad_tokens = special("pad") if pads else [None]
    if len(pad_tokens) != 1 or not isinstance(min(lengths, default=None), int):
        raise UnsupportedError("it has no maximum length, or not one pad token")

    processors = [*given["logits_processor"], *given.get("logits_warper", ())]
    guidance = _guidance_of(processors[0], model, ids) if processors and not has_beams else None
    decoding = Decoding(
        max_new_tokens=max(1, min(lengths) - ids.shape[1]),
        processors=processors[guidance is not None :],
        do_sample=bool(setting("do_sample")),
        stop_tokens=stop_tokens,
        pad_token=pad_tokens[0],
        guidance=guidance,
        criteria=others,
        streamer=given.get("streamer"),
        copies=setting("num_return_sequences") or 1,
        outputs=outputs if returns_more else (),
    )
    return _with_beams(decoding, model, scorer, config, len(ids)) if has_beams else decoding
