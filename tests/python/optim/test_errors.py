"""Bad input is named, changes nothing, and does not spoil the next step."""

import pytest
import torch
from optim_support import (
    assert_alike,
    assert_unchanged,
    make_params,
    params_of,
    set_grads,
    snapshot,
    train,
    twins,
    two_groups,
)

import opsmith

BAD_SETTINGS = [
    ({"lr": -1}, "lr is -1"),
    ({"lr": float("nan")}, "lr is nan"),
    ({"lr": "1e-3"}, "lr is '1e-3'"),
    ({"lr": torch.ones(2)}, "lr is tensor"),
    ({"betas": (0.9, 1.0)}, r"betas\[1\] is 1.0"),
    ({"betas": 0.9}, "betas is 0.9"),
    ({"eps": None}, "eps is None"),
    ({"weight_decay": float("inf")}, "weight_decay is inf"),
    ({"differentiable": True}, "differentiable is True"),
]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *BAD_SETTINGS,
        ({"state_dtype": torch.float64}, "state_dtype is torch.float64"),
        ({"max_grad_norm": 0}, "max_grad_norm is 0"),
        ({"max_grad_norm": -1.0}, "max_grad_norm is -1"),
        ({"seed": 1.5}, "seed is 1.5"),
        ({"lr_decay": -1}, "lr_decay is -1"),
        ({"initial_accumulator_value": -1}, "initial_accumulator_value is -1"),
    ],
)
def test_a_bad_argument(options, message):
    kind = opsmith.optim.Adagrad if options.keys() & {"lr_decay", "initial_accumulator_value"} else opsmith.optim.AdamW
    with pytest.raises(ValueError, match=f"(?s){message}.*\n  fix: "):
        kind(make_params("cpu"), **options)


@pytest.mark.parametrize(("options", "message"), BAD_SETTINGS)
@pytest.mark.parametrize("steps", [0, 2])
def test_a_bad_setting_in_the_last_group(options, message, steps):
    ours, _ = twins("AdamW", "cpu", two_groups)
    train(ours, steps=range(steps))
    before = snapshot(ours)
    ours.param_groups[1].update(options)
    with pytest.raises(ValueError, match=f"in group 1, {message}"):
        train(ours)
    assert_unchanged(ours, before)


@pytest.mark.parametrize(("index", "name"), [(1, "parameter 1 of group 0"), (3, "parameter 1 of group 1")])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("limit", [None, 1e9])
def test_a_sparse_gradient(device, index, name, steps, limit):
    ours, reference = twins("AdamW", device, two_groups, extras={"max_grad_norm": limit})
    train(ours, reference, steps=range(steps))
    before = snapshot(ours)
    set_grads(ours, 0)
    params_of(ours)[index].grad = params_of(ours)[index].grad.to_sparse()
    with pytest.raises(ValueError, match=f"cannot step {name}: .*its gradient"):
        ours.step()
    assert_unchanged(ours, before)
    train(ours, reference)
    assert_alike(ours, reference)


@pytest.mark.parametrize("spoil", [lambda moment: moment[:-1], lambda moment: moment.double(), torch.Tensor.tolist])
def test_a_moment_that_does_not_fit(device, spoil):
    ours, _ = twins("AdamW", device, two_groups)
    train(ours)
    state = ours.state[params_of(ours)[1]]
    state["exp_avg_sq"] = spoil(state["exp_avg_sq"])
    before = snapshot(ours)
    with pytest.raises((TypeError, ValueError), match=r"parameter 1 of group 0: .*exp_avg_sq"):
        train(ours)
    assert_unchanged(ours, before)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
def test_a_parameter_of_another_type(device, dtype):
    ours, reference = twins("AdamW", device)
    ours.param_groups[0]["param_names"] = list("abcde")
    param = params_of(ours)[3]
    original, param.data = param.data, param.data.to(dtype)
    with pytest.raises(TypeError, match=rf"parameter 3 \('d'\) of group 0: it is {dtype}"):
        train(ours)
    assert not ours.state
    ours.zero_grad()
    param.data = original
    train(ours, reference)
    assert_alike(ours, reference)


def test_a_parameter_without_memory():
    ours = opsmith.optim.AdamW(make_params("meta"))
    with pytest.raises(ValueError, match="parameter 0 of group 0"):
        train(ours)
    assert not ours.state


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_first_step_cannot_be_captured():
    ours, reference = twins("AdamW", "cuda")
    set_grads(ours, 0)
    with pytest.raises(ValueError, match="take one step before"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        ours.step()
    train(ours, reference)
    assert_alike(ours, reference)
