"""Tells whether the code that a model would run is still what transformers and torch shipped.

It starts from methods such as `forward` and follows the names in their bytecode to other methods, to functions of
their module and of torch, and to the registered attention and mask functions. Each one must have been compiled from
a file of those packages, under the name that it is found by. `functools.wraps` copies names but not code, so it
hides nothing.

The package of a declared class has no shipped state to compare with. Its methods are held to their names, and the rest
is only watched, since a change leads to a new trial.
"""

import dis
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import repeat, starmap
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

_SPEECH_PACKAGES = ("TTS", "chatterbox", "indextts", "qwen_tts")
# With what transformers imports functions from.
_PACKAGES = frozenset(
    {"transformers", "torch", "accelerate", "flash_attn", "huggingface_hub", "kernels", *_SPEECH_PACKAGES}
)
_TORCH_NAMESPACES = ("torch", "torch.nn", "torch.nn.functional")
# Here a function is also held to its name. Helpers elsewhere have aliases of their own.
_MODELS = (
    "transformers.models.",
    "transformers.activations",
    "transformers.pytorch_utils",
    "torch.nn.modules.",
    *(f"{package}." for package in _SPEECH_PACKAGES),
)
_EXPERTS = "transformers.integrations.moe"
_FOLLOWED = (
    *_MODELS,
    _EXPERTS,
    "torch.nn.functional",
    "transformers.generation.logits_process",
    "transformers.generation.stopping_criteria",
    "transformers.generation.utils",
    "transformers.integrations.sdpa_attention",
    "transformers.masking_utils",
    "transformers.modeling_attn_mask_utils",
)
_CALLING = ("__call__", "_call_impl", "forward")

Method = tuple[type, str]
# A config's names for its attention function and for its experts'.
Implementations = tuple[str, str | None]


def calling(kind: type) -> list[Method]:
    """The methods that a call of a module passes through."""
    return [(kind, name) for name in _CALLING]


def is_shipped_class(kind: type, package: str | None = None) -> bool:
    return (home := kind.__module__.partition(".")[0]) in _PACKAGES or home == package


def _module_of(function: FunctionType) -> str:
    return str(function.__globals__.get("__name__"))


def _layers(value: Any) -> list[Any]:
    """A callable, and all that it wraps or closes over."""
    found: list[Any] = []
    pending = [value]
    while pending:
        layer = pending.pop()
        if any(layer is seen for seen in found):
            continue
        found.append(layer)
        if isinstance(layer, nn.Module):
            pending.append(type(layer).forward)
        elif inspect.ismethod(layer):
            pending.append(layer.__func__)
        elif not isinstance(layer, type) and hasattr(layer, "__wrapped__"):
            pending.append(layer.__wrapped__)
        if isinstance(layer, FunctionType):
            pending += filter(inspect.isfunction, _closed_over(layer))
    return found


def _closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue


def _is_shipped(layer: Any) -> bool:
    if isinstance(layer, FunctionType):
        package, *_ = path = _module_of(layer).split(".")
        # Source that was edited and run with `exec` has the module's globals, but not its file.
        from_its_file = PurePath(layer.__code__.co_filename).stem in (path[-1], "__init__")
        return package in sys.stdlib_module_names or (package in _PACKAGES and from_its_file)
    if isinstance(layer, type):
        return is_shipped_class(layer) or layer.__module__.partition(".")[0] in sys.stdlib_module_names
    only_wraps = type(layer).__name__ in ("method", "staticmethod", "classmethod", "_lru_cache_wrapper")
    is_annotation = type(layer).__module__ in ("typing", "typing_extensions")
    return only_wraps or is_annotation or isinstance(layer, BuiltinFunctionType) or is_shipped_class(type(layer))


@functools.cache
def _names_in(code: CodeType) -> tuple[list[list[str]], list[str]]:
    """The dotted names that begin with a global, such as `nn.functional.silu`, and the other attributes."""
    paths: list[list[str]] = []
    attributes: list[str] = []
    in_path = False
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            paths.append([instruction.argval])
            in_path = True
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            (paths[-1] if in_path else attributes).append(instruction.argval)
        elif instruction.opname != "EXTENDED_ARG":
            in_path = False
    for inner in filter(inspect.iscode, code.co_consts):
        paths += _names_in(inner)[0]
        attributes += _names_in(inner)[1]
    return paths, attributes


class _PatchedError(Exception):
    pass


