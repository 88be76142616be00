"""Medians after a warm-up, and the table that they are printed in."""

import statistics
import time
from collections.abc import Callable

import torch

Work = Callable[[], object]


def once_ms(work: Work) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def wall_ms(*works: Work, repeats: int = 5) -> list[float]:
    """The works take turns, so that a change in the machine's load meets them all."""
    rounds = [[once_ms(work) for work in works] for _ in range(repeats + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def queued_ms(work: Work, calls: int = 50) -> float:
    """The time of one call among many that are queued with no wait in between."""
    return wall_ms(lambda: [work() for _ in range(calls)])[0] / calls


def copy_bandwidth() -> float:
    """The GPU's, in GB/s read and written."""
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    return 2 * source.nbytes / queued_ms(lambda: target.copy_(source), calls=5) / 1e6


def print_heading(machine: str) -> None:
    print(f"{machine}\n\n| Case | Peer | Peer, ms | opsmith, ms | Peer over opsmith |\n|---|---|---|---|---|")


def print_row(case: str, peer: str, peer_ms: float, our_ms: float) -> None:
    print(f"| {case} | {peer} | {peer_ms:.4g} | {our_ms:.4g} | {peer_ms / our_ms:.2f} |", flush=True)
