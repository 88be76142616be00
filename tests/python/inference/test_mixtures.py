"""Mixtures of experts: a list of MLPs in transformers 4, and two 3-D parameters in transformers 5."""

import copy
import pickle

import pytest
import torch
import transformers
from torch import nn

import opsmith

from .families import TRANSFORMERS, for_existing
from .helpers import (
    Pair,
    accelerate,
    assert_close,
    decode,
    falls_back_once,
    reference_copy,
    relative_error,
    round_weights,
    tiny_model,
    tokens,
)
from .quantized import FORMATS, assert_same_state, stored_formats
from .test_families import stored_pair

IS_STACKED = TRANSFORMERS.release >= (5, 0)
only_stacked = for_existing(*["Mixtral"] * IS_STACKED)


def mixture(model):
    block = model.model.layers[1]
    return block.mlp if hasattr(block, "mlp") else block.block_sparse_moe


def holder(model):
    """The module and the name of the parameter with the second expert's last matrix."""
    experts = mixture(model).experts
    return (experts, "down_proj") if IS_STACKED else (experts[1].w2, "weight")


def last_matrix(model):
    weight = getattr(*holder(model))
    return weight[1] if IS_STACKED else weight


def assert_follows(pair, *changes):
    before = pair.assert_decodes_like_stock()
    for change in changes:
        pair.change_both(change)
        after = pair.assert_decodes_like_stock()
        assert relative_error(after, before) > 1e-3
        before = after


@for_existing("Mixtral")
def test_an_expert_that_is_edited_moved_or_replaced(pair):
    assert_follows(
        pair,
        lambda model: last_matrix(model).data.mul_(2),
        lambda model: setattr(getattr(*holder(model)), "data", -getattr(*holder(model)).data),
        lambda model: setattr(*holder(model), nn.Parameter(3 * getattr(*holder(model)))),
        lambda model: setattr(mixture(model).gate if IS_STACKED else mixture(model), "top_k", 3),
    )


@for_existing("Mixtral")
def test_a_change_that_was_undone_binds_nothing_anew(pair):
    """With thousands of experts, binding takes seconds."""
    stack = pair.fast.model.forward.bind()[1]
    holder(pair.fast)[0].register_forward_hook(print).remove()
    assert pair.fast.model.forward.bind()[1] is stack


@for_existing("Mixtral")
def test_what_needs_the_stock_code(pair, device):
    pair.assert_decodes_like_stock()
    with falls_back_once("router logits"):
        pair.assert_agree(lambda model: model(tokens(1, 5, device), output_router_logits=True).router_logits)
    hooks = [holder(each)[0].register_forward_hook(lambda *call: -call[2]) for each in (pair.stock, pair.fast)]
    with falls_back_once("hooked"):
        pair.assert_decodes_like_stock()
    for hook in hooks:
        hook.remove()
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: setattr(mixture(model).train(), "jitter_noise", 0.5))
    with falls_back_once("training"):
        pair.assert_agree(lambda model: (torch.manual_seed(0), model(tokens(1, 5, device)).logits)[1])
    assert len(pair.engine.stats()["fallbacks"]["blocks"]) == 3


@only_stacked
def test_implementations_of_the_experts(pair, monkeypatch):
    def doubled(self, *args):
        return 2 * transformers.integrations.moe.batched_mm_experts_forward(self, *args)

    def use(name):
        pair.change_both(lambda model: setattr(model.config, "_experts_implementation", name))
        pair.assert_decodes_like_stock()

    for name in ("eager", "grouped_mm", "batched_mm"):
        use(name)
    with monkeypatch.context() as patch, falls_back_once("_apply_gate was replaced"):
        patch.setattr(type(mixture(pair.fast).experts), "_apply_gate", lambda self, x: x.chunk(2, -1)[0])
        pair.assert_decodes_like_stock()
    for name in ("batched_mm", "doubled"):
        monkeypatch.setitem(transformers.integrations.moe.ExpertsInterface._global_mapping, name, doubled)
        with falls_back_once(name):
            use(name)


@for_existing("Mixtral")
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_experts(family, device, format, float_products):
    pair = stored_pair(tiny_model(device, family=family, num_hidden_layers=2), format)
    assert not any("gate.weight" in name for name in stored_formats(pair.fast))
    assert_follows(pair, lambda model: last_matrix(model)[3:9].zero_())
    assert_same_state(pair.fast, pair.stock)
    wanted = torch.linspace(-1, 1, 64 * 32, device=device).view(64, 32).sin()
    last_matrix(pair.fast).copy_(wanted)
    assert relative_error(last_matrix(pair.fast), wanted) < 0.1
    last_matrix(pair.stock).copy_(last_matrix(pair.fast))
    pair.assert_decodes_like_stock()


@for_existing("Mixtral")
def test_quantized_experts_are_copied_loaded_and_run_by_stock(family, device, float_products):
    pair = stored_pair(tiny_model(device, family=family, num_hidden_layers=2), "int4")
    size, ids = len(pickle.dumps(pair.fast)), tokens(2, 9, device)
    expected = pair.assert_decodes_like_stock()
    pickled = pickle.dumps(pair.fast)
    assert len(pickled) < 1.05 * size
    for twin in (pickle.loads(pickled), copy.deepcopy(pair.fast).cpu().to(device)):
        assert stored_formats(twin) == stored_formats(pair.fast)
        assert_close(decode(twin, ids), expected)
    with pytest.raises(RuntimeError, match="too small"):
        last_matrix(pair.fast).add_(1e-4)
    other = stored_pair(tiny_model(device, seed=1, family=family, num_hidden_layers=2), "int4")
    pair.fast.load_state_dict(dict(other.fast.named_parameters()))
    pair.stock = other.stock
    pair.assert_decodes_like_stock()
    with falls_back_once("router logits"):
        pair.assert_agree(lambda model: model(ids, output_router_logits=True).logits)


@for_existing("Mixtral")
def test_sixteen_bit_experts_widen_for_an_edit(family, device, tmp_path):
    model = round_weights(tiny_model(device, family=family, num_hidden_layers=2), torch.float16)
    pair = Pair(reference_copy(model), model, opsmith.init_inference(model, weights="float16"))
    assert getattr(*holder(model)).store.format == "float16"
    model.save_pretrained(tmp_path)
    assert_same_state(type(model).from_pretrained(tmp_path), pair.stock)
    assert_follows(pair, lambda model: last_matrix(model).mul_(2), lambda model: last_matrix(model).mul_(1.3))


@for_existing(*["Mixtral"] * (TRANSFORMERS.release < (4, 48)))
def test_a_table_of_cosines_that_a_cast_has_left_behind(family, device):
    pair = accelerate(tiny_model(device, family=family).bfloat16().float())
    with falls_back_once("table"):
        pair.assert_decodes_like_stock()
