"""The `forward` that an accelerated stack of blocks, such as a `GPT2Model`, gets."""

import threading
import warnings
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
import transformers
from torch import nn

from opsmith.errors import FallbackWarning
from opsmith.inference import native, versions
from opsmith.inference.caches import forms
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import UnsupportedError
from opsmith.inference.families import family_of, parts
from opsmith.inference.families.call import Call, too_long
from opsmith.inference.patching import modes, provenance, untouched
from opsmith.inference.patching.override import Override, has_own_method, override_of
from opsmith.inference.patching.watch import Watch
from opsmith.inference.runner import Runner
from opsmith.inference.stats import Stats
from opsmith.quant.stored.weight import StoredWeight

_GRADIENTS = "the call records gradients: use torch.no_grad() or torch.inference_mode() if it needs none"
_OLD_WINDOW = "the sequence has outgrown a sliding window, which this version of transformers applies unevenly"


def _warn_of_fallback(model: nn.Module, reason: str) -> None:
    name = family_of(model).stack_class.__name__
    message = f"opsmith leaves this {name} to the stock code, which is slower, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=3)


def _training_reason(model: nn.Module, reason: str) -> str:
    frozen = any(isinstance(each, StoredWeight) and each.store.is_quantized for each in model.parameters())
    return f"{reason}. Its quantized weights get no gradients" if frozen else reason


@dataclass(frozen=True)
class _Binding:
    """The runner, or the reason why there is none, for as long as neither the model nor its code changes."""

    watch: Watch
    code: provenance.Provenance
    runner: Runner | str
    settings: object


class StackForward(Override):
    label = "stack"

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.family = family_of(module)
        self._binding: _Binding | None = None
        self._binding_lock = threading.Lock()

    def release(self) -> None:
        self._binding = None

    def bind(self) -> tuple[Watch, Runner]:
        """Raises UnsupportedError if the model, as it is now, needs the stock code."""
        model = self.__self__
        if not self.family.is_supported():
            since = ".".join(map(str, self.family.since))
            raise UnsupportedError(f"the kernels need transformers {since}, and this is {transformers.__version__}")
        if model.training:
            self.release()
            raise UnsupportedError(_training_reason(model, "it is in training mode"))
        if modes.is_intercepting():
            raise UnsupportedError("a torch dispatch or function mode is active")
        with self._binding_lock:
            binding = self._binding
            if binding is None or not (
                binding.watch.unchanged(model)
                and binding.code.unchanged()
                and binding.settings == self.family.settings(model)
            ):
                binding = self._binding = None
                binding = self._binding = self._bind_afresh(model)
        if isinstance(binding.runner, str):
            raise UnsupportedError(binding.runner)
        return binding.watch, binding.runner

    def _bind_afresh(self, model: Any) -> _Binding:
        # Not kept as the binding, since this cause goes away without the watch seeing it.
        if not all(map(native.may_synchronize, islice(model.parameters(), 1))):
            raise UnsupportedError("its first call came while a CUDA graph was being captured")
        modules = list(model.modules())
        # The family refuses a foreign class in a block, and one outside the blocks is called as it is.
        package = self.family.classes.package
        kinds = dict.fromkeys(type(each) for each in modules if provenance.is_shipped_class(type(each), package))
        kinds = {type(model): None} | kinds
        roots = chain(*map(provenance.calling, kinds), forms.updating_methods())
        code = provenance.provenance_of(roots, parts.implementation_of(getattr(model, "config", None)), package)
        try:
            untouched.require_no_hooks(modules[1:])
            untouched.require_shipped_code(modules, code, inside=model)
            runner: Runner | str = Runner(self.family.describe(model), self.stats)
            self.family.verify(model, self._run_once)
        except UnsupportedError as reason:
            runner = str(reason)
        return _Binding(Watch(model), code, runner, self.family.settings(model))

    def _run_once(self, model: nn.Module, call: Call) -> Any:
        return self._run(Runner(self.family.describe(model), Stats()), call)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.active and not modes.is_transforming():
            try:
                watch, runner = self.bind()
                call = self.family.call(self.__self__, args, kwargs)
                if modes.records_gradients(chain(watch.tensors(), call.tensors())):
                    raise UnsupportedError(_training_reason(self.__self__, _GRADIENTS))
                return self._run(runner, call)
            except UnsupportedError as error:
                reason = str(error)
            if self.stats.count("blocks", "stock", reason) == 1:
                _warn_of_fallback(self.__self__, reason)
        return self.stock(*args, **kwargs)

    def _run(self, runner: Runner, call: Call) -> Any:
        """UnsupportedError is raised before the cache changes."""
        stack, cache = runner.stack, call.cache
        if cache is None and call.use_cache and versions.CACHES_SLIDE and any(stack.windows):
            cache = transformers.DynamicCache(config=self.__self__.config)
        own_cache = getattr(cache, "self_attention_cache", cache)
        form = forms.form_of(own_cache, returns_tuples=self.family.dialect.returns_tuples) or call.foreign(own_cache)
        shape = runner.cache_shape(call.sequences, form.limits(len(stack.windows)))
        past = form.read(shape)
        length = 0 if past is None else past.length
        if form.capacity is not None and length + call.queries > form.capacity:
            raise too_long(length + call.queries, form.capacity, "cache")
        if not runner.reaches(length + call.queries):
            raise UnsupportedError(_OLD_WINDOW)
        call.require_places_after(length)
        mask = call.masks(length, stack.windows, shape.device, sliding_cache=any(shape.limits))

        x, positions = call.first_input(length)
        if modes.records_gradients([x]):
            raise UnsupportedError(_GRADIENTS)
        if type(x) not in native.PLAIN_TENSORS or x.dtype not in native.FLOAT_TYPES:
            raise UnsupportedError(f"its embeddings are a {type(x).__name__} of {x.dtype}")
        updates_cache = call.use_cache or hasattr(own_cache, "update")
        with torch.no_grad():
            rotation = stack.rotation(x, length, positions)
            kv_cache = (
                past.extended(call.queries) if past else KvCache.allocate(shape, call.queries, exact=not updates_cache)
            )
            result = runner.run(x, kv_cache, mask, rotation, wants_block_inputs=call.wants_hidden_states)
            if updates_cache:
                written = form.write(kv_cache)
                cache = written if own_cache is cache else cache
        return call.output([*result.block_inputs, result.hidden], cache, len(stack.windows))


def accelerate_stack(model: nn.Module) -> None:
    if override_of(model) is None and has_own_method(model, "forward"):
        _warn_of_fallback(model, "its forward was replaced")
    else:
        StackForward.on(model)
