"""DeepSpeed's `async_io` module: docs/async-io.md."""

import os
import threading
import weakref

from torch import Tensor

from opsmith.deepspeed.aio_transfers import Transfers
from opsmith.deepspeed.pin_memory import pin_handle

FileName = str | os.PathLike[str]


class aio_handle(pin_handle):
    """Threads may share one. Whichever of them waits gets the count, or the failure, of all that is pending."""

    def __init__(
        self,
        block_size: int = 1 << 20,
        queue_depth: int = 128,
        single_submit: bool = False,
        overlap_events: bool = False,
        intra_op_parallelism: int = 1,
    ) -> None:
        if min(block_size, queue_depth, intra_op_parallelism) < 1:
            raise ValueError(
                "block_size, queue_depth and intra_op_parallelism must be 1 or more, "
                f"but are {block_size}, {queue_depth} and {intra_op_parallelism}"
            )
        self._block_size, self._queue_depth, self._parallelism = block_size, queue_depth, intra_op_parallelism
        self._single_submit, self._overlap_events = bool(single_submit), bool(overlap_events)
        self._lock = threading.RLock()
        self._transfers = Transfers(block_size, queue_depth * intra_op_parallelism)
        # What nobody waits for is still finished, at exit too, and Python prints its failure.
        weakref.finalize(self, self._transfers.close)

    def get_block_size(self) -> int:
        return self._block_size

    def get_queue_depth(self) -> int:
        return self._queue_depth

    def get_single_submit(self) -> bool:
        return self._single_submit

    def get_overlap_events(self) -> bool:
        return self._overlap_events

    def get_intra_op_parallelism(self) -> int:
        return self._parallelism

    # Its name before DeepSpeed 0.15.3.
    get_thread_count = get_intra_op_parallelism

    def get_alignment(self) -> int:
        """What DeepSpeed's callers round their sizes to. This handle takes any size."""
        return 512 * self._parallelism

    def async_pread(self, buffer: Tensor, filename: FileName, file_offset: int = 0) -> int:
        with self._lock:
            self._transfers.submit(buffer, os.fsdecode(filename), file_offset, writes=False)
        return 0

    def async_pwrite(
        self, buffer: Tensor, filename: FileName | int | None = None, file_offset: int = 0, *, fd: int | None = None
    ) -> int:
        file = filename if fd is None else fd
        if file is None:
            raise TypeError("async_pwrite needs a filename or an fd")
        with self._lock:
            self._transfers.submit(
                buffer, file if isinstance(file, int) else os.fsdecode(file), file_offset, writes=True
            )
        return 0

    def wait(self) -> int:
        with self._lock:
            return self._transfers.wait()

    def sync_pread(self, buffer: Tensor, filename: FileName, file_offset: int = 0) -> int:
        with self._lock:
            self.async_pread(buffer, filename, file_offset)
            return self.wait()

    def sync_pwrite(self, buffer: Tensor, filename: FileName, file_offset: int = 0) -> int:
        with self._lock:
            self.async_pwrite(buffer, filename, file_offset)
            return self.wait()

    def pread(
        self,
        buffer: Tensor,
        filename: FileName,
        validate: bool,
        is_async: bool = False,
        file_offset: int = 0,
        **named: bool,
    ) -> int:
        return self._run(buffer, filename, file_offset, False, validate, _is_async(is_async, named))

    def pwrite(
        self,
        buffer: Tensor,
        filename: FileName,
        validate: bool,
        is_async: bool = False,
        file_offset: int = 0,
        **named: bool,
    ) -> int:
        return self._run(buffer, filename, file_offset, True, validate, _is_async(is_async, named))

    def read(self, buffer: Tensor, filename: FileName, validate: bool, file_offset: int = 0) -> int:
        self.pread(buffer, filename, validate, False, file_offset)
        return 0

    def write(self, buffer: Tensor, filename: FileName, validate: bool, file_offset: int = 0) -> int:
        self.pwrite(buffer, filename, validate, False, file_offset)
        return 0

    def _run(
        self, buffer: Tensor, filename: FileName, offset: int, writes: bool, validate: bool, is_async: bool
    ) -> int:
        with self._lock:
            (self.async_pwrite if writes else self.async_pread)(buffer, filename, offset)
            if validate:
                self._transfers.validate(buffer, os.fsdecode(filename), offset)
            return 0 if is_async else self.wait()


def _is_async(positional: bool, named: dict[str, bool]) -> bool:
    """DeepSpeed's name for the argument is `async`, which Python reserves."""
    if unknown := named.keys() - {"async"}:
        raise TypeError(f"there is no argument named {min(unknown)}")
    return named.get("async", positional)


def aio_read(
    buffer: Tensor,
    filename: FileName,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).read(buffer, filename, validate)


def aio_write(
    buffer: Tensor,
    filename: FileName,
    block_size: int,
    queue_depth: int,
    single_submit: bool,
    overlap_events: bool,
    validate: bool,
) -> int:
    return aio_handle(block_size, queue_depth, single_submit, overlap_events).write(buffer, filename, validate)


def has_fast_crc32() -> bool:
    """DeepSpeed then uses zlib's."""
    return False
