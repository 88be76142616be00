"""One device's step: while the CPU works on a chunk, the next ones come down and the last one goes up."""

from collections.abc import Sequence
from typing import Any

import torch

from opsmith.optim.native import load_op
from opsmith.optim.offload_memory import Lane, laid_out_as, run_of, wait_on_host
from opsmith.optim.offload_plan import Chunk, Job, Plan, Slot

# One for each stage. More would only push the ring out of the cache.
_SLOTS = 3


class Pipeline:
    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._ring = [Slot(chunk_bytes, device) for _ in range(_SLOTS)]
        self._down, self._up = Lane(device), Lane(device)
        self._planned_for: list[tuple[object, ...]] = []
        self._plan = Plan([], self._ring, chunk_bytes)
        # The gradient that is being fetched, in its parameter's layout, and its job's index.
        self._source: tuple[int, torch.Tensor] | None = None

    def prepare(self, jobs: Sequence[Job]) -> None:
        identities = [job.identity() for job in jobs]
        if identities != self._planned_for:
            self._plan, self._planned_for = Plan(jobs, self._ring, self._chunk_bytes), identities
        self._plan.copy_steps(jobs)

    def run(self, jobs: Sequence[Job], arguments: Sequence[dict[str, Any]]) -> None:
        """Steps the prepared jobs, with each group's arguments for the op. The last copies may still be under way."""
        chunks, step = self._plan.chunks, load_op().step
        # The host waits for this lane before it sends anything up, so the other lane follows the caller too.
        self._down.wait_for_caller()
        try:
            for chunk in chunks[:_SLOTS]:
                self._fetch(chunk, jobs)
            for index, chunk in enumerate(chunks):
                group_index = jobs[chunk.pieces[0].job_index].group_index
                wait_on_host(chunk.slot.arrived)
                step(**chunk.tensors, **arguments[group_index], trust_masters=False)
                self._send(chunk, jobs)
                if index + _SLOTS < len(chunks):
                    self._fetch(chunks[index + _SLOTS], jobs)
        finally:
            self._source = None
            self._down.make_caller_wait()
            self._up.make_caller_wait()

    def _fetch(self, chunk: Chunk, jobs: Sequence[Job]) -> None:
        """Once `arrived` has passed, the host may read and write both of the slot's buffers."""
        self._down.wait_for(chunk.slot.departed)
        with self._down.issuing():
            for piece, grad, weight in zip(chunk.pieces, chunk.tensors["grads"], chunk.tensors["params"], strict=True):
                job = jobs[piece.job_index]
                if isinstance(job.grad, torch.Tensor):
                    if self._source is None or self._source[0] != piece.job_index:
                        self._source = piece.job_index, laid_out_as(job.grad, job.param)
                    grad.copy_(run_of(self._source[1], piece.span), non_blocking=True)
                # Nothing shows that a parameter was edited through `.data` or by a collective, so it always comes too.
                weight.copy_(run_of(job.param, piece.span), non_blocking=True)
        chunk.slot.arrived = self._down.mark()

    def _send(self, chunk: Chunk, jobs: Sequence[Job]) -> None:
        """Writing through a view raises the parameter's version."""
        with self._up.issuing():
            for piece, weight in zip(chunk.pieces, chunk.tensors["params"], strict=True):
                run_of(jobs[piece.job_index].param, piece.span).copy_(weight, non_blocking=True)
        chunk.slot.departed = self._up.mark()
