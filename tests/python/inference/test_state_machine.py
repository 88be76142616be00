"""Edits, hooks, patches, casts, copies, saves and generations in any order: the model agrees with a stock twin."""

import contextlib
import copy
import functools
import io
import warnings

import pytest
import torch
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import opsmith

from .families import also_for, part_of
from .helpers import assert_close, round_weights, step, stock_blocks_allowed, tiny_model, tokens

matrices = st.sampled_from(["h.0.attn.c_attn", "h.1.attn.c_proj", "h.0.mlp.c_fc", "h.1.mlp.c_proj", "wte"])
parts = st.sampled_from(["wte", "h.0", "h.1.mlp", "h.0.ln_2", "h.1.attn.c_attn", "ln_f"])
seeds = st.integers(0, 1000)

EDITS = {
    "in place": lambda module, scale: module.weight.mul_(scale),
    "data": lambda module, scale: module.weight.data.view(-1)[::3].mul_(scale),
    "new data": lambda module, scale: setattr(module.weight, "data", module.weight.data * scale),
    "new parameter": lambda module, scale: setattr(module, "weight", torch.nn.Parameter(module.weight * scale)),
    "state_dict": lambda module, scale: module.state_dict()["weight"].mul_(scale),
}


def scaled(output):
    return (0.75 * output[0], *output[1:]) if isinstance(output, tuple) else 0.75 * output


def scaling_hook(module, args, output):
    return scaled(output)


def through_a_file(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class Twins(RuleBasedStateMachine):
    def __init__(self, family, device):
        super().__init__()
        self.device = device
        sizes = {"n_layer": 2} if family == "GPT2" else {"num_hidden_layers": 2}
        self.stock = round_weights(tiny_model(device, family=family, **sizes), torch.bfloat16)
        self.hooks, self.patches = contextlib.ExitStack(), contextlib.ExitStack()
        self.hooked = self.patched = False
        self.caches = [None, None]

    def teardown(self):
        self.patches.close()

    @property
    def models(self):
        return self.engine.module, self.stock

    @initialize(weights=st.sampled_from([None, "bfloat16"]))
    def accelerate(self, weights):
        self.engine = opsmith.init_inference(copy.deepcopy(self.stock), weights=weights)

    @rule(name=matrices, route=st.sampled_from(list(EDITS)), scale=st.sampled_from([-1.0, 0.5, 1.1]))
    def edit(self, name, route, scale):
        for model in self.models:
            EDITS[route](part_of(model, name), scale)

    @rule(epsilon=st.sampled_from([1e-5, 0.1]))
    def set_an_attribute(self, epsilon):
        for norm in (part_of(model, "h.1.ln_1") for model in self.models):
            setattr(norm, "eps" if hasattr(norm, "eps") else "variance_epsilon", epsilon)

    @rule(name=parts)
    def hook(self, name):
        for model in self.models:
            self.hooks.enter_context(part_of(model, name).register_forward_hook(scaling_hook))
        self.hooked = True

    @rule(name=st.sampled_from(["h.1.mlp", "h.0.ln_2", "h.1.mlp.c_fc"]))
    def patch(self, name):
        kind = type(part_of(self.stock, name))
        forward, patch = kind.forward, self.patches.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(kind, "forward", functools.wraps(forward)(lambda *args: scaled(forward(*args))))
        self.patched = True

    @precondition(lambda self: self.hooked or self.patched)
    @rule()
    def undo(self):
        self.hooks.close()
        self.patches.close()
        self.hooked = self.patched = False

    @rule(dtype=st.sampled_from([torch.float16, torch.bfloat16, torch.float64]))
    def cast_and_back(self, dtype):
        for model in self.models:
            model.to(dtype).float()

    @precondition(lambda self: not self.hooked)
    @rule(duplicate=st.sampled_from([copy.deepcopy, through_a_file]))
    def go_on_with_a_copy(self, duplicate):
        original, self.engine = self.engine, duplicate(self.engine)
        part_of(original.module, "h.0.mlp.c_fc").weight.zero_()

    @rule()
    def save(self):
        saved = through_a_file(self.engine.module.state_dict())
        torch.testing.assert_close(dict(saved), dict(self.stock.state_dict()), rtol=0, atol=0, check_device=False)
        self.engine.module.load_state_dict(saved)

    @rule()
    def restore_and_accelerate(self):
        self.engine = opsmith.init_inference(opsmith.restore(self.engine))

    @rule(number=seeds, do_sample=st.booleans())
    def generate(self, number, do_sample):
        results = []
        for generator in (self.engine, self.stock):
            torch.manual_seed(number)
            results.append(generator.generate(tokens(2, 3, self.device, number), max_new_tokens=3, do_sample=do_sample))
        assert_close(*results)

    @rule(name=matrices)
    def differentiate(self, name):
        ids = tokens(1, 3, self.device)
        with torch.enable_grad():
            losses = [model(ids, labels=ids).loss for model in self.models]
        weights = [part_of(model, name).weight for model in self.models]
        assert_close(*(torch.autograd.grad(*each)[0].flatten() for each in zip(losses, weights, strict=True)))

    @invariant()
    def the_next_token_agrees(self):
        """One sequence goes on throughout, so every change comes between two of its tokens."""
        before = self.engine.stats()["blocks"].get("stock", 0)
        ids = tokens(2, 1, self.device, before)
        logits, self.caches = zip(*map(step, self.models, [ids, ids], self.caches), strict=True)
        assert_close(*logits)
        assert self.engine.stats()["blocks"].get("stock", 0) - before == (self.hooked or self.patched)


@also_for("Llama")
def test_the_twins_agree(family, device):
    limits = settings(
        max_examples=20, stateful_step_count=20, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    with stock_blocks_allowed(), warnings.catch_warnings():
        warnings.simplefilter("ignore", opsmith.FallbackWarning)
        run_state_machine_as_test(seed(0)(lambda: Twins(family, device)), settings=limits)
