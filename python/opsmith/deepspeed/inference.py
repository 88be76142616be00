"""DeepSpeed's `init_inference` on opsmith's engine. torch is imported only when it is called."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opsmith import architectures

_ALIASES = {"kernel_inject": "replace_with_kernel_inject", "tp": "tensor_parallel", "tm": "triangular_masking"}
# They size or tune DeepSpeed's kernels, and have no counterpart in ours.
_IGNORED = frozenset(
    {
        "replace_method",
        "max_out_tokens",
        "max_tokens",
        "min_out_tokens",
        "min_tokens",
        "enable_cuda_graph",
        "use_triton",
        "triton_autotune",
        "return_tuple",
    }
)
# Settings that ask for something that we lack, unless they have one of these values.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "mp_size": (1,),
    "training_mp_size": (1,),
    "ep_size": (1,),
    "mpu": (None,),
    "triangular_masking": (True,),
    "transposed_mode": (False,),
    "keep_module_on_host": (False,),
    "set_empty_params": (False,),
    "checkpoint": (None,),
    "base_dir": ("", None),
    "save_mp_checkpoint_path": (None,),
    "injection_policy": (None, {}),
    "injection_dict": (None, {}),
    "moe": (False, {}, {"enabled": False}),
    "quant": ({}, {"enabled": False}),
    "zero": ({}, {"stage": 0}),
}
_DTYPES = {
    **dict.fromkeys(("fp16", "half", "float16"), "float16"),
    **dict.fromkeys(("fp32", "float", "float32"), "float32"),
    **dict.fromkeys(("bf16", "bfloat", "bfloat16"), "bfloat16"),
    "int8": "int8",
}

Settings = dict[str, Any]


def _read_config(config: Any) -> Settings:
    if isinstance(config, str | os.PathLike):
        config = json.loads(Path(config).read_text(encoding="utf-8"))
    if not isinstance(config, dict | None):
        raise ValueError(f"config is a {type(config).__name__}\n  fix: pass a dict, or the path of a JSON object")
    return config or {}


def _merge(config: Any, keywords: Settings) -> Settings:
    settings: Settings = {}
    for given, value in (*_read_config(config).items(), *keywords.items()):
        name = _ALIASES.get(given, given)
        if name in settings and settings[name] != value:
            raise ValueError(f"{name} is given twice, as {settings[name]!r} and {value!r}\n  fix: give it once")
        settings[name] = value
    return settings


def _dtype_name(settings: Settings) -> str | None:
    """None for a type that our engine lacks."""
    return _DTYPES.get(str(settings.get("dtype", "fp16")).lower().removeprefix("torch."))


def _is_one_process(tensor_parallel: Any) -> bool:
    fields = tensor_parallel if isinstance(tensor_parallel, dict) else getattr(tensor_parallel, "__dict__", None)
    return fields is not None and fields.get("tp_size", 1) == 1 and not (fields.get("mpu") or fields.get("tp_group"))


def _obstacle(model: Any, settings: Settings) -> str | None:
    """What in this call our engine cannot serve."""
    if not settings.get("replace_with_kernel_inject"):
        return "without replace_with_kernel_inject=True"
    if _dtype_name(settings) is None:
        return f"with dtype={settings['dtype']!r}"
    if not _is_one_process(settings.get("tensor_parallel", {})):
        return "with tensor parallelism"
    for name, value in settings.items():
        understood = name in _IGNORED or name in ("replace_with_kernel_inject", "dtype", "tensor_parallel")
        if not understood and value not in _NEUTRAL.get(name, ()):
            return f"with {name}={value!r}"
    if not hasattr(model, "modules") or not architectures.stacks_in(model):
        return f"of a {type(model).__name__}, which holds no transformers {architectures.NAMES},"
    return None


def _accelerate(model: Any, settings: Settings) -> Any:
    import torch

    from opsmith.inference import engine, native
    from opsmith.inference.converting import lossless_format

    on_gpu = torch.cuda.is_available() and os.environ.get("DS_ACCELERATOR") != "cpu"
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else None
    if device is not None:
        # A build error should come before the model has changed.
        native.prepare(device)
    name = str(_dtype_name(settings))
    # DeepSpeed computes in float16 around its int8 weights.
    dtype = torch.float16 if name == "int8" else getattr(torch, name)
    stacks = architectures.stacks_in(model)
    weights = name if name == "int8" else engine.keeping_fork_safe(model, lambda: lossless_format(model, stacks, dtype))
    return engine.init_inference(model, dtype, weights).to(device)


def serve(model: Any, config: Any, keywords: Settings, otherwise: Callable[[str], Any]) -> Any:
    """Our engine, or else what `otherwise` makes of the obstacle, with the model untouched."""
    settings = _merge(config, keywords)
    obstacle = _obstacle(model, settings)
    return _accelerate(model, settings) if obstacle is None else otherwise(obstacle)


def take_over(deepspeed: Any) -> None:
    """Replaces the real package's `init_inference`, which keeps the calls that we cannot serve."""
    original = deepspeed.init_inference
    if getattr(original, "served_by_opsmith", False):
        return

    @functools.wraps(original)
    def init_inference(model: Any, config: Any = None, **kwargs: Any) -> Any:
        return serve(model, config, kwargs, lambda _: original(model, config, **kwargs))

    vars(init_inference)["served_by_opsmith"] = True
    deepspeed.init_inference = init_inference
