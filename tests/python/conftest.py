"""Markers, devices and settings that every Python test shares."""

import signal

import pytest
import torch


def heed_the_signals_that_tests_send():
    """A background job or nohup leaves signals ignored. Children inherit that, but not a handler that does nothing."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for number in signal.Signals:
        if number.name in {"SIGHUP", "SIGTERM", "SIGUSR1"} and signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")
    config.addinivalue_line("markers", "real_weights: downloads a pretrained model")
    # A fallback gives the right answer, so it would otherwise hide a kernel that never ran.
    config.addinivalue_line("filterwarnings", "error::opsmith.FallbackWarning")
    # TF32 keeps 10 bits of mantissa, too few for an fp32 reference.
    torch.set_float32_matmul_precision("highest")
    heed_the_signals_that_tests_send()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def float_products(monkeypatch):
    """For tests of which values quantized weights have. The CPU's baseline kernels do not round their inputs."""
    monkeypatch.setenv("OPSMITH_CPU", "baseline")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
