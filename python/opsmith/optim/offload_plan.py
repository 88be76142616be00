"""Which part of which parameter travels in which chunk, with the views of host memory that the op is given."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from opsmith.optim.native import COUNT_TYPE
from opsmith.optim.offload_memory import Mark, aligned, carve, cut, host_bytes, run_of


class Job(NamedTuple):
    """One parameter's part in a step."""

    param: torch.Tensor
    group_index: int
    # On the parameter's device, or already on the host, as `cut` cuts it.
    grad: torch.Tensor | list[torch.Tensor]
    grad_dtype: torch.dtype
    # By the names of the op's arguments: masters, first, second and perhaps peak.
    state: dict[str, torch.Tensor]
    step: torch.Tensor

    def kind(self) -> tuple[object, ...]:
        """Jobs of one kind can share a chunk."""
        return self.group_index, self.param.dtype, self.grad_dtype

    def identity(self) -> tuple[object, ...]:
        """A plan serves as long as these stay. It keeps the state alive, so no address comes back as another's."""
        held = tuple(map(torch.Tensor.data_ptr, self.grad)) if isinstance(self.grad, list) else None
        return self.kind(), self.param.numel(), held, tuple(map(torch.Tensor.data_ptr, self.state.values()))


class Slot:
    """A place in the ring: a buffer for gradients on their way down, and one for weights on their way up."""

    def __init__(self, chunk_bytes: int, device: torch.device) -> None:
        self.grads = host_bytes(chunk_bytes, device)
        self.weights = host_bytes(chunk_bytes, device)
        self.arrived: Mark = None
        self.departed: Mark = None


class Piece(NamedTuple):
    job_index: int
    # Which of the parameter's spans this is.
    number: int
    span: range


@dataclass
class Chunk:
    slot: Slot
    pieces: list[Piece]
    # The op's lists, with an entry for each piece.
    tensors: dict[str, list[torch.Tensor]]


class Plan:
    """It holds no view of the device's memory, so it outlasts gradients, and does not keep a moved parameter alive."""

    def __init__(self, jobs: Sequence[Job], ring: Sequence[Slot], chunk_bytes: int) -> None:
        packs = list(_pack(jobs, chunk_bytes))
        self._owners = [piece.job_index for pieces in packs for piece in pieces]
        # The op raises a count for each piece, so each gets a copy of its parameter's.
        self._steps = torch.empty(len(self._owners), dtype=COUNT_TYPE, device="cpu")
        steps = iter(self._steps.unbind())
        self.chunks = [_view(jobs, pieces, ring[index % len(ring)], steps) for index, pieces in enumerate(packs)]

    def copy_steps(self, jobs: Sequence[Job]) -> None:
        self._steps.copy_(torch.stack([jobs[owner].step for owner in self._owners]))


def _room(job: Job, span: range) -> int:
    return aligned(len(span) * max(job.param.dtype.itemsize, job.grad_dtype.itemsize))


def _pack(jobs: Sequence[Job], chunk_bytes: int) -> Iterator[list[Piece]]:
    """A piece that fills a chunk goes at once. The others wait in an open chunk of their kind until that is full."""
    waiting: dict[tuple[object, ...], tuple[list[Piece], int]] = {}
    for job_index, job in enumerate(jobs):
        for number, span in enumerate(cut(job.param, job.grad_dtype, chunk_bytes)):
            piece, room = Piece(job_index, number, span), _room(job, span)
            if room == chunk_bytes:
                yield [piece]
                continue
            pieces, used = waiting.get(job.kind(), ([], 0))
            if used + room > chunk_bytes:
                yield pieces
                pieces, used = [], 0
            pieces.append(piece)
            waiting[job.kind()] = pieces, used + room
    yield from (pieces for pieces, _ in waiting.values())


def _view(jobs: Sequence[Job], pieces: list[Piece], slot: Slot, steps: Iterator[torch.Tensor]) -> Chunk:
    names = ("params", "grads", "masters", "first", "second", "peak", "steps")
    tensors: dict[str, list[torch.Tensor]] = {name: [] for name in names}
    offset = 0
    for job_index, number, span in pieces:
        job = jobs[job_index]
        tensors["params"].append(carve(slot.weights, offset, len(span), job.param.dtype))
        tensors["grads"].append(
            job.grad[number] if isinstance(job.grad, list) else carve(slot.grads, offset, len(span), job.grad_dtype)
        )
        tensors["steps"].append(next(steps))
        for name, tensor in job.state.items():
            tensors[name].append(run_of(tensor, span))
        offset += _room(job, span)
    return Chunk(slot, pieces, tensors)
