"""What can be done with a model after its weights are quantized."""

import copy
import io

import pytest
import torch
from torch import nn

import opsmith
from opsmith.quant.stored import weight as stored_weight

from .helpers import assert_close, decode, falls_back_once, randomize, tokens
from .quantized import assert_same_state, quantize_pair, round_to, small_model, stored_formats

pytestmark = pytest.mark.usefixtures("float_products")


@pytest.fixture(params=["GPT2", "Llama"])
def used(request, device):
    """A pair that has run, so that the op holds the codes' addresses."""
    pair = quantize_pair(small_model(device, request.param), "int4")
    decode(pair.fast, tokens(1, 6, device))
    return pair


def a_matrix(model):
    return (
        model.transformer.h[0].mlp.c_fc if hasattr(model, "transformer") else model.model.layers[0].mlp.up_proj
    ).weight


def through_torch_save(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_saves_as_plain_tensors(state):
    for duplicate in (through_torch_save(state), copy.deepcopy(state)):
        assert {type(tensor) for tensor in duplicate.values()} == {torch.Tensor}
        assert all(map(torch.equal, duplicate.values(), state.values()))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_casts_keep_the_codes_and_the_tie(used, device, mode):
    formats = stored_formats(used.fast)
    with mode():
        assert used.fast.half().base_model(tokens(1, 6, device))[0].dtype == torch.float16
        used.fast.double().float()
    assert stored_formats(used.fast) == formats
    assert used.fast.lm_head.weight is used.fast.get_input_embeddings().weight
    for name, tensor in (*used.stock.named_parameters(), *used.stock.named_buffers()):
        if name not in formats and tensor.is_floating_point():
            tensor.copy_(tensor.half())
    with mode():
        assert_close(used.fast.state_dict()["lm_head.weight"], used.stock.lm_head.weight.cpu())
        ids = tokens(1, 6, device)
        assert_close(used.fast(ids).logits, used.stock(ids).logits)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_model_quantized_on_the_cpu_moves_as_codes(family):
    pair = quantize_pair(small_model("cpu", family), "int4")
    pair.assert_decodes_like_stock()
    full_width = sum(parameter.nbytes for parameter in pair.stock.parameters())
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    state = pair.engine.cuda().module.state_dict()
    assert torch.cuda.max_memory_allocated() - before < full_width / 3
    assert state["lm_head.weight"].is_cpu
    assert a_matrix(pair.fast).is_cuda
    assert pair.fast.lm_head.weight is pair.fast.get_input_embeddings().weight
    pair.stock.cuda()
    pair.assert_decodes_like_stock()
    pair.change_both(nn.Module.cpu)
    pair.assert_decodes_like_stock()


def test_sharing_memory_moves_the_codes_under_a_running_model():
    pair = quantize_pair(small_model("cpu"), "int8")
    pair.assert_decodes_like_stock()
    assert pair.fast.transformer.h.share_memory()[0].mlp.c_fc.weight.quantized.codes.is_shared()
    pair.assert_decodes_like_stock()


def test_save_pretrained_writes_a_stock_model(used, tmp_path):
    state = used.fast.state_dict()
    assert all(tensor.is_contiguous() for tensor in state.values())
    assert_saves_as_plain_tensors(state)
    assert len({tensor.data_ptr() for tensor in state.values()}) == len(state) - 1
    used.fast.save_pretrained(tmp_path, safe_serialization=True)
    assert_same_state(type(used.stock).from_pretrained(tmp_path), used.stock)
    used.assert_decodes_like_stock()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_torch_save])
def test_a_duplicate_is_quantized_and_independent(used, device, duplicate):
    twin = duplicate(used.fast)
    assert stored_formats(twin) == stored_formats(used.fast)
    assert twin.lm_head.weight is twin.get_input_embeddings().weight
    assert isinstance(a_matrix(twin), nn.Parameter)
    a_matrix(used.fast).zero_()
    assert_same_state(twin, used.stock)
    assert_close(decode(twin, tokens(1, 6, device)), decode(used.stock, tokens(1, 6, device)))


