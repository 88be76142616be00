"""`init_inference(weights=...)`: its results, its memory and its refusals."""

import copy

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import prune

import opsmith
from opsmith.quant.stored.store import Store

from .helpers import (
    MatrixProducts,
    as_reference,
    assert_as_accurate_as_stock,
    assert_close,
    decode,
    recorded_fallbacks,
    reference_copy,
    tokens,
)
from .quantized import FORMATS, assert_same_state, matrices_of, quantize_pair, small_model, stored_formats
from .speech_model import WIDTH, SpeechModel

pytestmark = pytest.mark.usefixtures("float_products")

FAMILIES = [
    *[("GPT2", format, True) for format in FORMATS],
    *[("Llama", format, format.startswith("int")) for format in FORMATS],
    ("Mistral", "int4", False),
    ("Qwen2", "fp6_e3m2", True),
    ("Qwen3", "fp8_e4m3", False),
]


@pytest.mark.parametrize(("family", "format", "tied"), FAMILIES)
def test_every_route_computes_with_the_decoded_values(device, family, format, tied):
    pair = quantize_pair(small_model(device, family, tied), format)
    assert_same_state(pair.fast, pair.stock)
    pair.assert_decodes_like_stock()
    ids = tokens(1, 70, device)
    pair.assert_agree(lambda model: decode(model, ids, prefill=68))
    options = {"max_new_tokens": 6, "do_sample": False}
    assert_close(pair.engine.generate(ids[:, :4], **options), pair.stock.generate(ids[:, :4], **options))


def test_the_stock_fallback_sees_the_decoded_values(device):
    pair = quantize_pair(small_model(device, "Llama"), "int4")
    pair.fast.model.layers[0].mlp.register_forward_hook(lambda *_: None)
    with recorded_fallbacks() as messages:
        pair.assert_decodes_like_stock()
    assert len(messages) == 1


def test_a_speech_models_shared_head_is_quantized_for_all_its_owners(device):
    model = SpeechModel().eval().to(device)
    model.gpt.wte = model.code_embedding
    stock = reference_copy(model)
    opsmith.init_inference(model.decoder, weights="fp6_e3m2")
    formats = stored_formats(model)
    assert (formats.pop("code_head.weight"), set(formats.values())) == ("int8", {"fp6_e3m2"})
    stock.load_state_dict(model.state_dict())
    prefix = torch.randn(1, 20, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)
    assert_close(*(list(each.decoder.stream(each.decoder.store_prefix(prefix), count=4)) for each in (model, stock)))


def test_a_token_decodes_no_matrix(device, monkeypatch):
    engine = quantize_pair(small_model(device, "Llama"), "int4").engine
    monkeypatch.setattr(opsmith.quant.QuantizedTensor, "dequantize", lambda *_, **__: pytest.fail("decoded a matrix"))
    with MatrixProducts() as products:
        engine.generate(tokens(1, 4, device), max_new_tokens=3)
    assert not {"linear", "addmm", "mm"}.intersection(products.seen)


@pytest.mark.gpu
def test_a_tied_embedding_does_not_wait_for_the_gpu():
    pair = quantize_pair(small_model("cuda", "Llama"), "int4")
    ids = tokens(2, 3, "cuda")
    expected = pair.assert_agree(lambda model: model.get_input_embeddings()(ids))
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = pair.fast.get_input_embeddings()(ids)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(rows, expected)


@pytest.mark.parametrize("token", [-1, 1000])
def test_a_tied_embedding_refuses_a_token_out_of_range(token):
    with pytest.raises(IndexError, match="out of range"):
        quantize_pair(small_model("cpu"), "int8").fast.transformer.wte(torch.tensor([token]))


def test_dtype_is_the_type_that_codes_decode_to(device):
    model = small_model(device, "Llama")
    exact = quantize_pair(copy.deepcopy(model), "fp8_e4m3").stock
    fast = opsmith.init_inference(model, torch.bfloat16, "fp8_e4m3").module
    assert {parameter.dtype for parameter in fast.parameters()} == {torch.bfloat16}
    ids = tokens(1, 70, device)
    stock = as_reference(copy.deepcopy(exact)).bfloat16()(ids).logits
    assert_as_accurate_as_stock(decode(fast, ids, prefill=66), stock, exact(ids).logits)


