"""The cache that an accelerated model returns does whatever a stock one does."""

import copy
import pickle

import pytest
import torch
import transformers

from .families import TRANSFORMERS, also_for
from .helpers import (
    accelerate,
    assert_close,
    decode,
    left_padded,
    needs_transformers,
    step,
    tiny_model,
    tokens,
)

pytestmark = also_for("Qwen2")

needs_cache_objects = needs_transformers("4.52", "Cache objects in GPT-2")
needs_tuple_caches = pytest.mark.skipif(TRANSFORMERS.major >= 5, reason="transformers 5 has no tuple caches")


def filled_cache(model, device, rows=3):
    """Holds 8 positions. The last comes from a decode step, so that anything kept for the next step exists."""
    ids = tokens(rows, 8, device)
    _, cache = step(model, ids[:, :-1], empty_cache())
    return step(model, ids[:, -1:], cache)[1]


def empty_cache():
    """transformers 4.52 returns tuples unless it is given a Cache."""
    return transformers.DynamicCache() if TRANSFORMERS.release >= (4, 52) else None


def continue_from(model, cache, device, rows=3, seed=1):
    return decode(model, tokens(rows, 3, device, seed), prefill=1, cache=cache)


def as_tuples(cache):
    return tuple((layer[0], layer[1]) for layer in cache)


def test_keys_and_values_can_be_read(pair, device):
    pair.assert_agree(lambda model: as_tuples(filled_cache(model, device)))


def test_it_is_truthy_and_has_an_entry_for_each_layer(pair, device):
    _, cache = step(pair.fast, tokens(1, 4, device))
    assert cache
    assert len(cache) == pair.stock.config.num_hidden_layers


def test_it_grows_one_token_at_a_time(device, family):
    pair = accelerate(tiny_model(device, family=family, max_position_embeddings=300, num_hidden_layers=1))
    ids = tokens(2, 300, device)
    assert_close(decode(pair.fast, ids, prefill=1), pair.stock(ids).logits)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))], ids=["deepcopy", "pickle"]
)
def test_a_duplicate_continues_independently(pair, device, duplicate):
    def branch(model):
        original = filled_cache(model, device)
        caches = [original, duplicate(original)]
        results = []
        for turn in range(6):
            logits, caches[turn % 2] = step(model, tokens(3, 1, device, seed=turn), caches[turn % 2])
            results.append(logits)
        return results

    pair.assert_agree(branch)


def test_a_cache_used_twice(pair, device):
    """A tuple still holds the prefix the second time, and a Cache has grown."""

    def branch(model):
        _, prefix = step(model, tokens(3, 6, device))
        _, first = step(model, tokens(3, 1, device, seed=1), prefix)
        _, second = step(model, tokens(3, 1, device, seed=2), prefix)
        return continue_from(model, first, device), continue_from(model, second, device)

    pair.assert_agree(branch)


