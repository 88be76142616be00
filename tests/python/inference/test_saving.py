"""An accelerated model can be saved and copied like any other."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch

from opsmith.inference.patching import override

from .families import also_for, part_of
from .helpers import accelerate, as_reference, assert_close, decode, tiny_model, tokens


def assert_same_state(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@also_for("Llama")
def test_state_dict_keeps_its_keys_and_values(used_pair):
    actual, expected = used_pair.fast.state_dict(), used_pair.stock.state_dict()
    assert list(actual) == list(expected)
    assert_same_state(actual, expected)
    assert_same_state(through_torch_save(actual), expected)


def test_parameters_keep_their_identity_and_ties(device):
    model = tiny_model(device)
    before = {name: id(parameter) for name, parameter in model.named_parameters()}
    accelerate(model).assert_decodes_like_stock()
    assert {name: id(parameter) for name, parameter in model.named_parameters()} == before
    assert model.lm_head.weight is part_of(model, "wte").weight
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_safetensors_saves_the_state_dict(used_pair, device, tmp_path):
    """safetensors refuses tensors that are not contiguous."""
    path = tmp_path / "model.safetensors"
    safetensors.torch.save_file(used_pair.fast.base_model.state_dict(), path)
    assert_same_state(safetensors.torch.load_file(path, device), used_pair.stock.base_model.state_dict())


@also_for("Llama")
def test_save_pretrained_writes_a_stock_model(used_pair, device, tmp_path):
    used_pair.fast.save_pretrained(tmp_path, safe_serialization=True)
    loaded = as_reference(type(used_pair.stock).from_pretrained(tmp_path)).to(device)
    assert loaded.config.architectures == [type(used_pair.stock).__name__]
    assert_same_state(loaded.state_dict(), used_pair.stock.state_dict())
    used_pair.assert_decodes_like_stock()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
@also_for("Llama")
def test_a_duplicate_is_accelerated_and_independent(used_pair, device, duplicate):
    ids = tokens(2, 8, device)
    unchanged = decode(used_pair.stock, ids)
    twin = duplicate(used_pair.fast)
    used_pair.change_both(lambda model: part_of(model, "h.0.mlp.c_fc").weight.neg_())
    used_pair.assert_decodes_like_stock()
    assert_close(decode(twin, ids), unchanged)


@pytest.mark.parametrize("part", [lambda model: model.base_model, lambda model: model.lm_head], ids=["stack", "head"])
def test_a_shallow_copy_runs_its_own_parts(used_pair, device, part):
    def run_a_changed_copy(model):
        twin = copy.copy(part(model))
        twin._modules, twin._parameters = dict(twin._modules), dict(twin._parameters)
        if twin._parameters:
            twin.weight = torch.nn.Parameter(-twin.weight)
            return twin(torch.ones(1, 64, device=device))
        twin.h = twin.h[:2]
        return twin(tokens(1, 4, device), use_cache=False)[0]

    used_pair.assert_agree(run_a_changed_copy)
    used_pair.assert_decodes_like_stock()


def test_a_model_of_a_later_version_is_refused(pair, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(override, "_PICKLE_VERSION", 3)
        saved = pickle.dumps(pair.fast)
    with pytest.raises(ValueError, match="format version 3, and this opsmith reads up to 2"):
        pickle.loads(saved)


def test_a_copied_engine_generates_from_its_own_model(used_pair, device):
    ids = tokens(1, 5, device)
    twin = copy.deepcopy(used_pair.engine)
    part_of(used_pair.fast, "h.0.mlp.c_fc").weight.neg_()
    assert_close(twin.generate(ids, max_new_tokens=8), used_pair.stock.generate(ids, max_new_tokens=8))
