"""What the kernels leave to the stock code gives the stock answer, with one warning that says why."""

import pytest
import torch
import transformers

from .families import also_for, for_families, name_in, part_of
from .helpers import (
    accelerate,
    assert_close,
    decode,
    falls_back_once,
    needs_transformers,
    recorded_fallbacks,
    relative_error,
    step,
    tiny_model,
    tokens,
)


def double_the_output(module, inputs, output):
    return (2 * output[0], *output[1:]) if isinstance(output, tuple) else 2 * output


def assert_same_gradients(pair):
    for (name, actual), expected in zip(pair.fast.named_parameters(), pair.stock.parameters(), strict=True):
        assert relative_error(actual.grad, expected.grad) <= 1e-4, name


@pytest.fixture
def eager_pair(device, family):
    """Only eager attention can return its weights."""
    return accelerate(tiny_model(device, family=family, attn_implementation="eager"))


@also_for("Llama")
def test_attention_outputs(eager_pair, device):
    with falls_back_once("attention"):
        for length in (4, 6):
            ids = tokens(2, length, device)
            eager_pair.assert_agree(lambda model, ids=ids: model(ids, output_attentions=True).attentions)
    eager_pair.assert_decodes_like_stock()


@also_for("Mistral")
def test_one_step_of_a_generation_falls_back(eager_pair, device):
    ids = tokens(2, 7, device)
    _, cache = step(eager_pair.fast, ids[:, :5])
    with falls_back_once("attention"):
        slow, cache = step(eager_pair.fast, ids[:, 5:6], cache, output_attentions=True)
    fast, _ = step(eager_pair.fast, ids[:, 6:], cache)
    assert_close(torch.cat([slow, fast], dim=1), eager_pair.stock(ids).logits[:, 5:])


def test_cross_attention(device):
    pair = accelerate(tiny_model(device, add_cross_attention=True))
    torch.manual_seed(0)
    encoded = torch.randn(2, 3, 64, device=device)

    def prefill_and_step(model):
        first, cache = step(model, tokens(2, 4, device), encoder_hidden_states=encoded)
        return first, step(model, tokens(2, 1, device), cache, encoder_hidden_states=encoded)[0]

    with falls_back_once("cross"):
        pair.assert_agree(prefill_and_step)
    pair.assert_decodes_like_stock()


@also_for("Llama")
def test_training_and_then_decoding_with_the_new_weights(used_pair, device):
    ids = tokens(2, 8, device)

    def train(model):
        optimizer = torch.optim.SGD(model.train().parameters(), lr=0.01)
        for _ in range(2):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()

    with falls_back_once("train"), torch.enable_grad():
        used_pair.change_both(train)
    assert_same_gradients(used_pair)
    used_pair.change_both(lambda model: model.eval())
    used_pair.assert_decodes_like_stock()


@pytest.mark.parametrize("part", ["wte", "h.1", "h.0.ln_1", "h.2.attn", "h.1.attn.c_attn", "h.2.mlp", "ln_f"])
@also_for("Llama")
def test_a_forward_hook(pair, part):
    pair.assert_decodes_like_stock()
    modules = [part_of(model, part) for model in (pair.stock, pair.fast)]
    hooks = [module.register_forward_hook(double_the_output) for module in modules]
    with falls_back_once("hook"):
        pair.assert_decodes_like_stock()
    for hook in hooks:
        hook.remove()
    pair.assert_decodes_like_stock()


def test_a_forward_pre_hook(pair):
    pair.change_both(lambda model: part_of(model, "h.1.mlp").register_forward_pre_hook(lambda _, args: -args[0]))
    with falls_back_once("hook"):
        pair.assert_decodes_like_stock()


@pytest.mark.parametrize("part", ["ln_2", "mlp", "mlp.c_fc", "mlp.act", "attn.c_proj"])
@also_for("Llama")
def test_a_replaced_part(pair, part):
    pair.assert_decodes_like_stock()
    parent, _, name = name_in(pair.stock, f"h.1.{part}").rpartition(".")
    owners = [model.base_model.get_submodule(parent) for model in (pair.stock, pair.fast)]
    originals = [getattr(owner, name) for owner in owners]
    for owner, original in zip(owners, originals, strict=True):
        setattr(owner, name, torch.nn.Sequential(original, torch.nn.Tanh()).eval())
    with falls_back_once("replace|activation|Sequential"):
        pair.assert_decodes_like_stock()
    for owner, original in zip(owners, originals, strict=True):
        setattr(owner, name, original)
    pair.assert_decodes_like_stock()


@also_for("Llama")
def test_a_replaced_forward_method(pair):
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: setattr(part_of(model, "h.0.mlp"), "forward", torch.tanh))
    with falls_back_once("replace|forward"):
        pair.assert_decodes_like_stock()
    pair.change_both(lambda model: delattr(part_of(model, "h.0.mlp"), "forward"))
    pair.assert_decodes_like_stock()


def test_a_rare_activation_in_both_loops(device):
    ids = tokens(1, 5, device)
    with falls_back_once("activation|mish"):
        pair = accelerate(tiny_model(device, activation_function="mish"))
        pair.assert_decodes_like_stock()
        assert_close(pair.engine.generate(ids, max_new_tokens=6), pair.stock.generate(ids, max_new_tokens=6))


def test_each_reason_and_each_model_gets_its_own_warning(device):
    ids = tokens(1, 4, device)
    for _ in range(2):
        model = accelerate(tiny_model(device, attn_implementation="eager")).fast
        with recorded_fallbacks() as messages:
            for _ in range(2):
                model.eval()(ids, output_attentions=True)
                model.train()(ids)
        assert len(set(messages)) == len(messages) == 2


@for_families("Qwen3")
def test_a_replaced_head_norm(pair):
    pair.change_both(lambda model: setattr(part_of(model, "h.1.attn"), "k_norm", torch.nn.Identity()))
    with falls_back_once("Qwen3Model.*Qwen3RMSNorm was replaced"):
        pair.assert_decodes_like_stock()


@for_families("Llama")
def test_a_config_that_names_fewer_blocks(pair, device):
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: setattr(model.config, "num_hidden_layers", 2))
    with falls_back_once("num_hidden_layers"):
        pair.assert_decodes_like_stock()


@for_families("Llama")
@needs_transformers("4.56", "sliding cache layers")
def test_a_window_in_a_llamas_config(family, device):
    with falls_back_once("sliding_window"):
        accelerate(tiny_model(device, family=family, sliding_window=4)).assert_decodes_like_stock()


@also_for("Llama")
@needs_transformers("4.52", "Cache objects in GPT-2")
def test_a_cache_with_an_update_of_its_own(pair, device):
    class Reversing(transformers.DynamicCache):
        def update(self, *args, **kwargs):
            return tuple(each.flip(2) for each in super().update(*args, **kwargs))

    with falls_back_once("Reversing"):
        pair.assert_agree(lambda model: decode(model, tokens(2, 8, device), cache=Reversing()))
