"""Whatever a program does to `param.grad`, a released gradient gives what a kept one does."""

import copy
import io

import pytest
import torch
from offload_support import CHUNK, assert_identical, give_gradients, grad_scaler, make_params, snapshot, train
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from opsmith.optim import AdamW, OffloadAdamW
from opsmith.optim.offload_gradient import HostGradient, ReleasedGradient


def each(action):
    return lambda params: [action(param) for param in params]


def scale_data(param):
    param.grad.data *= -2


def assign_data(param):
    param.grad.data = param.grad.data + 1


def assign(param):
    param.grad = param.grad.sign()


def write_through_a_view(param):
    param.grad.view(-1)[::2] = 0


def accumulate_after_a_view(params):
    views = [param.grad.view(-1) for param in params]
    give_gradients(params, 7)
    for view in views:
        view.neg_()


def add_and_reuse(param):
    noise = torch.ones_like(param)
    param.grad.add_(noise)
    noise.zero_()


def clear_and_go_again(set_to_none):
    def action(params):
        torch.nn.ParameterList(params).zero_grad(set_to_none)
        give_gradients(params[:4], 7)

    return action


def through_a_file(param):
    torch.save(param.grad, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


# These leave the gradients on the host.
PASSING = {
    "clip the norm": lambda params: clip_grad_norm_(params, 0.1),
    "measure the norm": lambda params: clip_grad_norm_(params, float("inf")),
    "clip another norm": lambda params: clip_grad_norm_(params, 0.1, norm_type=1),
    "clip values": lambda params: clip_grad_value_(params, 0.1),
    "read": each(lambda param: param.grad.detach().abs().sum()),
    "norm by rows": each(lambda param: torch.linalg.vector_norm(param.grad, dim=-1)),
    "save": each(through_a_file),
    "copy": each(lambda param: copy.deepcopy(param.grad)),
    "scale data": each(scale_data),
    "add with alpha": each(lambda param: param.grad.add_(param.detach(), alpha=0.5).clone()),
    "add and reuse": each(add_and_reuse),
    "add itself": each(lambda param: param.grad.add_(param.grad).clone()),
    "zero": clear_and_go_again(False),
}
LASTING = {
    "clip together": lambda params: torch._foreach_mul_([param.grad for param in params], 0.5),
    "assign data": each(assign_data),
    "assign": each(assign),
    "view": each(write_through_a_view),
    "accumulate after a view": accumulate_after_a_view,
    "out": each(lambda param: torch.neg(param.detach(), out=param.grad).clone()),
    "drop": clear_and_go_again(True),
    "cast": lambda params: torch.nn.ParameterList(params).half() and None,
}


@pytest.mark.parametrize("name", [*PASSING, *LASTING])
def test_an_action_between_backward_and_the_step(device, name):
    results = []
    for release in (False, True):
        params = make_params(device, torch.float32)
        optimizer = OffloadAdamW(params, lr=0.01, max_grad_norm=5.0, chunk_bytes=CHUNK, release_gradients=release)
        seen = []
        for seed in range(2):
            give_gradients(params, seed)
            seen.append((PASSING | LASTING)[name](params))
            if release and name in PASSING:
                assert all(param.grad.gradient.resident is None for param in params)
            optimizer.step()
            optimizer.zero_grad()
        results.append([seen, optimizer.grad_norm, snapshot(params, optimizer)])
    # A norm is summed piece by piece, and so in another order.
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-7)


def test_measuring_and_accumulating_fetch_nothing(device, monkeypatch):
    params = make_params(device, shapes=[(33, 41), (7,)])
    optimizer = OffloadAdamW(params, chunk_bytes=CHUNK, release_gradients=True)
    monkeypatch.delattr(HostGradient, "read")
    for _ in range(2):
        torch.autograd.backward(params, [torch.ones_like(param) for param in params])
    assert clip_grad_norm_(params, 1e9).item() == pytest.approx(2 * (33 * 41 + 7) ** 0.5, rel=0.01)
    optimizer.step()
    assert all(param.grad is None for param in params)


def test_a_gradient_that_is_still_held_keeps_its_values(device):
    params = make_params(device)
    optimizer = OffloadAdamW(params, chunk_bytes=CHUNK, release_gradients=True)
    give_gradients(params, 0)
    held, values = params[1].grad, params[1].grad.clone()
    optimizer.step()
    train(params, optimizer, [1])
    assert torch.equal(held, values)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_keeps_its_graph(device):
    param = torch.nn.Parameter(torch.full((4,), 2.0, device=device))
    optimizer = OffloadAdamW([param], release_gradients=True)
    param.sum().backward()
    (param**3).sum().backward(create_graph=True)
    assert param.grad.tolist() == [13] * 4
    assert torch.autograd.grad(param.grad.sum(), param)[0].tolist() == [12] * 4
    optimizer.step()
    assert param.grad is None


def test_what_it_cannot_stand_in_for_is_an_error(device):
    (param,) = make_params(device, shapes=[(3, 3)])
    optimizer = OffloadAdamW([param], release_gradients=True)
    give_gradients([param], 0)
    with pytest.raises(RuntimeError, match="cannot reshape a released gradient"):
        param.grad.t_()
    optimizer.stop_releasing()
    assert type(param.grad) is torch.Tensor


@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler_unscales_and_skips(device, unscale_first):
    results = []
    for release in (False, True):
        params = make_params(device, torch.float32)
        optimizer = OffloadAdamW(params, lr=0.01, eps=0.1, chunk_bytes=CHUNK, release_gradients=release)
        scaler = grad_scaler(device, init_scale=1024.0)
        for factor in (1.0, torch.inf, 2.0):
            scaler.scale(sum(param.square().sum() for param in params[1:]) + factor * params[0].sum()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        assert (optimizer.state[params[0]]["step"], scaler.get_scale()) == (2, 512)
        results.append(snapshot(params, optimizer))
    assert_identical(*results)


@pytest.mark.parametrize("made_first", [False, True])
@pytest.mark.parametrize(
    "make",
    [AdamW, OffloadAdamW, torch.optim.AdamW, lambda params: torch.optim.SGD(params, 0.1, 0.9, foreach=True)],
    ids=["ours", "offloading", "torch", "torch foreach"],
)
def test_another_optimizer_steps_by_released_gradients(device, make, made_first):
    params, twins = make_params(device, torch.float32), make_params(device, torch.float32)
    other = make(params) if made_first else None
    former = OffloadAdamW(params, chunk_bytes=CHUNK, release_gradients=True)
    give_gradients(params, 0)
    assert isinstance(params[0].grad, ReleasedGradient)
    other = other or make(params)
    other.step()
    other.zero_grad()
    train(params, other, [1, 2])
    train(twins, make(twins), [0, 1, 2])
    torch.testing.assert_close(params, twins)
    assert not former.state


def test_a_model_is_compiled_while_it_has_released_gradients():
    layer = torch.nn.Linear(4, 4)
    optimizer = OffloadAdamW(layer.parameters(), release_gradients=True)
    layer(torch.ones(4)).sum().backward()
    torch.compile(layer, backend="aot_eager")(torch.ones(4)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.state[layer.weight]["exp_avg"], torch.full((4, 4), 0.2))
