"""A gradient in host memory, and the tensor that stands for it in `param.grad`."""

from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from opsmith.optim.offload_memory import Lane, Mark, aligned, carve, cut, host_bytes, laid_out_as, run_of, wait_on_host

aten = torch.ops.aten

# Both in chunks.
_MOST_IN_FLIGHT = 16
_LARGEST_SLAB = 32


def layout_of(param: torch.Tensor) -> tuple[object, ...]:
    return param.shape, param.stride(), param.dtype, param.device


class Outbox:
    """One device's gradients on their way. Backward has one thread for each device, so this needs no lock."""

    def __init__(self, device: torch.device, chunk_bytes: int) -> None:
        self.device, self.chunk_bytes = device, chunk_bytes
        self.lane = Lane(device)
        self._in_flight: deque[tuple[torch.Tensor, Mark]] = deque()
        self._bytes_in_flight = 0
        self._slab, self._used = host_bytes(chunk_bytes, device), 0

    def allocate(self, count: int, dtype: torch.dtype) -> torch.Tensor:
        """Pinning each gradient by itself would round each up to a power of two."""
        size = aligned(count * dtype.itemsize)
        if self._used + size > len(self._slab):
            grown = min(2 * len(self._slab), _LARGEST_SLAB * self.chunk_bytes)
            self._slab, self._used = host_bytes(grown, self.device), 0
        self._used += size
        return carve(self._slab, self._used - size, count, dtype)

    def keep_until_sent(self, grad: torch.Tensor) -> None:
        """So that the allocator cannot give its memory away while the lane still reads it."""
        self._in_flight.append((grad, self.lane.mark()))
        self._bytes_in_flight += grad.nbytes
        while len(self._in_flight) > 1 and self._bytes_in_flight > _MOST_IN_FLIGHT * self.chunk_bytes:
            self._land_oldest()

    def drain(self) -> None:
        while self._in_flight:
            self._land_oldest()

    def _land_oldest(self) -> None:
        wait_on_host(self._in_flight[0][1])
        self._bytes_in_flight -= self._in_flight.popleft()[0].nbytes


class HostBuffer(NamedTuple):
    """Pinned memory for one parameter's gradients, in the parameter's order and cut as `cut` cuts it."""

    outbox: Outbox
    layout: tuple[object, ...]
    # A meta tensor with the parameter's shape and strides, and the gradient's type.
    like: torch.Tensor
    spans: list[range]
    pieces: list[torch.Tensor]

    @staticmethod
    def make(outbox: Outbox, param: torch.Tensor, dtype: torch.dtype) -> "HostBuffer":
        spans = cut(param, dtype, outbox.chunk_bytes)
        like = torch.empty_strided(param.shape, param.stride(), dtype=dtype, device="meta")
        return HostBuffer(outbox, layout_of(param), like, spans, [outbox.allocate(len(span), dtype) for span in spans])


class HostGradient:
    """Its values are in `buffer`, unless they have come back to the device for good, as `resident`."""

    def __init__(self, buffer: HostBuffer) -> None:
        self.buffer = buffer
        self.resident: torch.Tensor | None = None
        # Of the pieces. They are taken on the device, where reading a piece again costs next to nothing.
        self.norms: list[torch.Tensor] = []

    def store(self, grad: torch.Tensor, accumulate: bool = False) -> None:
        """Nobody may write `grad` afterwards."""
        outbox = self.buffer.outbox
        self.norms = []
        outbox.lane.wait_for_caller()
        with outbox.lane.issuing():
            source = laid_out_as(grad, self.buffer.like)
            for span, host in zip(self.buffer.spans, self.buffer.pieces, strict=True):
                piece = run_of(source, span)
                if accumulate:
                    # Adding on the device keeps the host out of backward's way.
                    piece = host.to(outbox.device, non_blocking=True).add_(piece)
                self.norms.append(torch.linalg.vector_norm(piece, dtype=torch.float32))
                host.copy_(piece, non_blocking=True)
        outbox.keep_until_sent(grad)

    def read(self) -> torch.Tensor:
        """The resident tensor, or else a copy on the device."""
        if self.resident is not None:
            return self.resident
        outbox, like = self.buffer.outbox, self.buffer.like
        outbox.lane.make_caller_wait()
        with torch.inference_mode(False):
            values = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=outbox.device)
        for span, host in zip(self.buffer.spans, self.buffer.pieces, strict=True):
            run_of(values, span).copy_(host, non_blocking=True)
        return values

    def bring_back(self) -> torch.Tensor:
        self.resident = self.read()
        return self.resident


