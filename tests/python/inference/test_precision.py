"""Error bounds in each number format."""

import pytest
import torch

from .families import also_for, part_of
from .helpers import (
    accelerate,
    assert_as_accurate_as_stock,
    decode,
    reference_copy,
    round_weights,
    skip_unless_stock_computes_in,
    tiny_model,
    tokens,
)

sixteen_bits = pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
# Short calls and long ones take different routes.
short_and_long_calls = pytest.mark.parametrize("prefill", [1, 20], ids=["steps", "prefill"])


@pytest.fixture(params=["ordinary", "outliers"])
def model(request, device, family, autograd_off):
    model = tiny_model(device, family=family)
    if request.param == "outliers":
        # As in GPT-2, a few channels of a few positions reach the thousands. Their squares overflow fp16.
        table = part_of(model, "wpe" if family == "GPT2" else "wte").weight
        table[::4, 7] = 3000
        table[::8, 40] = -1200
    return model


@short_and_long_calls
def test_fp32(model, device, prefill):
    accelerate(model).assert_agree(lambda model: decode(model, tokens(3, 24, device), prefill))


@sixteen_bits
def test_fp32_over_rounded_weights_keeps_fp32_accuracy(model, device, dtype):
    accelerate(round_weights(model, dtype)).assert_decodes_like_stock()


def test_one_weight_that_needs_fp32_is_not_rounded(device):
    model = round_weights(tiny_model(device), torch.float16)
    # The two columns compute the same activation, so only the 0.9 that fp16 would lose is left of these weights.
    mlp = model.transformer.h[1].mlp
    mlp.c_fc.weight[:, -1] = mlp.c_fc.weight[:, -2] = 0
    mlp.c_fc.bias[-2:] = 0.125
    mlp.c_proj.weight[-2:, -1] = torch.tensor([-2048, 2048.9])
    accelerate(model).assert_decodes_like_stock()


@sixteen_bits
@short_and_long_calls
@also_for("Qwen2")
def test_16_bits(model, device, dtype, prefill):
    skip_unless_stock_computes_in(dtype, device)
    pair = accelerate(model.to(dtype))
    ids = tokens(6, 24, device)
    exact = decode(reference_copy(pair.stock).double(), ids, prefill)
    assert_as_accurate_as_stock(decode(pair.fast, ids, prefill), decode(pair.stock, ids, prefill), exact)


@sixteen_bits
@short_and_long_calls
@also_for("Qwen3")
def test_autocast(pair, device, dtype, prefill):
    skip_unless_stock_computes_in(dtype, device)
    ids = tokens(6, 24, device)
    exact = decode(reference_copy(pair.stock).double(), ids, prefill)
    with torch.autocast(device, dtype):
        assert_as_accurate_as_stock(decode(pair.fast, ids, prefill), decode(pair.stock, ids, prefill), exact)
    pair.assert_decodes_like_stock()