class Provenance:
    """`patched` names the first function that is not the shipped one. Without one, `methods` has those of each class.

    `package` is that of a declared class.
    """

    def __init__(self, roots: Iterable[Method], implementations: Implementations, package: str | None) -> None:
        self._attention, self._experts = implementations
        self._package = None if package in _PACKAGES else package
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._registered_as: list[tuple[dict[str, Any], str | None]] = []
        self._seen: set[tuple[object, str]] = set()
        self.methods: dict[type, set[str]] = {}
        self.patched: str | None = None
        try:
            for kind, name in roots:
                self._method(kind, name)
        except _PatchedError as error:
            self.patched = str(error)
        self._values = self._current()

    def _current(self) -> list[object]:
        registered = starmap(dict.get, self._registered_as)
        # A class that has grown may have a property over an attribute.
        sizes = map(len, map(vars, self.methods))
        return [*map(getattr, self._owners, self._names, repeat(None)), *registered, *sizes]

    def unchanged(self) -> bool:
        return self._current() == self._values

    def _is_new(self, owner: object, name: str) -> bool:
        if (owner, name) in self._seen:
            return False
        self._seen.add((owner, name))
        self._owners.append(owner)
        self._names.append(name)
        return True

    def _is_declared(self, layer: Any) -> bool:
        return inspect.isfunction(layer) and _module_of(layer).partition(".")[0] == self._package

    def _originals(self, value: Any, label: str) -> list[Any]:
        """The layers that wrap nothing by name. Raises unless every layer is shipped."""
        layers = _layers(value)
        for layer in filter(inspect.isfunction, layers):
            self._is_new(layer, "__code__")
        if not all(_is_shipped(layer) or self._is_declared(layer) for layer in layers):
            raise _PatchedError(label)
        return [layer for layer in layers if inspect.isroutine(layer) and not hasattr(layer, "__wrapped__")]

    def _method(self, kind: type, name: str) -> None:
        if not self._is_new(kind, name):
            return
        self.methods.setdefault(kind, set()).add(name)
        definer = next((each for each in kind.__mro__ if name in vars(each)), None)
        if definer is None:
            raise _PatchedError(f"{kind.__name__}.{name}")
        label = f"{definer.__name__}.{name}"
        originals = self._originals(vars(definer)[name], label)
        if definer is not nn.Module:
            own = [each for each in originals if each.__qualname__.endswith((label, f"_default{name}"))]
            if not own or inspect.ismethod(vars(definer)[name]):
                raise _PatchedError(label)
            self._follow(own, kind)
            if name == "forward" and hasattr(kind, "_apply_gate"):
                self._method(kind, "_apply_gate")
                self._registered(sys.modules[_EXPERTS], "ALL_EXPERTS_FUNCTIONS", self._experts)
            calls_super = any("super" in each.__code__.co_names for each in filter(inspect.isfunction, own))
            for base in definer.__bases__ if calls_super or any(map(self._is_declared, own)) else ():
                if hasattr(base, name):
                    self._method(base, name)

    def _function(self, module: ModuleType, name: str, caller: str) -> None:
        if not self._is_new(module, name):
            return
        value, label = vars(module)[name], f"{module.__name__.rpartition('.')[2]}.{name}"
        originals = self._originals(value, label)
        if isinstance(value, type):
            if value.__module__.startswith("transformers.generation.") and "__call__" in vars(value):
                self._method(value, "__call__")
            return
        if originals and caller.startswith(_MODELS):
            originals = [each for each in originals if each.__name__ == name and not _is_of_another_model(each, caller)]
            if not originals:
                raise _PatchedError(label)
        self._follow(originals, None)

    def _registered(self, module: ModuleType, name: str, key: str | None) -> None:
        if not self._is_new(module, name):
            return
        registry = vars(module)[name]
        tables = [registry] if isinstance(registry, dict) else [registry._global_mapping, registry._local_mapping]
        self._registered_as += zip(tables, repeat(key))
        if key is not None and key in registry:
            label = f"{name}[{key!r}]"
            originals = self._originals(registry[key], label)
            if not any(each.__name__.startswith(key.partition("_")[0]) for each in originals):
                raise _PatchedError(label)
            self._follow(originals, None)

    def _follow(self, functions: Iterable[Any], kind: type | None) -> None:
        for function in filter(inspect.isfunction, functions):
            caller = _module_of(function)
            if not (caller.startswith(_FOLLOWED) or (self._is_declared(function) and caller in sys.modules)):
                continue
            paths, attributes = _names_in(function.__code__)
            for path in paths:
                self._follow_path(sys.modules[caller], path, caller)
            for name in attributes:
                if kind is not None and _is_method(kind, name):
                    self._method(kind, name)
                elif isinstance(found := getattr(kind, name, None), property) and self._is_new(kind, name):
                    self._originals(found.fget, f"the property {name}")

    def _follow_path(self, module: ModuleType, path: list[str], caller: str) -> None:
        name, *rest = path
        value = vars(module).get(name)
        if name in ("ALL_ATTENTION_FUNCTIONS", "ALL_MASK_ATTENTION_FUNCTIONS"):
            self._registered(module, name, self._attention)
        elif module.__name__.partition(".")[0] == self._package and not isinstance(value, ModuleType):
            if (callable(value) or isinstance(value, int | float | str)) and self._is_new(module, name):
                self._follow(filter(self._is_declared, _layers(value)), None)
        elif callable(value) and name != "tqdm":  # a progress bar changes no result, and users often replace it
            self._function(module, name, caller)
        elif isinstance(value, ModuleType) and value.__name__ in _TORCH_NAMESPACES and rest:
            self._is_new(module, name)
            self._follow_path(value, rest, caller)


def _is_method(kind: type, name: str) -> bool:
    """nn.Module's own, such as `to` and `float`, share their names with a tensor's."""
    value = inspect.getattr_static(kind, name, None)
    is_callable = callable(value) or isinstance(value, classmethod | functools.partialmethod)
    return is_callable and not isinstance(value, type) and not hasattr(nn.Module, name)


def _is_of_another_model(function: Any, caller: str) -> bool:
    module = _module_of(function) if isinstance(function, FunctionType) else ""
    return module.startswith("transformers.models.") and module != caller


_found: dict[tuple[tuple[Method, ...], Implementations, str | None], Provenance] = {}


def provenance_of(
    roots: Iterable[Method], implementations: Implementations = ("eager", None), package: str | None = None
) -> Provenance:
    """Following the code takes milliseconds, so a result is kept for as long as it holds."""
    key = (tuple(roots), implementations, package)
    found = _found.get(key)
    if found is None or not found.unchanged():
        found = _found[key] = Provenance(*key)
    return found
