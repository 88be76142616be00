"""Quantized models, each beside a stock one whose weights were rounded by `opsmith.quant`."""

import pytest
import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

import opsmith
from opsmith.quant import quantize

from .families import exists
from .helpers import VOCABULARY, Pair, randomize, reference_copy, tiny_model

FORMATS = {"fp8_e4m3": 8, "fp6_e3m2": 6, "int8": 8, "int4": 4}  # with their bits
CODES = {"int4": "int4_zero_point"}


def small_model(device, family="GPT2", tied=True):
    """A row has a whole group and a short one."""
    if family == "GPT2":
        return tiny_model(device, n_embd=160, n_inner=200, n_layer=2, tie_word_embeddings=tied)
    if not exists(family):
        pytest.skip(f"the kernels need a newer transformers for {family}")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=VOCABULARY,
        hidden_size=160,
        intermediate_size=200,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=tied,
        bos_token_id=None,
        eos_token_id=None,
    )
    return randomize(getattr(transformers, f"{family}ForCausalLM")(config)).to(device)


def matrices_of(model):
    return [module for module in model.base_model.modules() if isinstance(module, nn.Linear | Conv1D)]


def round_to(model, format):
    for module in (*matrices_of(model), model.lm_head):
        rows = module.weight.data.t() if isinstance(module, Conv1D) else module.weight.data
        rows.copy_(quantize(rows, "int8" if module is model.lm_head else CODES.get(format, format)).dequantize())
    return model


def quantize_pair(model, format):
    stock = round_to(reference_copy(model), format)
    return Pair(stock, model, opsmith.init_inference(model, weights=format, calibration=False))


def stored_formats(model):
    return {name: each.store.format for name, each in model.named_parameters() if hasattr(each, "quantized")}


def assert_same_state(actual, expected):
    """Up to the last place of a scale, which quantizing a second time may change."""
    states = actual.state_dict(), expected.state_dict()
    assert list(states[0]) == list(states[1])
    torch.testing.assert_close(*map(dict, states), rtol=1e-6, atol=0, check_device=False)
