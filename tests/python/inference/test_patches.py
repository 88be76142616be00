"""Patched code takes effect wherever and whenever it was patched, and the kernels return once it is gone."""

import functools
import inspect
import sys
import textwrap
import types

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .families import TRANSFORMERS, also_for, for_families, part_of
from .helpers import (
    CACHE,
    accelerate,
    assert_close,
    decode,
    falls_back_once,
    generate,
    in_our_loop,
    needs_transformers,
    recorded_fallbacks,
    relative_error,
    step,
    tiny_model,
    tokens,
)


def halved(function):
    """It has the function's name, module and signature."""

    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0] * 0.5, *result[1:]) if isinstance(result, tuple) else result * 0.5

    return wrapper


def halve(patch, owner, name):
    patch.setattr(owner, name, halved(getattr(owner, name)))


def modelling(model):
    return sys.modules[type(model).__module__]


def the_mlps_class(patch, model):
    halve(patch, type(part_of(model, "h.0.mlp")), "forward")


def the_norms_class(patch, model):
    halve(patch, type(part_of(model, "ln_f")), "forward")


def the_projections_class(patch, model):
    halve(patch, type(part_of(model, "h.0.mlp.c_fc")), "forward")


def the_activations_class_by_another_shipped_one(patch, model):
    patch.setattr(type(part_of(model, "h.0.mlp.act")), "forward", nn.Tanh.forward)


def the_call_of_a_class(patch, model):
    halve(patch, type(part_of(model, "h.0.mlp")), "__call__")


def the_code_of_a_method(patch, model):
    patch.setattr(type(part_of(model, "h.0.mlp")).forward, "__code__", (lambda self, x: x).__code__)


def edited_source(patch, model):
    kind = type(part_of(model, "h.0.mlp"))
    source = textwrap.dedent(inspect.getsource(kind.forward)).replace("return ", "return 0.5 * ")
    made = {}
    exec(source, vars(modelling(model)), made)
    patch.setattr(kind, "forward", functools.update_wrapper(made["forward"], kind.forward))


def torchs_attention(patch, model):
    if model.config._attn_implementation == "sdpa":
        halve(patch, functional, "scaled_dot_product_attention")
    else:
        halve(patch, functional, "softmax")


def a_function_of_the_modelling_module(patch, model):
    if model.config.model_type == "gpt2":
        return halve(patch, torch, "addmm")
    return halve(patch, modelling(model), "apply_rotary_pos_emb")


def a_function_that_such_a_function_calls(patch, model):
    if model.config.model_type == "gpt2":
        return halve(patch, torch, "layer_norm")
    return patch.setattr(modelling(model), "rotate_half", torch.neg)


def the_registered_attention(patch, model):
    registry = getattr(modelling(model), "ALL_ATTENTION_FUNCTIONS", None)
    if registry is None:
        pytest.skip("this transformers has no registry of attention functions")
    patch.setitem(getattr(registry, "_global_mapping", registry), "sdpa", halved(registry["sdpa"]))


def the_caches_update(patch, model):
    if TRANSFORMERS.release < (4, 56):
        pytest.skip("this transformers may keep the cache in tuples")
    halve(patch, transformers.DynamicCache, "update")


def a_property_over_an_attribute(patch, model):
    name = "eps" if model.config.model_type == "gpt2" else "variance_epsilon"
    patch.setattr(type(part_of(model, "ln_f")), name, property(lambda _: 9.0), raising=False)


PATCHES = [
    the_mlps_class,
    the_norms_class,
    the_projections_class,
    the_activations_class_by_another_shipped_one,
    the_call_of_a_class,
    the_code_of_a_method,
    edited_source,
    torchs_attention,
    a_function_of_the_modelling_module,
    a_function_that_such_a_function_calls,
    the_registered_attention,
    the_caches_update,
    a_property_over_an_attribute,
]


