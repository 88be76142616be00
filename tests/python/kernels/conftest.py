"""Runs each kernel test on every instruction set of this processor, and on the GPU.

A module names the op that it tests in `OP`, unless that is transformer_inference.
"""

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
    op = opsmith.load(getattr(request.module, "OP", "transformer_inference"))
    return Backend(op, "cuda" if request.param == "cuda" else "cpu")


@pytest.fixture
def set_num_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(set_num_threads):
    """For tests of many small operations, where torch's threads mostly wait for each other on a busy machine."""
    set_num_threads(1)
