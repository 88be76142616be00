import pytest
from tiny_op import isolate, make_op


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    return isolate(tmp_path, monkeypatch)


@pytest.fixture
def op(tmp_path):
    return make_op(tmp_path / "op")
