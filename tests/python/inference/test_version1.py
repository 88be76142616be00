"""Models and codes that the first release pickled after a call, each with its decoded weights and its logits.

Users have such files, so never make them anew.
"""

import copy
import io
from pathlib import Path

import pytest
import torch
import transformers

import opsmith
import opsmith.inference

from .families import exists
from .helpers import as_reference, assert_close, needs_transformers, step
from .quantized import stored_formats

pytestmark = pytest.mark.usefixtures("float_products")

FOLDER = Path(__file__).parents[2] / "data" / "version1" / "inference"


def expected_of(case):
    return torch.load(FOLDER / f"{case}.expected.pt", weights_only=True)


def assert_whole(model, expected):
    assert_close(model(expected["ids"]).logits, expected["logits"])
    assert set(opsmith.inference.Engine(model).stats()["blocks"]) == {"cpu"}
    assert set(stored_formats(model).values()) == ({expected["weights"], "int8"} if expected["weights"] else set())
    state = model.state_dict()
    torch.testing.assert_close({name: state[name] for name in expected["state"]}, expected["state"], rtol=0, atol=0)
    assert all(each.is_contiguous() for each in state.values())


@needs_transformers("5.27", "its own classes in these files")
@pytest.mark.parametrize("case", ["gpt2", "gpt2_int8", "llama_int4"])
def test_a_pickled_model_or_engine_runs_on_the_kernels(case):
    expected = expected_of(case)
    loaded, cache = torch.load(FOLDER / f"{case}.pickled.pt", weights_only=False)
    model = getattr(loaded, "module", loaded)
    assert_close(step(loaded, expected["ids"][:, 4:], cache)[0], expected["logits"][:, 4:])
    assert_whole(model, expected)

    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert_whole(torch.load(file, weights_only=False), expected)
    assert_whole(copy.deepcopy(model).train().eval(), expected)
    assert_close(as_reference(opsmith.restore(model))(expected["ids"]).logits, expected["logits"])


@pytest.mark.parametrize("case", ["gpt2_fp8", "llama_fp6"])
def test_a_checkpoint_of_codes_loads(case):
    expected = expected_of(case)
    if not exists(expected["family"]):
        pytest.skip(f"the kernels need a newer transformers for {expected['family']}")
    config = getattr(transformers, f"{expected['family']}Config")(**expected["config"])
    model = transformers.AutoModelForCausalLM.from_config(config)
    opsmith.init_inference(model, weights=expected["weights"])
    model.load_state_dict(torch.load(FOLDER / f"{case}.codes.pt"))
    assert_whole(model, expected)


@needs_transformers("5.27", "its own classes in these files")
def test_symmetric_int4_codes_keep_their_values_in_a_model_with_zero_points():
    loaded, _ = torch.load(FOLDER / "llama_int4.pickled.pt", weights_only=False)
    old = getattr(loaded, "module", loaded)
    model = opsmith.init_inference(type(old)(old.config), weights="int4", calibration=False).module
    model.load_state_dict(dict(old.named_parameters(remove_duplicate=False)))
    assert_whole(model, expected_of("llama_int4"))
