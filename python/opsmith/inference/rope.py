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
_TABLE_TOLERANCE = 2**-7  # a cosine in bfloat16, of an angle in float32


class Rotation(NamedTuple):
    """How one call turns its queries and keys."""

    positions: Tensor  # int64, [sequences, queries], contiguous
    frequencies: Tensor  # float32, [rotated elements / 2]
    amplitude: float


class ModuleRope:
    """`modules` is the one that all blocks share; before transformers 4.48, some stacks have one in each block.

    A module that serves several kinds of layers has attributes for each, and `layer_kind` says which to read.
    """

    def __init__(self, modules: Sequence[Any], head_size: int, *, partial: bool, layer_kind: str | None = None) -> None:
        self._modules, self._kind = modules, () if layer_kind is None else (layer_kind,)
        self._prefix = "" if layer_kind is None else f"{layer_kind}_"
        self.rotated = 2 * len(self._buffer()) if partial else head_size

    def _own(self, setting: Any) -> Any:
        return setting[self._kind[0]] if self._kind else setting

    @property
    def amplitude(self) -> float:
        return float(vars(self._modules[0]).get(f"{self._prefix}attention_scaling", 1.0))

    @property
    def steady_below(self) -> float:
        """A sequence with fewer positions than this keeps the frequencies and amplitude that it began with."""
        module = self._modules[0]
        kind = self._own(vars(module).get("rope_type", "default"))
        if "dynamic" in kind:
            return float(module.original_max_seq_len)
        if kind != "longrope":
            return math.inf
        # Versions differ in which of these they go by.
        config = module.config
        parameters = self._own(getattr(config, "rope_parameters", None) or config.rope_scaling)
        lengths = (getattr(config, _ORIGINAL_LENGTH, None), parameters.get(_ORIGINAL_LENGTH))
        return float(min(config.max_position_embeddings, *filter(None, lengths), math.inf))

    def _buffer(self) -> Tensor:
        frequencies: Tensor | None = getattr(self._modules[0], f"{self._prefix}inv_freq", None)
        if frequencies is None or type(frequencies) not in native.PLAIN_TENSORS or frequencies.is_meta:
            raise UnsupportedError("its rotary embedding holds no frequencies")
        return frequencies

    def frequencies(self) -> Tensor:
        frequencies = self._buffer()
        if frequencies.shape != (self.rotated / 2,):
            raise UnsupportedError("its rotary embedding turns only a part of each head")
        if len(self._modules) > 1 and native.may_synchronize(frequencies):
            each = torch.cat([module.inv_freq for module in self._modules])
            if not torch.equal(each, frequencies.repeat(len(self._modules))):
                raise UnsupportedError("its blocks do not all have the same rotary embedding")
        # The oldest modules look cosines up in a table, which does not follow a cast or an edit of the frequencies.
        if "cos_cached" in self._modules[0]._buffers and native.may_synchronize(frequencies):
            last = min(len(module.cos_cached) for module in self._modules) - 1
            rows = torch.stack([module.cos_cached[last, : len(frequencies)] for module in self._modules])
            if ((frequencies.float() * last).cos() - rows).abs().max() > _TABLE_TOLERANCE:
                raise UnsupportedError("its rotary embedding's table does not follow its frequencies")
        return frequencies

    def at(self, x: Tensor, positions: Tensor) -> Rotation:
        """For the input `x`. It changes the model as a stock call would, or raises UnsupportedError."""
        frequencies = self.frequencies()
        if self.steady_below != math.inf:
            self._modules[0](x, positions, *self._kind)
            # Another call may overwrite the buffer.
            frequencies = self._buffer().clone()
        return Rotation(positions, frequencies.to(x.device, torch.float32).contiguous(), self.amplitude)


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
