"""Sliding windows, and the stock caches that drop what has left them."""

import copy

import pytest
import torch
import transformers

from .families import WINDOW, applies_windows, for_families, windows
from .helpers import (
    MatrixProducts,
    Shapes,
    accelerate,
    assert_close,
    decode,
    falls_back_once,
    generate,
    left_padded,
    needs_transformers,
    relative_error,
    step,
    tiny_model,
    tokens,
)

# All blocks slide in the first, and only some in the second.
pytestmark = for_families("Mistral", "Qwen2")
needs_sliding_layers = needs_transformers("4.56", "sliding cache layers")


@pytest.fixture
def sliding(family):
    if not applies_windows(family):
        pytest.skip("this transformers applies the family's windows unevenly")


@pytest.mark.parametrize("length", [WINDOW, WINDOW + 1, 2300])
def test_prompts_around_and_far_beyond_the_window(sliding, family, device, length):
    pair = accelerate(tiny_model(device, family=family, num_hidden_layers=2, max_position_embeddings=4096))
    ids = tokens(1, length + 2, device)
    with Shapes() as shapes:
        actual = decode(pair.fast, ids, length)
    assert_close(actual, decode(pair.stock, ids, length))
    assert not any(shape[-2:] == (2300, 2300) for shape in shapes.seen)


def test_a_long_padded_turn_on_a_filled_cache(sliding, family, device):
    pair = accelerate(tiny_model(device, family=family, num_hidden_layers=2, num_attention_heads=2))
    ids, mask = left_padded([0, 30], 1100, device)
    pair.assert_agree(lambda model: decode(model, ids, 20, mask, stride=1078)[mask.bool()])


def test_a_window_that_is_changed(sliding, pair):
    before = pair.assert_decodes_like_stock()
    pair.change_both(lambda model: setattr(model.config, "sliding_window", 3))
    assert relative_error(pair.assert_decodes_like_stock(), before) > 1e-2


def test_packed_sequences_longer_than_the_window(sliding, pair, device):
    positions = torch.cat([torch.arange(11), torch.arange(9)])[None].to(device)
    pair.assert_agree(lambda model: model(tokens(1, 20, device), position_ids=positions, use_cache=False).logits)


def test_an_uneven_window_is_left_to_the_stock_code_once_it_is_reached(family, device):
    if applies_windows(family):
        pytest.skip("this transformers applies the family's windows evenly")
    pair = accelerate(tiny_model(device, family=family, **windows()))
    ids = tokens(2, WINDOW, device)
    pair.assert_agree(lambda model: decode(model, ids, prefill=3))
    with falls_back_once("window"):
        pair.assert_decodes_like_stock()
        assert_close(generate(pair.engine, ids, max_new_tokens=6), generate(pair.stock, ids, max_new_tokens=6))


@needs_sliding_layers
def test_an_empty_sliding_cache_gets_whole_steps(pair, device):
    ids = tokens(2, 3 * WINDOW, device)
    with MatrixProducts() as products:
        actual = decode(pair.fast, ids, cache=transformers.DynamicCache(config=pair.fast.config))
    assert products.seen == []
    assert_close(actual, pair.stock(ids).logits)


@needs_sliding_layers
@pytest.mark.parametrize("filled", [WINDOW - 1, WINDOW, 3 * WINDOW])
def test_a_stock_cache_that_may_have_dropped_positions(pair, device, filled):
    ids, mask = left_padded([0, 2], filled + 6, device)

    def continue_from_stock(model):
        _, cache = step(pair.stock, ids[:, :filled], attention_mask=mask[:, :filled])
        results = []
        for start, end in [(filled, filled + 1), (filled + 1, filled + 5), (filled + 5, filled + 6)]:
            results.append(step(model, ids[:, start:end], cache, attention_mask=mask[:, :end])[0])
        return results

    pair.assert_agree(continue_from_stock)


@needs_sliding_layers
def test_a_cache_with_a_window_of_one_is_left_to_the_stock_code(family, device):
    # On a GPU, torch's attention refuses the mask that transformers makes for it.
    pair = accelerate(tiny_model(device, family=family, attn_implementation="eager", **windows(1)))
    with falls_back_once("window of one"):
        pair.assert_agree(lambda model: decode(model, tokens(2, 8, device)))


def held_bytes(cache):
    storages = [tensor.untyped_storage() for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@needs_sliding_layers
def test_a_window_bounds_the_cache_as_in_stock(family, device):
    pair = accelerate(tiny_model(device, family=family, max_position_embeddings=1024))
    ids, mask = left_padded([0, 3], 680, device)

    def long_conversation(model):
        logits, cache = step(model, ids[:, :600], attention_mask=mask[:, :600])
        for end in range(602, 682, 2):
            logits, cache = step(model, ids[:, end - 2 : end], cache, attention_mask=mask[:, :end])
        return logits, cache

    (actual, cache), (expected, stock_cache) = long_conversation(pair.fast), long_conversation(pair.stock)
    assert_close(actual, expected)
    for each in (cache, copy.deepcopy(cache)):
        assert each.is_sliding == stock_cache.is_sliding
        assert [layer.get_seq_length() for layer in each.layers] == [680] * len(each.layers)
        assert_close([layer.keys[:1] for layer in each.layers], [layer.keys[:1] for layer in stock_cache.layers])
    position_bytes = 2 * cache.layers[0].keys[:, :, 0].numel() * 4
    assert held_bytes(cache) <= position_bytes * sum(64 if slides else 800 for slides in cache.is_sliding)
    assert_close(*(step(pair.stock, ids[:, :3], each)[0] for each in (cache, stock_cache)))


@needs_sliding_layers
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids="-".join)
def test_searches_that_reorder_or_crop_a_sliding_cache(pair, device, options):
    ids = tokens(1, WINDOW, device).repeat(1, 3)
    pair.assert_agree(lambda model: generate(model, ids, max_new_tokens=12, pad_token_id=0, **options))


@needs_sliding_layers
def test_a_cache_that_holds_less_than_the_model_would_see(pair, family, device):
    config = tiny_model(device, family=family, **windows(3)).config
    ids = tokens(2, 10, device)
    pair.assert_agree(lambda model: decode(model, ids, prefill=2, cache=transformers.DynamicCache(config=config)))


@needs_sliding_layers
@pytest.mark.parametrize("length", [3, 2 * WINDOW])
def test_a_static_cache_that_rolls(pair, device, length):
    ids, mask = left_padded([0, 2], length, device)
    options = {"cache_implementation": "static", "disable_compile": True, "pad_token_id": 0, "max_new_tokens": 10}
    pair.assert_agree(lambda model: generate(model, ids, attention_mask=mask, **options))
