"""A write that torch does not count reaches the 16-bit copies by the next request."""

import copy

import pytest

from .helpers import accelerate, recorded_fallbacks, step, tiny_model, tokens


@pytest.fixture
def pair(device):
    pair = accelerate(tiny_model(device).half().float())
    pair.assert_decodes_like_stock()
    return pair


def test_the_head_after_the_stack_was_bound_again(pair, device):
    pair.fast.state_dict()
    pair.change_both(lambda model: model.lm_head.weight.data.mul_(2))
    pair.assert_agree(lambda model: step(model, tokens(1, 3, device))[0])


def test_the_head_while_the_stack_falls_back(pair, device):
    pair.fast.transformer.h[0].register_forward_hook(lambda *_: None)
    with recorded_fallbacks():
        for _ in range(2):
            pair.change_both(lambda model: model.lm_head.weight.data.mul_(2))
            pair.assert_agree(lambda model: step(model, tokens(1, 3, device))[0])


def test_a_request_on_a_copy_of_a_prompts_cache(pair, device):
    ids = tokens(1, 8, device)

    def request(model):
        _, cache = step(model, ids[:, :5])
        model.transformer.h[0].mlp.c_fc.weight.data.mul_(2)
        return step(model, ids[:, 5:], copy.deepcopy(cache))[0]

    pair.assert_agree(request)
