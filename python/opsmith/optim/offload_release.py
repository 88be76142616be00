"""Moving each gradient to host memory as soon as backward has made it."""

import weakref
from collections import deque
from dataclasses import dataclass, field

import torch

from opsmith.optim.offload_memory import Lane, Mark, aligned, carve, cut, host_bytes, laid_out_as, run_of, wait_on_host
from opsmith.optim.offload_state import find_fault

# Both in chunks.
_MOST_IN_FLIGHT = 16
_LARGEST_SLAB = 32


def layout_of(param: torch.Tensor) -> tuple[object, ...]:
    return param.shape, param.stride(), param.dtype, param.device


@dataclass
class HostGradient:
    layout: tuple[object, ...]
    dtype: torch.dtype
    pieces: list[torch.Tensor]
    # Of the pieces, on the device, where reading them again costs next to nothing. Empty unless they were asked for.
    norms: list[torch.Tensor] = field(default_factory=list)
    # Whether the pieces hold a gradient that no step has used.
    pending: bool = False


class _Outbox:
    """One device's gradients. Backward has one thread for each device, so this needs no lock."""

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self._device, self._chunk_bytes = device, chunk_bytes
        self._lane = Lane(device)
        self._in_flight: deque[tuple[torch.Tensor, Mark]] = deque()
        self._bytes_in_flight = 0
        self._slab, self._used = host_bytes(chunk_bytes, device), 0

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Pinning each gradient by itself would round each up to a power of two."""
        size = aligned(count * dtype.itemsize)
        if self._used + size > len(self._slab):
            grown = min(2 * len(self._slab), _LARGEST_SLAB * self._chunk_bytes)
            self._slab, self._used = host_bytes(grown, self._device), 0
        self._used += size
        return carve(self._slab, self._used - size, count, dtype)

    def send(self, param: torch.Tensor, grad: torch.Tensor, home: HostGradient, measure: bool) -> None:
        home.norms = []
        self._lane.wait_for_caller()
        with self._lane.issuing():
            source = laid_out_as(grad, param)
            for span, host in zip(cut(param, grad.dtype, self._chunk_bytes), home.pieces, strict=True):
                piece = run_of(source, span)
                if home.pending:
                    # Adding on the device keeps the host out of backward's way.
                    piece = host.to(self._device, non_blocking=True).add_(piece)
                if measure:
                    home.norms.append(torch.linalg.vector_norm(piece, dtype=torch.float32))
                host.copy_(piece, non_blocking=True)
        home.pending = True
        # A gradient is kept until its copy is over, so that the allocator cannot give its memory away too soon.
        self._in_flight.append((grad, self._lane.mark()))
        self._bytes_in_flight += grad.nbytes
        while len(self._in_flight) > 1 and self._bytes_in_flight > _MOST_IN_FLIGHT * self._chunk_bytes:
            self._land_oldest()

    def drain(self) -> None:
        while self._in_flight:
            self._land_oldest()

    def _land_oldest(self) -> None:
        wait_on_host(self._in_flight[0][1])
        self._bytes_in_flight -= self._in_flight.popleft()[0].nbytes


class ReleasedGradients:
    """Its hooks go when it does."""

    def __init__(self, chunk_bytes: int, measure: bool) -> None:
        self._chunk_bytes, self._measure = chunk_bytes, measure
        self._outboxes: dict[torch.device, _Outbox] = {}
        self._homes: dict[torch.Tensor, HostGradient] = {}

    def watch(self, param: torch.Tensor) -> None:
        if not param.is_floating_point() or not param.is_leaf or param.is_inference():
            return
        # torch refuses a hook on a frozen parameter, but keeps one for when it thaws.
        trains = param.requires_grad
        handle = param.requires_grad_().register_post_accumulate_grad_hook(_Hook(self))
        param.requires_grad_(trains)
        weakref.finalize(self, handle.remove)

    def release(self, param: torch.Tensor) -> None:
        """A gradient that cannot be taken stays, for the step to explain."""
        grad, home = param.grad, self._homes.get(param)
        if grad is None or find_fault(param, grad):
            return
        if param.device not in self._outboxes:
            self._outboxes[param.device] = _Outbox(param.device, self._chunk_bytes)
        outbox = self._outboxes[param.device]
        if home is None or (home.layout, home.dtype) != (layout_of(param), grad.dtype):
            if home is not None and home.pending:
                return
            pieces = [outbox.allocate(len(span), grad.dtype) for span in cut(param, grad.dtype, self._chunk_bytes)]
            home = self._homes[param] = HostGradient(layout_of(param), grad.dtype, pieces)
        outbox.send(param, grad, home, self._measure)
        param.grad = None

    def pending(self) -> dict[torch.Tensor, HostGradient]:
        """Waits until they are all on the host."""
        for outbox in self._outboxes.values():
            outbox.drain()
        return {param: home for param, home in self._homes.items() if home.pending}

    def forget(self) -> None:
        for home in self.pending().values():
            home.pending, home.norms = False, []


class _Hook:
    def __init__(self, owner: ReleasedGradients) -> None:
        self._owner = weakref.ref(owner)

    def __call__(self, param: torch.Tensor) -> None:
        if (owner := self._owner()) is not None:
            with torch.no_grad():
                owner.release(param)


def remove_hooks(param: torch.Tensor) -> None:
    """An earlier optimizer that something still refers to would take every gradient from its successor."""
    hooks = param._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
        del hooks[key]
