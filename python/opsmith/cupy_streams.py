"""What the bridge asks of CuPy, once it has met one of its arrays. Streams are given by their addresses."""

from importlib import import_module

_cuda = import_module("cupy.cuda")


def current(device: int) -> int:
    return int(_cuda.get_current_stream(device).ptr)


def order(device: int, earlier: int, later: int) -> None:
    """Makes what is queued on `later` from now on wait for what is on `earlier` already."""
    with _cuda.Device(device):
        event = _cuda.Event(disable_timing=True)
        _cuda.runtime.eventRecord(event.ptr, earlier)
        _cuda.runtime.streamWaitEvent(later, event.ptr)
