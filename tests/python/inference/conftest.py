import pytest
import torch

pytest.register_assert_rewrite(f"{__package__}.helpers")

from opsmith.inference.patching import provenance  # noqa: E402

from . import helpers  # noqa: E402


@pytest.fixture(autouse=True)
def only_references_run_stock_blocks(monkeypatch):
    """Without this, an `init_inference` that did nothing would agree with every reference."""
    for kind, guard in helpers.GUARDED_FORWARDS.items():
        monkeypatch.setattr(kind, "forward", guard)
    # This one patch must not send the model to the stock code.
    is_shipped, guards = provenance._is_shipped, list(helpers.GUARDED_FORWARDS.values())
    monkeypatch.setattr(provenance, "_is_shipped", lambda layer: layer in guards or is_shipped(layer))


@pytest.fixture(autouse=True)
def autograd_off():
    with torch.no_grad():
        yield


@pytest.fixture
def family():
    """`families.for_families` puts others in its place."""
    return "GPT2"


@pytest.fixture
def pair(device, family):
    return helpers.accelerate(helpers.tiny_model(device, family=family))


@pytest.fixture(params=[torch.float32, torch.float16], ids=["fp32", "fp16-rounded"])
def used_pair(request, device, family):
    """A pair that has run, so that whatever the engine derives from the weights exists."""
    pair = helpers.accelerate(helpers.round_weights(helpers.tiny_model(device, family=family), request.param))
    pair.assert_decodes_like_stock()
    pair.engine.generate(helpers.tokens(1, 3, device), max_new_tokens=3)
    return pair
