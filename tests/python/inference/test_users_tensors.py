"""Without `weights=`, the kernels read the user's tensors where they lie, and nothing else holds their values."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector, prune, vector_to_parameters
from torch.optim import optimizer

import opsmith

from .families import also_for, part_of
from .helpers import (
    Pair,
    accelerate,
    falls_back_once,
    reference_copy,
    relative_error,
    round_weights,
    step,
    tiny_model,
    tokens,
)
from .quantized import round_to


@also_for("Llama")
def test_no_call_moves_a_parameter(device, family):
    model = round_weights(tiny_model(device, family=family), torch.float16)

    def places():
        return [(each.data_ptr(), each.stride(), each._version) for each in model.parameters()]

    before = places()
    pair = accelerate(model)
    pair.assert_decodes_like_stock()
    pair.engine.generate(tokens(1, 70, device), max_new_tokens=2)
    assert places() == before


@pytest.mark.usefixtures("float_products")
@pytest.mark.parametrize("weights", [None, "bfloat16", "int8"])
@also_for("Qwen3")
def test_weights_at_odd_bytes_as_in_a_mapped_file(family, weights):
    model = round_weights(tiny_model("cpu", family=family), torch.bfloat16)
    stock = round_to(reference_copy(model), weights) if weights == "int8" else reference_copy(model)
    for parameter in model.parameters():
        file = bytearray(b"{" + parameter.detach().numpy().tobytes())
        parameter.data = torch.frombuffer(file, dtype=parameter.dtype, offset=1).view(parameter.shape)
    Pair(stock, model, opsmith.init_inference(model, weights=weights)).assert_decodes_like_stock()
    assert all(each.data_ptr() % 2 == 1 for each in model.parameters() if weights is None or each.dim() == 1)


def test_other_models_optimizers_are_not_hooked(pair):
    pair.assert_decodes_like_stock()
    hooks = (*optimizer._global_optimizer_pre_hooks.values(), *optimizer._global_optimizer_post_hooks.values())
    assert [hook for hook in hooks if "opsmith.inference" in hook.__module__] == []


def a_state_dict(model):
    return list(model.state_dict().values())


def a_flat_vector(model):
    """One element in, so that no weight is aligned."""
    values = parameters_to_vector(model.parameters()).detach()
    flat = torch.cat([values[:1], values])[1:]
    vector_to_parameters(flat, model.parameters())
    return [flat]


def flattened_data(model):
    return [part_of(model, "h.0.mlp.c_fc").weight.data.view(-1)[::2], model.lm_head.weight.data.flatten()[:64]]


def a_broadcasts_buffers(model):
    """A collective writes memory in its order, whatever the strides."""
    return [each.data.as_strided((each.numel() // 2,), (1,)) for each in model.parameters() if each.dim() == 2]


@pytest.mark.parametrize("aliases", [a_state_dict, a_flat_vector, flattened_data, a_broadcasts_buffers])
@also_for("Llama")
def test_a_write_through_an_earlier_alias_reaches_the_next_token(device, family, aliases):
    pair = accelerate(round_weights(tiny_model(device, family=family), torch.bfloat16))
    ids = tokens(2, 6, device)
    unedited = step(pair.stock, ids)[0][:, -1:]

    def edit_between_tokens(model):
        kept = aliases(model)
        _, cache = step(model, ids[:, :-1])
        for alias in kept:
            alias.data.mul_(0.7)
        return step(model, ids[:, -1:], cache)[0]

    assert relative_error(pair.assert_agree(edit_between_tokens), unedited) > 1e-2


def test_weights_stay_in_shared_memory():
    pair = accelerate(tiny_model("cpu").share_memory())
    pair.assert_decodes_like_stock()
    assert all(each.is_shared() for each in pair.fast.parameters())


def test_pruning_after_a_call(used_pair):
    used_pair.change_both(lambda model: prune.l1_unstructured(part_of(model, "h.0.mlp.c_fc"), "weight", 0.5))
    with falls_back_once("hook"):
        used_pair.assert_decodes_like_stock()
    used_pair.change_both(lambda model: prune.remove(part_of(model, "h.0.mlp.c_fc"), "weight"))
    used_pair.assert_decodes_like_stock()


@also_for("Llama")
def test_a_square_weight_that_is_transposed_where_it_lies(used_pair):
    def transpose(model):
        weight = part_of(model, "h.1.attn.c_proj").weight
        weight.data = weight.data.t()

    before = used_pair.assert_decodes_like_stock()
    used_pair.change_both(transpose)
    assert relative_error(used_pair.assert_decodes_like_stock(), before) > 1e-2


@pytest.mark.parametrize("name", ["weight", "bias"])
def test_a_strided_parameter_is_left_to_the_stock_code(used_pair, name):
    def spread(model):
        parameter = getattr(part_of(model, "h.1.mlp.c_fc"), name)
        parameter.data = parameter.data.repeat_interleave(2, dim=-1)[..., ::2]

    used_pair.change_both(spread)
    with falls_back_once("row-major|contiguous"):
        used_pair.assert_decodes_like_stock()
