"""These tests need the real DeepSpeed."""

import os
import shutil

import pytest
import torch

import opsmith


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU, and is skipped without one")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def no_compiler(tmp_path):
    """Gives, for a device, an environment in which our ops are already built and nothing more can be."""
    # Some versions of DeepSpeed run df while they are imported, and ds_io runs dd.
    (tmp_path / "bin").mkdir()
    for program in ("dd", "df"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))

    def environment(device):
        for place in {"cpu", device}:
            param = torch.ones(8, device=place, requires_grad=True)
            param.grad = torch.ones_like(param)
            opsmith.optim.AdamW([param]).step()
        opsmith.load("async_io").prepare("cpu")
        unset = ("CXX", "CC", "CUDAHOSTCXX", "CUDA_HOME", "CUDA_PATH")
        return {name: value for name, value in os.environ.items() if name not in unset} | {
            "PATH": str(tmp_path / "bin"),
            "DS_ACCELERATOR": device,
            "TORCH_CUDA_ARCH_LIST": "9.0a",
            "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions"),
            "TRITON_CACHE_DIR": str(tmp_path / "triton"),
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }

    return environment
