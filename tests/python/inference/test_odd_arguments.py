"""An argument that stock refuses, or reads in a way of its own, gets stock's error or stock's result."""

import pytest
import torch

from .families import also_for
from .helpers import accelerate, assert_close, recorded_fallbacks, step, tiny_model, tokens

LENGTH = 5
CAUSAL = torch.ones(LENGTH, LENGTH, dtype=torch.int64).tril()
PADDED = torch.tensor([[1, 0, 1, 1, 1], [1, 1, 1, 0, 1]])


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function in (torch.addmm, torch.nn.functional.linear) else result


ARGUMENTS = {
    "4-D integer mask": {"attention_mask": CAUSAL.expand(2, 1, -1, -1)},
    "4-D bool mask": {"attention_mask": CAUSAL.bool().triu(-1).expand(2, 1, -1, -1)},
    "4-D mask that looks ahead": {"attention_mask": torch.zeros(2, 1, LENGTH, LENGTH)},
    "3-D mask": {"attention_mask": CAUSAL.expand(2, -1, -1)},
    "1-D mask": {"attention_mask": PADDED[0]},
    "one column": {"attention_mask": PADDED[:, :1]},
    "fractional mask": {"attention_mask": PADDED * torch.tensor([1, 1, 0.5, 1, 1])},
    "masks by layer type": {"attention_mask": {"full_attention": PADDED}},
    "no mask by layer type": {"attention_mask": {"full_attention": None}},
    "places in another order": {"cache_position": torch.tensor([0, 1, 1, 2, 4])},
    "not causal": {"is_causal": False},
    "some hidden states": {"output_hidden_states": [1]},
    "the last state before the norm": {"output_hidden_states": True, "tie_last_hidden_states": False},
    "a bias for the attention function": {"position_bias": torch.linspace(-2, 2, LENGTH).expand(2, 4, LENGTH, -1)},
    "a misspelt name": {"atention_mask": PADDED},
    "a subclass": {"input_ids": None, "inputs_embeds": torch.linspace(-1, 1, 640).view(2, 5, 64).as_subclass(Negating)},
}


def moved(value, device):
    if isinstance(value, dict):
        return {name: moved(each, device) for name, each in value.items()}
    return value.to(device) if torch.is_tensor(value) else value


def outcome(model, arguments):
    try:
        output = model.base_model(**arguments)
    except Exception as error:
        return type(error)
    states = [each for each in output.hidden_states or () if each is not None]
    return [each.as_subclass(torch.Tensor) for each in (output[0], *states)]


@pytest.mark.parametrize("name", ARGUMENTS)
@pytest.mark.parametrize("attention", ["eager", None], ids=["eager", "default"])
@also_for("Llama", "Qwen2")
def test_an_odd_argument(device, family, attention, name):
    pair = accelerate(tiny_model(device, family=family, attn_implementation=attention))
    arguments = moved({"input_ids": tokens(2, LENGTH, "cpu"), **ARGUMENTS[name]}, device)
    expected = outcome(pair.stock, arguments)
    with recorded_fallbacks():
        found = outcome(pair.fast, arguments)
    if isinstance(expected, type):
        assert found is expected
    else:
        assert_close(found, expected)
    pair.assert_agree(lambda model: step(model, tokens(2, LENGTH, device))[0])
