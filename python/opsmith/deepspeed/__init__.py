"""The drop-in under DeepSpeed: docs/deepspeed.md.

`opsmith enable` has every start of Python pass through here, so nothing is imported until DeepSpeed is.
"""

import sys

__all__ = ["enable"]

TYPE_CHECKING = False

if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# DeepSpeed asks its accelerator for builders, and probes them, while it is being imported.
_ACCELERATORS = ("deepspeed.accelerator.cpu_accelerator", "deepspeed.accelerator.cuda_accelerator")


class _Finder:
    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if name != "deepspeed" and name not in _ACCELERATORS:
            return None
        from opsmith.deepspeed.importing import find_spec

        return find_spec(name, path, target, sys.meta_path[sys.meta_path.index(self) + 1 :])


def enable() -> None:
    """Puts opsmith under DeepSpeed in this process, or in its place if there is none. Call it at any time."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    for name in (*_ACCELERATORS, "deepspeed"):
        if module := sys.modules.get(name):
            from opsmith.deepspeed.importing import adapt

            adapt(module)
