"""Calls on the kernels in between training steps, and autograd's less common uses, give stock's answers."""

import pytest
import torch

from .families import also_for, part_of
from .helpers import accelerate, assert_close, recorded_fallbacks, relative_error, step, tiny_model, tokens


@pytest.fixture
def pair(device, family):
    return accelerate(tiny_model(device, family=family, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))


def assert_same_weights(pair):
    for actual, expected in zip(pair.fast.parameters(), pair.stock.parameters(), strict=True):
        assert relative_error(actual, expected) <= 1e-3


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("evaluate_before_step", [False, True])
@torch.enable_grad()
def test_a_fused_optimizer_between_evaluations(pair, device, mode, evaluate_before_step):
    """It pairs weights with gradients and momentum by memory order, so their layouts must agree."""
    ids = tokens(2, 6, device)
    fused = {"fused": True} if torch.__version__ >= "2.4" else {}
    with recorded_fallbacks():
        for model in (pair.stock, pair.fast):
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, **fused)
            for _ in range(3):
                getattr(model, mode)()(ids, labels=ids).loss.backward()
                if evaluate_before_step:
                    step(model.eval(), ids)
                optimizer.step()
                optimizer.zero_grad()
                step(model.eval(), ids)
    assert_same_weights(pair)
    pair.assert_decodes_like_stock()


@also_for("Llama")
def test_a_hook_on_a_gradient_runs_once(pair, device):
    def gradients(model):
        weights = [model.lm_head.weight, part_of(model, "h.0.mlp.c_fc").weight]
        for weight in weights:
            weight.register_hook(lambda gradient: 2 * gradient)
        model(tokens(2, 4, device)).logits.square().sum().backward()
        return [weight.grad.flatten() for weight in weights]

    with torch.enable_grad(), recorded_fallbacks():
        pair.assert_agree(gradients)


@also_for("Llama")
def test_saliency_of_a_hidden_state(pair, device):
    def saliency(model):
        embeds = part_of(model, "wte")(tokens(1, 4, device)).detach().requires_grad_()
        output = model(inputs_embeds=embeds, output_hidden_states=True)
        return torch.autograd.grad(output.logits.square().sum(), output.hidden_states[1])

    with torch.enable_grad(), recorded_fallbacks():
        pair.assert_agree(saliency)


def test_function_transforms(pair, device):
    embeds = part_of(pair.stock, "wte")(tokens(1, 4, device)).detach()
    with recorded_fallbacks():
        pair.assert_agree(lambda model: torch.func.grad(lambda x: model(inputs_embeds=x).logits.square().sum())(embeds))


def test_a_data_parallel_replica_uses_its_own_weights(pair, device):
    x = torch.randn(1, pair.fast.config.n_embd, device=device)
    replica = pair.fast.lm_head._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * pair.fast.lm_head.weight.detach(), None
    assert_close(replica(x), 2 * pair.stock.lm_head(x))
