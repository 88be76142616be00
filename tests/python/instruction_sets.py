"""The instruction sets that CPU kernels are compiled for, and those that this processor can run."""

import platform

import pytest
import torch

if platform.machine().lower() in {"aarch64", "arm64"}:
    COMPILED = OFFERED = ("baseline", "neon")
else:
    COMPILED = ("baseline", "avx2", "avx512")
    OFFERED = COMPILED[: {"AVX512": 3, "AVX2": 2}.get(torch.backends.cpu.get_cpu_capability(), 1)]


def require(name):
    """OPSMITH_CPU is only a cap, so without the set a test would pass on a lesser one."""
    if name in COMPILED and name not in OFFERED:
        pytest.skip(f"this processor has no {name}")


def choose(monkeypatch, name):
    """For the ops that are loaded from now on."""
    require(name)
    monkeypatch.setenv("OPSMITH_CPU", "" if name == "neon" else name)
