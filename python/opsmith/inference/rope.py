"""The RoPE frequencies and amplitude that a model's rotary embedding would use in a call.

They are read from the module each time, so every scaling kind, and a buffer that `.to()` has rounded, count as they do
in transformers. The kinds that depend on the length update themselves when they are called, so they are called.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsmith.inference import native
from opsmith.inference.description import UnsupportedError

_ORIGINAL_LENGTH = "original_max_position_embeddings"


class Rotation(NamedTuple):
    """How one call turns its queries and keys."""

    positions: Tensor  # int64, [sequences, queries], contiguous
    frequencies: Tensor  # float32, [head size / 2]
    amplitude: float


class ModuleRope:
    """`modules` is the one that all blocks share. Mistral before transformers 4.48 has a plain one in each block."""

    def __init__(self, modules: Sequence[Any], head_size: int) -> None:
        self._modules, self._shape = modules, (head_size / 2,)

    @property
    def steady_below(self) -> float:
        """A sequence with fewer positions than this keeps the frequencies and amplitude that it began with."""
        module = self._modules[0]
        kind = vars(module).get("rope_type", "default")
        if "dynamic" in kind:
            return float(module.original_max_seq_len)
        if kind != "longrope":
            return math.inf
        # Versions differ in which of these they go by.
        config = module.config
        parameters = getattr(config, "rope_parameters", None) or config.rope_scaling
        lengths = (getattr(config, _ORIGINAL_LENGTH, None), parameters.get(_ORIGINAL_LENGTH))
        return float(min(config.max_position_embeddings, *filter(None, lengths), math.inf))

    def _frequencies(self) -> Tensor:
        frequencies = getattr(self._modules[0], "inv_freq", None)
        if type(frequencies) not in native.PLAIN_TENSORS or frequencies is None or frequencies.is_meta:
            raise UnsupportedError("its rotary embedding holds no frequencies")
        if frequencies.shape != self._shape:
            raise UnsupportedError("its rotary embedding turns only a part of each head")
        if len(self._modules) > 1 and native.may_synchronize(frequencies):
            each = torch.cat([module.inv_freq for module in self._modules])
            if not torch.equal(each, frequencies.repeat(len(self._modules))):
                raise UnsupportedError("its blocks do not all have the same rotary embedding")
        usable: Tensor = frequencies
        return usable

    def at(self, x: Tensor, positions: Tensor) -> Rotation:
        """For the input `x`. It changes the model as a stock call would, or raises UnsupportedError."""
        module = self._modules[0]
        frequencies = self._frequencies()
        if self.steady_below != math.inf:
            module(x, positions)
            # Another call may overwrite the buffer.
            frequencies = module.inv_freq.clone()
        amplitude = float(vars(module).get("attention_scaling", 1.0))
        return Rotation(positions, frequencies.to(x.device, torch.float32).contiguous(), amplitude)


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
