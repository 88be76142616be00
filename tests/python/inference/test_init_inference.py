"""What `init_inference` takes and returns, and that it moves the work to the kernels."""

from unittest import mock

import pytest
import torch
import transformers
from transformers import GPT2DoubleHeadsModel, GPT2ForSequenceClassification, GPT2ForTokenClassification, GPT2Model

import opsmith
from opsmith import _bridge

from .families import SHAPED_LIKE_LLAMA, also_for, for_families
from .helpers import (
    MatrixProducts,
    accelerate,
    assert_close,
    decode,
    reference_copy,
    round_weights,
    skip_unless_stock_computes_in,
    tiny_model,
    tokens,
)


def test_the_engine_holds_the_given_model_on_its_device(pair, device):
    assert pair.engine.module is pair.fast
    assert type(pair.fast) is type(pair.stock)
    assert {(weight.device.type, weight.dtype) for weight in pair.fast.parameters()} == {(device, torch.float32)}
    pair.assert_decodes_like_stock()


@pytest.mark.parametrize(("rows", "prefill"), [(1, 1), (1, 16), (4, 4), (16, 1)])
@also_for("Qwen3")
def test_calls_of_up_to_16_tokens_leave_torch_no_matrix_product(pair, device, rows, prefill):
    ids = tokens(rows, prefill + 3, device)
    with MatrixProducts() as stock_products:
        expected = decode(pair.stock, ids, prefill)
    with MatrixProducts() as fast_products:
        actual = decode(pair.fast, ids, prefill)
    assert "linear" in stock_products.seen
    assert fast_products.seen == []
    assert_close(actual, expected)


def test_other_models_stay_stock(pair, device):
    pair.assert_decodes_like_stock()
    with pytest.raises(pytest.fail.Exception, match="stock GPT2Block"):
        tiny_model(device)(tokens(1, 1, device))


def test_a_second_call_keeps_both_engines_working(pair, device):
    pair.assert_decodes_like_stock()
    second = opsmith.init_inference(pair.fast)
    assert second.module is pair.fast
    ids = tokens(1, 4, device)
    for engine in (pair.engine, second):
        assert_close(engine.generate(ids, max_new_tokens=6), pair.stock.generate(ids, max_new_tokens=6))


def test_the_model_stays_fast_without_its_engine(pair):
    pair.engine = None
    pair.assert_decodes_like_stock()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_dtype_casts_the_whole_model(device, dtype):
    skip_unless_stock_computes_in(dtype, device)
    model = opsmith.init_inference(tiny_model(device), dtype=dtype).module
    assert {weight.dtype for weight in model.parameters()} == {dtype}
    cast_beforehand = opsmith.init_inference(tiny_model(device).to(dtype)).module
    ids = tokens(2, 8, device)
    assert torch.equal(decode(model, ids), decode(cast_beforehand, ids))


def test_dtype_widens_a_half_model(device):
    stock = reference_copy(round_weights(tiny_model(device), torch.float16))
    fast = opsmith.init_inference(tiny_model(device).half(), dtype=torch.float32).module
    ids = tokens(2, 8, device)
    assert_close(decode(fast, ids), decode(stock, ids))


def test_a_model_of_no_known_family_is_refused_and_left_unchanged():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="GPT"):
        opsmith.init_inference(model, dtype=torch.float16)
    assert model[0].weight.dtype == torch.float32


@also_for("Llama")
def test_every_stack_in_a_container_is_accelerated(device, family):
    pair = accelerate(
        torch.nn.ModuleList(
            [tiny_model(device), tiny_model(device, seed=1, n_embd=32), tiny_model(device, family=family)]
        )
    )
    ids = tokens(2, 8, device)
    pair.assert_agree(lambda models: [decode(model, ids) for model in models])


def test_the_op_is_not_opened_for_each_matrix(device):
    model = tiny_model(device)
    with mock.patch.object(_bridge, "open_op", wraps=_bridge.open_op) as open_op:
        accelerate(model).assert_decodes_like_stock()
    assert open_op.call_count <= 1


def test_a_bare_gpt2_model(device):
    pair = accelerate(tiny_model(device, GPT2Model))
    pair.assert_agree(lambda model: model(tokens(2, 6, device)).last_hidden_state)


@pytest.mark.parametrize("architecture", [GPT2ForSequenceClassification, GPT2ForTokenClassification])
def test_classification_heads(device, family, architecture):
    pair = accelerate(tiny_model(device, architecture, family=family, num_labels=5, pad_token_id=0))
    ids = tokens(3, 5, device)
    ids[1, 3:] = 0
    pair.assert_agree(lambda model: model(ids, attention_mask=(ids != 0).long()).logits)


@for_families(*SHAPED_LIKE_LLAMA)
def test_a_llama_shaped_classifier(device, family):
    architecture = getattr(transformers, f"{family}ForSequenceClassification")
    test_classification_heads(device, family, architecture)


def test_the_multiple_choice_head_with_three_dimensional_input(device):
    pair = accelerate(tiny_model(device, GPT2DoubleHeadsModel))
    ids = tokens(6, 5, device).view(2, 3, 5)

    def both_heads(model):
        output = model(ids, attention_mask=torch.ones_like(ids))
        return output.logits, output.mc_logits

    pair.assert_agree(both_heads)