class ReleasedGradient(torch.Tensor):
    """It has no memory on the device, yet every torch function gives what it would for the real gradient.

    A function that reads it gets a copy that lasts for the call. One that works in place gets a copy that is then sent
    back. Any other, such as a view or a collective, brings the gradient back to the device until it is cleared.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    gradient: HostGradient

    @staticmethod
    def __new__(cls: Any, gradient: HostGradient) -> Any:
        like, device = gradient.buffer.like, gradient.buffer.outbox.device
        if gradient.resident is not None:
            like, device = gradient.resident, gradient.resident.device
        with torch.inference_mode(False):
            made: Any = torch.Tensor._make_wrapper_subclass(
                cls, like.shape, strides=like.stride(), dtype=like.dtype, device=device
            )
        made.gradient = gradient
        # An extension that asks for its address then gets an error rather than a null pointer.
        if hasattr(torch._C, "_set_throw_on_mutable_data_ptr"):
            torch._C._set_throw_on_mutable_data_ptr(made)
        return made

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, values: torch.Tensor) -> None:
        """`grad.data *= 2` assigns the gradient to itself, and `module.to` assigns another."""
        if isinstance(values, ReleasedGradient):
            if values.gradient is self.gradient:
                return
            values = values.gradient.bring_back()
        torch.Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.gradient = HostGradient(self.gradient.buffer)
        self.gradient.resident = values.detach()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReleasedGradient({self.gradient.read()!r})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.gradient.read().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        if func in (aten.detach.default, aten.alias.default):
            return ReleasedGradient(first.gradient)
        if func is aten._amp_foreach_non_finite_check_and_unscale_.default:
            # One at a time, so that GradScaler needs no more memory than one gradient.
            for grad in first:
                _change(grad, lambda values: func([values], *rest))
            return None
        if isinstance(first, cls) and torch.Tag.inplace_view in func.tags:
            raise RuntimeError(f"{func} cannot reshape a released gradient\n  fix: assign the result to param.grad")
        if isinstance(first, cls) and first.gradient.resident is None:
            answer = _without_fetching(func, first, rest, kwargs)
            if answer is not None:
                return answer

        schema = {argument.name: argument for argument in func._schema.arguments}
        args = [first, *(_real(func, *pair) for pair in zip(list(schema.values())[1:], rest, strict=False))]
        kwargs = {name: _real(func, schema[name], value) for name, value in kwargs.items()}
        own = func._schema.arguments[0]
        if isinstance(first, cls) and func.namespace == "aten" and own.alias_info and own.alias_info.is_write:
            _change(first, lambda values: func(values, *args[1:], **kwargs))
            return first
        return func(_real(func, own, first), *args[1:], **kwargs)


def _real(func: Any, argument: Any, value: Any) -> Any:
    if isinstance(value, (list, tuple)):
        return [_real(func, argument, each) for each in value]
    if not isinstance(value, ReleasedGradient):
        return value
    # Only aten's schemas can be trusted to say what is written or viewed. Those of the collectives do not.
    is_only_read = func.namespace == "aten" and argument.alias_info is None
    return value.gradient.read() if is_only_read else value.gradient.bring_back()


def _change(grad: torch.Tensor, in_place: Any) -> None:
    values = grad.gradient.read() if isinstance(grad, ReleasedGradient) else grad
    in_place(values)
    if isinstance(grad, ReleasedGradient) and grad.gradient.resident is None:
        grad.gradient.store(values)


def _without_fetching(
    func: Any, grad: ReleasedGradient, rest: Sequence[Any], kwargs: dict[str, Any]
) -> torch.Tensor | None:
    """What a training loop asks at every step: the norm, clipping that changes nothing, and accumulation."""
    gradient = grad.gradient
    if func is aten.linalg_vector_norm.default and list(rest) in ([], [2]) and gradient.norms:
        gradient.buffer.outbox.lane.make_caller_wait()
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(gradient.norms))
        return norm.to(kwargs.get("dtype") or grad.dtype)
    if kwargs or len(rest) != 1 or type(other := rest[0]) is not torch.Tensor:
        return None
    if func is aten.mul_.Tensor and other.ndim == 0 and other.item() == 1:
        return grad
    alike = (other.shape, other.dtype, other.device, other.layout) == (grad.shape, grad.dtype, grad.device, grad.layout)
    if func is aten.add_.Tensor and alike:
        gradient.store(other.clone(), accumulate=True)
        return grad
    return None