def test_the_parameters_alone_make_a_small_checkpoint(used):
    file = io.BytesIO()
    torch.save(dict(used.fast.named_parameters(remove_duplicate=False)), file)
    assert file.tell() < sum(parameter.nbytes for parameter in used.stock.parameters()) / 4
    a_matrix(used.fast).zero_()
    used.fast.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert_same_state(used.fast, used.stock)


def test_a_checkpoint_of_codes_restores_them_exactly(device):
    """In bfloat16 the decoded values would give other scales."""
    source, target = small_model(device), randomize(small_model(device), seed=1)
    for model in (source, target):
        opsmith.init_inference(model, torch.bfloat16, "int4")
    target.load_state_dict(dict(source.named_parameters(remove_duplicate=False)))
    assert torch.equal(a_matrix(target).quantized.scales, a_matrix(source).quantized.scales)
    ids = tokens(1, 6, device)
    assert torch.equal(target(ids).logits, source(ids).logits)


def test_codes_that_were_assigned_to_a_stock_model_are_saved_decoded():
    pair = quantize_pair(small_model("cpu", "Llama"), "int8")
    model = small_model("cpu", "Llama").requires_grad_(False)
    model.load_state_dict(dict(pair.fast.named_parameters(remove_duplicate=False)), assign=True)
    opsmith.init_inference(model)
    assert stored_formats(model) == stored_formats(pair.fast)
    assert_saves_as_plain_tensors(model.base_model.state_dict())
    assert_same_state(model, pair.stock)


def test_a_parameter_can_be_rebuilt_through_its_class(used):
    """As accelerate does when it offloads one."""
    weight = a_matrix(used.fast)
    for values in (weight.detach(), weight.clone()):
        rebuilt = type(weight)(values, requires_grad=False)
        assert isinstance(rebuilt, torch.nn.Parameter)
        assert type(rebuilt.data) is type(values)
        assert torch.equal(rebuilt, a_matrix(used.stock))


def test_a_file_of_a_later_version_is_refused(monkeypatch):
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(stored_weight, "_PICKLE_VERSION", 3)
        torch.save(quantize_pair(small_model("cpu"), "int8").fast, file)
    with pytest.raises(ValueError, match="format version 3, and this opsmith reads up to 2"):
        torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_load_state_dict_quantizes_or_with_assign_replaces(used, device):
    formats = stored_formats(used.fast)
    used.fast.load_state_dict(used.fast.state_dict())
    assert_same_state(used.fast, used.stock)
    other = randomize(copy.deepcopy(used.stock), seed=1).state_dict()
    used.change_both(lambda model: model.load_state_dict(other))
    round_to(used.stock, "int4")
    assert stored_formats(used.fast) == formats
    used.assert_decodes_like_stock()
    used.change_both(lambda model: model.load_state_dict(copy.deepcopy(other), assign=True))
    assert stored_formats(used.fast) == {}
    used.assert_decodes_like_stock()


def test_training_passes_through_the_frozen_weights(used, device):
    with pytest.raises(RuntimeError, match="stored as int4 cannot be trained"):
        a_matrix(used.fast).requires_grad_()
    ids = tokens(2, 6, device)

    def gradients(model):
        torch.manual_seed(0)
        model.train()(ids, labels=ids).loss.backward()
        return [each.grad for name, each in model.named_parameters() if name not in stored_formats(used.fast)]

    with torch.enable_grad(), falls_back_once("quantized weights get no gradients"):
        used.assert_agree(gradients)


@pytest.mark.parametrize("tied", [True, False])
def test_resizing_the_vocabulary_keeps_the_old_rows(device, tied):
    pair = quantize_pair(small_model(device, "Llama", tied), "int4")
    ids = tokens(1, 6, device)
    before = pair.assert_agree(lambda model: decode(model, ids))
    pair.fast.resize_token_embeddings(230)
    for _ in range(2):
        assert_saves_as_plain_tensors(pair.fast.state_dict())
        logits = decode(pair.fast, ids)
        assert logits.shape[-1] == 230
        assert_close(logits[..., : before.shape[-1]], before)
        opsmith.init_inference(pair.fast, weights="int4")
    assert pair.fast.lm_head.weight.quantized.format == "int8"
    assert (pair.fast.lm_head.weight is pair.fast.get_input_embeddings().weight) == tied
