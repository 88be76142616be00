"""Where FastGen's Python would be silently wrong, it gets the right value or an error. Some crashes go too."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from opsmith.deepspeed.fastgen.native import left_out
from opsmith.deepspeed.fastgen.patching import Except, Package, wrap

Call = Callable[..., Any]

# What FastGen's models compute, whatever the config says.
_ASSUMED: dict[str, dict[str, tuple[object, ...]]] = {
    # With a window, its other layers have no RoPE.
    "exaone4": {"sliding_window": (None,)},
    "falcon": {"alibi": (False,), "activation": ("gelu",)},
    "opt": {"activation_function": ("relu",), "tie_word_embeddings": (True,)},
    "phi": {"hidden_act": ("gelu_new", "gelu_pytorch_tanh", "gelu")},
    "qwen2": {"hidden_act": ("silu",)},
    "qwen2_moe": {"hidden_act": ("silu",)},
}
_SCALES_ITS_OWN_ROPE = ("exaone4_5",)
_NEEDS_A_HEAD = ("falcon", "llama", "mistral", "mixtral", "phi", "phi3", "qwen2_moe")


def _first_of(config: Any, *names: str) -> Any:
    return next((getattr(config, name) for name in names if getattr(config, name, None) is not None), None)


def _text_config(config: Any) -> Any:
    return _first_of(config, "text_config") or config


def _check_config(config: Any) -> None:
    rope = _first_of(config, "rope_parameters", "rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type"))
    fix = "\n  fix: use opsmith.LLM or transformers for this model"
    if kind not in (None, "default") and config.model_type not in _SCALES_ITS_OWN_ROPE:
        raise ValueError(f"FastGen has only plain RoPE, and would drop this model's {kind!r} scaling{fix}")
    for name, assumed in _ASSUMED.get(config.model_type, {}).items():
        if (value := getattr(config, name, assumed[0])) not in assumed:
            raise ValueError(f"FastGen runs {config.model_type} with {name}={assumed[0]!r}, but it is {value!r}{fix}")
    # transformers 5 moved these, and FastGen looks in their old place.
    for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
        setattr(config, name, rope[name])


def _settings_for_kernels(config: Any, head_size: int) -> dict[str, float]:
    """FastGen leaves most norms at an epsilon of 1e-5, Falcon's RoPE at a base of 10000, and all of Phi-3's turning."""
    settings = {
        "epsilon": _first_of(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        "theta_base": _first_of(config, "rope_theta"),
    }
    if config.model_type == "phi3":
        settings["rotary_dim"] = int(head_size * (_first_of(config, "partial_rotary_factor") or 1))
    return {name: value for name, value in settings.items() if value is not None}


def _window_of(config: Any) -> int:
    layers = _first_of(config, "layer_types") or ["sliding_attention"]
    has_window = getattr(config, "use_sliding_window", True) and "sliding_attention" in layers
    return int((has_window and _first_of(config, "sliding_window")) or sys.maxsize)


def _with_tied_head(original: Call, checkpoint: Any) -> Iterator[tuple[str, Any]]:
    config, names, embedding = checkpoint.model_config, set(), None
    for name, tensor in original(checkpoint):
        names.add(name)
        if name.endswith((".embed_tokens.weight", ".word_embeddings.weight")):
            embedding = tensor
        yield name, tensor
    if config.model_type in _NEEDS_A_HEAD and config.tie_word_embeddings and "lm_head.weight" not in names:
        yield "lm_head.weight", embedding


def _can_schedule(original: Call, engine: Any, uids: Any, lengths: Any) -> Any:
    """It takes `free_blocks` for a number, though there is one for each group of the cache."""
    state = engine._state_manager
    return original(
        Except(engine, _state_manager=Except(state, free_blocks=int(min(state.free_blocks)))), uids, lengths
    )


def _new_blocks(engine: Any, uids: list[int], counts: list[int]) -> int:
    """How many a batch takes. It raises for a sequence that would come out wrong."""
    model = engine._model
    window, most, block = _window_of(_text_config(model._config)), model.max_sequence_length, model.attn.kv_block_size
    if len(set(uids)) != len(uids) or len(counts) != len(uids) or 0 in counts:
        raise ValueError("a batch must name each sequence once, and give it one or more tokens")
    blocks = 0
    for uid, count in zip(uids, counts, strict=True):
        sequence = engine._state_manager.get_sequence(uid)
        seen = 0 if sequence is None else sequence.seen_tokens
        if seen + count > min(window, most):
            cause = "FastGen has no sliding window, and the model's is" if window < most else "the model's limit is"
            raise ValueError(
                f"sequence {uid} would have {seen + count} tokens, but {cause} {min(window, most)}\n"
                f"  fix: keep sequences within that; MII takes max_length={min(window, most)}"
            )
        blocks += (seen + count - 1) // block - (seen - 1) // block
    return blocks


def mend(package: Package) -> None:
    kernel_base, scheduling_error = package["DSKernelBase"], package["SchedulingError"]
    cache_is_full = package["SchedulingResult"].KVCacheLimitExceeded

    def build_model(original: Call, policy: Any, *arguments: Any, **options: Any) -> Any:
        _check_config(policy._model_config)
        model = original(policy, *arguments, **options)
        settings = _settings_for_kernels(_text_config(policy._model_config), model.head_size)
        for part in (part for module in model.modules() for part in vars(module).values()):
            if isinstance(part, kernel_base):
                vars(part).update({name: value for name, value in settings.items() if name in vars(part)})
        return model

    def put(
        original: Call, engine: Any, batch_uids: Iterable[int], batch_tokens: Any, *rest: Any, **options: Any
    ) -> Any:
        uids, tokens = list(batch_uids), list(batch_tokens)
        # Without its checks, FastGen would write what does not fit over another sequence's keys.
        if _new_blocks(engine, uids, [each.numel() for each in tokens]) > min(engine.free_blocks):
            raise scheduling_error(cache_is_full)
        return original(engine, uids, tokens, *rest, **options)

    wrap(package["InferenceV2Policy"], "build_model", build_model)
    wrap(package["InferenceEngineV2"], "put", put)
    wrap(package["InferenceEngineV2"], "can_schedule", _can_schedule)
    wrap(package["HuggingFaceCheckpointEngine"], "parameters", _with_tied_head)
    # Both would call moe_gemm, with another function's arguments.
    package["MixedGEMM"].__init__ = left_out("mixed_gemm")
    package["MixedMoEGEMM"].__init__ = left_out("mixed_moe_gemm")
