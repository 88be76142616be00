"""One step of every rule, option and mix of types, against float64."""

import itertools

import pytest
import torch
from optimizer_calls import RULES, STATE, TYPES, assert_same, copy_of, flat, make_call, scalar, step_and_check

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
SHAPES = [(), (5,), (3, 67), (1100,)]
VARIANTS = [
    {},
    {"maximize": True},
    {"bias_correction": False},
    {"weight_decay": 0.0},
    {"lr": 0.0},
    {"eps": 0.0},
    {"lr_decay": 0.0},
    {"beta1": 0.0},
    {"beta2": 0.0},
    {"step": 1},
    {"step": 2**33 + 1},
    {"lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "step": 1},
    {"lr": 1.0, "beta1": 0.999, "beta2": 0.999999, "step": 5000},
    {"seed": 5},
]


@pytest.mark.parametrize("rule", RULES)
def test_options(backend, rule):
    for dtype, options in itertools.product([torch.float32, torch.bfloat16], VARIANTS):
        print(dtype, options)
        step_and_check(backend.op, make_call(rule, SHAPES, backend.device, dtype, **options))


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("masters", [False, True])
def test_every_mix_of_types(backend, rule, masters):
    roles = ("params", "grads", *STATE[rule])
    mixes = [dict(zip(roles, mix, strict=True)) for mix in itertools.product(TYPES, repeat=len(roles))]
    call = make_call(rule, [(75,)] * len(mixes), backend.device, lambda role, index: mixes[index][role], masters)
    step_and_check(backend.op, call)


@pytest.mark.parametrize("rule", RULES)
def test_factors(backend, rule):
    for lr_factor, grad_factor, maximize in [(0.3, None, False), (None, 0.4, True), (1.7, -0.6, False), (0, 0, False)]:
        call = make_call(rule, SHAPES, backend.device, maximize=maximize)
        call["lr_factor"] = None if lr_factor is None else scalar(lr_factor, backend.device)
        call["grad_factor"] = None if grad_factor is None else scalar(grad_factor, backend.device).view(1)
        step_and_check(backend.op, call)


def test_a_gradient_is_unscaled_before_it_is_squared(backend):
    call = make_call("adamw", SHAPES, backend.device, grad_factor=scalar(2.0**-100, backend.device))
    call["grads"] = [grad * 2.0**100 for grad in call["grads"]]
    step_and_check(backend.op, call)


@pytest.mark.parametrize("rule", RULES)
def test_hundreds_of_tensors_each_at_its_own_step(backend, rule):
    shapes = [(int(count),) for count in torch.randint(0, 200, (613,))]
    shapes[0], shapes[300], shapes[-1] = (0,), (70_001,), (0,)
    call = make_call(rule, shapes, backend.device, lambda role, index: TYPES[index // 150 % 3], step=1)
    call["steps"] = list(torch.randint(0, 12, (len(shapes),)).float().to(backend.device))
    for _ in range(2):
        step_and_check(backend.op, call)


def test_step_is_ignored_beside_steps(backend):
    step_and_check(backend.op, make_call("adam", [(9,)], backend.device, step=0, steps=[scalar(0, backend.device)]))


@pytest.mark.parametrize("rule", RULES)
def test_empty_tensors_count_their_steps(backend, rule):
    call = make_call(rule, [(0,), (3, 0, 2)], backend.device, torch.bfloat16, masters=True)
    call["steps"] = [scalar(4, backend.device), scalar(0, backend.device)]
    backend.op.step(**call)
    assert flat(call["steps"]).tolist() == [5, 1]


def test_empty_lists(backend):
    for rule in RULES:
        assert backend.op.step(**make_call(rule, [], backend.device)) is None
        assert backend.op.step(**make_call(rule, [], backend.device, skip=scalar(0, backend.device))) is None


def test_lion_takes_the_sign_of_zero_and_nan_as_zero(backend):
    call = make_call("lion", [(40,)], backend.device, lr=0.25, weight_decay=0.0)
    call["params"][0].fill_(1)
    call["first"][0].zero_()
    call["grads"][0].copy_(torch.tensor([0.0, -0.0, torch.nan, 1e-30, -1e-30] * 8))
    backend.op.step(**call)
    assert call["params"][0].tolist() == [1, 1, 1, 0.75, 1.25] * 8


@pytest.mark.parametrize("rule", RULES)
def test_skip_and_dry_run_change_nothing(backend, rule):
    call = make_call(rule, [*SHAPES, (6, 7)], backend.device, torch.bfloat16, masters=True)
    call["steps"] = [scalar(2, backend.device) for _ in call["params"]]
    call["params"][-1] = call["params"][-1].t().contiguous().t()
    # Even an edit waits for a real step to reach its master.
    call["params"][1].add_(1)
    before = copy_of(call)
    for skip in (1, -1, 1e-30, torch.inf, torch.nan):
        backend.op.step(**call | {"skip": scalar(skip, backend.device)})
    backend.op.step(**call | {"dry_run": True})
    assert_same(call, before)
    for skip in (0.0, -0.0):
        step_and_check(backend.op, call | {"skip": scalar(skip, backend.device)})


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("trust", [False, True])
def test_edits_reach_a_master_unless_it_is_trusted(backend, rule, trust):
    call = make_call(rule, [(301,)] * 6, backend.device, lambda role, index: TYPES[index % 3], masters=True)
    for param in call["params"]:
        param[::3] = 2.5
    call["masters"][4] = call["masters"][5] = None
    step_and_check(backend.op, call | {"trust_masters": trust})


def test_a_parameter_with_a_trusted_master_is_only_written(backend):
    call = make_call("adam", SHAPES, backend.device, torch.bfloat16, masters=True, trust_masters=True)
    for param in call["params"]:
        param.fill_(torch.nan)
    step_and_check(backend.op, call)


def test_a_master_beyond_float16_is_not_taken_for_an_edit(backend):
    call = make_call("lion", [(37,)], backend.device, torch.float16, masters=True)
    call["params"][0].copy_(call["masters"][0].fill_(68_000))
    step_and_check(backend.op, call)
    assert call["params"][0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_ties_round_to_even(backend, dtype):
    """The masters are every number of the type, and the midpoints between them."""
    numbers = torch.arange(0x7C00 if dtype == torch.float16 else 0x7F80).short().view(dtype).double()
    numbers = torch.cat([numbers, (numbers[1:] + numbers[:-1]) / 2]).float()
    numbers = torch.cat([numbers, -numbers])
    call = make_call("lion", [numbers.shape], backend.device, dtype, masters=True, trust_masters=True, lr=0.0)
    call["masters"][0].copy_(numbers)
    backend.op.step(**call)
    assert torch.equal(call["params"][0].cpu(), numbers.to(dtype))
