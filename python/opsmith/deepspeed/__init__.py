"""The drop-in under DeepSpeed: docs/deepspeed.md.

`opsmith enable` has every start of Python pass through here, so nothing is imported until DeepSpeed is asked for.
"""

import sys

__all__ = ["enable"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from importlib.metadata import Distribution, DistributionFinder
    from types import ModuleType

# Each is adapted as soon as it has run. DeepSpeed asks its accelerator for builders while it is being imported.
_ADAPTED = (
    "deepspeed.accelerator.cpu_accelerator",
    "deepspeed.accelerator.cuda_accelerator",
    "deepspeed",
    "deepspeed.inference.v2",
    "pkg_resources",
)


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name not in _ADAPTED and not name.startswith("deepspeed."):
            return None
        from opsmith.deepspeed.importing import find_spec

        return find_spec(name, path, target, sys.meta_path[sys.meta_path.index(self) + 1 :], name in _ADAPTED)

    def find_distributions(self, context: "DistributionFinder.Context | None" = None) -> "list[Distribution]":
        """The stand-in answers to its name. It lies in no folder, so installers, which list folders, never see it."""
        if context is None or (context.name or "").lower() != "deepspeed" or context.path is not sys.path:
            return []
        from opsmith.deepspeed.standin_metadata import distributions

        return distributions()


def enable() -> None:
    """Puts opsmith under DeepSpeed in this process, or in its place if there is none. Call it at any time."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name in _ADAPTED:
        if module := sys.modules.get(name):
            from opsmith.deepspeed.importing import adapt

            adapt(module)
    if "accelerate.utils" in sys.modules or "transformers.integrations.deepspeed" in sys.modules:
        from opsmith.deepspeed.standin_libraries import finish_their_imports

        finish_their_imports()
