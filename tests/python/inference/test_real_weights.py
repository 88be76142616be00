"""The accuracy bounds on real models, whose activations reach the thousands."""

import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from .families import exists
from .helpers import (
    accelerate,
    assert_as_accurate_as_stock,
    decode,
    skip_unless_stock_computes_in,
)

pytestmark = pytest.mark.real_weights

GPT2, LLAMA = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "The lighthouse keeper climbed the stairs at dusk, lit the lamp, and watched the boats come home one by one."


@pytest.fixture(scope="module", params=[GPT2, LLAMA])
def name(request):
    if request.param == LLAMA and not exists("Llama"):
        pytest.skip("the kernels need a newer transformers for Llama")
    return request.param


@pytest.fixture(scope="module")
def tokenizer(name):
    return AutoTokenizer.from_pretrained(name, padding_side="left", pad_token="<|endoftext|>")


@pytest.fixture(scope="module")
def real(name):
    return accelerate(AutoModelForCausalLM.from_pretrained(name).float().eval())


@pytest.mark.parametrize("prefill", [3, 36])
def test_fp32_logits(real, tokenizer, prefill):
    ids = tokenizer(2 * TEXT, return_tensors="pt").input_ids[:, : prefill + 4]
    real.assert_agree(lambda model: decode(model, ids, prefill))


def test_greedy_text_is_identical(real, tokenizer):
    inputs = tokenizer([TEXT, "Compilers are"], return_tensors="pt", padding=True)
    expected, from_the_model, from_the_engine = (
        tokenizer.batch_decode(generator.generate(**inputs, max_new_tokens=16, pad_token_id=tokenizer.pad_token_id))
        for generator in (real.stock, real.fast, real.engine)
    )
    assert from_the_model == expected
    assert from_the_engine == expected


@pytest.mark.parametrize("name", [GPT2], indirect=True)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_logits(real, tokenizer, dtype):
    skip_unless_stock_computes_in(dtype, "cpu")
    pair = accelerate(copy.deepcopy(real.stock).to(dtype))
    ids = tokenizer(TEXT, return_tensors="pt").input_ids
    stock = pair.stock(ids).logits
    exact = pair.stock.double()(ids).logits
    for prefill in (1, ids.shape[1]):
        assert_as_accurate_as_stock(decode(pair.fast, ids, prefill, stride=8), stock, exact)
