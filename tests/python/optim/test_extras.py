"""Clipping, loss scaling, master weights, the state's type and stochastic rounding."""

import copy
import pickle

import pytest
import torch
from optim_support import (
    NAMES,
    assert_alike,
    assert_unchanged,
    make_params,
    params_of,
    reference_class,
    set_grads,
    snapshot,
    train,
    twins,
    two_groups,
)

import opsmith


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("limit", [0.5, 1e4, torch.inf])
def test_clipping_is_by_one_norm_and_leaves_the_gradients(device, name, limit):
    ours, reference = twins(name, device, two_groups, extras={"max_grad_norm": limit})
    for seed in range(3):
        train(ours, steps=[seed])
        set_grads(reference, seed)
        for mine, theirs in zip(params_of(ours), params_of(reference), strict=True):
            assert torch.equal(mine.grad, theirs.grad)
        torch.testing.assert_close(ours.grad_norm, torch.nn.utils.clip_grad_norm_(params_of(reference), limit))
        reference.step()
    assert_alike(ours, reference)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_clipping_by_a_norm_that_is_not_finite(device, value):
    ours, reference = twins("AdamW", device, extras={"max_grad_norm": 1.0})
    for optimizer in (ours, reference):
        set_grads(optimizer, 0)
        params_of(optimizer)[1].grad[3] = value
    torch.nn.utils.clip_grad_norm_(params_of(reference), 1.0)
    ours.step()
    reference.step()
    assert_alike(ours, reference)


class HandScaler:
    """GradScaler's protocol, for the CPU in versions of torch whose own is for CUDA only."""

    def scale(self, loss):
        return loss * 1024

    def step(self, optimizer):
        finite = all(param.grad.isfinite().all() for param in params_of(optimizer))
        optimizer.grad_scale, optimizer.found_inf = torch.tensor(1024.0), torch.tensor(float(not finite))
        optimizer.step()
        del optimizer.grad_scale, optimizer.found_inf

    def update(self):
        """The scale is fixed."""


def make_scaler(device):
    if hasattr(torch.amp, "GradScaler"):
        return torch.amp.GradScaler(device, init_scale=1024.0)
    return torch.cuda.amp.GradScaler(init_scale=1024.0) if device == "cuda" else HandScaler()


def scaled_step(scaler, optimizer, poison=1.0):
    optimizer.zero_grad()
    scaler.scale(sum(param.square().sum() for param in params_of(optimizer)) * poison).backward()
    scaler.step(optimizer)
    scaler.update()


@pytest.mark.parametrize("limit", [None, 0.5])
def test_a_loss_scale_is_undone_and_an_overflow_skips_the_step(device, limit):
    ours, reference = twins("AdamW", device, two_groups, extras={"max_grad_norm": limit})
    scaler = make_scaler(device)
    for _ in range(3):
        scaled_step(scaler, ours)
        before = snapshot(ours)
        scaled_step(scaler, ours, poison=torch.inf)
        assert_unchanged(ours, before)
        for param in params_of(reference):
            param.grad = 2 * param.detach()
        torch.nn.utils.clip_grad_norm_(params_of(reference), limit or torch.inf)
        reference.step()
    assert_alike(ours, reference)


def test_a_failed_step_does_not_leave_its_loss_scale_behind(device):
    ours, reference = twins("AdamW", device)
    ours.param_groups[0]["lr"] = -1
    with pytest.raises(ValueError, match="lr is -1"):
        scaled_step(make_scaler(device), ours)
    ours.param_groups[0]["lr"] = 1e-3
    train(ours, reference)
    assert_alike(ours, reference)


@pytest.mark.gpu
def test_a_scaled_and_clipped_step_neither_waits_nor_allocates():
    params = make_params("cuda", shapes=[(1 << 20,)] * 3)
    ours = opsmith.optim.AdamW(two_groups(params), lr=torch.tensor(0.01, device="cuda"), max_grad_norm=1.0)
    train(ours)
    ours.grad_scale, ours.found_inf = torch.tensor(8.0, device="cuda"), torch.tensor(0.0, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        ours.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - held < 1 << 16
    assert ours.state[params[0]]["step"].item() == 4


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_master_weights_train_as_float32_does(device, name, dtype):
    params = [*make_params(device, dtype), *make_params(device, shapes=[(3,)])]
    ours = getattr(opsmith.optim, name)(params, master_weights=True)
    reference = reference_class(name)([torch.nn.Parameter(param.detach().float().clone()) for param in params])
    train(ours, reference)
    for optimizer in (ours, reference):
        params_of(optimizer)[0].data[0] = 0.5
    train(ours, reference)
    assert "master_weight" not in ours.state[params[-1]]
    for mine, theirs in zip(params, params_of(reference), strict=True):
        master = ours.state[mine].get("master_weight", mine)
        torch.testing.assert_close(master, theirs)
        assert torch.equal(mine, master.to(mine.dtype))
        assert {value.dtype for key, value in ours.state[mine].items() if key != "step"} == {torch.float32}


def test_masters_follow_a_change_of_type(device):
    (param,) = make_params(device, shapes=[(9,)])
    ours = opsmith.optim.AdamW([param], master_weights=True)
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        ours.zero_grad()
        param.data = param.data.to(dtype)
        train(ours)
        assert ("master_weight" in ours.state[param]) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, None), (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_the_type_of_the_moments(device, dtype, state_dtype):
    ours = opsmith.optim.AdamW(make_params(device, dtype), state_dtype=state_dtype)
    train(ours, steps=[0])
    for param in params_of(ours):
        torch.testing.assert_close(ours.state[param]["exp_avg"], (param.grad.float() * 0.1).to(state_dtype or dtype))


def drift(device, **extras):
    """Two groups of ones, after 20 updates that are each an eighth of bfloat16's spacing."""
    params = [torch.nn.Parameter(torch.ones(4096, dtype=torch.bfloat16, device=device)) for _ in range(2)]
    ours = opsmith.optim.Lion([{"params": [param]} for param in params], lr=2**-11, **extras)
    for param in params:
        param.grad = torch.ones_like(param)
    for _ in range(20):
        ours.step()
    return torch.stack(params).detach().float()


def test_stochastic_rounding_keeps_small_updates(device):
    assert (drift(device) == 1).all()
    rounded = drift(device, stochastic_rounding=True)
    assert (1 - rounded).mean().item() == pytest.approx(20 * 2**-11, rel=0.05)
    assert not torch.equal(rounded[0], rounded[1])
    assert torch.equal(rounded, drift(device, stochastic_rounding=True))
    assert not torch.equal(rounded, drift(device, stochastic_rounding=True, seed=-1))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda optimizer: pickle.loads(pickle.dumps(optimizer))])
def test_a_copy_keeps_the_extras(device, duplicate):
    extras = {"state_dtype": torch.bfloat16, "master_weights": True, "max_grad_norm": 0.5, "stochastic_rounding": True}
    ours = opsmith.optim.AdamW(make_params(device, torch.bfloat16), seed=7, **extras)
    train(ours)
    twin = duplicate(ours)
    train(ours, twin)
    assert_unchanged(twin, snapshot(ours))
    assert twin.state[params_of(twin)[0]]["step"].item() == 6
