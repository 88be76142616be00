"""Stochastic rounding. Seeds are fixed, and each bound is wide enough for any fair source of bits."""

import itertools

import pytest
import torch
from optimizer_calls import RULES, Guarded, assert_same, copy_of, flat, make_call, reference, roles_in, scalar, spacing

import opsmith

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
COUNT = 2**15
# With these, the results lie well between two bfloat16 numbers.
SETTINGS = {"lr": 0.245, "seed": 0, "bias_correction": False}
VALUES = {"params": 1.5, "grads": 0.625, "first": -0.75, "second": 1.125, "peak": 0.5}
SPACING = 2.0**-7  # of bfloat16 from 1 to 2


def uniform_call(rule, device, shapes=((COUNT,),), **options):
    """Every element is the same problem at every step, so only the roundings differ."""
    call = make_call(rule, shapes, device, torch.bfloat16, **SETTINGS | options)
    for role in roles_in(call):
        for tensor in call[role]:
            tensor.fill_(VALUES[role])
    return call


def stepped(op, call):
    op.step(**call)
    return call


def assert_unbiased(actual, exact, gap):
    below = (exact / gap).floor() * gap
    assert ((actual == below) | (actual == below + gap)).all()
    chance = ((exact - below) / gap).mean()
    sampling_error = (chance * (1 - chance) / len(actual)).sqrt()
    assert abs((actual > below).double().mean() - chance) <= 5 * sampling_error + 1e-4


@pytest.mark.parametrize("rule", RULES)
def test_parameters_and_moments_go_to_a_neighbour_without_bias(backend, rule):
    call = uniform_call(rule, backend.device)
    exact, _ = reference(call)
    backend.op.step(**call)
    for role, wanted in exact.items():
        assert_unbiased(flat(call[role]), wanted, spacing(wanted, call[role]))


@pytest.mark.parametrize("start", [1.5, -1.5, 2.0])
def test_the_chance_follows_the_distance(backend, start):
    for fraction in (1 / 512, 0.1, 0.5, 0.75, 511 / 512):
        call = uniform_call("lion", backend.device, lr=fraction * SPACING, weight_decay=0.0)
        call["params"][0].fill_(start)
        call["first"][0].fill_(1)
        exact = torch.tensor(start - fraction * SPACING, dtype=torch.float64)
        assert_unbiased(flat(stepped(backend.op, call)["params"]), exact, SPACING)


def test_exact_values_are_kept(backend):
    every_value = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    for seed in range(4):
        call = uniform_call("lion", backend.device, [every_value.shape], lr=0.0, beta2=0.0, seed=seed)
        call["params"][0].copy_(every_value)
        call["grads"][0].copy_(every_value)
        assert_same(stepped(backend.op, call), {"params": [every_value], "first": [every_value]}, ["params", "first"])


@pytest.mark.parametrize("seed", [-1, 0])
def test_no_nan_is_rounded_into_a_number(backend, seed):
    """A carry out of a full mantissa would make zero, and dropping the low bits infinity."""
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001, 0x7FC00000] * 50, dtype=torch.int32).view(torch.float32)
    call = uniform_call("adam", backend.device, [nans.shape], seed=seed) | {"grads": [nans.to(backend.device)]}
    backend.op.step(**call)
    assert flat(call["params"] + call["first"] + call["second"]).isnan().all()


def test_other_types_and_parameters_with_masters_round_to_nearest(backend):
    types = [torch.float32, torch.float16, torch.bfloat16]
    call = make_call("adamw", [(500,)] * 3, backend.device, lambda role, index: types[index], masters=True)
    call["masters"][0] = call["masters"][1] = None
    seeded = stepped(backend.op, copy_of(call) | {"seed": 3})
    backend.op.step(**call)
    assert_same(seeded, call, ["params", "masters"])
    for role in ("first", "second"):
        assert [torch.equal(*pair) for pair in zip(seeded[role], call[role], strict=True)] == [True, True, False]


