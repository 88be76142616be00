"""What `import deepspeed` gives where DeepSpeed is not installed.

Libraries tell that the real package is missing by its distribution metadata or by `importlib.util.find_spec`, so this
shows in neither.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, ModuleType
from typing import Any, NoReturn

# The release whose interface this follows.
_VERSION = "0.19.6+opsmith"
_ORIGIN = "opsmith's stand-in"
# Each module's classes, and the file of ours that defines them.
_ADAM, _QUANTIZER = "standin_adam", "standin_quantizer"
_MODULES: dict[str, dict[str, str]] = {
    "deepspeed": {},
    "deepspeed.ops": {},
    "deepspeed.ops.adam": {"DeepSpeedCPUAdam": _ADAM, "FusedAdam": _ADAM},
    "deepspeed.ops.adam.cpu_adam": {"DeepSpeedCPUAdam": _ADAM},
    "deepspeed.ops.adam.fused_adam": {"FusedAdam": _ADAM},
    "deepspeed.ops.fp_quantizer": {"FP_Quantize": _QUANTIZER},
}


def _needs_deepspeed(what: str) -> str:
    return (
        f"{what} needs the real DeepSpeed package, but `deepspeed` here is {_ORIGIN}, which has only "
        "init_inference for GPT-2, Llama, Mistral and Qwen models, ops.adam and ops.fp_quantizer"
        "\n  fix: pip install deepspeed"
    )


def init_inference(model: Any, config: Any = None, **kwargs: Any) -> Any:
    """Takes DeepSpeed's arguments, and returns opsmith's engine."""
    from opsmith.deepspeed.inference import serve

    def refuse(obstacle: str) -> NoReturn:
        raise NotImplementedError(_needs_deepspeed(f"init_inference {obstacle}"))

    return serve(model, config, kwargs, refuse)


def _attribute(module: str, name: str) -> ModuleType:
    """DeepSpeed imports its submodules itself, so `deepspeed.ops.adam` must work after a bare `import deepspeed`."""
    if f"{module}.{name}" not in _MODULES:
        raise AttributeError(_needs_deepspeed(f"{module}.{name}"))
    return importlib.import_module(f"{module}.{name}")


class _Importer:
    """Makes the stand-in's modules, and finds those below the top one."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        top = getattr(sys.modules.get("deepspeed"), "__spec__", None)
        return find_spec(name) if name != "deepspeed" and getattr(top, "origin", None) == _ORIGIN else None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        """The default module will do."""

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        contents = vars(module)
        for name, source in _MODULES[module.__name__].items():
            contents[name] = getattr(importlib.import_module(f"opsmith.deepspeed.{source}"), name)
        contents["__getattr__"] = functools.partial(_attribute, module.__name__)
        if module.__name__ == "deepspeed":
            contents.update(__version__=_VERSION, init_inference=init_inference)
            finders: list[Any] = sys.meta_path
            if _Importer not in finders:
                finders.append(_Importer)


def _is_only_asking() -> bool:
    """Whether the search under way is `importlib.util.find_spec`'s. Python tells a finder nothing of its caller."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "_find_spec":
        frame = frame.f_back
    return bool(frame and frame.f_back and frame.f_back.f_globals.get("__name__") == "importlib.util")


def find_spec(name: str) -> ModuleSpec | None:
    """None outside `deepspeed`. Raises ModuleNotFoundError at the import of a part that only the real package has."""
    if _is_only_asking() and (name == "deepspeed" or name not in _MODULES):
        return None
    if name in _MODULES:
        loader: Any = _Importer
        return ModuleSpec(name, loader, origin=_ORIGIN, is_package=True)
    if name.startswith("deepspeed."):
        # Under the submodule's own name, `from deepspeed import initialize` would swallow the message.
        raise ModuleNotFoundError(_needs_deepspeed(name), name="deepspeed")
    return None
