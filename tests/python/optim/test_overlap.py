"""Parameters that are views of one tensor."""

import pytest
import torch
from optim_support import set_grads, train

import opsmith

SIDE = 400
VIEWS = {
    "shifted": lambda memory: [memory, memory[1000:]],
    "inner first": lambda memory: [memory[5:-5], memory],
    "by one element": lambda memory: [memory[:100_001], memory[100_000:]],
    "chain": lambda memory: [memory[90_000:], memory[:50_000], memory[40_000:100_000], memory[:10]],
    "inside a long one": lambda memory: [memory, memory[10:20], memory[100_000:]],
    "transposed": lambda memory: [memory.view(SIDE, SIDE)[1:].t(), memory.view(SIDE, SIDE)[:-1]],
    "row and column": lambda memory: [memory.view(SIDE, SIDE)[:, 7], memory.view(SIDE, SIDE)[-1]],
    "interleaved": lambda memory: [memory[::2], memory[1::2]],
    "adjacent": lambda memory: [memory[100_000:], memory[:100_000], memory[5:5]],
}


def make(kind, name, device, grouped, **options):
    memory = torch.randn(SIDE * SIDE, generator=torch.Generator().manual_seed(0)).to(device)
    params = [torch.nn.Parameter(view) for view in VIEWS[name](memory)]
    groups = [{"params": params[:1]}, {"params": params[1:]}] if grouped else params
    return memory, kind(groups, lr=0.1, weight_decay=0.5, **options)


@pytest.mark.parametrize("name", VIEWS)
@pytest.mark.parametrize("grouped", [False, True])
def test_they_are_stepped_in_turn_as_in_torch(device, name, grouped):
    memory, ours = make(opsmith.optim.AdamW, name, device, grouped)
    expected, reference = make(torch.optim.AdamW, name, device, grouped, foreach=False)
    train(ours, reference)
    torch.testing.assert_close(memory, expected)


@pytest.mark.parametrize("name", ["shifted", "inner first", "by one element", "chain", "transposed"])
@pytest.mark.parametrize("grouped", [False, True])
def test_offloading_refuses_them(device, name, grouped):
    memory, ours = make(opsmith.optim.OffloadAdamW, name, device, grouped)
    before = memory.clone()
    set_grads(ours, 0)
    with pytest.raises(ValueError, match="shares its memory"):
        ours.step()
    assert torch.equal(memory, before)


def test_offloading_takes_adjacent_ones(device):
    memory, ours = make(opsmith.optim.OffloadAdamW, "adjacent", device, False)
    expected, reference = make(torch.optim.AdamW, "adjacent", device, False)
    train(ours, reference)
    torch.testing.assert_close(memory, expected)
