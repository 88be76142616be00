import pytest
import torch

pytest.register_assert_rewrite(f"{__package__}.folders")

from . import folders  # noqa: E402
from .makers import makers_packages  # noqa: E402, F401


@pytest.fixture(autouse=True)
def autograd_off():
    with torch.no_grad():
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A Llama with a tokenizer and a chat template."""
    return folders.save(tmp_path_factory.mktemp("Zoë's model"), "Llama", max_position_embeddings=4096)


@pytest.fixture
def llm(tiny, device):
    """No test may leave a page in use."""
    llm = tiny.open(device)
    yield llm
    folders.assert_idle(llm)
