"""Direct calls: every kind of input and output."""

import inspect

import pytest
import torch
import transformers

import opsmith

from .families import also_for
from .helpers import (
    CACHE,
    FORWARD_PARAMETERS,
    Pair,
    accelerate,
    as_reference,
    assert_close,
    decode,
    falls_back_once,
    left_padded,
    needs_transformers,
    step,
    stock_blocks_allowed,
    tiny_model,
    tokens,
)

# Short calls and long ones take different routes.
short_and_long_calls = pytest.mark.parametrize("length", [5, 30])


@short_and_long_calls
@pytest.mark.parametrize("mask_dtype", [torch.int64, torch.bool, torch.float32], ids=str)
@also_for("Mistral")
def test_left_padding(pair, device, length, mask_dtype):
    ids, mask = left_padded([0, 2, length - 1], length + 4, device)
    actual = decode(pair.fast, ids, length, mask.to(mask_dtype))
    assert actual.isfinite().all()
    assert_close(actual[mask.bool()], decode(pair.stock, ids, length, mask.to(mask_dtype))[mask.bool()])


@short_and_long_calls
@also_for("Llama")
def test_right_padding_becomes_a_hole_in_the_cache(pair, device, length):
    ids = tokens(3, length + 4, device)
    mask = torch.ones_like(ids)
    mask[1, length - 2 : length] = 0
    mask[2, 1:length] = 0
    pair.assert_agree(lambda model: decode(model, ids, length, mask))


@also_for("Llama")
def test_a_mask_that_changes_for_cached_positions(pair, device):
    ids = tokens(2, 9, device)

    def hide_another_position_each_step(model):
        _, cache = step(model, ids[:, :6])
        results = []
        for position in range(6, 9):
            mask = torch.ones_like(ids[:, : position + 1])
            mask[0, position - 5] = 0
            logits, cache = step(model, ids[:, position, None], cache, attention_mask=mask)
            results.append(logits)
        return results

    pair.assert_agree(hide_another_position_each_step)


@also_for("Llama")
def test_batches_of_changing_size(pair, device):
    batches = [tokens(rows, 5, device, seed=rows) for rows in (1, 3, 70, 2, 8, 9, 16, 17, 33, 1)]
    pair.assert_agree(lambda model: [decode(model, ids, prefill=2) for ids in batches])


@pytest.mark.parametrize("stride", [2, 7, 20])
@also_for("Mistral")
def test_several_new_tokens_on_a_filled_cache(pair, device, stride):
    ids, mask = left_padded([0, 3], 46, device)
    pair.assert_agree(lambda model: decode(model, ids, stride=stride))
    pair.assert_agree(lambda model: decode(model, ids, mask=mask, stride=stride)[mask.bool()])


@short_and_long_calls
@also_for("Mistral")
def test_no_cache(pair, device, length):
    ids = tokens(2, length, device)
    output = pair.fast(ids, use_cache=False)
    assert output.get(CACHE) is None
    assert_close(output.logits, pair.stock(ids, use_cache=False).logits)


@short_and_long_calls
@also_for("Llama")
def test_strided_inputs_embeds_are_read_and_left_unchanged(pair, device, length):
    torch.manual_seed(0)
    embeds = torch.randn(64, length + 1, 2, device=device).permute(2, 1, 0)
    original = embeds.clone()

    def prefill_and_step(model):
        first, cache = step(model, None, inputs_embeds=embeds[:, :-1])
        return first, step(model, None, cache, inputs_embeds=embeds[:, -1:])[0]

    pair.assert_agree(prefill_and_step)
    assert torch.equal(embeds, original)


def test_int32_token_ids(pair, device):
    pair.assert_agree(lambda model: decode(model, tokens(2, 8, device).int()))


@short_and_long_calls
def test_token_type_ids(pair, device, length):
    ids, types = tokens(2, length + 1, device), tokens(2, length + 1, device, seed=1)

    def prefill_and_step(model):
        first, cache = step(model, ids[:, :-1], token_type_ids=types[:, :-1])
        return first, step(model, ids[:, -1:], cache, token_type_ids=types[:, -1:])[0]

    pair.assert_agree(prefill_and_step)


