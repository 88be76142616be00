"""Chatterbox's two sampling loops on the engine's. The package's own code still embeds the prompt."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.generation import logits_process as rules

from opsmith.inference.description import Ends, UnsupportedError
from opsmith.inference.engine_loop import Loop
from opsmith.inference.families import parts
from opsmith.inference.generation_options import Decoding, Guidance, Prompts
from opsmith.inference.patching import untouched
from opsmith.inference.patching.override import Override
from opsmith.inference.speech import replacing

_T3 = ("chatterbox.models.t3.t3", "T3")
_KNOWN = "chatterbox-tts 0.1.7"
_DIGESTS = ("3c01c854b1f1c13a",)
_TURBO_DIGESTS = ("0196639a924b14f6",)


def _ends(t3: Any, positions: nn.Module) -> Ends:
    untouched.require_untouched([t3.speech_emb, positions, t3.speech_head])
    tables = [parts.table(t3.speech_emb), parts.table(positions)]
    return Ends(tables, None, parts.projection(t3.speech_head))


def _require_count(count: object, least: int) -> None:
    if not isinstance(count, int) or count < least:
        raise UnsupportedError(f"it was asked for {count!r} tokens")


def _plan_guided(t3: Any, given: Any) -> Callable[[], Tensor]:
    if t3.hp.is_multilingual:
        raise UnsupportedError("the multilingual model reads the attention weights of each step")
    package, positions = sys.modules[_T3[0]], t3.speech_pos_emb
    replaced = [(type(t3), "inference"), (package.T3HuggingfaceBackend, "forward")]
    replacing.require_known([*replaced, (type(positions), "get_fixed_embedding")], _DIGESTS, _KNOWN)
    untouched.require_untouched([positions], [(type(positions), "get_fixed_embedding")])
    forward, ends = replacing.forward_of(t3.tfmr), _ends(t3, positions.emb)
    forward.bind()
    _require_count(given["max_new_tokens"], 1)
    text, temperature, weight = given["text_tokens"], float(given["temperature"]), float(given["cfg_weight"])
    if text.dim() != 2 or len(text) != 2 or given["prepend_prompt_speech_tokens"] is not None or temperature <= 0:
        raise UnsupportedError("it was not given two rows of text, a positive temperature and no codes to prepend")
    package._ensure_BOT_EOT(text, t3.hp)

    text = text.to(t3.device, torch.int64)
    start, initial = text.new_full((2, 1), t3.hp.start_speech_token), given["initial_speech_tokens"]
    prompts, _ = t3.prepare_input_embeds(
        t3_cond=given["t3_cond"],
        text_tokens=text,
        speech_tokens=start if initial is None else initial,
        cfg_weight=weight,
    )
    # The start token comes a second time, and the row without the text guides the other.
    prompts = torch.cat([prompts, t3.speech_emb(start) + positions.emb.weight[0]], dim=1)
    voiced, blank = (Prompts(start[:1], row, next_position=1) for row in prompts.split(1))
    decoding = Decoding(
        given["max_new_tokens"],
        processors=(
            rules.RepetitionPenaltyLogitsProcessor(float(given["repetition_penalty"])),
            rules.TemperatureLogitsWarper(temperature),
            rules.MinPLogitsWarper(given["min_p"]),
            rules.TopPLogitsWarper(given["top_p"]),
        ),
        do_sample=True,
        stop_tokens=(t3.hp.stop_speech_token,),
        guidance=Guidance(blank, 1 + weight, normalizes=False),
    )
    loop = Loop(forward, ends, voiced, decoding)
    return lambda: loop.run()[:, 1:]


def _plan_turbo(t3: Any, given: Any) -> Callable[[], Tensor]:
    replacing.require_known([(type(t3), "inference_turbo")], _TURBO_DIGESTS, _KNOWN)
    forward, ends = replacing.forward_of(t3.tfmr), _ends(t3, t3.tfmr.wpe)
    forward.bind()
    _require_count(later_tokens := given["max_gen_len"], 0)
    text, stop = given["text_tokens"], t3.hp.stop_speech_token
    if text.dim() != 2 or len(text) != 1:
        raise UnsupportedError("it was given more than one row of text")
    temperature, top_k, top_p, penalty = (given[x] for x in ("temperature", "top_k", "top_p", "repetition_penalty"))
    processors = (
        *([rules.TemperatureLogitsWarper(temperature)] if 0 < temperature != 1 else []),
        *([rules.TopKLogitsWarper(top_k)] if top_k > 0 else []),
        *([rules.TopPLogitsWarper(top_p)] if top_p < 1 else []),
        *([rules.RepetitionPenaltyLogitsProcessor(penalty)] if penalty != 1 else []),
    )

    def loop(prompts: Prompts, tokens: int) -> Loop:
        return Loop(forward, ends, prompts, Decoding(tokens, processors, do_sample=True, stop_tokens=(stop,)))

    start = text.new_full((1, 1), t3.hp.start_speech_token, dtype=torch.int64)
    prompt, _ = t3.prepare_input_embeds(t3_cond=given["t3_cond"], text_tokens=text, speech_tokens=start, cfg_weight=0.0)
    first = loop(Prompts(start, prompt, penalized_once=True), 1 + later_tokens)

    def run() -> Tensor:
        codes = first.run()[:, 1:]
        if codes.shape[1] == 1 and later_tokens > 0:
            # The package does not stop at its first token.
            codes = loop(Prompts(codes, torch.cat([prompt, t3.speech_emb(codes)], dim=1)), later_tokens).run()
        return codes[:, :-1] if codes[0, -1] == stop else codes

    return run


def _call(override: Override, plan: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def planned() -> Any:
        given = override.__signature__.bind(*args, **kwargs)
        given.apply_defaults()
        return plan(override.__self__, given.arguments)

    with torch.inference_mode():
        return replacing.run_or_step_aside(override, planned, lambda: override.stock(*args, **kwargs))


class GuidedInference(Override):
    method = "inference"
    label = "chatterbox"

    @staticmethod
    def suits(module: Any) -> bool:
        return replacing.has_class(module, *_T3) and not getattr(module, "is_gpt", False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, _plan_guided, args, kwargs)


class TurboInference(Override):
    method = "inference_turbo"
    label = "chatterbox-turbo"

    @staticmethod
    def suits(module: Any) -> bool:
        return replacing.has_class(module, *_T3) and getattr(module, "is_gpt", False)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _call(self, _plan_turbo, args, kwargs)
