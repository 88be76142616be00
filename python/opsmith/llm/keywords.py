"""vLLM's keywords for what opsmith does not do. One that would change a result is refused, and never ignored."""

from collections.abc import Mapping
from typing import Any

# They tune vLLM's own machinery, or permit something.
_IGNORED = {
    "block_size",
    "compilation_config",
    "disable_async_output_proc",
    "disable_custom_all_reduce",
    "disable_log_stats",
    "distributed_executor_backend",
    "enable_chunked_prefill",
    "enable_lora",
    "enable_prompt_embeds",
    "enforce_eager",
    "gpu_memory_utilization",
    "max_logprobs",
    "max_seq_len_to_capture",
    "swap_space",
    "trust_remote_code",
}

_ONE_DEVICE = "a model runs on one device; for several, run an LLM on each"
# The values, besides None, that ask for nothing; and what to do instead.
_UNSUPPORTED: dict[str, tuple[tuple[Any, ...], str]] = {
    "tensor_parallel_size": ((1,), _ONE_DEVICE),
    "pipeline_parallel_size": ((1,), _ONE_DEVICE),
    "data_parallel_size": ((1,), _ONE_DEVICE),
    "quantization": ((), 'pass weights="int8" or "int4" to quantize a plain checkpoint while it loads'),
    "cpu_offload_gb": ((0,), 'pass weights="int8" or "int4" to save memory'),
    "kv_cache_dtype": (("auto",), "the cache has the model's dtype"),
    "load_format": (("auto", "safetensors"), "only safetensors files are read"),
    "tokenizer_mode": (("auto", "hf"), "only tokenizer.json is read"),
    "task": (("auto", "generate"), "LLM only generates"),
    "runner": (("auto", "generate"), "LLM only generates"),
    "hf_overrides": (({},), "edit config.json in a copy of the model's folder"),
    "lora_request": ((), "merge the adapter into the model, and save that"),
    "chat_template_content_format": (("auto", "string"), "a template gets each message's content as one text"),
    "presence_penalty": ((0,), "use repetition_penalty"),
    "frequency_penalty": ((0,), "use repetition_penalty"),
    "best_of": ((1,), "use n with logprobs=0, and choose by cumulative_logprob"),
    "prompt_logprobs": ((), "only new tokens get logprobs"),
    "logit_bias": (({},), "leave it out"),
    "bad_words": (([],), "leave it out"),
    "allowed_token_ids": ((), "leave it out"),
    "logits_processors": (([],), "use transformers' generate, with opsmith.init_inference"),
    "guided_decoding": ((), "leave it out"),
    "structured_outputs": ((), "leave it out"),
    "truncate_prompt_tokens": ((), "cut the token ids, and pass them as prompt_token_ids"),
}


def check_keywords(function: str, keywords: Mapping[str, Any]) -> None:
    for name, value in keywords.items():
        if name in _UNSUPPORTED:
            harmless, advice = _UNSUPPORTED[name]
            if value is not None and value not in harmless:
                raise ValueError(f"opsmith's {function} does not support {name}={value!r:.60}: {advice}")
        elif name not in _IGNORED or function != "LLM":
            raise TypeError(f"opsmith's {function} has no keyword {name!r}")
