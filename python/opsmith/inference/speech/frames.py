"""Generates frames of nested codebooks. Each is one call of the op's `frame`, after torch's random draws for it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opsmith.inference import native
from opsmith.inference.caches.kv_cache import KvCache
from opsmith.inference.description import Projection, UnsupportedError
from opsmith.inference.engine_loop import cpu_sort_is_stable
from opsmith.inference.matrix import Matrix
from opsmith.inference.stack import Stack

_RUNNING, _INVALID = 0, 2  # of a sampler's status


@dataclass(frozen=True)
class Choice:
    """How a stack picks its codes."""

    do_sample: bool
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    suppressed: Sequence[int] = ()
    stop_tokens: Sequence[int] = ()
    pad_token: int = 0


class FrameInputs(NamedTuple):
    """The op's arguments of these names."""

    added: Tensor
    positions: Tensor
    mask: Tensor | None
    forbid_stop: bool


@dataclass(frozen=True)
class Frame:
    codes: Tensor  # [codebooks, sequences]: the frame's from the second on, and then the next frame's first
    hidden: Tensor  # float32 [sequences, 1, width]: the talker's, after this frame
    block_inputs: Tensor | None
    kv_cache: KvCache
    path: str


class _Status:
    """The samplers' status at this point of the stream. Only reading it waits for the GPU."""

    def __init__(self, status: Tensor) -> None:
        self._values = status.to("cpu", non_blocking=True, copy=True)
        self._ready = torch.cuda.current_stream(status.device).record_event() if status.is_cuda else None

    def all_stopped(self) -> bool:
        if self._ready is not None:
            self._ready.synchronize()
        talker, predictor = self._values.tolist()
        if _INVALID in talker + predictor:
            raise RuntimeError("cannot sample: the scores hold NaN or infinity, or allow no token")
        return _RUNNING not in talker


def _suppressing(head: Projection, tokens: Sequence[int]) -> Projection:
    rows = head.weight.shape[0]
    bias = torch.zeros(rows, dtype=torch.float32, device="cpu")
    bias[[token for token in tokens if 0 <= token < rows]] = -math.inf
    bias = bias.to(head.weight.device) + (0 if head.bias is None else head.bias)
    return Projection(head.weight, nn.Parameter(bias, requires_grad=False), head.transposed)


def _rope_of(stack: Stack) -> tuple[Tensor, float]:
    if stack.rope is None or stack.rope.steady_below != math.inf or any(stack.windows):
        raise UnsupportedError("it has sliding windows, or RoPE frequencies that change with the length")
    rotation: Any = stack.rotation(torch.empty((1, 1, 0), dtype=stack.dtype, device=stack.device), 0)
    return rotation.frequencies, rotation.amplitude


class Frames:
    """One generation. Pairs have the talker's item first, as `tables` and `heads` do. It may raise UnsupportedError."""

    def __init__(
        self,
        stacks: tuple[Stack, Stack],
        projection: Sequence[Projection],
        tables: Sequence[Projection],
        heads: Sequence[Projection],
        choices: tuple[Choice, Choice],
        sequences: int,
    ) -> None:
        talker = self._talker = stacks[0]
        op, device = talker.op, talker.device
        held: list[Any] = [*stacks, *(each.weight for each in (*projection, *tables, *heads))]
        if len({(each.device, each.dtype) for each in held}) != 1:
            raise UnsupportedError("its parts differ in device or type")
        of_head = [choices[min(index, 1)] for index in range(len(heads))]
        heads = [_suppressing(x, y.suppressed) if y.suppressed else x for x, y in zip(heads, of_head, strict=True)]
        handles = [[Matrix(each).handle for each in group] for group in (projection, tables, heads)]
        sizes = [(sequences, head.weight.shape[0]) for head in heads]
        self._status = torch.zeros((2, sequences), dtype=torch.int64, device=device)
        try:
            rope = zip(*map(_rope_of, stacks), strict=True)
            self._handle = op.codebooks(talker.handle, stacks[1].handle, *handles, *rope)
            self._samplers = list(map(self._sampler, choices, sizes, self._status))
            floats = op.frame_workspace_size(self._handle, sequences)
        except (TypeError, ValueError) as refusal:
            raise UnsupportedError(f"the op does not take its parts or options: {refusal}") from None
        self._workspace = torch.empty(floats, dtype=torch.float32, device=device)
        first, *later = (
            torch.empty(size, dtype=torch.float32, device=device) if choice.do_sample else None
            for size, choice in zip(sizes, of_head, strict=True)
        )
        # In the order of the draws.
        self._noise = [*later, first]
        self._first_head, self._vocabulary = handles[2][0], sizes[0][1]

    def _sampler(self, choice: Choice, size: tuple[int, int], status: Tensor) -> Any:
        op, (sequences, vocabulary) = self._talker.op, size
        return (op.stable_sampler if cpu_sort_is_stable() else op.sampler)(
            status.new_zeros(size, dtype=torch.bool),
            status.new_empty((sequences, 2, vocabulary), dtype=torch.float32),
            status,
            status.new_tensor(choice.stop_tokens),
            *(choice.pad_token, choice.temperature, choice.top_k, choice.top_p, choice.repetition_penalty),
        )

    def first_codes(self, hidden: Tensor, *, forbid_stop: bool) -> Tensor:
        """From the prompts' last hidden states, float32 [sequences, 1, width]."""
        op, noise = self._talker.op, self._noise[-1]
        logits, codes = hidden.new_empty((len(hidden), self._vocabulary)), self._status.new_empty(len(hidden))
        op.multiply(hidden, self._first_head, logits)
        op.sample(self._samplers[0], logits, None if noise is None else noise.exponential_(), forbid_stop, codes)
        return codes

    def _queue(self, last: Frame, step: FrameInputs) -> Frame:
        added, positions, mask, forbid_stop = step
        for noise in self._noise:
            if noise is not None:
                noise.exponential_()
        kv_cache, hidden = last.kv_cache.extended(1), torch.empty_like(last.hidden)
        codes = last.codes.new_empty((len(self._noise), len(hidden)))
        inputs = last.block_inputs
        inputs = None if inputs is None else inputs.new_empty((len(inputs), *hidden.shape))
        path = self._talker.op.frame(
            *(self._handle, self._samplers, self._noise, forbid_stop, last.codes[-1], last.hidden, added, positions),
            *(kv_cache.stores[0].for_step(), last.kv_cache.length, mask, self._workspace, codes, hidden, inputs),
        )
        return Frame(codes, hidden, inputs, kv_cache, native.PATHS[path])

    def after(self, last: Frame, steps: Iterator[FrameInputs]) -> Iterator[Frame]:
        """Until every sequence has stopped.

        A GPU gets each frame before the host knows whether it is needed. If it is not, its draws are taken back.
        """
        device = self._talker.device
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else None
        status = _Status(self._status)
        for step in steps:
            if generator is None and status.all_stopped():
                return
            before = 0 if generator is None else generator.get_offset()
            last = self._queue(last, step)
            after = 0 if generator is None else generator.get_offset()
            earlier, status = status, _Status(self._status)
            if generator is not None and earlier.all_stopped():
                if generator.get_offset() == after:
                    generator.set_offset(before)
                return
            yield last
        status.all_stopped()
