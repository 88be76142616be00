import pytest

from .helpers import make_op


@pytest.fixture(autouse=True)
def plain_environment(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # Shared, so that each trial compile is made once. A test that needs an empty cache sets its own.
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path_factory.getbasetemp() / "report-cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for variable in ("TORCH_CUDA_ARCH_LIST", "CXX", "CUDAHOSTCXX", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)


@pytest.fixture
def op(tmp_path):
    return make_op(tmp_path)