@pytest.mark.parametrize("rows", [1, 2], ids=["shared", "for-each-row"])
@also_for("Llama")
def test_position_ids(pair, device, rows):
    positions = torch.tensor([[9, 10, 12, 15], [100, 101, 102, 103]], device=device)[:rows]
    pair.assert_agree(lambda model: model(tokens(2, 4, device), position_ids=positions).logits)


@pytest.mark.parametrize("use_cache", [False, True])
@also_for("Llama")
def test_position_ids_that_restart(pair, device, use_cache):
    """Recent transformers reads them as packed sequences that must not see one another, unless there is a cache."""
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]], device=device)
    pair.assert_agree(lambda model: model(tokens(1, 7, device), position_ids=positions, use_cache=use_cache).logits)


@needs_transformers("4.52", "4-D masks in GPT-2")
@short_and_long_calls
@also_for("Llama")
def test_a_4d_additive_mask(pair, device, length):
    torch.manual_seed(0)
    visible = torch.ones(length + 1, length + 1, device=device).tril().triu(-2).bool()
    mask = torch.randn(2, 1, *visible.shape, device=device).masked_fill(~visible, torch.finfo(torch.float32).min)
    ids = tokens(2, length + 1, device)

    def prefill_and_step(model):
        first, cache = step(model, ids[:, :-1], attention_mask=mask[..., :-1, :-1].contiguous())
        return first, step(model, ids[:, -1:], cache, attention_mask=mask[..., -1:, :].contiguous())[0]

    pair.assert_agree(prefill_and_step)


@needs_transformers("4.52", "4-D masks in GPT-2")
@short_and_long_calls
@also_for("Mistral")
def test_a_4d_mask_that_looks_ahead(pair, device, length):
    mask = torch.zeros(2, 1, length, length, device=device)
    pair.assert_agree(lambda model: model(tokens(2, length, device), attention_mask=mask).logits)


@pytest.mark.skipif("head_mask" not in FORWARD_PARAMETERS, reason="this transformers has no head_mask")
def test_head_mask(device):
    pair = accelerate(tiny_model(device, attn_implementation="eager"))
    head_mask = torch.tensor([1, 0, 0.5, 1], device=device)
    with falls_back_once("head_mask"):
        pair.assert_agree(lambda model: model(tokens(2, 5, device), head_mask=head_mask).logits)


@short_and_long_calls
@also_for("Mistral")
def test_hidden_states(pair, device, length):
    ids = tokens(2, length + 1, device)

    def prefill_and_step(model):
        first = model(ids[:, :-1], output_hidden_states=True)
        second = model(ids[:, -1:], output_hidden_states=True, **{CACHE: first[CACHE]})
        return first.hidden_states, second.hidden_states

    pair.assert_agree(prefill_and_step)


def test_hidden_states_asked_for_in_the_config(device):
    pair = accelerate(tiny_model(device, output_hidden_states=True))
    pair.assert_agree(lambda model: model(tokens(1, 4, device)).hidden_states)


@also_for("Llama")
def test_a_model_that_gave_hidden_states_before_it_was_accelerated(device, family):
    """transformers 5 collects them with hooks, which it leaves on the blocks."""
    ids = tokens(1, 4, device)
    model = tiny_model(device, family=family)
    with stock_blocks_allowed():
        model(ids, output_hidden_states=True)
    accelerate(model).assert_agree(lambda model: model(ids, output_hidden_states=True).hidden_states)


@pytest.mark.parametrize("options", [{}, {"use_cache": False}, {"output_hidden_states": True}], ids=str)
@also_for("Mistral")
def test_outputs_have_the_stock_type_and_fields(pair, device, options):
    ids = tokens(2, 4, device)
    actual, expected = pair.fast.base_model(ids, **options), pair.stock.base_model(ids, **options)
    assert type(actual) is type(expected)
    assert list(actual.keys()) == list(expected.keys())


@pytest.mark.parametrize("use_cache", [False, True])
@also_for("Mistral")
def test_return_dict_false(pair, device, use_cache):
    options = {"return_dict": False, "use_cache": use_cache, "output_hidden_states": True}
    ids = tokens(2, 4, device)
    for fast, stock in [(pair.fast, pair.stock), (pair.fast.base_model, pair.stock.base_model)]:
        actual, expected = fast(ids, **options), stock(ids, **options)
        assert type(actual) is tuple
        assert len(actual) == len(expected)
        assert_close((actual[0], actual[-1]), (expected[0], expected[-1]))


