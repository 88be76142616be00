"""Runs a model's `generate` with decoding methods of the caller's, and leaves the model and its class as they are.

transformers looks those methods up on the class. So `generate` gets an object of a subclass, with the model's own
attributes. It also spares the two steps of `generate` that take as long as several tokens.
"""

import copy
import functools
import marshal
from collections.abc import Callable
from typing import Any

# Takes the method's name, its positional arguments and its keywords, and a function that adds the cache to those.
Decode = Callable[[str, tuple[Any, ...], dict[str, Any], Callable[[dict[str, Any]], object]], Any]

_METHODS = ("_sample", "_greedy_search", "_beam_search")
_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask")
_LENGTHS = ("max_length", "max_new_tokens")
_MAX_CONFIGS = 64


def _remembering(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """The generation config of earlier calls serves again, if all else but the inputs and the length is equal."""
    found: dict[object, Any] = {}

    def prepare_config(self: Any, config: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = {name: kwargs[name] for name in _INPUTS if kwargs.get(name) is not None}
        lengths = {name: kwargs[name] for name in _LENGTHS if type(kwargs.get(name)) is int and kwargs[name] > 0}
        settings = (kwargs | dict.fromkeys(inputs | lengths, ...), args, config and vars(config))
        try:
            # It takes only plain values, and unlike == tells 1 from 1.0.
            key = marshal.dumps((*settings, vars(self.generation_config), repr(vars(self.config))), 2), type(config)
        except ValueError:
            return prepare(self, config, *args, **kwargs)
        if (earlier := found.get(key)) is None:
            prepared, others = prepare(self, config, *args, **kwargs)
            if len(found) >= _MAX_CONFIGS:
                found.clear()
            found[key] = copy.deepcopy((prepared, {name: others[name] for name in others.keys() - inputs.keys()}))
            return prepared, others
        prepared = copy.copy(earlier[0])
        vars(prepared).update(lengths)
        return prepared, earlier[1] | inputs

    return prepare_config


def _deferring(prepare: Callable[..., Any]) -> Callable[..., Any]:
    """A default cache is made only once the decoding method asks for it."""

    def prepare_cache(self: Any, config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        is_plain = self._opsmith_is_plain and config.cache_implementation is None and not config.return_dict_in_generate
        if not (is_plain and config.get_generation_mode() in _MODES):
            return prepare(self, config, model_kwargs, *args, **kwargs)
        self._opsmith_deferred.append(lambda model, into: prepare(model, config, into, *args, **kwargs))
        return None

    return prepare_cache


@functools.cache
def _subclass_of(kind: type, *preparations: Any) -> Any:
    def routed(name: str) -> Callable[..., Any]:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            deferred = self._opsmith_deferred
            return self._opsmith_decode(name, args, kwargs, lambda into: [each(self, into) for each in deferred])

        return method

    members: dict[str, Any] = {name: routed(name) for name in _METHODS if hasattr(kind, name)}
    members["__slots__"] = ("_opsmith_decode", "_opsmith_deferred", "_opsmith_is_plain")
    for prepare, wrap in zip(preparations, (_remembering, _deferring), strict=True):
        if prepare is not None:
            members[prepare.__name__] = wrap(prepare)
    return type(kind.__name__, (kind,), members | {"__module__": kind.__module__, "__qualname__": kind.__qualname__})


def generate_with(decode: Decode, model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    kind: Any = type(model)
    names = ("_prepare_generation_config", "_prepare_cache_for_generation")
    stand_in = object.__new__(_subclass_of(kind, *(getattr(kind, name, None) for name in names)))
    is_plain = len(args) <= 1 and all(kwargs.get(name) is None for name in ("assistant_model", "custom_generate"))
    state = {"__dict__": vars(model), "_opsmith_decode": decode, "_opsmith_deferred": [], "_opsmith_is_plain": is_plain}
    for name, value in state.items():
        object.__setattr__(stand_in, name, value)
    return kind.generate(stand_in, *args, **kwargs)
