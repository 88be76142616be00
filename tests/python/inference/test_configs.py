"""Every size and config option gives the stock answer."""

import pytest
import torch

from .families import SHAPED_LIKE_LLAMA, TRANSFORMERS, for_families
from .helpers import accelerate, decode, generate, left_padded, round_weights, tiny_model, tokens

WIDTHS_AND_HEADS = [(7, 1), (30, 3), (72, 2), (24, 24), (128, 2), (320, 2), (264, 1)]


def assert_short_and_long_calls_agree(pair, device):
    for rows, prefill in [(1, 3), (3, 12)]:
        ids = tokens(rows, prefill + 3, device)
        pair.assert_agree(lambda model, ids=ids, prefill=prefill: decode(model, ids, prefill, torch.ones_like(ids)))


@pytest.mark.parametrize(("width", "heads"), WIDTHS_AND_HEADS)
@pytest.mark.parametrize("rounded_to", [torch.float32, torch.float16], ids=str)
def test_widths_and_head_sizes(device, width, heads, rounded_to):
    model = tiny_model(device, n_embd=width, n_head=heads, n_layer=2)
    assert_short_and_long_calls_agree(accelerate(round_weights(model, rounded_to)), device)


@pytest.mark.parametrize(
    "options",
    [
        {"n_layer": 1},
        {"n_inner": 37},
        {"n_inner": 1000},
        {"scale_attn_weights": False},
        {"scale_attn_by_inverse_layer_idx": True},
        {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True},
        {"reorder_and_upcast_attn": True},
        {"reorder_and_upcast_attn": True, "scale_attn_by_inverse_layer_idx": True, "attn_implementation": "eager"},
        {"attn_implementation": "eager"},
        {"layer_norm_epsilon": 0.1},
        {"tie_word_embeddings": False},
        {"use_cache": False},
        {"add_cross_attention": True},
    ],
    ids=lambda options: ",".join(f"{name}={value}" for name, value in options.items()),
)
def test_options(device, options):
    pair = accelerate(tiny_model(device, **options))
    assert_short_and_long_calls_agree(pair, device)
    ids, mask = left_padded([0, 2], 5, device)
    pair.assert_agree(lambda model: generate(model, ids, attention_mask=mask, max_new_tokens=4))


@for_families(*SHAPED_LIKE_LLAMA)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"hidden_size": 30, "num_attention_heads": 3, "num_key_value_heads": 3, "intermediate_size": 37},
        {"hidden_size": 72, "num_attention_heads": 6, "head_dim": 64, "attention_bias": True, "mlp_bias": True},
        {"rms_norm_eps": 0.1, "hidden_act": "gelu_pytorch_tanh", "attn_implementation": "eager", "rope_theta": 50.0},
    ],
    ids=["usual", "odd-sizes", "wide-heads-and-biases", "other-functions"],
)
def test_llama_shaped_options(device, family, options):
    if family == "Qwen2" and "head_dim" in options and TRANSFORMERS.release < (4, 48):
        pytest.skip("this transformers' Qwen2 fails on a head_dim")
    assert_short_and_long_calls_agree(accelerate(tiny_model(device, family=family, **options)), device)


@pytest.mark.parametrize("name", ["gelu_new", "gelu", "gelu_fast", "gelu_pytorch_tanh", "quick_gelu", "relu", "silu"])
def test_activations(device, name):
    assert_short_and_long_calls_agree(accelerate(tiny_model(device, activation_function=name)), device)


@pytest.mark.parametrize(("prefill", "length"), [(1020, 1030), (2300, 2304)])
def test_more_than_1024_positions(device, prefill, length):
    pair = accelerate(tiny_model(device, n_positions=2304, n_layer=2, n_head=2))
    ids, mask = left_padded([0, 700], length, device)
    pair.assert_agree(lambda model: decode(model, ids, prefill, mask)[mask.bool()])
