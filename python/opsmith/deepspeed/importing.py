"""Finds DeepSpeed's modules as Python would, and adapts each as soon as it has run."""

import warnings
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from opsmith.deepspeed import standin
from opsmith.errors import FallbackWarning


def adapt(module: ModuleType) -> None:
    """`module` is `deepspeed`, that of one of its accelerators or of FastGen, or `pkg_resources`."""
    if module.__name__ == "pkg_resources":
        from opsmith.deepspeed.standin_libraries import tell_pkg_resources

        tell_pkg_resources(module)
        return
    if module.__name__ == "deepspeed" and not vars(module).keys() & {"git_version_info", "__git_hash__"}:
        # The user's own module of that name.
        return
    from opsmith.deepspeed import builders, inference

    changes: dict[str, Callable[[ModuleType], None]]
    if module.__name__ == "deepspeed":
        changes = {"ops": builders.take_over, "init_inference": inference.take_over}
    elif module.__name__ == "deepspeed.inference.v2":
        changes = {"checks for FastGen": builders.take_over_fastgen}
    else:
        changes = {"builders": builders.take_over_accelerator}
    for part, change in changes.items():
        try:
            change(module)
        except (AttributeError, ImportError) as error:
            # DeepSpeed promises none of the names that we rely on, and must still import if one goes.
            warnings.warn(
                f"DeepSpeed keeps its own {part}, as opsmith does not know this version of it: {error}\n"
                '  fix: install a newer opsmith from where you got this one, or pip install "deepspeed<0.21"',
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
    name: str, path: Sequence[str] | None, target: ModuleType | None, finders: Sequence[Any], adapted: bool
) -> ModuleSpec | None:
    """What `finders` find, or else the stand-in's module. None leaves the search to Python."""
    standing_in = name == "deepspeed" or (name.startswith("deepspeed.") and standin.is_imported())
    if not standing_in and not adapted:
        return None
    folder = None
    for finder in finders:
        spec: ModuleSpec | None = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec and spec.origin:
            if adapted:
                spec.loader = _AdaptingLoader(spec.loader)  # type: ignore[assignment]
            return spec
        # A folder with no __init__.py has no origin. It must not hide an editable DeepSpeed, whose finder comes later.
        folder = folder or spec
    return standin.find_spec(name, folder) if standing_in else None
