"""Tensors as runs of memory, host buffers, and the side streams that copy between the two."""

import contextlib

import torch

# Pieces that share a buffer start on cache lines of their own.
ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order of the axes."""
    return tensor.is_contiguous() or tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous()


def is_laid_out_as(tensor: torch.Tensor, model: torch.Tensor) -> bool:
    """For tensors of one shape."""
    strides = zip(model.shape, tensor.stride(), model.stride(), strict=True)
    return all(own == other or size == 1 for size, own, other in strides)


def laid_out_as(tensor: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    if is_laid_out_as(tensor, model):
        return tensor
    return tensor.new_empty_strided(model.shape, model.stride()).copy_(tensor)


def run_of(tensor: torch.Tensor, span: range) -> torch.Tensor:
    """A view of some of a dense tensor's elements, counted in the order of its memory."""
    return tensor.as_strided((len(span),), (1,), tensor.storage_offset() + span.start)


def cut(param: torch.Tensor, grad_dtype: torch.dtype, chunk_bytes: int) -> list[range]:
    """Spans that fill a chunk each, and one for the rest."""
    length, count = chunk_bytes // max(param.dtype.itemsize, grad_dtype.itemsize), param.numel()
    return [range(start, min(start + length, count)) for start in range(0, count, length)]


def host_bytes(size: int, device: torch.device) -> torch.Tensor:
    """torch rounds a pinned size up to a power of two, so `size` should be one."""
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=device.type == "cuda")


def carve(buffer: torch.Tensor, offset: int, count: int, dtype: torch.dtype) -> torch.Tensor:
    return buffer[offset : offset + count * dtype.itemsize].view(dtype)


Mark = torch.cuda.Event | None


def wait_on_host(mark: Mark) -> None:
    if mark is not None:
        mark.synchronize()


class Lane:
    """A side stream. On the CPU work is done as it is issued, so there is nothing to order."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def issuing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def mark(self) -> Mark:
        """Stands for all that has been issued here so far."""
        return None if self._stream is None else self._stream.record_event()

    def wait_for(self, mark: Mark) -> None:
        if self._stream is not None and mark is not None:
            self._stream.wait_event(mark)

    def wait_for_caller(self) -> None:
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))

    def make_caller_wait(self) -> None:
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)
