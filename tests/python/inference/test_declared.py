"""Classes from outside transformers: `declare_stack`, and the trial that a declared class must pass."""

import copy
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers

import opsmith

from . import own_model
from .families import for_families, tiny_config
from .helpers import (
    accelerate,
    assert_close,
    falls_back_once,
    needs_transformers,
    randomize,
    recorded_fallbacks,
    relative_error,
    tiny_model,
    tokens,
)
from .own_model import NAMES, OwnModel

pytestmark = needs_transformers("4.46", "the families with RoPE")


def states(model, **options):
    """Of a prompt, and then of two single tokens."""
    ids, cache, found = tokens(2, 7, next(model.parameters()).device), transformers.DynamicCache(), []
    for piece in ids.split([5, 1, 1], dim=1):
        found.append(model(piece, past_key_values=cache, **options).last_hidden_state)
    return torch.cat(found, 1)


@pytest.fixture
def own(device):
    opsmith.declare_stack(OwnModel, like="qwen3", **NAMES)
    return accelerate(randomize(OwnModel()).to(device))


def test_a_declared_class_runs_on_the_kernels(own):
    before = torch.get_rng_state()
    own.assert_agree(states)
    assert sum(own.engine.stats()["blocks"].values()) == 3 and own.engine.stats()["fallbacks"] == {}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(("dtype", "weights"), [(torch.bfloat16, None), (None, "int8")], ids=str)
def test_narrow_weights_pass_the_trial(own, dtype, weights):
    engine = opsmith.init_inference(own.fast, dtype, weights)
    assert 1e-4 < relative_error(states(engine), states(own.stock)) < 0.1
    assert engine.stats()["fallbacks"] == {}


@pytest.mark.parametrize("calibrated", [False, True])
def test_int4(own, device, calibrated):
    engine = opsmith.init_inference(own.fast, weights="int4", calibration=tokens(4, 40, device) if calibrated else None)
    assert 1e-2 < relative_error(states(engine), states(own.stock)) < 0.5
    assert engine.stats()["fallbacks"] == {}


def interleaved(x, angles):
    return own_model_rotate(torch.cat([x[..., ::2], x[..., 1::2]], -1), angles)


own_model_rotate = own_model.rotate
DIFFERENCES = {
    "a setting of the stack": lambda model, patch: setattr(model, "input_scale", 1.05),
    "a setting of one block": lambda model, patch: setattr(model.trunk[1], "gain", 0.95),
    "another RoPE": lambda model, patch: patch.setattr(own_model, "rotate", interleaved),
    "far positions": lambda model, patch: patch.setattr(
        own_model, "rotate", lambda x, angles: own_model_rotate(x, angles.clamp(max=400))
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_the_trial_finds_a_difference_whenever_it_is_made(own, monkeypatch, difference, dtype):
    own.change_both(lambda model: model.to(dtype))
    states(own.fast)
    own.change_both(lambda model: DIFFERENCES[difference](model, monkeypatch))
    with falls_back_once("disagreed in a trial"):
        own.assert_agree(states)


def test_a_wrapper_from_another_package_still_runs(own):
    spying = mock.patch.object(own_model.Mlp, "forward", autospec=True, side_effect=own_model.Mlp.forward)
    with spying as spy, falls_back_once("Mlp.forward was replaced"):
        states(own.fast)
    assert spy.call_count == 3 * 2


@pytest.mark.parametrize("argument", ["attention_mask", "output_hidden_states"])
def test_an_argument_that_the_class_ignores_stays_ignored(own, device, argument):
    value = torch.arange(7, device=device).expand(2, -1) > 1 if argument == "attention_mask" else True
    with falls_back_once(f"trial did not cover {argument}"):
        own.assert_agree(lambda model: states(model, **{argument: value}))
    own.assert_agree(states)
    assert own.engine.stats()["blocks"]["stock"] == 3


def test_a_wrong_name_is_reported():
    opsmith.declare_stack(OwnModel, like="qwen3", **NAMES | {"attention": "self_attn"})
    pair = accelerate(randomize(OwnModel()))
    with falls_back_once("lacks a part of its family, qwen3: .*self_attn"):
        pair.assert_agree(states)


@for_families("GPT2", "Llama")
def test_a_subclass_with_a_forward_of_its_own(device, family, monkeypatch):
    stock_class = getattr(transformers, f"{family}Model")

    class Own(stock_class):
        def forward(self, input_ids=None, inputs_embeds=None, past_key_values=None, use_cache=None):
            return super().forward(input_ids, inputs_embeds=inputs_embeds, past_key_values=past_key_values)

    opsmith.declare_stack(Own, like=family.lower())
    pair = accelerate(randomize(Own(tiny_config(family))).to(device))
    with recorded_fallbacks() as messages:
        pair.assert_agree(lambda model: model(tokens(2, 6, device)).last_hidden_state)
    assert messages == []
    forward = stock_class.forward
    monkeypatch.setattr(stock_class, "forward", lambda model, ids, **others: forward(model, ids.flip(1), **others))
    with falls_back_once("failed in a trial|forward was replaced"):
        pair.assert_agree(lambda model: model(tokens(2, 6, device)).last_hidden_state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"stack_class": "OwnModel"}, TypeError, "subclass of torch.nn.Module"),
        ({"stack_class": transformers.GPT2Model}, ValueError, "needs no declaration"),
        ({"like": "Qwen3"}, ValueError, "like must be one of 'gpt2', "),
        ({"layers": "trunk"}, TypeError, "no argument 'layers'"),
        ({"blocks": ["trunk"]}, ValueError, "blocks must be the name"),
        ({"qkv": "qkv"}, ValueError, "qkv must be a list of 1 or 3"),
        ({"windows": 4096}, ValueError, "windows must be one of"),
    ],
)
def test_a_bad_declaration_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        opsmith.declare_stack(**{"stack_class": OwnModel, "like": "qwen3"} | arguments)


def test_an_undeclared_class_gets_a_hint():
    with pytest.raises(ValueError, match="declare_stack"):
        opsmith.init_inference(own_model.Block(0))


def test_an_object_that_holds_a_model(device):
    model = tiny_model(device)
    holder = SimpleNamespace(model=model, vocoder=torch.nn.Linear(1, 1), rate=1, generate=lambda text: text.upper())
    engine = opsmith.init_inference(holder)
    engine.rate = 2
    assert (engine.module, holder.rate, engine.generate("a")) == (model, 2, "A")
    model(tokens(1, 3, device))
    assert sum(engine.stats()["blocks"].values()) == 1
    assert opsmith.restore(engine) is holder and "forward" not in vars(model.transformer)
    holder.other = copy.deepcopy(model)
    with pytest.raises(TypeError, match="pass one of its attributes model, other"):
        opsmith.init_inference(holder)


@for_families("GPT2", "Qwen2")
def test_an_identity_for_the_final_norm(pair, family, device):
    name, ids = "ln_f" if family == "GPT2" else "norm", tokens(1, 4, device)
    pair.change_both(lambda model: setattr(model.base_model, name, torch.nn.Identity()))
    pair.assert_decodes_like_stock()
    pair.assert_agree(lambda model: model(ids, output_hidden_states=True).hidden_states)
    assert_close(pair.engine.generate(ids, max_new_tokens=4), pair.stock.generate(ids, max_new_tokens=4))
    assert "stock" not in pair.engine.stats()["blocks"]
