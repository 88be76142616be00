"""A wrong argument is refused by name, before anything changes."""

import itertools
import math

import pytest
import torch
from optimizer_calls import ROLES, Guarded, assert_same, copy_of, make_call, scalar, step_and_check

import opsmith

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
LISTS = (*ROLES, "steps")
SCALARS = ("lr_factor", "grad_factor", "skip")


class Refusals:
    """A sound call, longer than one launch takes, whose last tensors are the ones to spoil."""

    def __init__(self, device, rule="adam+peak", last_shape=(4, 6)):
        self.op = opsmith.load(OP)
        self.call = make_call(rule, [(3,)] * 299 + [last_shape], device, masters=True)
        self.call["steps"] = [scalar(1, device) for _ in self.call["params"]]
        self.before = copy_of(self.call)

    def check(self, words, error=ValueError, **changes):
        for dry_run in (False, True):
            with pytest.raises(error, match=words):
                self.op.step(**self.call | changes | {"dry_run": dry_run})

    def check_last(self, role, tensor, words=None, error=ValueError):
        self.check(words or rf"{role}\[299\]", error, **{role: [*self.call[role][:-1], tensor]})

    def assert_nothing_changed(self):
        assert_same(self.call, self.before)
        step_and_check(self.op, self.call)


@pytest.fixture
def refusals(device):
    return Refusals(device)


def test_wrong_sizes(refusals):
    for role, shape in itertools.product(ROLES, [(4, 5), (4, 7), (6, 4), (24,), (1, 4, 6), (1, 6), (0,), ()]):
        refusals.check_last(role, refusals.call[role][-1].new_ones(shape))
    for shape in [(2,), (0,)]:
        wrong = refusals.call["steps"][0].new_zeros(shape)
        refusals.check_last("steps", wrong)
        for name in SCALARS:
            refusals.check(name, **{name: wrong})
    refusals.assert_nothing_changed()


def test_wrong_types(refusals):
    for role, dtype in itertools.product(LISTS, [torch.float64, torch.int32, torch.int16, torch.complex64]):
        refusals.check_last(role, refusals.call[role][-1].to(dtype))
    for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.int32):
        for role in ("masters", "steps"):
            refusals.check_last(role, refusals.call[role][-1].to(dtype))
        for name in SCALARS:
            refusals.check(name, **{name: refusals.call["steps"][0].to(dtype)})
    refusals.assert_nothing_changed()


def test_tensors_without_plain_memory(refusals):
    either = (TypeError, ValueError)
    refusals.check_last("grads", refusals.call["grads"][-1].to_sparse(), "dense", either)
    for role in LISTS:
        refusals.check_last(role, refusals.call[role][-1].to("meta"), "meta", either)
        if role != "masters":
            refusals.check_last(role, None, role, either)
        if role not in ("grads", "steps"):
            refusals.check_last(role, refusals.call[role][-1][:1].expand(4, 6), role)
    refusals.assert_nothing_changed()


@pytest.mark.gpu
@pytest.mark.parametrize(("home", "elsewhere"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_wrong_devices(home, elsewhere):
    refusals = Refusals(home)
    for role in LISTS:
        refusals.check_last(role, refusals.call[role][-1].to(elsewhere), "cuda")
    for name in SCALARS:
        refusals.check("cuda", **{name: scalar(0, elsewhere)})
    refusals.assert_nothing_changed()


def test_wrong_list_lengths(refusals):
    for role in LISTS[1:]:
        tensors = refusals.call[role]
        refusals.check(role, **{role: tensors[:-1]})
        refusals.check(role, **{role: [*tensors, tensors[-1].clone()]})
    for role in ("grads", "first", "second"):
        refusals.check(role, **{role: []})
    for params in ([], refusals.call["params"][:-1]):
        refusals.check(f"must have {len(params)} items", params=params)
    refusals.assert_nothing_changed()


@pytest.mark.parametrize(("rule", "own", "other"), [("lion", "first", "second"), ("adagrad", "second", "first")])
def test_state_that_is_not_the_rules(device, rule, own, other):
    refusals = Refusals(device, rule)
    refusals.check(own, **{own: []})
    for role in (other, "peak"):
        refusals.check(role, **{role: copy_of(refusals.call[own])})
    refusals.assert_nothing_changed()


def test_unknown_rules(refusals):
    for rule in ("sgd", "", "Adam", "adamw ", "ada"):
        refusals.check("rule.*lion", rule=rule)
    refusals.assert_nothing_changed()


@pytest.mark.parametrize(
    ("rule", "names"),
    [
        ("adam", ["lr", "beta1", "beta2", "eps", "weight_decay"]),
        ("adamw", ["lr", "beta1", "beta2", "eps", "weight_decay"]),
        ("lion", ["lr", "beta1", "beta2", "weight_decay"]),
        ("adagrad", ["lr", "eps", "weight_decay", "lr_decay"]),
    ],
)
def test_wrong_hyper_parameters(device, rule, names):
    refusals = Refusals(device, rule)
    for name in names:
        for value in [-1e-9, -math.inf, math.nan] + ([1.0, 1.5, math.inf] if "beta" in name else []):
            refusals.check(rf"\b{name}\b", **{name: value})
    for step in (0, -1, -(2**63)):
        # Every message starts with the function's name, which is also "step".
        refusals.check(r": .*\bstep\b", steps=[], step=step)
    refusals.assert_nothing_changed()


def test_one_tensor_in_two_roles(refusals):
    for one, other in itertools.permutations(ROLES, 2):
        refusals.check_last(one, refusals.call[other][-1].view(4, 6), r"\[299\]")
    refusals.assert_nothing_changed()


def test_a_step_count_in_another_role(device):
    refusals = Refusals(device, last_shape=())
    for role in ROLES:
        refusals.check_last("steps", refusals.call[role][-1], r"\[299\]")
    refusals.assert_nothing_changed()


def test_too_many_axes(device):
    refusals = Refusals(device, last_shape=(2,) * 13)
    refusals.check_last("grads", Guarded().place(refusals.call["grads"][-1], order=range(12, -1, -1)), "axes")
    refusals.assert_nothing_changed()


def test_parameters_that_share_memory(refusals):
    memory = refusals.call["params"][-1].view(-1)
    for shared in (memory[:3], memory[-3:]):
        refusals.check(r"must not share memory with params\[", params=[shared, *refusals.call["params"][1:]])
    refusals.assert_nothing_changed()


def test_a_count_that_cannot_be_raised():
    refusals = Refusals("cpu")
    for count in (-1, math.nan, 2**24):
        refusals.check_last("steps", scalar(count, "cpu"), "a step count must be 0 or more")
    refusals.assert_nothing_changed()
