"""The accuracy bounds on the real GPT-2, whose activations reach the thousands."""

import copy

import pytest
import torch
from transformers import AutoTokenizer, GPT2LMHeadModel

from .helpers import (
    accelerate,
    assert_as_accurate_as_stock,
    decode,
    skip_unless_stock_computes_in,
)

pytestmark = pytest.mark.real_weights

NAME = "openai-community/gpt2"
TEXT = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and watched the boats come home one by one."


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME, padding_side="left", pad_token="<|endoftext|>")


@pytest.fixture(scope="module")
def gpt2():
    return accelerate(GPT2LMHeadModel.from_pretrained(NAME).eval())


@pytest.mark.parametrize("prefill", [3, 20])
def test_fp32_logits(gpt2, tokenizer, prefill):
    ids = tokenizer(TEXT, return_tensors="pt").input_ids[:, : prefill + 4]
    gpt2.assert_agree(lambda model: decode(model, ids, prefill))


def test_greedy_text_is_identical(gpt2, tokenizer):
    inputs = tokenizer([TEXT, "Compilers are"], return_tensors="pt", padding=True)
    expected, from_the_model, from_the_engine = (
        tokenizer.batch_decode(generator.generate(**inputs, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id))
        for generator in (gpt2.stock, gpt2.fast, gpt2.engine)
    )
    assert from_the_model == expected
    assert from_the_engine == expected


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_logits(gpt2, tokenizer, dtype):
    skip_unless_stock_computes_in(dtype, "cpu")
    pair = accelerate(copy.deepcopy(gpt2.stock).to(dtype))
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    stock = pair.stock(ids).logits
    exact = pair.stock.double()(ids).logits
    for prefill in (1, ids.shape[1]):
        assert_as_accurate_as_stock(decode(pair.fast, ids, prefill, stride=8), stock, exact)
