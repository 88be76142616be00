"""The `forward` that an accelerated stack of blocks, such as a `GPT2Model`, gets."""

import threading
import warnings
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.errors import FallbackWarning
from opsmith.inference import caches, gradients, native, versions
from opsmith.inference.call import Call
from opsmith.inference.families import family_of
from opsmith.inference.family import UnsupportedError
from opsmith.inference.override import ForwardOverride, has_own_forward
from opsmith.inference.runner import Request, Runner
from opsmith.inference.watch import Watch
from opsmith.inference.weights import SequenceCount

_GRADIENTS = "gradients were asked for, as in training"
_OLD_WINDOW = "the sequence has outgrown a sliding window, which this version of transformers applies unevenly"


def _warn_of_fallback(model: nn.Module, reason: str) -> None:
    name = family_of(model).stack_class.__name__
    message = f"opsmith leaves this {name} to the stock code, which is slower, because {reason}"
    warnings.warn(message, FallbackWarning, stacklevel=3)


class StackForward(ForwardOverride):
    intercepted = (*ForwardOverride.intercepted, "train")

    def __init__(self, module: nn.Module, sequences: SequenceCount) -> None:
        super().__init__(module, sequences)
        self.family = family_of(module)
        # The runner, or the reason why there is none, for as long as the watch sees no change.
        self._binding: tuple[Watch, Runner | str] | None = None
        self._binding_lock = threading.Lock()
        self._reasons_given: set[str] = set()

    def release(self) -> None:
        self._binding = None

    def restore(self) -> None:
        """Brings the stock layout back, so that gradients are made in it too."""
        with self._binding_lock:
            if self._binding is not None and not isinstance(self._binding[1], str):
                self._binding = None
            self.family.restore_layout(self.__self__)

    def train(self, mode: bool = True) -> Any:
        if mode:
            self.restore()
        return type(self.__self__).train(self.__self__, mode)

    def bind(self, *, continuing: bool = False) -> tuple[Watch, Runner]:
        """Raises UnsupportedError if the model, as it is now, needs the stock code.

        A call that is `continuing` a sequence that we ran looks less closely for changes.
        """
        model = self.__self__
        if model.training:
            raise UnsupportedError("it is in training mode")
        with self._binding_lock:
            binding = self._binding
            if binding is None or not binding[0].unchanged(thorough=not continuing or isinstance(binding[1], str)):
                binding = self._binding = None
                binding = self._binding = self._bind_afresh(model)
        watch, runner = binding
        if isinstance(runner, str):
            raise UnsupportedError(runner)
        return watch, runner

    def _bind_afresh(self, model: Any) -> tuple[Watch, Runner | str]:
        # Not kept as the binding, since this cause goes away without the watch seeing it.
        if not all(map(native.may_synchronize, islice(model.parameters(), 1))):
            raise UnsupportedError("its first call came while a CUDA graph was being captured")
        self.sequences.begun += 1
        try:
            runner: Runner | str = Runner(self.family.describe(model), self.sequences)
        except UnsupportedError as reason:
            runner = str(reason)
        return Watch(model, self.family.settings, model.config), runner

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not versions.is_transforming():
            try:
                return self._run(self.family.call(self.__self__, args, kwargs))
            except UnsupportedError as error:
                reason = str(error)
            self._warn_once(reason)
            self.sequences.begun += 1
            if torch.is_grad_enabled():
                self.restore()
        return self.stock(*args, **kwargs)

    def _warn_once(self, reason: str) -> None:
        if reason not in self._reasons_given:
            _warn_of_fallback(self.__self__, reason)
            self._reasons_given.add(reason)

    def _run(self, call: Call) -> Any:
        """UnsupportedError is raised before the cache changes."""
        own_cache = getattr(call.cache, "self_attention_cache", call.cache)
        form = caches.form_of(own_cache, returns_tuples=self.family.dialect.returns_tuples)
        watch, runner = self.bind(continuing=form is not None and form.known is not None)
        if torch.is_grad_enabled() and (call.needs_real_gradients() or gradients.are_hooked(watch.parameters)):
            raise UnsupportedError(_GRADIENTS)
        if form is not None and not form.suits(runner.stack.windows):
            form = None
        if call.queries > 1 and (form is None or form.known is None):
            # A new request on a copy of a prompt's cache.
            self.sequences.begun += 1
        shape = runner.cache_shape(call.sequences)
        head_weights = call.head_weights(shape.layers, shape.device)
        past, foreign = (None, call.foreign(own_cache)) if form is None else (form.read(shape), None)
        length = foreign.length if foreign is not None else 0 if past is None else past.length
        if not runner.reaches(length + call.queries):
            raise UnsupportedError(_OLD_WINDOW)
        updates_cache = call.use_cache or hasattr(own_cache, "update")

        tokens = call.token_embeddings(length)
        with torch.no_grad():
            x, positions = call.first_input(tokens, length)
            sliding_cache = foreign is not None and foreign.slides
            result = runner.run(
                Request(
                    x=x,
                    mask=call.masks(length, runner.stack.windows, shape.device, sliding_cache=sliding_cache),
                    past=past,
                    rotation=runner.stack.rotation(x, length, positions),
                    foreign=foreign,
                    head_weights=head_weights,
                    wants_cache=updates_cache,
                    wants_block_inputs=call.wants_hidden_states,
                )
            )
        cache = call.cache
        if form is not None and updates_cache and result.key_values is not None:
            written = form.write(result.key_values)
            cache = written if own_cache is cache else cache

        def recompute(tokens: Tensor) -> Sequence[Tensor]:
            if length > 0:
                raise RuntimeError("opsmith keeps no gradients through a filled cache: call model.train() first")
            if self.__self__.training:
                raise RuntimeError("the model was put in training mode between a call and its backward pass")
            self._warn_once(_GRADIENTS)
            self.restore()
            output = self.stock(**call.stock_arguments(tokens))
            return output.hidden_states or [output.last_hidden_state]

        states = [result.hidden] if result.block_inputs is None else [*result.block_inputs.unbind(), result.hidden]
        return call.output(gradients.attach(states, tokens, watch.parameters, recompute), cache)


def _before_state_dict(model: nn.Module, *_: object) -> None:
    """Savers want contiguous tensors and editors want the parameters' own memory, so the stock layout comes back."""
    if isinstance(model.forward, StackForward):
        model.forward.restore()
    else:
        family_of(model).restore_layout(model)


def accelerate_stack(model: nn.Module) -> None:
    if isinstance(model.forward, StackForward):
        return
    if type(model).forward is not family_of(model).stack_class.forward or has_own_forward(model):
        _warn_of_fallback(model, "its forward was replaced")
        return
    StackForward(model, SequenceCount()).install()
    model.register_state_dict_pre_hook(_before_state_dict)
