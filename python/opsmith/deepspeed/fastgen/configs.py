"""What a model's config asks for, beside what FastGen's models compute."""

from typing import Any

# What FastGen's models compute, whatever the config says.
_ASSUMED: dict[str, dict[str, tuple[object, ...]]] = {
    # With a window, its other layers have no RoPE.
    "exaone4": {"sliding_window": (None,)},
    "falcon": {"alibi": (False,), "activation": ("gelu",)},
    "opt": {"activation_function": ("relu",), "tie_word_embeddings": (True,)},
    "phi": {"hidden_act": ("gelu_new", "gelu_pytorch_tanh", "gelu")},
    "qwen2": {"hidden_act": ("silu",)},
    "qwen2_moe": {"hidden_act": ("silu",), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
}
_SCALES_ITS_OWN_ROPE = ("exaone4_5",)
_FIX = "\n  fix: use opsmith.LLM or transformers for this model"


def _first_of(config: Any, *names: str) -> Any:
    return next((getattr(config, name) for name in names if getattr(config, name, None) is not None), None)


def _text_config(config: Any) -> Any:
    return _first_of(config, "text_config") or config


def check_config(config: Any) -> None:
    rope = _first_of(config, "rope_parameters", "rope_scaling") or {}
    kind = rope.get("rope_type", rope.get("type"))
    if kind not in (None, "default") and config.model_type not in _SCALES_ITS_OWN_ROPE:
        raise ValueError(f"FastGen has only plain RoPE, and would drop this model's {kind!r} scaling{_FIX}")
    for name, assumed in _ASSUMED.get(config.model_type, {}).items():
        if (value := getattr(config, name, assumed[0])) not in assumed:
            raise ValueError(f"FastGen runs {config.model_type} with {name}={assumed[0]!r}, but it is {value!r}{_FIX}")
    # Each head's query, key and value are then side by side, which FastGen reads as all queries first.
    if config.model_type == "falcon" and not (config.multi_query or config.new_decoder_architecture):
        raise ValueError(f"FastGen runs falcon only with multi_query or new_decoder_architecture{_FIX}")
    # Without a window, all its layers have RoPE.
    if config.model_type == "exaone4_5" and _text_config(config).sliding_window is None:
        raise ValueError(f"FastGen runs exaone4_5 only with a sliding_window{_FIX}")
    # transformers 5 moved these, and FastGen looks in their old place.
    for name in rope.keys() & {"rope_theta", "partial_rotary_factor"}:
        setattr(config, name, rope[name])


def settings_for_kernels(config: Any, head_size: int) -> dict[str, float]:
    """FastGen leaves most norms at an epsilon of 1e-5, Falcon's RoPE at a base of 10000, and all of Phi-3's turning."""
    config = _text_config(config)
    settings = {
        "epsilon": _first_of(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        "theta_base": _first_of(config, "rope_theta"),
    }
    if config.model_type == "phi3":
        settings["rotary_dim"] = int(head_size * (_first_of(config, "partial_rotary_factor") or 1))
    return {name: value for name, value in settings.items() if value is not None}


def length_limit(config: Any, positions: int) -> tuple[int, str]:
    """The most tokens of a sequence that come out right, and the words before that number in an error."""
    config, limits = _text_config(config), [(positions, "the model's limit is")]
    layers = _first_of(config, "layer_types") or ["sliding_attention"]
    has_window = getattr(config, "use_sliding_window", True) and "sliding_attention" in layers
    if has_window and _first_of(config, "sliding_window"):
        limits.append((config.sliding_window, "FastGen has no sliding window, and the model's is"))
    if config.model_type == "qwen" and (config.use_dynamic_ntk or config.use_logn_attn):
        limits.append((config.seq_length, "FastGen lacks the scaling that the model uses beyond"))
    return min(limits, key=lambda limit: limit[0])
