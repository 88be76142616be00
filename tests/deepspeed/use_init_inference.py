"""Calls the real package's `init_inference`. argv[1] says when to enable."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import opsmith

if sys.argv[1] == "before":
    opsmith.deepspeed.enable()
import deepspeed

opsmith.deepspeed.enable()
INJECT = {"mp_size": 1, "dtype": torch.float32, "replace_method": "auto", "replace_with_kernel_inject": True}


def make_gpt2():
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=32, n_layer=2, n_head=2, n_positions=16)).eval()


def check_other_calls_are_left_to_deepspeed():
    assert type(deepspeed.init_inference(make_gpt2(), dtype=torch.float32)) is deepspeed.InferenceEngine
    assert type(deepspeed.init_inference(torch.nn.Linear(2, 2), **INJECT)) is deepspeed.InferenceEngine


def check_gpt2_runs_on_our_kernels():
    model, ids = make_gpt2(), torch.tensor([[3, 1, 4, 1, 5]])
    expected = model(ids).logits
    engine = deepspeed.init_inference(model, **INJECT)
    assert type(engine) is opsmith.inference.Engine
    torch.testing.assert_close(engine(ids.to(model.device)).logits.cpu(), expected, rtol=0, atol=1e-5)
    assert list(engine.stats()["blocks"]) == [model.device.type]


with torch.no_grad():
    check_other_calls_are_left_to_deepspeed()
    check_gpt2_runs_on_our_kernels()
