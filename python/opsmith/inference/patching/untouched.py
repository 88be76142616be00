"""Whether modules run their classes' shipped code, and nothing else."""

from collections.abc import Iterable, Sequence

from torch import nn

from opsmith.inference.description import UnsupportedError
from opsmith.inference.patching import provenance
from opsmith.inference.patching.override import has_own_method, override_of


def is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks behind that only collect outputs for its own `forward`. They do not count."""
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks)


def require_no_hooks(modules: Iterable[nn.Module]) -> None:
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        raise UnsupportedError("every module is hooked")
    for module in filter(is_hooked, modules):
        raise UnsupportedError(f"a {type(module).__name__} is hooked")


def require_shipped_code(
    modules: Iterable[nn.Module], code: provenance.Provenance, *, inside: nn.Module | None = None
) -> None:
    """The caller is `inside` that module's `forward` or `generate`, so whatever has wrapped that has already run."""
    if code.patched is not None:
        raise UnsupportedError(f"{code.patched} was replaced")
    for module in modules:
        for name in code.methods.get(type(module), set()).intersection(vars(module)):
            is_ours = vars(module)[name] is override_of(module) or (
                module is inside and name in ("forward", "generate")
            )
            if not is_ours and has_own_method(module, name):
                raise UnsupportedError(f"the {name} method of a {type(module).__name__} was replaced")


def require_untouched(modules: Sequence[nn.Module], methods: Sequence[provenance.Method] = ()) -> None:
    """For modules whose work is done without calling them, or their `methods`."""
    calls = [method for kind in dict.fromkeys(map(type, modules)) for method in provenance.calling(kind)]
    require_no_hooks(modules)
    require_shipped_code(modules, provenance.provenance_of([*calls, *methods]))
