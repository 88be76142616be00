"""`lamb` against DeepSpeed's formula in float64."""

import math

import pytest
import torch
from optimizer_calls import TYPES, Guarded

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
SETTINGS = {"step": 3, "lr": 0.21, "beta1": 0.7123, "beta2": 0.8765, "eps": 0.03, "weight_decay": 0.3}
OPTIONS = {"eps_inside_sqrt": False, "bias_correction": True, "grad_factor": 0.5, "min_ratio": 0.01, "max_ratio": 10.0}
ROLES = ("param", "grad", "first", "second")


def make_call(shape, device, dtype=torch.float32, **options):
    values = (torch.randn(shape), torch.randn(shape), torch.randn(shape), torch.rand(shape) + 0.25)
    tensors = {role: tensor.to(device) for role, tensor in zip(ROLES, values, strict=True)}
    if dtype != torch.float32:
        tensors |= {"master": tensors["param"], **{role: tensors[role].to(dtype) for role in ("param", "grad")}}
    sums = torch.full((2, 1024), math.nan, dtype=torch.float64, device=device)
    outputs = {"master": None, "sums": sums, "ratio": torch.full((1,), math.nan, device=device)}
    return SETTINGS | OPTIONS | outputs | tensors | options


def step_and_check(op, call):
    stepped = "param" if call["master"] is None else "master"
    p, g, m, v = (call[role].double() for role in (stepped, *ROLES[1:]))
    b1, b2, eps, t, scaled = call["beta1"], call["beta2"], call["eps"], call["step"], g * call["grad_factor"]
    m, v = b1 * m + (1 - b1) * scaled, b2 * v + (1 - b2) * scaled**2
    u = m / ((v + eps).sqrt() if call["eps_inside_sqrt"] else v.sqrt() + eps) + call["weight_decay"] * p
    ratio = (p.norm() / u.norm()).clamp(call["min_ratio"], call["max_ratio"]).item() if p.any() and u.any() else 1
    size = call["lr"] * (math.sqrt(1 - b2**t) / (1 - b1**t) if call["bias_correction"] else 1)
    op.lamb(**call)
    assert call["ratio"].item() == pytest.approx(ratio, rel=1e-5)
    for role, expected in {stepped: p - size * ratio * u, "grad": g, "first": m, "second": v}.items():
        torch.testing.assert_close(call[role].double(), expected, rtol=1e-5, atol=2e-6)
    assert torch.equal(call["param"], call[stepped].to(call["param"].dtype))
    return ratio


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_length_and_alignment(backend, dtype):
    for count in [0, 1, 3, 63, 64, 65, 4095, 4097, 40_003]:
        for offset in (0, 1):
            call, guarded = make_call(count, backend.device, dtype), Guarded()
            call |= {role: guarded.place(call[role], offset) for role in (*ROLES, "sums")}
            step_and_check(backend.op, call)
            guarded.assert_intact()


@pytest.mark.parametrize(
    "options", [{"eps_inside_sqrt": True}, {"bias_correction": False}, {"eps": 0.0}, {"beta1": 0.0, "step": 1}], ids=str
)
def test_options(backend, options):
    step_and_check(backend.op, make_call(1001, backend.device, **options))


@pytest.mark.parametrize(("scale", "ratio"), [(0, 1), (1e-30, 0.01), (1e-4, 0.01), (100, 10), (1e30, 10)])
def test_the_ratio_is_clamped_and_is_one_for_a_zero_norm(backend, scale, ratio):
    call = make_call(1001, backend.device, weight_decay=0.0)
    call["param"] *= scale
    assert step_and_check(backend.op, call) == ratio


def test_each_tensor_has_strides_of_its_own(backend):
    call, guarded = make_call((37, 131), backend.device, torch.float16), Guarded()
    call |= {"grad": guarded.place(call["grad"], order=[1, 0]), "master": guarded.place(call["master"], gap=2)}
    step_and_check(backend.op, call)
    guarded.assert_intact()


def test_a_large_tensor_repeats_on_any_number_of_threads(backend, set_num_threads):
    call = make_call((2**23 if backend.device == "cuda" else 2**18) + 5, backend.device)
    again = {name: value.clone() if torch.is_tensor(value) else value for name, value in call.items()}
    step_and_check(backend.op, call)
    set_num_threads(3)
    backend.op.lamb(**again)
    assert torch.equal(call["param"], again["param"])


def test_a_refused_call_changes_nothing(backend):
    call = make_call(9, backend.device)
    before = [call[role].clone() for role in ROLES]
    faults = [{"step": 0}, {"beta2": 1.0}, {"min_ratio": 11.0}, {"grad": call["grad"][:8]}, {"second": call["first"]}]
    faults += [{"sums": call["sums"][0]}, {"param": call["param"].double()}, {"second": call["second"].half()}]
    for fault in faults:
        with pytest.raises(ValueError, match=next(iter(fault))):
            backend.op.lamb(**call | fault)
    assert all(map(torch.equal, before, (call[role] for role in ROLES)))
