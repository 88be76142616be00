import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for variable in ("TORCH_CUDA_ARCH_LIST", "CUDAARCHS", "CC", "CXX", "CUDAHOSTCXX", "CUDACXX", "MAX_JOBS"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "cache"