def test_roundings_are_uncorrelated(backend):
    """At every lag, since one stream of bits that is only shifted would pass a plain correlation."""
    draws = {}
    variants = [{}, {"step": 4}, {"seed": 1}, {"seed": 1, "step": 2}, {"seed": 2**32}, {"seed": 2**63 - 1}]
    for options in variants:
        call = stepped(backend.op, uniform_call("adamw", backend.device, [(COUNT,)] * 2, **options))
        for role, index in [("params", 0), ("params", 1)] + ([] if options else [("first", 0), ("second", 0)]):
            values = flat([call[role][index]])
            assert 0.1 < (values == values.max()).double().mean() < 0.9, role
            draws[f"{role}[{index}] {options}"] = torch.fft.rfft(((values - values.mean()) / values.std()).float())
    for one, other in itertools.combinations_with_replacement(draws, 2):
        correlation = torch.fft.irfft(draws[one] * draws[other].conj())[int(one == other) :] / COUNT
        assert correlation.abs().max() < 7 / COUNT**0.5, f"{one} and {other}"


def test_every_tensor_of_a_long_list_has_its_own_roundings(backend):
    call = stepped(backend.op, uniform_call("adamw", backend.device, [(256,)] * 600))
    assert len(torch.stack(call["params"]).float().cpu().unique(dim=0)) == 600


def test_a_long_tensor_does_not_repeat_its_roundings(backend):
    call = stepped(backend.op, uniform_call("adamw", backend.device, [(1024, 256)]))
    assert len(call["params"][0].float().cpu().unique(dim=0)) == 1024


def test_roundings_repeat_on_every_back_end(backend, monkeypatch):
    """This arithmetic is exact, so a fused multiply-add changes nothing."""
    options = {"shapes": [(77,), (COUNT + 5,)], "lr": SPACING / 2, "weight_decay": 0.0, "beta2": 1 - 2.0**-9, "seed": 9}
    once, again = (stepped(backend.op, uniform_call("lion", backend.device, **options)) for _ in range(2))
    assert len(flat(once["params"]).unique()) == len(flat(once["first"]).unique()) == 2
    assert_same(once, again)
    monkeypatch.setenv("OPSMITH_CPU", "baseline")
    assert_same(once, stepped(opsmith.load(OP), uniform_call("lion", "cpu", **options)))


def test_roundings_depend_on_nothing_else(backend):
    """Not on the other tensors, the address, the shape, any layout but the parameter's, or how the step is given."""
    plain = stepped(backend.op, uniform_call("adamw", backend.device, [(5,), (70 * 300,)], step=8))
    call = uniform_call("adamw", backend.device, [(0,), (300, 70), (9,)], step=1)
    call["steps"] = [scalar(taken, backend.device) for taken in (0, 7, 2)]
    guarded = Guarded()
    call["params"][1] = guarded.place(call["params"][1], offset=3, order=(1, 0))
    call["first"][1] = guarded.place(call["first"][1], gap=2)
    backend.op.step(**call)
    for role in ("params", "first", "second"):
        assert torch.equal(call[role][1].t().flatten(), plain[role][1]), role
    guarded.assert_intact()


def test_updates_that_nearest_rounding_loses_add_up(backend):
    steps, count, chance = 320, 2048, 1 / 32
    results = {}
    for seed in (-1, 0):
        call = uniform_call("lion", backend.device, [(count,)], lr=chance * SPACING, weight_decay=0.0, seed=seed)
        call["first"][0].fill_(1)
        call["steps"] = [scalar(0, backend.device)]
        for _ in range(steps):
            backend.op.step(**call)
        results[seed] = (VALUES["params"] - flat(call["params"])) / SPACING
    assert (results[-1] == 0).all()
    # The moves of each element are binomial only if its steps are independent.
    variance = steps * chance * (1 - chance)
    assert results[0].mean().item() == pytest.approx(steps * chance, abs=5 * (variance / count) ** 0.5)
    assert results[0].var().item() == pytest.approx(variance, rel=0.2)
