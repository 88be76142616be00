"""Each file here needs its package's own environment. They run with the markers and the `device` of tests/python."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

ROOT = Path(__file__).parents[2]
_shared = runpy.run_path(str(ROOT / "tests" / "python" / "conftest.py"))
pytest_configure = _shared["pytest_configure"]
pytest_runtest_setup = _shared["pytest_runtest_setup"]
device = _shared["device"]


@pytest.fixture(scope="session")
def models():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "speech_models.py")))


@pytest.fixture(scope="session")
def example():
    return runpy.run_path(str(ROOT / "examples" / "speak.py"))["main"]


@pytest.fixture(scope="session")
def enlarge():
    """At their first size the blocks hardly change the codes, and the norms not at all."""

    @torch.no_grad()
    def enlarge(module):
        for weight in module.parameters():
            weight.add_(torch.randn_like(weight), alpha=0.15)
        return module

    return enlarge


@pytest.fixture
def seeded(device):
    """Gives a call's result from a fixed seed, and the draw that follows it."""

    def seeded(call, *args, **kwargs):
        torch.manual_seed(3)
        return call(*args, **kwargs), torch.rand(1, device=device).item()

    return seeded
