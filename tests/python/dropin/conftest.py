import pytest
from environments import Environment


@pytest.fixture(scope="session")
def pip_package(tmp_path_factory):
    """The folder of the pip that comes with Python. It takes seconds to install, so environments link to it."""
    return Environment(tmp_path_factory.mktemp("with_pip"), with_pip=True).site / "pip"
