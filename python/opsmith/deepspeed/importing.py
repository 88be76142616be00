"""Finds DeepSpeed's modules as Python would, and adapts each as soon as it has run."""

import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opsmith.errors import FallbackWarning


def adapt(module: ModuleType) -> None:
    """`module` is `deepspeed`, or that of one of its accelerators."""
    if module.__name__ == "deepspeed" and not hasattr(module, "__path__"):
        # DeepSpeed is a package, so this is a file of the user's.
        return
    from opsmith.deepspeed import builders, inference

    changes: dict[str, Callable[[ModuleType], None]]
    if module.__name__ == "deepspeed":
        changes = {"ops": builders.take_over, "init_inference": inference.take_over}
    else:
        changes = {"builders": builders.take_over_accelerator}
    for part, change in changes.items():
        try:
            change(module)
        except (AttributeError, ImportError) as error:
            # DeepSpeed promises none of the names that we rely on, and must still import if one goes.
            warnings.warn(
                f"DeepSpeed keeps its own {part}, as opsmith does not know this version of it: {error}\n"
                "  fix: pip install --upgrade opsmith",
                FallbackWarning,
                stacklevel=2,
            )


class _AdaptingLoader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        adapt(module)


def find_spec(
    name: str, path: Sequence[str] | None, target: ModuleType | None, finders: Sequence[Any]
) -> ModuleSpec | None:
    specs = (finder.find_spec(name, path, target) for finder in finders if hasattr(finder, "find_spec"))
    # A folder that is merely called deepspeed, such as one of configurations, has no origin.
    spec: ModuleSpec | None = next((spec for spec in specs if spec and spec.origin), None)
    if spec:
        spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
    elif name == "deepspeed":
        from opsmith.deepspeed import standin

        spec = standin.find_spec(name)
    return spec