@pytest.mark.parametrize("apply", PATCHES)
@pytest.mark.parametrize("when", ["before init_inference", "between tokens"])
@also_for("Llama")
def test_a_patch(device, family, apply, when):
    model, ids = tiny_model(device, family=family), tokens(2, 7, device)
    pair = accelerate(model) if when == "between tokens" else None
    caches = [None, None] if pair is None else [step(each, ids[:, :-1])[1] for each in (pair.fast, pair.stock)]
    with pytest.MonkeyPatch.context() as patch, falls_back_once("was replaced"):
        apply(patch, model)
        pair = pair or accelerate(model)
        new = ids if caches[0] is None else ids[:, -1:]
        patched, expected = step(pair.fast, new, caches[0])[0], step(pair.stock, new, caches[1])[0]
        assert_close(patched, expected)
        assert_close(generate(pair.engine, ids, max_new_tokens=4), generate(pair.stock, ids, max_new_tokens=4))
    unpatched = pair.assert_agree(lambda model: decode(model, ids))
    assert relative_error(patched[:, -1], unpatched[:, -1]) > 1e-3


@for_families("Llama")
@needs_transformers("4.53", "a shared mask function")
def test_a_patched_mask_function(pair, device, monkeypatch):
    def create_causal_mask(**_):
        return torch.ones(1, 1, 5, 5, dtype=torch.bool, device=device)

    before = pair.assert_agree(lambda model: model(tokens(1, 5, device)).logits)
    monkeypatch.setattr(modelling(pair.fast), "create_causal_mask", create_causal_mask)
    with falls_back_once("create_causal_mask"):
        assert relative_error(pair.assert_agree(lambda model: model(tokens(1, 5, device)).logits), before) > 1e-2


def another_blocks_forward(model):
    part_of(model, "h.0.mlp").forward = part_of(model, "h.1.mlp").forward


def a_subclass_for_one_part(model):
    part = part_of(model, "h.0.mlp")
    part.__class__ = type("Halved", (type(part),), {"forward": halved(type(part).forward)})


def a_subclass_for_the_stack(model):
    stack = model.base_model

    def forward(self, *args, **kwargs):
        output = super(kind, self).forward(*args, **kwargs)
        output[0].mul_(0.5)
        return output

    kind = stack.__class__ = type("Halved", (type(stack),), {"forward": forward})


@pytest.mark.parametrize("change", [another_blocks_forward, a_subclass_for_one_part, a_subclass_for_the_stack])
@also_for("Llama")
def test_a_change_to_one_object(used_pair, change):
    before = used_pair.assert_decodes_like_stock()
    used_pair.change_both(change)
    with falls_back_once("was replaced"):
        assert relative_error(used_pair.assert_decodes_like_stock(), before) > 1e-2


@for_families("Llama")
def test_a_patch_of_rope_that_is_undone_and_made_again(pair):
    def assign(wrap):
        for model in (pair.stock, pair.fast):
            rope = model.base_model.rotary_emb
            rope.forward = wrap(types.MethodType(type(rope).forward, rope))

    with falls_back_once("was replaced"):
        for _ in range(2):
            assign(lambda forward: forward)
            stock_calls = pair.engine.stats()["blocks"].get("stock")
            unpatched = pair.assert_decodes_like_stock()
            assert pair.engine.stats()["blocks"].get("stock") == stock_calls
            assign(halved)
            assert relative_error(pair.assert_decodes_like_stock(), unpatched) > 1e-2


@for_families("Llama")
def test_blocks_that_share_a_layer_of_the_cache(pair, device):
    pair.change_both(lambda model: model.base_model.layers.__setitem__(2, model.base_model.layers[1]))
    with falls_back_once("layer_idx"):
        pair.assert_agree(lambda model: model(tokens(1, 5, device), use_cache=False).logits)


def test_an_activation_whose_function_was_replaced(device):
    pair = accelerate(tiny_model(device, activation_function="gelu"))
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: setattr(part_of(model, "h.0.mlp.act"), "act", torch.tanh))
    with falls_back_once("activation"):
        pair.assert_decodes_like_stock()


def test_an_edited_causal_mask_in_a_block(device):
    pair = accelerate(tiny_model(device, attn_implementation="eager"))
    if not hasattr(part_of(pair.fast, "h.0.attn"), "bias"):
        pytest.skip("this transformers keeps no mask in a block")
    pair.assert_decodes_like_stock()
    pair.change_both(lambda model: part_of(model, "h.0.attn").bias.triu_(-2))
    with falls_back_once("causal mask"):
        pair.assert_decodes_like_stock()


