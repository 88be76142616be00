"""Moving each gradient to host memory as soon as backward has made it."""

import weakref

import torch

from opsmith.optim.offload_gradient import HostBuffer, HostGradient, Outbox, ReleasedGradient, layout_of
from opsmith.optim.offload_state import find_fault


class Releaser:
    """Its hooks go when it does."""

    def __init__(self, chunk_bytes: int) -> None:
        self._chunk_bytes = chunk_bytes
        self._outboxes: dict[torch.device, Outbox] = {}
        # Each parameter's buffer, and the last gradient that it took.
        self._buffers: dict[torch.Tensor, tuple[HostBuffer, weakref.ref[HostGradient]]] = {}

    def watch(self, param: torch.Tensor) -> None:
        if not param.is_floating_point() or not param.is_leaf or param.is_inference():
            return
        # torch refuses a hook on a frozen parameter, but keeps one for when it thaws.
        trains = param.requires_grad
        handle = param.requires_grad_().register_post_accumulate_grad_hook(_Hook(self))
        param.requires_grad_(trains)
        weakref.finalize(self, handle.remove)

    def release(self, param: torch.Tensor) -> None:
        """A gradient that cannot be taken stays, for the step to explain. So does one that is part of a graph."""
        grad = param.grad
        if grad is None or isinstance(grad, ReleasedGradient) or grad.requires_grad or find_fault(param, grad):
            return
        gradient = HostGradient(self._vacant_buffer(param, grad.dtype))
        self._buffers[param] = gradient.buffer, weakref.ref(gradient)
        gradient.store(grad)
        param.grad = ReleasedGradient(gradient)

    def drain(self) -> None:
        """Waits until the gradients are on the host, and frees their memory on the devices."""
        for outbox in self._outboxes.values():
            outbox.drain()

    def gradient_of(self, param: torch.Tensor) -> torch.Tensor | HostGradient | None:
        """A HostGradient only if it was released here, and is still laid out as the parameter is."""
        if not isinstance(grad := param.grad, ReleasedGradient):
            return grad
        buffer = grad.gradient.buffer
        is_own = self._outboxes.get(param.device) is buffer.outbox
        if is_own and grad.gradient.resident is None and buffer.layout == layout_of(param):
            return grad.gradient
        return grad.gradient.bring_back()

    def _vacant_buffer(self, param: torch.Tensor, dtype: torch.dtype) -> HostBuffer:
        if param in self._buffers:
            buffer, last = self._buffers[param]
            if (buffer.layout, buffer.like.dtype) == (layout_of(param), dtype):
                # Whoever still holds an earlier gradient must go on seeing its values.
                if (earlier := last()) is not None:
                    earlier.bring_back()
                return buffer
        if param.device not in self._outboxes:
            self._outboxes[param.device] = Outbox(param.device, self._chunk_bytes)
        return HostBuffer.make(self._outboxes[param.device], param, dtype)


class _Hook:
    def __init__(self, owner: Releaser) -> None:
        self._owner = weakref.ref(owner)

    def __call__(self, param: torch.Tensor) -> None:
        if (owner := self._owner()) is not None:
            with torch.no_grad():
                owner.release(param)


def remove_hooks(param: torch.Tensor) -> None:
    """An earlier optimizer that something still refers to would send every gradient on a needless round trip."""
    hooks = param._post_accumulate_grad_hooks or {}
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Hook)]:
        del hooks[key]


def reclaim(param: torch.Tensor) -> None:
    """Makes `param.grad` a plain tensor again, if it was released."""
    if isinstance(param.grad, ReleasedGradient):
        param.grad = param.grad.gradient.bring_back()
