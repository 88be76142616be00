"""The kernels follow whatever is done to the model after `init_inference`."""

import pytest
import torch

from .families import also_for, for_families, part_of
from .helpers import (
    accelerate,
    assert_as_accurate_as_stock,
    assert_close,
    decode,
    reference_copy,
    relative_error,
    round_weights,
    skip_unless_stock_computes_in,
    step,
    tiny_model,
    tokens,
)


def load_other_weights(model):
    model.load_state_dict(tiny_model(model.device, seed=1).state_dict())


def assign_other_weights(model):
    model.load_state_dict(tiny_model(model.device, seed=1).state_dict(), assign=True)


def scale_a_matrix(model):
    part_of(model, "h.1.attn.c_attn").weight.mul_(1.37)


def scale_a_matrix_through_data(model):
    part_of(model, "h.1.mlp.c_proj").weight.data.mul_(1.37)


def set_one_element_through_data(model):
    part_of(model, "h.2.attn.c_proj").weight.data[13, 29] = 5


def edit_a_bias_and_a_norm(model):
    part_of(model, "h.0.mlp.c_fc").bias.add_(0.3)
    part_of(model, "h.2.ln_2").weight.data.neg_()


def scale_the_tied_head_through_data(model):
    model.lm_head.weight.data[::2] *= 1.37


def assign_data(model):
    weight = part_of(model, "h.0.mlp.c_fc").weight
    weight.data = 0.2 * torch.randn(weight.shape, device=weight.device)


def replace_a_parameter(model):
    projection = part_of(model, "h.2.attn.c_proj")
    projection.weight = torch.nn.Parameter(0.2 * torch.randn(projection.weight.shape, device=model.device))


def replace_the_head(model):
    model.lm_head = torch.nn.Linear(model.config.hidden_size, model.config.vocab_size).to(model.device)


def replace_the_embedding(model):
    model.set_input_embeddings(torch.nn.Embedding(model.config.vocab_size, model.config.hidden_size).to(model.device))


def change_an_epsilon(model):
    part_of(model, "h.1.ln_1").eps = 1.0


def drop_the_last_block(model):
    del model.base_model.h[-1]
    model.config.n_layer -= 1


def assert_both_loops_agree(pair):
    ids = tokens(2, 5, pair.stock.device)
    assert_close(pair.engine.generate(ids, max_new_tokens=6), pair.stock.generate(ids, max_new_tokens=6))
    return pair.assert_decodes_like_stock()


@pytest.mark.parametrize(
    "change",
    [
        load_other_weights,
        assign_other_weights,
        scale_a_matrix,
        scale_a_matrix_through_data,
        set_one_element_through_data,
        edit_a_bias_and_a_norm,
        scale_the_tied_head_through_data,
        assign_data,
        replace_a_parameter,
        replace_the_head,
        replace_the_embedding,
        change_an_epsilon,
        drop_the_last_block,
    ],
)
def test_a_change_between_generations(used_pair, change):
    before = used_pair.assert_decodes_like_stock()
    used_pair.change_both(change)
    assert relative_error(assert_both_loops_agree(used_pair), before) > 1e-2


def change_an_rms_epsilon(model):
    part_of(model, "h.1.ln_1").variance_epsilon = 1.0


def drop_the_last_llama_block(model):
    del model.base_model.layers[-1]
    model.config.num_hidden_layers -= 1


@for_families("Llama")
@pytest.mark.parametrize(
    "change",
    [
        scale_a_matrix,
        assign_data,
        replace_a_parameter,
        replace_the_embedding,
        change_an_rms_epsilon,
        drop_the_last_llama_block,
    ],
)
@pytest.mark.parametrize("used_pair", [torch.float16], ids=["fp16-rounded"], indirect=True)
def test_a_change_to_a_llama(used_pair, change):
    test_a_change_between_generations(used_pair, change)


@pytest.mark.parametrize("change", [scale_a_matrix, scale_a_matrix_through_data, assign_data, change_an_epsilon])
def test_a_change_in_the_middle_of_a_generation(used_pair, device, change):
    def edit_between_steps(model):
        _, cache = step(model, tokens(2, 4, device))
        _, cache = step(model, tokens(2, 1, device, seed=1), cache)
        torch.manual_seed(0)
        change(model)
        return step(model, tokens(2, 1, device, seed=2), cache)[0]

    used_pair.assert_agree(edit_between_steps)


@pytest.mark.parametrize("size", [205, 300])
def test_resize_token_embeddings(used_pair, device, size):
    used_pair.change_both(lambda model: model.resize_token_embeddings(size))
    ids = torch.tensor([[size - 1, 3, size - 2, 9, 1, size - 3]], device=device)
    assert used_pair.assert_agree(lambda model: decode(model, ids, prefill=3)).shape[-1] == size


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@also_for("Llama")
def test_a_cast_to_16_bits_and_back(used_pair, device, dtype):
    skip_unless_stock_computes_in(dtype, device)
    used_pair.change_both(lambda model: model.to(dtype))
    ids = tokens(6, 16, device)
    exact = decode(reference_copy(used_pair.stock).double(), ids)
    assert_as_accurate_as_stock(decode(used_pair.fast, ids), decode(used_pair.stock, ids), exact)
    used_pair.change_both(lambda model: model.float())
    assert_both_loops_agree(used_pair)


def test_half_then_float_without_a_call_in_between(used_pair):
    """The allocator may hand the rounded weights the addresses of the old ones."""
    used_pair.change_both(lambda model: model.bfloat16().half().float())
    assert_both_loops_agree(used_pair)


@pytest.mark.gpu
@pytest.mark.parametrize("rounded_to", [torch.float32, torch.float16], ids=str)
@also_for("Llama")
def test_moves_between_devices(family, rounded_to):
    pair = accelerate(round_weights(tiny_model("cpu", family=family), rounded_to))
    for device in ("cuda", "cpu", "cuda"):
        pair.change_both(lambda model, device=device: model.to(device))
        assert assert_both_loops_agree(pair).device.type == device


@pytest.mark.parametrize("part", [lambda model: model, lambda model: model.base_model, lambda model: model.lm_head])
@also_for("Llama")
def test_hooks_around_the_stack_take_effect_while_the_kernels_run(pair, part):
    def flip_the_output(module, inputs, output):
        (output if torch.is_tensor(output) else output[0]).neg_()

    before = assert_both_loops_agree(pair)
    pair.change_both(lambda model: part(model).register_forward_hook(flip_the_output))
    assert relative_error(assert_both_loops_agree(pair), before) > 1e-2