def test_a_cache_passes_between_the_stock_and_the_accelerated_model(pair, device):
    ids = tokens(2, 12, device)
    expected = pair.stock(ids).logits
    for models in [(pair.stock, pair.fast), (pair.fast, pair.stock)]:
        _, cache = step(models[0], ids[:, :6])
        for position in range(6, 12):
            logits, cache = step(models[position // 2 % 2], ids[:, position, None], cache)
            assert_close(logits, expected[:, position, None])


def test_a_cache_filled_inside_inference_mode_continues_outside(pair, device):
    def leave_inference_mode(model):
        with torch.inference_mode():
            cache = filled_cache(model, device)
        return continue_from(model, cache, device)

    pair.assert_agree(leave_inference_mode)


def test_keys_and_values_edited_in_place(pair, device):
    def edit(model):
        cache = filled_cache(model, device)
        keys, values = as_tuples(cache)[1]
        keys[:, :, 2] = 0
        values.mul_(2)
        return continue_from(model, cache, device)

    pair.assert_agree(edit)


def test_keys_and_values_read_earlier_survive_later_generations(pair, device):
    def read_then_generate_again(model):
        kept = as_tuples(filled_cache(model, device))
        decode(model, tokens(3, 10, device, seed=5))
        return kept

    pair.assert_agree(read_then_generate_again)


@needs_cache_objects
def test_the_callers_cache_object_is_filled_in_place(pair, device):
    cache = transformers.DynamicCache()
    _, returned = step(pair.fast, tokens(3, 5, device), cache)
    assert returned is cache
    assert cache.get_seq_length() == 5
    step(pair.fast, tokens(3, 1, device), cache)
    assert [cache.get_seq_length(layer) for layer in range(3)] == [6, 6, 6]


@needs_cache_objects
@pytest.mark.parametrize(
    ("edit", "rows"),
    [
        pytest.param(lambda cache, device: cache.reorder_cache(torch.tensor([2, 0, 0]).to(device)), 3, id="reorder"),
        pytest.param(lambda cache, device: cache.batch_select_indices(torch.tensor([2, 0]).to(device)), 2, id="select"),
        pytest.param(lambda cache, device: cache.batch_repeat_interleave(2), 6, id="repeat"),
        pytest.param(lambda cache, device: cache.crop(-3), 3, id="crop"),
        pytest.param(lambda cache, device: cache.crop(-8), 3, id="crop-all"),
        pytest.param(
            lambda cache, device: cache.crop(5),
            3,
            id="crop-to-length",
            marks=pytest.mark.skipif(TRANSFORMERS.major >= 5, reason="transformers 5 is dropping positive counts"),
        ),
        pytest.param(
            lambda cache, device: cache.reset(), 3, id="reset", marks=needs_transformers("5.0", "DynamicCache.reset")
        ),
    ],
)
def test_cache_methods(pair, device, edit, rows):
    def edit_and_continue(model):
        cache = filled_cache(model, device)
        edit(cache, device)
        length = torch.tensor(int(cache.get_seq_length()))
        return length, continue_from(model, cache, device, rows), as_tuples(cache)

    pair.assert_agree(edit_and_continue)


@needs_cache_objects
def test_a_static_cache(pair, device):
    ids, mask = left_padded([0, 2], 9, device)

    def decode_on_static_cache(model):
        sizes = {"max_batch_size": 2, "device": device} if TRANSFORMERS.major < 5 else {}
        cache = transformers.StaticCache(config=model.config, max_cache_len=16, **sizes)
        logits = decode(model, ids, mask=mask, cache=cache)
        return logits[mask.bool()], torch.tensor(int(cache.get_seq_length()))

    pair.assert_agree(decode_on_static_cache)


@needs_tuple_caches
@pytest.mark.parametrize(
    ("edit", "rows"),
    [
        pytest.param(lambda tensor: tensor, 3, id="unchanged"),
        pytest.param(lambda tensor: tensor[[2, 0, 0]], 3, id="reorder"),
        pytest.param(lambda tensor: tensor[1:], 2, id="select"),
        pytest.param(lambda tensor: tensor[:1].expand(5, -1, -1, -1), 5, id="expand"),
        pytest.param(lambda tensor: tensor[:, :, :5], 3, id="crop"),
        pytest.param(lambda tensor: tensor[:, :, 2:], 3, id="drop-oldest"),
    ],
)
def test_tuples_rebuilt_from_a_cache(pair, device, family, edit, rows):
    if family != "GPT2" and TRANSFORMERS.release >= (4, 48):
        pytest.skip("this transformers takes tuples only in GPT-2")

    def edit_and_continue(model):
        original = as_tuples(filled_cache(model, device))
        edited = tuple((edit(keys), edit(values)) for keys, values in original)
        return continue_from(model, edited, device, rows), original

    pair.assert_agree(edit_and_continue)


@needs_tuple_caches
def test_tuples_come_back_where_stock_returns_them(pair, device):
    ids = tokens(1, 4, device)
    actual, expected = step(pair.fast, ids)[1], step(pair.stock, ids)[1]
    assert isinstance(actual, tuple) == isinstance(expected, tuple)
    assert_close((actual[0][0], actual[2][1]), (expected[0][0], expected[2][1]))
