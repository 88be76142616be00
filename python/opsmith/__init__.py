"""DeepSpeed's native ops without the build errors."""

from opsmith.errors import BuildError, FallbackWarning

__all__ = [
    "LLM",
    "BuildError",
    "FallbackWarning",
    "SamplingParams",
    "__version__",
    "declare_stack",
    "deepspeed",
    "evoformer_attention",
    "from_pretrained",
    "init_inference",
    "load",
    "optim",
    "quant",
    "restore",
    "save_quantized",
]

# Type checkers know this name. Importing `typing` for it would slow every start of the program.
TYPE_CHECKING = False

if TYPE_CHECKING:
    from opsmith import deepspeed, optim, quant
    from opsmith._bridge import VERSION as __version__
    from opsmith.architectures import declare_stack
    from opsmith.evoformer import evoformer_attention
    from opsmith.inference import init_inference, restore
    from opsmith.llm import LLM, SamplingParams
    from opsmith.loader import load
    from opsmith.pretrained import from_pretrained
    from opsmith.saving import save_quantized
else:

    def __getattr__(name: str) -> object:
        # `python -m opsmith` passes through here, and must work when the bridge or torch is broken.
        if name == "load":
            from opsmith.loader import load as value
        elif name == "init_inference":
            from opsmith.inference import init_inference as value
        elif name == "from_pretrained":
            from opsmith.pretrained import from_pretrained as value
        elif name == "LLM":
            from opsmith.llm import LLM as value
        elif name == "SamplingParams":
            from opsmith.llm import SamplingParams as value
        elif name == "restore":
            from opsmith.inference import restore as value
        elif name == "save_quantized":
            from opsmith.saving import save_quantized as value
        elif name == "declare_stack":
            from opsmith.architectures import declare_stack as value
        elif name == "evoformer_attention":
            from opsmith.evoformer import evoformer_attention as value
        elif name == "deepspeed":
            import opsmith.deepspeed as value
        elif name == "optim":
            import opsmith.optim as value
        elif name == "quant":
            import opsmith.quant as value
        elif name == "__version__":
            from opsmith._bridge import VERSION as value
        else:
            raise AttributeError(f"module 'opsmith' has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
