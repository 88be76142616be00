"""OffloadAdamW's step, against torch.optim.AdamW over float32 masters."""

import pytest
import torch
from offload_support import (
    CHUNK,
    Reference,
    assert_identical,
    give_gradients,
    grad_scaler,
    make_params,
    snapshot,
    train,
)
from torch import nn

from opsmith.optim import OffloadAdamW

both_ways = pytest.mark.parametrize("release", [False, True], ids=["kept", "released"])


@both_ways
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("chunk_bytes", [64, 1024, 2**16])
def test_steps_match_torch(device, dtype, chunk_bytes, release):
    params = make_params(device, dtype)
    reference = Reference(params, lr=0.01)
    optimizer = OffloadAdamW(params, lr=0.01, chunk_bytes=chunk_bytes, release_gradients=release)
    train(params, optimizer, range(4))
    reference.train(range(4))
    reference.check(params, optimizer)


@both_ways
@pytest.mark.parametrize("settings", [{"amsgrad": True}, {"maximize": True}, {"max_grad_norm": 0.5}], ids=str)
def test_options_match_torch(device, settings, release):
    params = make_params(device)
    settings = {"lr": 0.01, "betas": (0.8, 0.6), "eps": 1e-3, "weight_decay": 0.2, **settings}
    reference = Reference(params, **settings)
    optimizer = OffloadAdamW(params, **settings, chunk_bytes=CHUNK, release_gradients=release)
    train(params, optimizer, range(4))
    reference.train(range(4))
    reference.check(params, optimizer)
    if "max_grad_norm" in settings:
        torch.testing.assert_close(optimizer.grad_norm, reference.grad_norm, rtol=1e-5, atol=0)


@both_ways
def test_groups_of_mixed_types_follow_a_scheduler(device, release):
    def group(params):
        return [{"params": params[::2], "lr": 0.1}, {"params": params[1::2], "weight_decay": 0.5, "amsgrad": True}]

    params = make_params(device) + make_params(device, torch.float32) + make_params("cpu", torch.float16)
    reference = Reference(params, group=group, lr=0.01)
    optimizer = OffloadAdamW(group(params)[:1], lr=0.01, chunk_bytes=CHUNK, release_gradients=release)
    optimizer.add_param_group(group(params)[1])
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(each, 0.5) for each in (optimizer, reference.optimizer)]
    for seed in range(3):
        train(params, optimizer, [seed])
        reference.train([seed])
        for scheduler in schedulers:
            scheduler.step()
    reference.check(params, optimizer)


@both_ways
def test_a_parameter_without_a_gradient_rests_and_keeps_its_own_count(device, release):
    params = make_params(device)
    reference = Reference(params, lr=0.01)
    params[0].requires_grad_(False)
    params[1].requires_grad_(False)
    optimizer = OffloadAdamW(params, lr=0.01, chunk_bytes=1024, release_gradients=release)
    optimizer.step()
    assert not params[1].requires_grad
    params[1].requires_grad_()
    for seed, chosen in enumerate([slice(2, None), slice(1, None, 2), slice(3, 4), slice(1, None)]):
        train(params[chosen], optimizer, [seed])
        train(reference.twins[chosen], reference, [seed])
    reference.check(params, optimizer)


@both_ways
def test_any_dense_layout_works(device, release):
    conv, matrix, flat = (each.detach() for each in make_params(device, shapes=[(6, 5, 3, 3), (20, 31), (300,)]))
    params = [nn.Parameter(each) for each in (conv.to(memory_format=torch.channels_last), matrix.t(), flat[3:])]
    before = flat[:3].clone()
    reference = Reference(params, lr=0.01)
    optimizer = OffloadAdamW(params, lr=0.01, chunk_bytes=CHUNK, release_gradients=release)
    train(params, optimizer, [0])
    reference.train([0])
    # Gradients in other layouts, and then a parameter that changes its own.
    for param, twin in zip(params, reference.twins, strict=True):
        param.grad = param.detach().contiguous().sin() if param.ndim > 1 else param.new_ones(1).expand_as(param)
        twin.grad = param.grad.cpu()
    for each in (optimizer, reference):
        each.step()
        each.zero_grad()
    assert optimizer.state[params[0]]["exp_avg"].stride() == params[0].stride()
    params[0].data = params[0].data.contiguous()
    train(params, optimizer, [1])
    reference.train([1])
    reference.check(params, optimizer)
    assert torch.equal(flat[:3], before)


@pytest.mark.parametrize("how", ["in place", "replaced", "through data"])
def test_an_edit_takes_the_masters_place_only_where_it_differs(device, how):
    params = make_params(device)
    reference = Reference(params, lr=0.01)
    optimizer = OffloadAdamW(params, lr=0.01, chunk_bytes=CHUNK)
    train(params, optimizer, range(2))
    reference.train(range(2))
    with torch.no_grad():
        if how == "replaced":
            params[1].data = params[1].data.clone()
        (params[1] if how == "in place" else params[1].data)[30:] = 5
        reference.masters[1][30:] = 5
    train(params, optimizer, [2])
    reference.train([2])
    reference.check(params, optimizer)