@for_families("Llama")
def test_an_update_on_one_cache_object(pair, device):
    def run(model):
        cache = transformers.DynamicCache()
        cache.update = halved(cache.update)
        return model(tokens(1, 5, device), **{CACHE: cache}).logits

    with falls_back_once("cache"):
        pair.assert_agree(run)


class HalvedProducts(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        return result * 0.5 if operator.overloadpacket.__name__ in ("mm", "addmm") else result


class HalvedLayers(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        return result * 0.5 if function in (functional.linear, torch.addmm) else result


@pytest.mark.parametrize("mode", [HalvedProducts, HalvedLayers])
def test_a_torch_mode_sees_every_operation(used_pair, mode):
    before = used_pair.assert_decodes_like_stock()
    with falls_back_once("mode"), mode():
        found = used_pair.assert_decodes_like_stock()
    assert relative_error(found, before) > 1e-2


def test_a_default_device_leaves_the_kernels_on(used_pair, device):
    ids = tokens(1, 4, device)
    with torch.device(device):
        used_pair.assert_agree(lambda model: model(ids).logits)


def favouring_seven(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        getattr(result, "logits", result)[..., 7] += 100
        return result

    return wrapper


@pytest.mark.parametrize(
    "site",
    [
        lambda model: (type(model), "forward"),
        lambda model: (model, "forward"),
        lambda model: (model.lm_head, "forward"),
        lambda model: (transformers.RepetitionPenaltyLogitsProcessor, "__call__"),
        lambda model: (transformers.LogitsProcessorList, "__call__"),
    ],
    ids=["class", "object", "head", "processor", "processors"],
)
@also_for("Llama")
def test_a_patch_of_what_our_loop_replaces(pair, device, site):
    ids, options = tokens(1, 4, device), {"max_new_tokens": 3, "repetition_penalty": 1.1}
    owner, name = site(pair.fast)
    with pytest.MonkeyPatch.context() as patch:
        if isinstance(owner, type):
            patch.setattr(owner, name, favouring_seven(getattr(owner, name)))
        else:
            patch.setitem(vars(owner), name, favouring_seven(getattr(owner, name)))
        assert pair.engine.generate(ids, **options)[0, 4:].tolist() == [7, 7, 7]
    with in_our_loop(pair.engine):
        assert_close(pair.engine.generate(ids, **options), pair.stock.generate(ids, **options))


@pytest.mark.parametrize("part", [lambda model: model.lm_head, lambda model: model.get_input_embeddings()])
@also_for("Llama")
def test_hooks_see_the_calls_and_shapes_of_stock_generation(pair, device, part):
    def seen_by_a_hook(generator, model):
        seen = []
        with part(model).register_forward_hook(lambda module, args, out: seen.append((args[0].clone(), out.clone()))):
            generator.generate(tokens(2, 4, device), max_new_tokens=3)
        return seen

    with recorded_fallbacks():
        assert_close(seen_by_a_hook(pair.engine, pair.fast), seen_by_a_hook(pair.stock, pair.stock))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: part_of(model, "h.0.mlp.c_proj").weight.mul_(-3),
        lambda model: part_of(model, "h.0.mlp").register_forward_hook(lambda module, args, out: -3 * out),
    ],
    ids=["edit", "hook"],
)
@also_for("Llama")
def test_a_change_that_a_streamer_makes_reaches_the_next_token(pair, device, change):
    ids = tokens(2, 4, device)
    unchanged = pair.stock.generate(ids, max_new_tokens=8)

    def generate_and_change(generator, model):
        calls = iter(range(100))
        streamer = types.SimpleNamespace(put=lambda _: next(calls) == 3 and change(model), end=lambda: None)
        return generator.generate(ids, max_new_tokens=8, streamer=streamer)

    with recorded_fallbacks():
        found = generate_and_change(pair.engine, pair.fast)
    assert_close(found, generate_and_change(pair.stock, pair.stock))
    assert found.tolist() != unchanged.tolist()
