"""`opsmith.LLM`."""

import copy
import dataclasses
import itertools
import os
import random
from collections.abc import Callable, Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from opsmith import _bridge
from opsmith.llm.call import Call, Request
from opsmith.llm.files import Hub, read_settings
from opsmith.llm.keywords import check_keywords
from opsmith.llm.loading import EngineOptions, load, type_name
from opsmith.llm.outputs import RequestOutput
from opsmith.llm.progress import Progress
from opsmith.llm.prompts import Prompt, PromptReader
from opsmith.llm.sampling_params import SamplingParams
from opsmith.llm.tokenizer import Tokenizer

Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]


class LLM:
    """A language model from a folder or the Hugging Face Hub. Calls from any number of threads share its steps.

    docs/llm.md describes the arguments.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        dtype: Any = None,
        weights: str | None = None,
        device: Any = None,
        max_model_len: int | None = None,
        kv_cache_memory_bytes: int | None = None,
        *,
        calibration: Any = None,
        tokenizer: str | os.PathLike[str] | None = None,
        skip_tokenizer_init: bool = False,
        revision: str | None = None,
        tokenizer_revision: str | None = None,
        download_dir: str | os.PathLike[str] | None = None,
        hf_token: str | bool | None = None,
        seed: int | None = None,
        generation_config: str = "auto",
        max_num_seqs: int | None = None,
        max_num_batched_tokens: int | None = None,
        enable_prefix_caching: bool | None = None,
        use_tqdm_on_load: bool = True,
        **vllm_keywords: Any,
    ) -> None:
        quantization = vllm_keywords.pop("quantization", None)
        check_keywords("LLM", vllm_keywords)
        if generation_config not in ("auto", "vllm"):
            raise ValueError(f'generation_config must be "auto" or "vllm", but is {generation_config!r}')
        hub = Hub(revision, download_dir, hf_token)
        is_elsewhere = not skip_tokenizer_init and (tokenizer or tokenizer_revision)
        folder = hub.find(model, weights=True, tokenizer=not (skip_tokenizer_init or is_elsewhere))
        if quantization is not None and not read_settings(folder / "config.json").get("quantization_config"):
            check_keywords("LLM", {"quantization": quantization})
        text_folder: Path | None = None
        if is_elsewhere:
            hub = dataclasses.replace(hub, revision=tokenizer_revision or (revision if tokenizer == model else None))
            text_folder = hub.find(tokenizer or model, weights=False, tokenizer=True)
        elif not skip_tokenizer_init and (folder / "tokenizer.json").is_file():
            text_folder = folder
        self._generation = read_settings(folder / "generation_config.json") if generation_config == "auto" else {}

        options = EngineOptions(
            dtype=type_name(dtype or "auto"),
            weights=type_name(weights or ""),
            calibration=calibration,
            max_model_len=max_model_len,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            max_num_seqs=max_num_seqs,
            max_num_batched_tokens=max_num_batched_tokens,
            enable_prefix_caching=enable_prefix_caching is None or bool(enable_prefix_caching),
        )
        loaded = load(folder, text_folder, device, options, use_tqdm_on_load)
        self._engine, self._tokenizer = loaded.engine, loaded.tokenizer
        facts = _bridge.describe_engine(self._engine)
        self.device: str = loaded.device
        self.dtype: str = facts["dtype"]
        self.max_model_len: int = facts["max_length"]
        self._width: int = facts["width"]
        self._vocabulary: int = facts["vocabulary"]
        self._seeds = None if seed is None else random.Random(seed)
        self._request_ids = itertools.count()

    def generate(
        self, prompts: Any, sampling_params: Params = None, *, use_tqdm: UseTqdm = True, **vllm_keywords: Any
    ) -> list[RequestOutput]:
        """Continues one prompt or many: texts, {"prompt_token_ids": ids} or {"prompt_embeds": [length, width]}."""
        check_keywords("generate", vllm_keywords)
        return self._finish(self._reader().read(prompts), sampling_params, use_tqdm)

    def chat(
        self, messages: Sequence[Any], sampling_params: Params = None, use_tqdm: UseTqdm = True, **options: Any
    ) -> list[RequestOutput]:
        """Answers one conversation or many.

        The options are chat_template, add_generation_prompt, continue_final_message, tools and chat_template_kwargs.
        """
        return self._finish(self._chat_prompts(messages, **options), sampling_params, use_tqdm)

    def stream(
        self, prompt: Any, sampling_params: SamplingParams | None = None, **chat_options: Any
    ) -> Generator[Any, None, None]:
        """Yields the text for one prompt or one conversation as it comes, or the token ids where no text is made.

        Closing the stream, or dropping it, ends the request.
        """
        first = prompt[0] if isinstance(prompt, list | tuple) and prompt else None
        is_chat = chat_options or (isinstance(first, Mapping) and "role" in first)
        prompts = self._chat_prompts(prompt, **chat_options) if is_chat else self._reader().read(prompt)
        requests = self._requests(prompts, sampling_params)
        if len(requests) != 1 or requests[0].params.n != 1:
            raise ValueError("stream takes one prompt and n=1; use generate, or a stream for each")
        pieces = Call(self._engine, requests, streams=True).stream(as_text=requests[0].tokenizer is not None)
        next(pieces)
        return pieces

    def get_tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise ValueError(
                "text needs a tokenizer.json, and this LLM has none\n"
                '  fix: pass {"prompt_token_ids": [...]} as the prompt, or name a folder with LLM(tokenizer=...)'
            )
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a call without settings uses: those in generation_config.json, over SamplingParams' own."""
        names = {name: name for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")}
        names["max_tokens"] = "max_new_tokens"
        given = {ours: self._generation.get(theirs) for ours, theirs in names.items()}
        chosen: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        for name in ("top_k", "max_tokens"):
            if isinstance(count := chosen.get(name), float) and count.is_integer():
                chosen[name] = int(count)
        try:
            return SamplingParams(**chosen)
        except (TypeError, ValueError) as error:
            raise ValueError(f"in generation_config.json, {error}\n  fix: pass SamplingParams of your own") from None

    def stats(self) -> dict[str, Any]:
        """The state of the KV cache, and counts of the work done so far."""
        return _bridge.engine_stats(self._engine)

    def __reduce__(self) -> Any:
        raise TypeError("an LLM cannot be copied or sent to another process; make one in each process")

    def _reader(self) -> PromptReader:
        return PromptReader(self.get_tokenizer, self._width, self.max_model_len)

    def _chat_prompts(
        self,
        messages: Sequence[Any],
        *,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **vllm_keywords: Any,
    ) -> list[Prompt]:
        check_keywords("chat", vllm_keywords)
        options = {
            "chat_template": chat_template,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
            "tools": tools,
        }
        all_options: dict[str, Any] = {**options, **(chat_template_kwargs or {}), "tokenize": False}
        texts = self.get_tokenizer().apply_chat_template(messages, **all_options)
        # The template writes the special tokens.
        return self._reader().read(texts, add_special_tokens=False)

    def _finish(self, prompts: list[Prompt], params: Params, use_tqdm: UseTqdm) -> list[RequestOutput]:
        call = Call(self._engine, self._requests(prompts, params), streams=False)
        return call.finish(Progress(use_tqdm, desc="Generating", unit=" outputs"))

    def _requests(self, prompts: list[Prompt], params: Params) -> list[Request]:
        if isinstance(params, list | tuple):
            if len(params) != len(prompts):
                raise ValueError(f"there are {len(prompts)} prompts, but {len(params)} SamplingParams")
            settings = list(map(self._settings, params))
        else:
            settings = [self._settings(params)] * len(prompts)
        requests = []
        for prompt, (given, for_engine) in zip(prompts, settings, strict=True):
            if self._seeds and for_engine.seed is None:
                for_engine = copy.copy(for_engine)
                for_engine.seed = self._seeds.getrandbits(64)
            tokenizer = self._tokenizer if given.detokenize else None
            requests.append(Request(str(next(self._request_ids)), prompt, given, for_engine, tokenizer))
        return requests

    def _settings(self, params: object) -> tuple[SamplingParams, SamplingParams]:
        """A checked copy, as the caller may have edited them and may again; and the settings for the engine."""
        params = self.get_default_sampling_params() if params is None else params
        if not isinstance(params, SamplingParams):
            kind = type(params)
            raise TypeError(f"the settings must be opsmith.SamplingParams, but are {kind.__module__}.{kind.__name__}")
        given = params.clone()
        if given.stop:
            self.get_tokenizer()
        # A model tuned for chat often ends its turn with the tokenizer's end token, which its config does not list.
        end = None if self._tokenizer is None or given.ignore_eos else self._tokenizer.eos_token_id
        if end is None or end >= self._vocabulary:
            return given, given
        return given, dataclasses.replace(given, stop_token_ids=[*(given.stop_token_ids or ()), end])
