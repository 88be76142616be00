"""Rotary positions turn as the stock module would turn them in the same call."""

import math

import pytest
import torch

import opsmith

from .families import for_families
from .helpers import (
    accelerate,
    assert_close,
    decode,
    falls_back_once,
    generate,
    left_padded,
    relative_error,
    tiny_model,
    tokens,
)

pytestmark = for_families("Llama")

LIMIT = 16
ORIGINAL = {"original_max_position_embeddings": LIMIT}
LONGROPE = {"short_factor": [1 + n / 8 for n in range(8)], "long_factor": [2.0 + n for n in range(8)], **ORIGINAL}


def scaled_model(device, kind, settings):
    limit = LIMIT if kind == "dynamic" else 3 * LIMIT
    scaling = {"rope_type": kind, "factor": 3.0, **settings}
    options = {"rope_scaling": scaling, "rope_theta": 100.0, "max_position_embeddings": limit, "num_hidden_layers": 2}
    return tiny_model(device, family="Llama", **options, **(ORIGINAL if kind == "longrope" else {}))


def rotaries(model):
    return [module for name, module in model.named_modules() if name.endswith("rotary_emb")]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("linear", {}),
        ("dynamic", {}),
        ("yarn", {}),
        ("llama3", {"low_freq_factor": 1.0, "high_freq_factor": 4.0, **ORIGINAL}),
        ("longrope", LONGROPE),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_scaling_kinds(family, device, kind, settings):
    """The lengths cross the limit at which some kinds change, and fall below it again, where some of them reset."""
    pair = accelerate(scaled_model(device, kind, settings))
    for prefill, length in [(LIMIT - 2, LIMIT + 3), (40, 42), (LIMIT + 1, LIMIT + 2), (3, 5)]:
        ids = tokens(1, length, device)
        pair.assert_agree(lambda model, ids=ids, prefill=prefill: decode(model, ids, prefill))
    for length in (LIMIT - 4, 3):
        ids, mask = left_padded([1, 2], length, device)
        options = {"attention_mask": mask, "max_new_tokens": 12, "pad_token_id": 0}
        assert_close(generate(pair.engine, ids, **options), generate(pair.stock, ids, **options))
    for actual, expected in zip(rotaries(pair.fast), rotaries(pair.stock), strict=True):
        assert_close(actual.inv_freq, expected.inv_freq)


def test_generating_without_a_cache_turns_old_keys_anew(family, device):
    pair = accelerate(scaled_model(device, "dynamic", {}))
    ids = expected = tokens(2, LIMIT - 4, device)
    for _ in range(24):
        logits = pair.stock(expected, use_cache=False).logits
        expected = torch.cat([expected, logits[:, -1:].argmax(dim=-1)], dim=1)
    assert_close(generate(pair.engine, ids, max_new_tokens=24, use_cache=False), expected)


def test_our_cast_leaves_the_frequencies_exact(family, device):
    model = tiny_model(device, family=family)
    before = rotaries(model)[0].inv_freq.clone()
    opsmith.init_inference(model, torch.bfloat16)
    assert model.dtype == torch.bfloat16
    assert_close(rotaries(model)[0].inv_freq, before)


def test_positions_beyond_the_configs_are_no_error(family, device):
    pair = accelerate(tiny_model(device, family=family, max_position_embeddings=7))
    pair.assert_decodes_like_stock()
    ids = tokens(1, 5, device)
    assert_close(generate(pair.engine, ids, max_new_tokens=8), generate(pair.stock, ids, max_new_tokens=8))


def test_frequencies_that_were_rounded_or_edited(pair, device):
    ids = tokens(1, 100, device)
    before = pair.assert_agree(lambda model: decode(model, ids, prefill=98))
    for change in (lambda module: module.bfloat16().float(), lambda module: module.inv_freq.data.mul_(0.5)):
        pair.change_both(lambda model, change=change: list(map(change, rotaries(model))))
        after = pair.assert_agree(lambda model: decode(model, ids, prefill=98))
        assert relative_error(after, before) > 1e-3
        before = after


def test_a_hooked_rotary_embedding(pair):
    def turn_backwards(module, inputs, output):
        return output[0], -output[1]

    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: [module.register_forward_hook(turn_backwards) for module in rotaries(model)])
    with falls_back_once("hook"):
        pair.assert_decodes_like_stock()


def test_fractional_positions(pair, device):
    positions = torch.arange(6, device=device)[None] / math.pi
    with falls_back_once("position_ids"):
        pair.assert_agree(lambda model: model(tokens(1, 6, device), position_ids=positions).logits)


def test_frequencies_for_a_part_of_each_head_are_left_to_the_stock_code(pair, device):
    for module in rotaries(pair.fast):
        module.inv_freq = module.inv_freq[:4]
    with falls_back_once("part of each head"), pytest.raises(RuntimeError, match="size"):
        pair.fast(tokens(1, 4, device))


def test_positions_of_the_wrong_shape(pair, device):
    with pytest.raises(ValueError, match="position_ids"):
        pair.fast(tokens(2, 4, device), position_ids=tokens(2, 3, device))
    pair.assert_decodes_like_stock()
