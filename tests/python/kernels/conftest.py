"""Runs each kernel test on every instruction set of this processor, and on the GPU."""

from dataclasses import dataclass

import pytest
import torch

import opsmith


@dataclass
class Backend:
    op: object
    device: str


@pytest.fixture(params=["baseline", "avx2", "avx512", pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """OPSMITH_CPU is a cap, so a processor without a set runs its best one instead: NEON on Arm."""
    torch.manual_seed(0)
    if request.param != "cuda":
        monkeypatch.setenv("OPSMITH_CPU", request.param)
    return Backend(opsmith.load("transformer_inference"), "cuda" if request.param == "cuda" else "cpu")
