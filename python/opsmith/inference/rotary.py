"""The frequencies and amplitude that a model's rotary embedding would use in a call.

They are read from the module each time, so every scaling kind, and a buffer that `.to()` has rounded, count as they do
in transformers. The kinds that depend on the length update themselves when they are called, so they are called.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference.family import Rotary, Rotation, UnsupportedError
from opsmith.inference.parts import StockClasses

SETTINGS = ("rope_type", "original_max_seq_len", "base", "scaling_factor", "max_position_embeddings")

# Older versions have a class for each kind.
_PLAIN, _LINEAR, _DYNAMIC = "RotaryEmbedding", "LinearScalingRotaryEmbedding", "DynamicNTKScalingRotaryEmbedding"
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def _as_float32(frequencies: Tensor, like: Tensor) -> Tensor:
    return frequencies.to(like.device, torch.float32).contiguous()


class _Shared:
    """One module for all blocks, which names its kind."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.steady_below = math.inf
        if "dynamic" in module.rope_type:
            self.steady_below = module.original_max_seq_len
        elif module.rope_type == "longrope":
            # Versions differ in which of these they go by.
            config = module.config
            parameters = getattr(config, "rope_parameters", None) or config.rope_scaling
            lengths = (
                config.max_position_embeddings,
                getattr(config, _ORIGINAL_LENGTH, None),
                parameters.get(_ORIGINAL_LENGTH),
            )
            self.steady_below = min(filter(None, lengths))

    def at(self, x: Tensor, positions: Tensor, length: int) -> Rotation:
        module = self._module
        if self.steady_below == math.inf:
            return Rotation(positions, _as_float32(module.inv_freq, x), float(module.attention_scaling))
        module(x, positions)
        # Another call may overwrite the buffer.
        return Rotation(positions, _as_float32(module.inv_freq, x).clone(), float(module.attention_scaling))


class _InEachBlock:
    """A module in each block, which computes its angles in each call."""

    def __init__(self, modules: Sequence[Any]) -> None:
        self._modules = modules
        self._first = first = modules[0]
        name = type(first).__name__
        self._divisor = first.scaling_factor if name.endswith(_LINEAR) else 1
        self.steady_below = first.max_position_embeddings if name.endswith(_DYNAMIC) else math.inf

    def at(self, x: Tensor, positions: Tensor, length: int) -> Rotation:
        if self.steady_below != math.inf and positions.max() >= self.steady_below:
            for module in self._modules:
                module(x, positions)
        return Rotation(positions, _as_float32(self._first.inv_freq, x) / self._divisor, 1.0)


class _Tables(_InEachBlock):
    """A module in each block, with tables that were made before any `.to()` rounded its frequencies."""

    def __init__(self, modules: Sequence[Any]) -> None:
        super().__init__(modules)
        first = self._first
        exponents = torch.arange(0, first.dim, 2, dtype=torch.float32, device=first.inv_freq.device) / first.dim
        self._original: Tensor = 1.0 / first.base**exponents / self._divisor
        sines = self._frequencies().sin().repeat(2)
        for module in modules:
            # The bound allows for tables in bfloat16.
            if not torch.allclose(module.sin_cached[..., 1, :].to(sines), sines, rtol=2**-6, atol=2**-23):
                raise UnsupportedError("the tables of its rotary embedding were replaced")

    def _frequencies(self) -> Tensor:
        return self._first.inv_freq.float() if self._first.max_seq_len_cached > self.steady_below else self._original

    def at(self, x: Tensor, positions: Tensor, length: int) -> Rotation:
        if length > self.steady_below:
            for module in self._modules:
                module(x, seq_len=length)
        return Rotation(positions, _as_float32(self._frequencies(), x), 1.0)


@contextmanager
def frequencies_kept(stacks: Sequence[nn.Module]) -> Iterator[None]:
    """Spares them a cast, as `from_pretrained` does: in 16 bits, distant positions would turn by the wrong angles."""
    kept = [
        (module, name, buffer)
        for stack in stacks
        for module in stack.modules()
        for name, buffer in module._buffers.items()
        if name.endswith("inv_freq")
    ]
    try:
        yield
    finally:
        for module, name, buffer in kept:
            module._buffers[name] = buffer


def describe(classes: StockClasses, modules: Sequence[Any], head_size: int) -> Rotary:
    """`modules` is the one that all blocks share, or that of each."""
    first = modules[0]
    for module in modules:
        classes.require(module, _PLAIN, _LINEAR, _DYNAMIC)
        if not isinstance(getattr(module, "inv_freq", None), Tensor) or module.inv_freq.is_meta:
            raise UnsupportedError("its rotary embedding holds no frequencies")
        if module.inv_freq.shape != (head_size / 2,):
            raise UnsupportedError("its rotary embedding turns only a part of each head")
        alike = type(module) is type(first) and all(vars(module).get(key) == vars(first).get(key) for key in SETTINGS)
        if module is not first and not (alike and torch.equal(module.inv_freq, first.inv_freq)):
            raise UnsupportedError("its blocks do not all have the same rotary embedding")
    if hasattr(first, "rope_type"):
        return _Shared(first)
    return _Tables(modules) if "sin_cached" in first._buffers else _InEachBlock(modules)
