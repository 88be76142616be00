"""`init_inference(weights="int4", calibration=...)`. tests/python/kernels/test_zero_points.py has the rounding."""

import copy
import signal
import threading

import pytest
import torch
import transformers

import opsmith
from opsmith.inference import calibration
from opsmith.quant import quantize
from opsmith.quant.encoding import quantize_calibrated
from opsmith.quant.formats import load_op

from .families import exists
from .helpers import as_reference, reference_copy, tiny_model, tokens
from .quantized import matrices_of, small_model, stored_formats


def int4(model, samples):
    return opsmith.init_inference(copy.deepcopy(model), weights="int4", calibration=samples).module


def with_outliers(model):
    """As in trained models, the blocks' inputs share a few directions, and some are far larger than the others."""
    table = model.get_input_embeddings().weight
    table += 2 * table[:, :4] @ table[:4].sign()
    for name, parameter in model.named_parameters():
        if name.endswith(("layernorm.weight", "ln_1.weight", "ln_2.weight")):
            parameter[::20] *= 3
            parameter *= 0.6
    return model


def same_rows(one, other):
    """The share in the worst matrix. One value that rounds the other way changes the rest of its row."""
    pairs = zip(*([each.weight.quantized for each in matrices_of(model)] for model in (one, other)), strict=True)
    return min((a.codes == b.codes).all(1).float().mean().item() for a, b in pairs)


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen3"])
def test_each_matrix_suits_the_inputs_that_it_has_in_transformers(device, family):
    model, ids = small_model(device, family), tokens(3, 70, device)
    stock, inputs, op = reference_copy(model), {}, load_op("quantizer")
    for module in matrices_of(stock):
        module.register_forward_pre_hook(lambda module, args: inputs.update({module: args[0].flatten(0, 1)}))
    stock(ids)
    fast = int4(model, [ids[:1], {"input_ids": ids[1:].cpu()}])
    for ours, theirs in zip(matrices_of(fast), matrices_of(stock), strict=True):
        x, rows = inputs[theirs].contiguous(), theirs.weight.t() if family == "GPT2" else theirs.weight
        hessian = op.hessian(x.new_empty(op.hessian_size(x)), x.shape[1])
        op.accumulate(hessian, x)
        expected = quantize_calibrated(rows.detach(), "int4_zero_point", hessian)
        assert (ours.weight.quantized.codes == expected.codes).all(1).float().mean() > 0.8
    for (name, ours), theirs in zip(fast.named_parameters(), stock.parameters(), strict=True):
        assert name in stored_formats(fast) or torch.equal(ours, theirs)


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_the_models_own_samples_repeat_and_beat_no_data(device, family):
    model, ids = with_outliers(small_model(device, family)), tokens(4, 60, device)
    state = torch.get_rng_state()
    calibrated, again, plain = (int4(model, each) for each in (None, None, False))
    assert torch.equal(torch.get_rng_state(), state)
    assert same_rows(calibrated, again) == 1
    exact = reference_copy(model)(ids).logits
    assert (calibrated(ids).logits - exact).norm() < 0.92 * (plain(ids).logits - exact).norm()


def test_padding_is_left_out(device):
    model, ids = small_model(device, "Llama"), tokens(3, 12, device)
    mask = torch.ones_like(ids)
    mask[0, :11] = mask[1, 7:] = 0
    padded = int4(model, transformers.BatchEncoding({"input_ids": ids, "attention_mask": mask}))
    assert same_rows(padded, int4(model, iter([ids[:1, 11:], (ids[1:2, :7],), ids[2:]]))) == 1
    assert same_rows(padded, int4(model, ids)) < 0.5


def test_a_stack_that_takes_no_tokens_needs_no_data_and_takes_embeddings(device):
    stack = small_model(device).transformer
    embeddings = stack.wte(tokens(2, 30, device))
    del stack.wte
    weight = stack.h[0].mlp.c_fc.weight.t()
    found = (int4(stack, each).h[0].mlp.c_fc.weight.quantized.codes for each in (None, [{"inputs_embeds": embeddings}]))
    assert [torch.equal(each, quantize(weight, "int4_zero_point").codes) for each in found] == [True, False]


def test_a_stack_with_no_head_writes_with_its_tied_embedding(device):
    model = small_model(device)
    assert same_rows(int4(model.transformer, None), int4(model, None)) == 1


def test_a_sliding_window_and_16_bits_are_calibrated(device):
    if not exists("Mistral"):
        pytest.skip("the kernels need a newer transformers for Mistral")
    model = tiny_model(device, family="Mistral").bfloat16().train()
    assert same_rows(int4(model, None), int4(model, False)) < 0.5


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ("a text", TypeError, "must be batches"),
        (["a text"], TypeError, "a batch must be a tensor"),
        ([[1, 2, 3]], TypeError, "a batch must be a tensor"),
        ([], ValueError, "must bring inputs"),
        ([torch.tensor([[5, 10**6]])], ValueError, "token"),
        ([{"inputs_embeds": torch.full((1, 2, 160), torch.nan)}], ValueError, "only finite"),
    ],
)
def test_bad_samples_leave_the_weights_alone(given, error, message):
    model = small_model("cpu")
    with pytest.raises(error, match=message):
        opsmith.init_inference(model, weights="int4", calibration=given)
    assert not stored_formats(model)
    assert not model.transformer._forward_pre_hooks


def test_batches_must_reach_every_stack_before_any_is_changed():
    model, ids = small_model("cpu"), tokens(2, 30, "cpu")
    alone = int4(model, ids)
    model.second = small_model("cpu").transformer
    as_reference(model)  # the way to one stack leads through the other's stock code
    with pytest.raises(ValueError, match="must bring inputs"):
        opsmith.init_inference(model, weights="int4", calibration=iter([ids]))
    assert not stored_formats(model)

    def call_second(module, args):
        module.second(*args)

    model.register_forward_pre_hook(call_second)
    both = opsmith.init_inference(model, weights="int4", calibration=iter([ids])).module
    assert same_rows(both, alone) == same_rows(both.second, alone) == 1


def test_samples_for_another_format_are_refused():
    with pytest.raises(ValueError, match='calibration is for weights="int4"'):
        opsmith.init_inference(small_model("cpu"), weights="int8", calibration=[tokens(1, 4, "cpu")])


@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="needs POSIX signals")
def test_ctrl_c_stops_the_work_and_the_same_call_finishes_it(monkeypatch):
    model, observe = small_model("cpu"), calibration.Calibration._observe

    def interrupted(self, *args):
        if stored_formats(model):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.interrupted.wait(60)
        return observe(self, *args)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(calibration.Calibration, "_observe", interrupted)
        opsmith.init_inference(model, weights="int4")
    assert len(stored_formats(model)) == 4
    assert len(stored_formats(opsmith.init_inference(model, weights="int4").module)) == 9
