"""Runs a test on every instruction set of this processor, and on the GPU."""

import pytest
import torch

from opsmith import evoformer


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=["baseline", "avx2", "avx512", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_backend(request, monkeypatch):
    """The device. OPSMITH_CPU is a cap, so a processor without a set runs its best one instead."""
    if request.param == "cuda":
        yield "cuda"
        return
    monkeypatch.setenv("OPSMITH_CPU", request.param)
    evoformer._op.cache_clear()
    yield "cpu"
    evoformer._op.cache_clear()
