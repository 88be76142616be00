"""What the rest of a training program does to an optimizer."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import LinearLR, OneCycleLR

from opsmith.optim import Adagrad, Adam, AdamW, OffloadAdamW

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


@both
def test_a_parameter_at_an_odd_byte_as_in_a_mapped_file(kind):
    def trained(kind):
        mapped = torch.frombuffer(bytearray(401), dtype=torch.float32, offset=1)
        params = [nn.Parameter(mapped), nn.Parameter(torch.zeros(100))]
        optimizer = kind(params, lr=0.1)
        for step in range(3):
            for param in params:
                param.grad = torch.linspace(-1, 2, 100) + step
            optimizer.step()
        return mapped, params[1]

    torch.testing.assert_close(trained(kind), trained(torch.optim.AdamW))


def test_autograd_notices_that_a_step_changed_a_moment():
    param = nn.Parameter(torch.ones(3))
    param.grad = torch.ones(3)
    optimizer = AdamW([param])
    optimizer.step()
    loss = (torch.ones(3, requires_grad=True) * optimizer.state[param]["exp_avg"]).sum()
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_a_negative_step_count_on_a_gpu_fails_the_kernel():
    """In a process of its own, since a failed assertion ends the CUDA context."""
    program = """
import torch, opsmith.optim
param = torch.nn.Parameter(torch.ones(4, device="cuda"))
param.grad = torch.ones_like(param)
optimizer = opsmith.optim.AdamW([param])
optimizer.step()
optimizer.state[param]["step"].fill_(-1)
optimizer.step()
torch.cuda.synchronize()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode != 0 and "a step count must be 0 or more" in result.stdout + result.stderr


@pytest.mark.parametrize("kind", [AdamW, Adagrad, OffloadAdamW])
def test_counts_rise_past_float32_and_through_a_checkpoint(kind, device):
    param = nn.Parameter(torch.ones(4, device=device))
    param.grad = torch.ones_like(param)
    optimizer = kind([param])
    optimizer.step()
    assert optimizer.state_dict()["state"][0]["step"].dtype == torch.float32
    optimizer.state[param]["step"].fill_(2**24 - 1)
    for _ in range(4):
        optimizer.step()
    resumed = kind([param])
    resumed.load_state_dict(optimizer.state_dict())
    resumed.step()
    assert resumed.state[param]["step"].item() == 2**24 + 4


@pytest.mark.parametrize(
    ("kind", "stock"),
    [(AdamW, "AdamW"), (OffloadAdamW, "AdamW"), (Adam, "Adam"), (Adagrad, "Adagrad")],
)
def test_the_class_tells_the_rule_as_torchs_does(kind, stock):
    """accelerate goes by it when it swaps an optimizer for DeepSpeed's."""
    ours, theirs = (each([nn.Parameter(torch.ones(1))]) for each in (kind, getattr(torch.optim, stock)))
    assert isinstance(ours, type(theirs))
    for rule in (torch.optim.AdamW, torch.optim.Adagrad):
        assert isinstance(ours, rule) == isinstance(theirs, rule)
    # The class's own step ran, and not the one that it inherits.
    ours.param_groups[0]["params"][0].grad = torch.ones(1)
    ours.max_grad_norm = 5.0
    ours.step()
    assert ours.grad_norm == 1
