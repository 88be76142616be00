"""Lengths, offsets, strides and threads: none may change a result, or touch memory outside a tensor."""

import itertools
import random

import instruction_sets
import pytest
import torch
from optimizer_calls import ROLES, TYPES, Guarded, assert_same, copy_of, make_call, roles_in, step_and_check

import opsmith

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"
SHORT = [(count,) for count in range(1, 131)]
LONG = [(size + extra,) for size in (1024, 4096, 16_384, 65_536) for extra in (-1, 0, 1)]
LAYOUTS = [
    {},
    {"order": (0, 2, 3, 1)},  # channels_last
    {"order": (3, 2, 1, 0)},
    {"order": (1, 0, 2, 3)},
    {"gap": 2},
    {"padding": 3},
    {"order": (2, 0, 3, 1), "gap": 3, "padding": 1},
]
SETUPS = {
    "adamw float32": {"rule": "adamw"},
    "adamw bfloat16": {"rule": "adamw", "dtype": torch.bfloat16},
    "adam+peak masters": {"rule": "adam+peak", "dtype": torch.float16, "masters": True},
    "lion float16": {"rule": "lion", "dtype": torch.float16},
    "adagrad mixed": {"rule": "adagrad", "dtype": lambda role, index: TYPES[(ROLES.index(role) + index) % 3]},
}
each_setup = pytest.mark.parametrize("setup", SETUPS.values(), ids=list(SETUPS))


def assert_layout_is_irrelevant(op, call, layout_of):
    guarded = Guarded()
    moved = call | {
        role: [guarded.place(tensor, **layout_of(role, index)) for index, tensor in enumerate(call[role])]
        for role in roles_in(call)
    }
    step_and_check(op, call)
    op.step(**moved)
    assert_same(moved, call)
    guarded.assert_intact()


@each_setup
def test_every_tail(backend, setup):
    call = make_call(shapes=SHORT + LONG, device=backend.device, **setup)
    assert_layout_is_irrelevant(backend.op, call, lambda role, index: {})


@each_setup
def test_odd_offsets(backend, setup):
    """Some parameters have every tensor off by the same amount, some have one tensor off, and some have all differ."""
    call = make_call(shapes=SHORT[::3] + LONG[:6] * 3, device=backend.device, **setup)

    def layout_of(role, index):
        place = ROLES.index(role)
        kinds = [index % 17, 1 if place == index // 3 % len(ROLES) else 0, (index + 3 * place) % 19]
        return {"offset": kinds[index % 3]}

    assert_layout_is_irrelevant(backend.op, call, layout_of)


@each_setup
def test_one_tensor_laid_out_differently(backend, setup):
    cases = list(itertools.product(ROLES, LAYOUTS[1:]))
    call = make_call(shapes=[(3, 5, 2, 7)] * len(cases), device=backend.device, **setup)
    assert_layout_is_irrelevant(backend.op, call, lambda role, i: cases[i][1] if role == cases[i][0] else {})


@each_setup
def test_all_laid_out_alike(backend, setup):
    call = make_call(shapes=[(3, 5, 9, 37)] * len(LAYOUTS), device=backend.device, **setup)
    assert_layout_is_irrelevant(backend.op, call, lambda role, index: LAYOUTS[index])


@each_setup
def test_each_laid_out_its_own_way(backend, setup):
    shapes = [(3, 5, 2, 7), (1, 4, 1, 9), (6, 1, 1, 1), (1, 1, 1, 1), (2, 0, 3, 2)] * 12 + [(5, 17, 13, 67)]
    choose = random.Random(0).choice
    call = make_call(shapes=shapes, device=backend.device, **setup)
    assert_layout_is_irrelevant(backend.op, call, lambda role, index: {**choose(LAYOUTS), "offset": choose(range(9))})


def test_twelve_axes_that_cannot_be_merged(backend):
    call = make_call("adam", [(2,) * 12], backend.device)
    assert_layout_is_irrelevant(
        backend.op, call, lambda role, index: {"order": range(11, -1, -1)} if role == "grads" else {}
    )


def test_more_axes_that_can_be_merged(backend):
    call = make_call("adam", [(2,) * 14, (2, 1) * 9], backend.device)
    assert_layout_is_irrelevant(backend.op, call, lambda role, index: {"gap": 2} if role == "grads" else {})


@each_setup
def test_expanded_gradients(backend, setup):
    sources = [(), (37,), (9, 1), (6, 1, 1), (6, 1, 37)]
    call = make_call(shapes=[(6, 9, 37)] * len(sources), device=backend.device, **setup)
    call["grads"] = [
        torch.randn(source).to(grad).expand_as(grad) for source, grad in zip(sources, call["grads"], strict=True)
    ]
    dense = copy_of(call)
    step_and_check(backend.op, dense)
    backend.op.step(**call)
    assert_same(call, dense)


@pytest.mark.parametrize("backend", instruction_sets.COMPILED, indirect=True)
@pytest.mark.parametrize("rule", ["adamw+peak", "lion", "adagrad"])
def test_threads_do_not_change_the_result(backend, rule, set_num_threads):
    shapes = [(3,), (150_001,), (0,), (301, 203), (40_003,), *[(1001,)] * 30]
    start = make_call(rule, shapes, "cpu", lambda role, index: TYPES[(index + 1) % 3], seed=1)
    start["steps"] = list(torch.arange(float(len(shapes))))
    results = []
    for threads in (1, 2, 3, 7):
        call = copy_of(start)
        call["grads"][3] = call["grads"][3].t().contiguous().t()
        set_num_threads(threads)
        backend.op.step(**call)
        set_num_threads(1)
        results.append(call)
    step_and_check(backend.op, start)
    for call in results:
        assert_same(call, start)


def test_strides_beyond_32_bits(device):
    """On the CPU the memory between the rows is never touched, so it costs nothing."""
    call = make_call("lion", [(3, 50)], device, torch.bfloat16)
    memory = torch.empty(2**31 + 200, dtype=torch.bfloat16, device=device)
    for place, role in enumerate(roles_in(call)):
        call[role] = [memory.as_strided((3, 50), (2**30 + 1, 1), 60 * place).copy_(call[role][0])]
    step_and_check(opsmith.load(OP), call)
