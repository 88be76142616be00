"""A stack with both its ends, as the C++ engine takes it, and torch's memory for its generations."""

import functools
import weakref

import torch
from torch import Tensor

from opsmith import _bridge
from opsmith.inference.description import Ends, UnsupportedError
from opsmith.inference.matrix import Matrix, bind_norm
from opsmith.inference.patching.watch import held_by
from opsmith.inference.stack import Stack

_ALIGNMENT = 256


def _allocate(device: torch.device, lent: dict[int, Tensor], size: int, on_host: bool) -> tuple[Tensor, int]:
    place, pinned = (torch.device("cpu"), device.type == "cuda") if on_host else (device, False)
    block = torch.empty(size + _ALIGNMENT, dtype=torch.uint8, device=place, pin_memory=pinned)
    block = block.narrow(0, -block.data_ptr() % _ALIGNMENT, size)
    lent[block.data_ptr()] = block
    return block, block.data_ptr()


class Memory:
    """For one generation at a time. `lent` has the blocks that the engine holds, by their addresses."""

    def __init__(self, device: torch.device) -> None:
        self.lent: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.allocate = functools.partial(_allocate, device, self.lent)  # type: ignore[arg-type]
        self.capsule = _bridge.generation_memory(self.allocate, str(device))


class LanguageModel:
    """The bridge reads its attributes. Its CUDA graphs, and the memory that they point to, serve many generations."""

    def __init__(self, stack: Stack, ends: Ends, key: object) -> None:
        if stack.final_norm is None:
            raise UnsupportedError("it has no final norm")
        op, self.key, self._device = stack.op, key, stack.device
        *tables, head = matrices = [Matrix(each) for each in (*ends.tables, ends.head)]
        norms = [] if ends.head_norm is None else [ends.head_norm]
        if {each.device for each in matrices} | {norm.weight.device for norm in norms} != {stack.device}:
            raise UnsupportedError("its head or an embedding is on another device than its blocks")
        if head.rows > tables[0].rows or any(
            each.dtype != stack.dtype or each.columns != head.columns for each in matrices
        ):
            raise UnsupportedError("its head or an embedding differs in size or type from the rest")
        parts = ([table.handle for table in tables], list(map(bind_norm, norms)), head.handle)
        blocks = op.scaled(stack.handle, ends.table_scale, *stack.scales, ends.logit_scale)
        blocks = blocks if ends.logit_cap is None else op.soft_capped(blocks, ends.logit_cap)
        self.handle, self.dtype = op.language_model(blocks, *parts), stack.dtype
        self.layers, self.key_heads, self.head_size = len(stack.windows), stack.heads.keys, stack.heads.size
        self.width, self.vocabulary, self.embeddings = head.columns, head.rows, tables[0].rows
        self.positions = tables[1].rows if len(tables) > 1 else None
        self.window = 0 if 0 in stack.windows else max(stack.windows)
        self.idle_memory: list[Memory] = []

    @staticmethod
    def of(stack: Stack, ends: Ends) -> "LanguageModel":
        """The stack keeps the last one, for as long as the ends lie where they lay."""
        parts = [each for each in (*ends.tables, ends.head_norm, ends.head) if each is not None]
        tensors = [tensor for part in parts for tensor in (part.weight, part.bias) if tensor is not None]
        held = tuple(each for tensor in tensors for each in held_by(tensor))
        key = (_bridge.fingerprint(held), len(ends.tables), ends.head_norm and ends.head_norm.epsilon, ends[3:])
        found: LanguageModel | None = stack.language_model
        if found is None or found.key != key:
            found = stack.language_model = LanguageModel(stack, ends, key)
        return found

    def take_memory(self) -> Memory:
        # One pop, so that of two threads only one gets it.
        try:
            return self.idle_memory.pop()
        except IndexError:
            return Memory(self._device)
