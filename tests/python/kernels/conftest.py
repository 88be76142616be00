"""Runs each kernel test on every instruction set of this processor, and on the GPU.

A module names the op that it tests in `OP`, unless that is transformer_inference.
"""

from dataclasses import dataclass

import instruction_sets
import pytest
import torch

import opsmith


@dataclass
class Backend:
    op: object
    device: str
    avoids_persistent: bool = False  # whether its models are made unfit for the resident kernel


def pytest_runtest_setup(item):
    """Skips made here share one line of the summary."""
    if hasattr(item, "callspec"):
        instruction_sets.require(item.callspec.params.get("backend"))


@pytest.fixture(params=[*instruction_sets.COMPILED, pytest.param("cuda", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    torch.manual_seed(0)
    device = "cuda" if request.param.startswith("cuda") else "cpu"
    if device == "cpu":
        instruction_sets.choose(monkeypatch, request.param)
    op = opsmith.load(getattr(request.module, "OP", "transformer_inference"))
    return Backend(op, device, avoids_persistent=request.param == "cuda_general")


@pytest.fixture
def set_num_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def one_thread(set_num_threads):
    """For tests of many small operations, where torch's threads mostly wait for each other on a busy machine."""
    set_num_threads(1)
