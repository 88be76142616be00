"""The `generate` of Qwen3-TTS's talker, whose every step runs another `generate` for the rest of a frame's codes."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.generation.utils import GenerateDecoderOnlyOutput

from opsmith.architectures import QWEN3_TTS
from opsmith.inference.caches import forms
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import parts
from opsmith.inference.generation_options import token_list
from opsmith.inference.patching import untouched
from opsmith.inference.patching.override import Override
from opsmith.inference.speech import replacing
from opsmith.inference.speech.frames import Choice, Frame, FrameInputs, Frames

_DIGESTS = ("db7f18a521a1779f",)
_KNOWN = "qwen-tts 0.1.1"
_REPLACED = ("forward", "_update_model_kwargs_for_generation")
_SETTINGS = {
    *("max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "bos_token_id", "pad_token_id"),
    *("output_hidden_states", "return_dict_in_generate", "transformers_version", "_from_model_config"),
}
_TALKERS_SETTINGS = {*_SETTINGS, "min_new_tokens", "repetition_penalty", "suppress_tokens", "eos_token_id"}
# The talker's arguments, and the predictor's settings that they become.
_SUBTALKER = {"subtalker_dosample": "do_sample"} | {f"subtalker_{x}": x for x in ("top_k", "top_p", "temperature")}
_TENSORS = ("inputs_embeds", "attention_mask", "trailing_text_hidden", "tts_pad_embed")


def _choice(config: Any, settings: set[str]) -> Choice:
    if others := {name for name, value in config.to_diff_dict().items() if value is not None} - settings:
        raise UnsupportedError(f"it was given {', '.join(sorted(others))}")
    stop, pad, suppressed = map(token_list, (config.eos_token_id, config.pad_token_id, config.suppress_tokens))
    names = ("repetition_penalty", *(("temperature", "top_k", "top_p") if config.do_sample else ()))
    rules = {name: getattr(config, name) for name in names if getattr(config, name) is not None}
    return Choice(
        bool(config.do_sample), suppressed=suppressed, stop_tokens=stop, pad_token=[*pad, *stop, 0][0], **rules
    )


def _require_inputs(given: dict[str, Any], width: int) -> None:
    if others := given.keys() - {*_TENSORS, *_SUBTALKER}:
        raise UnsupportedError(f"it was given {', '.join(sorted(others))}")
    if any(type(given.get(name)) is not Tensor for name in _TENSORS):
        raise UnsupportedError(f"it was not given each of {', '.join(_TENSORS)}")
    prompt, mask, text, pad = (given[name].shape for name in _TENSORS)
    if not (len(prompt) == 3 and prompt[1] > 1 and prompt == (*mask, width) and text[::2] == prompt[::2]) or (
        pad != (1, 1, width)
    ):
        raise UnsupportedError("its inputs do not have the shapes that the package gives them")


class _Generation:
    """Making one raises UnsupportedError if the package's loop has to run."""

    def __init__(self, talker: Any, kwargs: dict[str, Any]) -> None:
        predictor = talker.code_predictor
        kinds = type(talker), type(predictor)
        replaced = [(kinds[0], "get_rope_index"), *((kind, name) for kind in kinds for name in _REPLACED)]
        replacing.require_known(replaced, _DIGESTS, _KNOWN)
        tables = [talker.model.codec_embedding, *predictor.model.codec_embedding]
        heads, projection = [talker.codec_head, *predictor.lm_head], predictor.small_to_mtp_projection
        loops = [(kind, name) for kind in kinds for name in ("generate", "_sample")]
        modules = [talker, talker.model, predictor, predictor.model, projection, *tables, *heads]
        untouched.require_untouched(modules, [*replaced, *loops])
        self._talker, self._forward = talker, replacing.forward_of(talker.model)
        self._stack, inner = self._forward.bind()[1], replacing.forward_of(predictor.model).bind()[1]

        config, self._given = talker._prepare_generation_config(None, **kwargs)
        self._given.pop("output_hidden_states", None)
        _require_inputs(self._given, tables[0].embedding_dim)
        options = {setting: self._given.get(name) for name, setting in _SUBTALKER.items()}
        choices = (
            _choice(config, _TALKERS_SETTINGS),
            _choice(predictor._prepare_generation_config(None, **options)[0], _SETTINGS),
        )
        if not (isinstance(config.max_new_tokens, int) and config.max_new_tokens > 0):
            raise UnsupportedError("it was given no max_new_tokens")
        if len(heads) != talker.config.num_code_groups or not 0 <= choices[0].pad_token < tables[0].num_embeddings:
            raise UnsupportedError("its num_code_groups or its padding token does not suit its tables")
        self._config = config
        self._frames = Frames(
            (self._stack, inner),
            [] if type(projection) is nn.Identity else [parts.projection(projection)],
            list(map(parts.table, tables)),
            list(map(parts.projection, heads)),
            choices,
            len(self._given["inputs_embeds"]),
        )

    def _steps(self) -> Iterator[FrameInputs]:
        _, mask, text, pad = (self._given[name] for name in _TENSORS)
        texts, pad = text.transpose(0, 1).contiguous().unsqueeze(2), pad.expand(len(mask), -1, -1).contiguous()
        positions = (self._talker.get_rope_index(mask)[1] + mask.sum(-1, keepdim=True)).long()
        mask = None if mask.all() else mask != 0
        for index in range(self._config.max_new_tokens - 1):
            mask = None if mask is None else functional.pad(mask, (0, 1), value=True)
            added = texts[index] if index < len(texts) else pad
            yield FrameInputs(added, positions + index, mask, index + 1 < (self._config.min_new_tokens or 0))

    def __call__(self) -> Any:
        config, stack, given = self._config, self._stack, self._given
        wants_states = bool(config.return_dict_in_generate and config.output_hidden_states)
        inputs = {name: given[name] for name in _TENSORS}
        prompt = self._talker(**inputs, use_cache=True, output_hidden_states=wants_states, return_dict=True)
        form: Any = forms.form_of(prompt.past_key_values, returns_tuples=False)
        layers, hidden = len(stack.windows), prompt.past_hidden.float().contiguous()
        kv_cache = form.read(self._stack.cache_shape(len(hidden), form.limits(layers)))
        first = self._frames.first_codes(hidden, forbid_stop=(config.min_new_tokens or 0) > 0)
        block_inputs = prompt.past_hidden.new_empty((layers, 0)) if wants_states else None

        codes, states = [first[None]], []
        for frame in self._frames.after(Frame(codes[0], hidden, block_inputs, kv_cache, ""), self._steps()):
            self._forward.stats.count("blocks", frame.path)
            codes.append(frame.codes)
            kv_cache = frame.kv_cache
            if frame.block_inputs is not None:
                states.append((*frame.block_inputs.unbind(), frame.hidden.to(frame.block_inputs.dtype)))
        groups, flat = self._talker.config.num_code_groups, torch.cat(codes)
        sequences = flat[::groups].t().contiguous()
        if not config.return_dict_in_generate:
            return sequences
        by_frame = flat[:-1].view(-1, groups, len(hidden)).transpose(1, 2).contiguous()
        output_class: Any = GenerateDecoderOnlyOutput
        return output_class(
            sequences=sequences,
            hidden_states=(prompt.hidden_states, *zip(states, by_frame, strict=True)) if wants_states else None,
            past_key_values=form.write(kv_cache),
        )


class TalkerGenerate(Override):
    method = "generate"
    label = "qwen3-tts"

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return replacing.has_class(module, QWEN3_TTS, "Qwen3TTSTalkerForConditionalGeneration")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        def plan() -> _Generation:
            if args or "generation_config" in kwargs:
                raise UnsupportedError("it was given positional arguments or a generation_config")
            return _Generation(self.__self__, kwargs)

        return replacing.run_or_step_aside(self, plan, lambda: self.stock(*args, **kwargs))