@pytest.mark.parametrize("format", FORMATS)
def test_only_the_codes_remain_and_take_little_over_nominal(device, format):
    model = small_model(device, "Llama")
    # A model that has run holds more references to its weights.
    decode(opsmith.init_inference(model).module, tokens(1, 6, device))
    originals = [StorageWeakRef(module.weight.untyped_storage()) for module in (*matrices_of(model), model.lm_head)]
    opsmith.init_inference(model, weights=format)
    assert all(original.expired() for original in originals)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for module in (*matrices_of(model), model.lm_head):
        quantized, bits = module.weight.quantized, 8 if module is model.lm_head else FORMATS[format]
        stored = quantized.codes.untyped_storage().nbytes() + quantized.scales.untyped_storage().nbytes()
        assert 1 < stored / (module.weight.numel() * bits / 8) <= (1.16 if bits == 4 else 1.1)


def test_each_matrix_is_freed_before_the_next_is_quantized(device, monkeypatch):
    model = small_model(device, "Llama")
    decode(opsmith.init_inference(model).module, tokens(1, 6, device))
    storages = [StorageWeakRef(module.weight.untyped_storage()) for module in (*matrices_of(model), model.lm_head)]
    alive, encode = [], Store.of

    def counting(*args, **kwargs):
        alive.append(sum(not storage.expired() for storage in storages))
        return encode(*args, **kwargs)

    monkeypatch.setattr(Store, "of", counting)
    opsmith.init_inference(model, weights="int4")
    assert alive == list(range(len(storages), 0, -1))
    assert all(storage.expired() for storage in storages)


def test_running_out_of_memory_leaves_a_model_that_the_same_call_finishes(device, monkeypatch):
    model = small_model(device, "Llama")
    expected = quantize_pair(copy.deepcopy(model), "int8").stock
    room, encode = iter(range(2)), Store.of

    def failing(*args, **kwargs):
        if next(room, None) is None:
            raise torch.cuda.OutOfMemoryError
        return encode(*args, **kwargs)

    with monkeypatch.context() as patch, pytest.raises(torch.cuda.OutOfMemoryError):
        patch.setattr(Store, "of", failing)
        opsmith.init_inference(model, torch.float16, "int8")
    assert len(stored_formats(model)) == 2
    ids = tokens(1, 6, device)
    with recorded_fallbacks():
        torch.testing.assert_close(model(ids).logits, expected(ids).logits, atol=0.5, rtol=0)
        opsmith.init_inference(model)(ids)
    assert_close(decode(opsmith.init_inference(model, weights="int8").module, ids), decode(expected, ids))


def test_a_second_call_keeps_the_codes_and_refuses_another_format(device):
    pair = quantize_pair(small_model(device), "int4")
    before = list(map(id, pair.fast.parameters()))
    for format in ("int4", None):
        opsmith.init_inference(pair.fast, weights=format)
    with pytest.raises(ValueError, match=r"c_attn is already stored as int4(.|\n)*load the original"):
        opsmith.init_inference(pair.fast, torch.float16, "int8")
    assert list(map(id, pair.fast.parameters())) == before
    pair.assert_decodes_like_stock()


class OtherLinear(nn.Linear):
    pass


SPOILERS = {
    "nan": (lambda mlp: mlp.up_proj.weight[3, 3].fill_(torch.nan), r"up_proj\.weight holds NaN"),
    "infinity": (lambda mlp: mlp.up_proj.weight[3, 3].fill_(-torch.inf), r"up_proj\.weight holds NaN, infinity"),
    "meta": (lambda mlp: mlp.up_proj.to("meta"), "up_proj cannot be stored as int8 on the device meta"),
    "pruned": (lambda mlp: prune.identity(mlp.up_proj, "weight"), "up_proj cannot be stored as int8"),
    "adapter": (lambda mlp: setattr(mlp, "up_proj", nn.Sequential(mlp.up_proj)), "up_proj cannot be stored as int8"),
    "subclass": (lambda mlp: setattr(mlp, "up_proj", OtherLinear(2, 2)), "up_proj cannot be stored as int8"),
}


@pytest.mark.parametrize(("spoil", "message"), SPOILERS.values(), ids=SPOILERS)
def test_a_weight_that_cannot_be_stored_is_named_before_anything_changes(device, spoil, message):
    model = small_model(device, "Llama").train()
    spoil(model.model.layers[-1].mlp)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.{message}"):
        opsmith.init_inference(model, torch.float16, "int8")
    assert (stored_formats(model), model.dtype, model.training) == ({}, torch.float32, True)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "", 8, torch.int8, ["int8"]], ids=repr)
def test_an_unknown_format_lists_the_known(format):
    with pytest.raises(
        ValueError, match="'float16', 'bfloat16', 'fp8_e4m3', 'fp6_e3m2', 'int8', 'int4' or None, but is"
    ):
        opsmith.init_inference(small_model("cpu"), weights=format)
