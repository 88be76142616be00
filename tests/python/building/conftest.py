import pytest
from tiny_op import make_op


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for variable in ("TORCH_CUDA_ARCH_LIST", "NO_COLOR", "OPSMITH_TRUST_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "cache"


@pytest.fixture
def op(tmp_path):
    return make_op(tmp_path / "op")
