"""DeepSpeed's native ops without the build errors."""

from typing import TYPE_CHECKING

from opsmith._bridge import VERSION
from opsmith.errors import BuildError, FallbackWarning
from opsmith.loader import load

__all__ = ["BuildError", "FallbackWarning", "__version__", "init_inference", "load"]
__version__ = VERSION

if TYPE_CHECKING:
    from opsmith.inference import init_inference
else:

    def __getattr__(name: str) -> object:
        # The inference package imports torch, which `import opsmith` must not.
        if name == "init_inference":
            from opsmith.inference import init_inference

            return init_inference
        raise AttributeError(f"module 'opsmith' has no attribute {name!r}")
