"""A call that records gradients gets the stock code, so they are right with respect to anything."""

import pytest
import torch

from .families import also_for, for_families, part_of
from .helpers import (
    CACHE,
    accelerate,
    assert_close,
    falls_back_once,
    recorded_fallbacks,
    relative_error,
    step,
    tiny_model,
    tokens,
)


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


def with_a_hook_on_a_gradient(model, ids):
    weights = [model.lm_head.weight, part_of(model, "h.0.mlp.c_fc").weight]
    for weight in weights:
        weight.register_hook(lambda gradient: 2 * gradient)
    model(ids).logits.square().sum().backward()
    return [weight.grad for weight in weights]


def of_embeddings_through_frozen_weights(model, ids):
    embeds = part_of(model.requires_grad_(False), "wte")(ids).requires_grad_()
    return torch.autograd.grad(model(inputs_embeds=embeds).logits.square().sum(), embeds)


def of_a_hidden_state(model, ids):
    output = model(ids, output_hidden_states=True)
    return torch.autograd.grad(output.logits.square().sum(), output.hidden_states[1])


def through_the_cache(model, ids):
    cache = model(ids[:, :-1], use_cache=True)[CACHE]
    loss = model(ids[:, -1:], **{CACHE: cache}).logits.square().sum()
    return torch.autograd.grad(loss, part_of(model, "h.0.attn.c_attn").weight)


def of_the_second_order(model, ids):
    weight = part_of(model, "h.1.mlp.c_fc").weight
    (first,) = torch.autograd.grad(model(ids, labels=ids).loss, weight, create_graph=True)
    return torch.autograd.grad(first.square().sum(), weight)


def after_the_model_and_the_mask_have_changed(model, ids):
    mask = torch.ones_like(ids)
    loss = model(ids, attention_mask=mask, labels=ids).loss
    mask[:, :2] = 0
    part_of(model, "h.0.mlp").register_forward_hook(lambda module, args, out: 2 * out)
    return torch.autograd.grad(loss, part_of(model, "h.1.mlp.c_fc").weight)


def of_one_norm_in_a_frozen_model(model, ids):
    step(model.requires_grad_(False), ids)
    weight = part_of(model, "h.1.ln_1").weight.requires_grad_()
    return torch.autograd.grad(model(ids, labels=ids).loss, weight)


@pytest.mark.parametrize(
    "gradients",
    [
        with_a_hook_on_a_gradient,
        of_embeddings_through_frozen_weights,
        of_a_hidden_state,
        through_the_cache,
        of_the_second_order,
        after_the_model_and_the_mask_have_changed,
        of_one_norm_in_a_frozen_model,
    ],
)
@also_for("Llama")
def test_gradients_in_evaluation_mode(device, family, gradients):
    pair = accelerate(tiny_model(device, family=family, attn_implementation="eager"))
    pair.assert_decodes_like_stock()
    with torch.enable_grad(), falls_back_once("gradients"):
        found = pair.assert_agree(lambda model: [each.flatten() for each in gradients(model, tokens(2, 5, device))])
    assert all(each.abs().max() > 0 for each in found)


@for_families("Llama")
def test_the_gradient_of_ropes_frequencies(pair, device):
    """transformers computes the angles without autograd, or with it, and ours does the same."""

    def follows(model):
        model.requires_grad_(False).base_model.rotary_emb.inv_freq.requires_grad_()
        return torch.tensor([model(tokens(1, 4, device)).logits.requires_grad])

    with torch.enable_grad(), recorded_fallbacks():
        pair.assert_agree(follows)


@also_for("Llama")
def test_a_frozen_model_runs_on_the_kernels_with_autograd_on(pair, device):
    pair.change_both(lambda model: model.requires_grad_(False))
    with torch.enable_grad():
        pair.assert_agree(lambda model: model(tokens(2, 4, device)).logits)


def test_the_head_alone_gives_gradients(pair, device):
    x = torch.randn(2, pair.fast.config.n_embd, device=device)
    with torch.enable_grad():
        pair.assert_agree(lambda model: torch.autograd.grad(model.lm_head(x).square().sum(), model.lm_head.weight))


def test_function_transforms(pair, device):
    embeds = part_of(pair.stock, "wte")(tokens(1, 4, device)).detach()
    with recorded_fallbacks():
        pair.assert_agree(lambda model: torch.func.grad(lambda x: model(inputs_embeds=x).logits.square().sum())(embeds))


def test_a_data_parallel_replica_uses_its_own_weights(pair, device):
    x = torch.randn(1, pair.fast.config.n_embd, device=device)
    replica = pair.fast.lm_head._replicate_for_data_parallel()
    replica.weight, replica.bias = 2 * pair.fast.lm_head.weight.detach(), None
    assert_close(replica(x), 2 * pair.stock.lm_head(x))