@also_for("Llama")
def test_positional_arguments(pair, device):
    ids, mask = left_padded([0, 2], 6, device)
    given = {"input_ids": ids[:, -1:], "attention_mask": mask, "token_type_ids": ids[:, -2:-1]}
    names = list(inspect.signature(pair.stock.base_model.forward).parameters)

    def step_by_position(model):
        arguments = {**given, CACHE: step(model, ids[:, :-1], attention_mask=mask[:, :-1])[1]}
        return model.base_model(
            *map(arguments.get, names[: max(names.index(name) for name in (CACHE, "position_ids")) + 1])
        )[0]

    pair.assert_agree(step_by_position)


@also_for("Llama")
def test_labels_give_the_loss(pair, device):
    ids = tokens(2, 7, device)
    pair.assert_agree(lambda model: model(ids, labels=ids).loss[None])


@needs_transformers("5.0", "logits_to_keep in GPT-2")
@also_for("Llama")
def test_logits_to_keep(pair, device):
    pair.assert_agree(lambda model: model(tokens(2, 30, device), logits_to_keep=2).logits)


def test_later_steps_do_not_overwrite_outputs(pair, device):
    ids = tokens(1, 8, device)

    def keep_every_output(model):
        cache, kept = None, []
        for token in ids.split(1, dim=1):
            output = model(token, output_hidden_states=True, **{CACHE: cache})
            cache = output[CACHE]
            kept.append((output.logits, output.hidden_states))
        return kept

    pair.assert_agree(keep_every_output)


@also_for("Llama")
def test_calls_inside_and_outside_inference_mode(pair):
    for enabled in (True, False, True):
        with torch.inference_mode(enabled):
            pair.assert_decodes_like_stock()


def test_acceleration_inside_inference_mode(device):
    model = tiny_model(device)
    with torch.inference_mode():
        engine = opsmith.init_inference(model)
    Pair(as_reference(tiny_model(device)), model, engine).assert_decodes_like_stock()


@also_for("Llama")
def test_weights_made_inside_inference_mode(device, family):
    """Such tensors have no version counter."""
    with torch.inference_mode():
        accelerate(tiny_model(device, family=family)).assert_decodes_like_stock()


@also_for("Mistral")
def test_one_mask_row_for_the_whole_batch(pair, device):
    ids, mask = tokens(2, 5, device), torch.tensor([[1, 0, 1, 1, 1]], device=device)
    expected = step(pair.stock, ids, attention_mask=mask.repeat(2, 1))[0]
    assert_close(step(pair.fast, ids, attention_mask=mask)[0], expected)


@also_for("Llama", "Mistral")
@needs_transformers("4.54", "a cache that use_cache does not turn off")
def test_a_cache_passed_with_use_cache_off(pair, device):
    def call(model):
        cache = transformers.DynamicCache()
        output = model(tokens(1, 4, device), use_cache=False, **{CACHE: cache})
        return output.logits, torch.tensor([cache.get_seq_length(), output.get(CACHE) is cache])

    pair.assert_agree(call)


@pytest.mark.parametrize("length", [1, 70], ids=["step", "prefill"])
@also_for("Llama")
def test_each_hidden_state_holds_only_its_own_memory(pair, device, length):
    states = pair.assert_agree(lambda model: model(tokens(2, length, device), output_hidden_states=True).hidden_states)
    assert [state.untyped_storage().nbytes() for state in states] == [state.nbytes for state in states]


@also_for("Llama")
@needs_transformers("4.57", "sdpa attention that stays when attention outputs are asked for")
@pytest.mark.filterwarnings("ignore:`output_attentions=True` is not supported")
def test_attention_outputs_that_stock_does_not_give_leave_the_kernels_on(pair, device):
    fast, stock = (model.base_model(tokens(2, 4, device), output_attentions=True) for model in (pair.fast, pair.stock))
    assert list(fast.keys()) == list(stock.keys())
    assert all(fast[key] == stock[key] for key in stock if "attentions" in key)
    assert_close(fast[0], stock[0])
