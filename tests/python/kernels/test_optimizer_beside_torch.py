"""Long runs and non-finite values, with torch's own optimizers as the yardstick."""

import functools
import itertools

import pytest
import torch
from optimizer_calls import RULES, STATE, TYPES, advance, make_call

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
STEPS, COUNT = 1000, 1031
TORCH_NAMES = {"first": "exp_avg", "second": "exp_avg_sq", "peak": "max_exp_avg_sq"}


def fresh_call(rule, start, device, **options):
    # torch adds eps in the tensors' type, and 1e-8 is zero in float16.
    usual = {"lr": 1e-2, "beta1": 0.9, "beta2": 0.99 if rule == "lion" else 0.999, "weight_decay": 0.01}
    usual |= {"lr_decay": 1e-3, "eps": 1e-3 if start.dtype == torch.float16 else 1e-8}
    call = make_call(rule, [start.shape], device, start.dtype, **usual | options)
    call["params"][0].copy_(start)
    for role in STATE[rule]:
        call[role][0].zero_()
    return call


def run_op(backend, rule, start, grads, **options):
    call = fresh_call(rule, start, backend.device, **options)
    call["steps"] = [torch.zeros((), device=backend.device)]
    for grad in grads.to(backend.device):
        backend.op.step(**call | {"grads": [grad]})
    return {role: call[role][0].cpu() for role in ("params", *STATE[rule])}


def run_torch(rule, start, grads, **options):
    call, param = fresh_call(rule, start, "cpu", **options), start.clone()
    lr, b1, b2, decay = call["lr"], call["beta1"], call["beta2"], call["weight_decay"]
    if rule == "lion":
        first = torch.zeros_like(param)
        for grad in grads:
            param.mul_(1 - lr * decay).add_(first.mul(b1).add_(grad, alpha=1 - b1).sign_(), alpha=-lr)
            first.mul_(b2).add_(grad, alpha=1 - b2)
        return {"params": param, "first": first}

    if start.dtype == torch.float16 and torch.__version__ < "2.2":
        pytest.skip("torch 2.1's optimizers, the reference, do not take fp16 on the CPU")
    shared = {"lr": lr, "eps": call["eps"], "weight_decay": decay, "foreach": False}
    if rule == "adagrad":
        optimizer, names = torch.optim.Adagrad([param], lr_decay=call["lr_decay"], **shared), {"second": "sum"}
    else:
        kind = torch.optim.AdamW if call["rule"] == "adamw" else torch.optim.Adam
        optimizer, names = kind([param], betas=(b1, b2), amsgrad=bool(call["peak"]), **shared), TORCH_NAMES
    for grad in grads:
        param.grad = grad
        optimizer.step()
    return {"params": param} | {role: optimizer.state[param][names[role]] for role in STATE[rule]}


@functools.cache
def long_problem():
    """Gradients that drift, shrink and differ in scale. Every type holds them exactly, so one reference serves all."""
    generator = torch.Generator().manual_seed(0)
    start, drift, scale, *noise = torch.randn(STEPS + 3, COUNT, generator=generator)
    grads = (torch.stack(noise) + 0.2 * drift) * (0.5 * scale).exp() * torch.linspace(1, 0.3, STEPS)[:, None]
    return start.half().bfloat16().float(), grads.half().bfloat16().float()


@functools.cache
def exact_run(rule):
    """The results, and the elements to judge by: in Lion one sign too close to call outweighs every rounding."""
    start, grads = long_problem()
    call = fresh_call(rule, start, "cpu", eps=1e-4)
    state = {role: call[role][0].double() for role in ("params", *STATE[rule])}
    decided = torch.ones(COUNT, dtype=torch.bool)
    for t, grad in enumerate(grads.double(), 1):
        blend = advance(call, state, grad, t)
        if blend is not None:
            decided &= blend.abs() > 1e-6
    assert decided.sum() > 0.9 * COUNT
    return state, decided


@functools.cache
def torch_run(rule, dtype):
    return run_torch(rule, *(tensor.to(dtype) for tensor in long_problem()), eps=1e-4)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_thousand_steps_are_as_accurate_as_torchs(backend, rule, dtype):
    exact, decided = exact_run(rule)
    ours = run_op(backend, rule, *(tensor.to(dtype) for tensor in long_problem()), eps=1e-4)
    for role, theirs in torch_run(rule, dtype).items():
        our_error, their_error = ((result.double() - exact[role])[decided].abs() for result in (ours[role], theirs))
        assert their_error.isfinite().all()
        assert our_error.mean() <= 1.5 * their_error.mean(), role
        assert our_error.max() <= 1.5 * their_error.max(), role


def kinds_of(tensor):
    return tensor.float().where(~tensor.isfinite(), 0)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_nan_and_infinity_spread_as_in_torch(backend, rule, dtype):
    """The square of 1e20 overflows, but not once it is scaled by 1 - beta2."""
    large = [300.0, -60_000.0] if dtype == torch.float16 else [1e20, -1e30]
    values = [0.5, 0.0, torch.nan, torch.inf, -torch.inf, *large]
    cases = torch.tensor(list(itertools.product([1.0, torch.nan, torch.inf, -torch.inf], values, values, [0.25])))
    start, *grads = cases.t().contiguous().to(dtype)
    for steps, weight_decay in itertools.product([1, 2, 3], [0.0, 0.1]):
        problem = (rule, start, torch.stack(grads[:steps]))
        ours = run_op(backend, *problem, weight_decay=weight_decay)
        for role, theirs in run_torch(*problem, weight_decay=weight_decay).items():
            actual, wanted = (ours[role], theirs) if dtype == torch.float32 else map(kinds_of, (ours[role], theirs))
            wrong = ~torch.isclose(actual, wanted, rtol=1e-5, atol=1e-6, equal_nan=True)
            assert not wrong.any(), (
                f"{role} after {steps} steps with weight_decay {weight_decay}: the parameter and gradients "
                f"{cases[wrong][0].tolist()} give {ours[role][wrong][0]}, but {theirs[wrong][0]} in torch"
            )
