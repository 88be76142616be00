"""What the rest of a training program does to an optimizer."""

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR, OneCycleLR

from opsmith.optim import AdamW, OffloadAdamW

both = pytest.mark.parametrize("kind", [AdamW, OffloadAdamW])


def train(kind, schedule, steps):
    param = nn.Parameter(torch.ones(4))
    optimizer = kind([param], lr=1e-3)
    scheduler = schedule(optimizer)
    for _ in range(steps):
        param.grad = torch.ones(4)
        optimizer.step()
        scheduler.step()
    return param, optimizer


@both
def test_a_schedule_may_pass_zero_by_a_rounding_error(kind):
    def to_zero(optimizer):
        return LinearLR(optimizer, 1 / 3, 0.0, 10)

    param, optimizer = train(kind, to_zero, 12)
    assert optimizer.param_groups[0]["lr"] <= 0
    torch.testing.assert_close(param, train(torch.optim.AdamW, to_zero, 12)[0])


@both
def test_the_checkpoint_of_a_finished_schedule_loads(kind):
    param, optimizer = train(kind, lambda each: OneCycleLR(each, 0.01, total_steps=10, anneal_strategy="linear"), 10)
    assert optimizer.param_groups[0]["lr"] < 0
    resumed = kind([param])
    resumed.load_state_dict(optimizer.state_dict())
    assert resumed.state[param]["step"] == 10


@both
def test_measuring_the_norm_spreads_no_infinity(kind):
    param = nn.Parameter(torch.ones(4))
    param.grad = torch.tensor([1, torch.inf, 1, 1])
    optimizer = kind([param], max_grad_norm=float("inf"))
    optimizer.step()
    assert param.isnan().tolist() == [False, True, False, False]
    assert optimizer.grad_norm == torch.inf


@both
def test_a_negative_step_count_is_refused(kind):
    param, optimizer = train(kind, LinearLR, 1)
    before = param.detach().clone()
    optimizer.state[param]["step"].fill_(-1)
    with pytest.raises(ValueError, match="step count"):
        optimizer.step()
    assert torch.equal(param, before)


@pytest.mark.parametrize("successor", [AdamW, torch.optim.AdamW])
def test_a_former_optimizer_leaves_gradients_to_its_successor(successor):
    param = nn.Parameter(torch.ones(4))
    former = OffloadAdamW([param], release_gradients=True)
    if successor is torch.optim.AdamW:
        former.stop_releasing()
    successor([param])
    param.sum().backward()
    assert param.grad.tolist() == [1, 1, 1, 1]