def test_nan_spreads_as_in_torch(device):
    params = make_params(device)
    reference, optimizer = Reference(params), OffloadAdamW(params, chunk_bytes=CHUNK)
    for each, stepper in ((params, optimizer), (reference.twins, reference)):
        give_gradients(each, 0)
        each[0].grad[2] = torch.nan
        stepper.step()
    reference.check(params, optimizer)
    assert params[0].isnan().sum() == 1


def test_a_step_runs_its_closure_and_spoils_an_earlier_graph(device):
    (param,) = make_params(device, shapes=[(9,)])
    before, stale = param.detach().clone(), param.square().sum()

    def closure():
        param.sum().backward()
        return "the loss"

    with torch.no_grad():
        assert OffloadAdamW([param], lr=0.5, weight_decay=0).step(closure) == "the loss"
    torch.testing.assert_close(param.detach(), before - 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_grad_scaler_unscales_clips_and_skips(device):
    params = make_params(device, torch.float16)
    reference = Reference(params, max_grad_norm=2.0, lr=0.01)
    optimizer = OffloadAdamW(params, lr=0.01, max_grad_norm=2.0, chunk_bytes=CHUNK)
    scaler = grad_scaler(device, init_scale=8.0)
    for seed in range(3):
        give_gradients(params, seed)
        for param in params:
            param.grad.copy_(scaler.scale(param.grad))
        if seed == 1:
            params[4].grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    reference.train([0, 2])
    reference.check(params, optimizer)
    assert scaler.get_scale() == 4.0


def _alias(param):
    twin = nn.Parameter(param.data)
    twin.grad = torch.ones_like(twin)
    return twin


def _shrink(param):
    param.data = param.data[:2].clone()
    param.grad = torch.ones_like(param)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda p, _: setattr(p, "grad", p.grad.to_sparse()), "parameter 0 of group 1 has a sparse gradient"),
        (lambda p, _: setattr(p, "data", p.data.double()), "is torch.float64"),
        (lambda p, _: setattr(p, "data", p.data.repeat(2)[::2]), "does not fill one run of memory"),
        (lambda p, _: setattr(p, "data", p.data[:2]), r"gradient of shape \[7\]"),
        (lambda p, _: _shrink(p), r"has shape \[2\], but its master_weight has shape \[7\]"),
        (lambda p, group: group["params"].append(p), "listed twice"),
        (lambda p, group: group["params"].append(_alias(p)), "shares its memory"),
        (lambda _, group: group.update(eps=1e39), "in group 1, eps is 1e"),
        (lambda _, group: group.update(lr=-1.0), "in group 1, lr is -1.0"),
    ],
)
def test_a_refused_step_changes_nothing(device, spoil, message):
    params = make_params(device)
    optimizer = OffloadAdamW([{"params": params[1:]}, {"params": params[:1]}], lr=0.1, chunk_bytes=CHUNK)
    train(params, optimizer, [0])
    give_gradients(params, 1)
    spoil(params[0], optimizer.param_groups[1])
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.step()
    assert_identical(snapshot(params, optimizer), before)


@pytest.mark.parametrize(
    "settings", [{"chunk_bytes": 1000}, {"chunk_bytes": 32}, {"max_grad_norm": 0}, {"eps": -1}], ids=str
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} is .*\n  fix"):
        OffloadAdamW(make_params("cpu"), **settings)


@pytest.mark.gpu
@both_ways
def test_copies_are_ordered_with_a_busy_stream_of_the_callers(release):
    params = make_params("cuda", shapes=[(2**22 + 5,), (1000,), (2**21,)])
    reference = Reference(params, lr=0.1)
    optimizer = OffloadAdamW(params, lr=0.1, chunk_bytes=2**22, release_gradients=release)
    sources = [[torch.randn_like(param) for param in params] for _ in range(3)]
    stream, seen = torch.cuda.Stream(), []
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for grads in sources:
            # The gradients are written, and the old weights read, long after the host has gone on to the step.
            torch.cuda._sleep(10**8)
            old = params[0].detach().clone()
            sum((param * grad).sum() for param, grad in zip(params, grads, strict=True)).backward()
            optimizer.step()
            seen.append((old, [param.detach().clone() for param in reversed(params)][::-1]))
            optimizer.zero_grad()
    torch.cuda.synchronize()
    for grads, (old, new) in zip(sources, seen, strict=True):
        torch.testing.assert_close(old.cpu(), reference.masters[0].detach().bfloat16())
        for twin, grad in zip(reference.twins, grads, strict=True):
            twin.grad = grad.cpu()
        reference.step()
        torch.testing.assert_close([each.cpu() for each in new], [m.detach().bfloat16() for m in reference.masters])


@pytest.mark.gpu
def test_a_step_takes_no_gpu_memory():
    params = make_params("cuda", shapes=[(2**22,)] * 2)
    give_gradients(params, 0)
    torch.cuda.reset_peak_memory_stats()
    before, optimizer = torch.cuda.memory_allocated(), OffloadAdamW(params, max_grad_norm=1.0)
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert torch.cuda.max_memory_allocated() - before < 2**20
    assert optimizer.state[params[0]]["step"] == 1
