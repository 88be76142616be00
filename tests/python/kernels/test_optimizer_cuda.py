"""What only the GPU has: streams, graphs, and room for very large tensors."""

import pytest
import torch
from optimizer_calls import RULES, TYPES, assert_same, copy_of, flat, make_call, scalar, step_and_check

import opsmith

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_thread")]


@pytest.fixture
def op():
    torch.manual_seed(0)
    op = opsmith.load("optimizer")
    op.prepare("cuda:0")
    yield op
    torch.cuda.empty_cache()


def training_call(rule):
    shapes = [(70_001,), (33, 65), (0,), *[(50,)] * 200]
    call = make_call(rule, shapes, "cuda", lambda role, index: TYPES[index % 3], seed=4)
    call["steps"] = [scalar(index % 5, "cuda") for index in range(len(shapes))]
    return call | {"lr_factor": scalar(1, "cuda"), "grad_factor": scalar(1, "cuda"), "skip": scalar(0, "cuda")}


def clip(op, call):
    sums = torch.zeros(1024, dtype=torch.float64, device="cuda")
    op.add_squares(call["grads"], sums)
    call["grad_factor"].copy_(100 * sums.sum().rsqrt())


def test_a_side_stream(op):
    """The gradients arrive late on that stream, so a kernel on any other would find zeros."""
    call = training_call("adamw")
    expected = copy_of(call)
    clip(op, expected)
    step_and_check(op, expected)
    for grad in call["grads"]:
        grad.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        for grad, values in zip(call["grads"], expected["grads"], strict=True):
            grad.copy_(values)
        clip(op, call)
        op.step(**call)
    torch.cuda.synchronize()
    assert_same(call, expected)


@pytest.mark.parametrize("rule", RULES)
def test_a_graph_reads_gradients_factors_skip_and_steps_at_each_replay(op, rule):
    call = training_call(rule)
    eager = copy_of(call)
    for each in (call, eager):
        each["grads"][1] = each["grads"][1].t().contiguous().t()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        clip(op, call)
        op.step(**call)
    assert_same(call, eager)

    for lr_factor, skip in [(1, 0), (0.5, 1), (0.25, 0), (2, 0)]:
        for grad, twin in zip(call["grads"], eager["grads"], strict=True):
            twin.copy_(grad.normal_())
        for each in (call, eager):
            each["lr_factor"].fill_(lr_factor)
            each["skip"].fill_(skip)
        graph.replay()
        if not skip:
            clip(op, eager)
            step_and_check(op, eager)
        assert_same(call, eager)
    assert flat(call["steps"])[0] == 3


def test_overlapping_batches_are_all_complete_for_the_next_kernel(op):
    """The first batch has a large tensor, so the later ones end long before it."""
    call = make_call("adamw", [(2**25,)] + [(5,)] * 700, "cuda", steps=[scalar(2, "cuda") for _ in range(701)])
    expected = copy_of(call)
    for _ in range(3):
        for place in range(0, 701, 40):
            op.step(
                **{
                    name: value[place : place + 40] if isinstance(value, list) else value
                    for name, value in expected.items()
                }
            )
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        op.step(**call)
        op.step(**call)
    graph.replay()
    op.step(**call)
    last = call["params"][0][-1000:].clone()
    assert torch.equal(last, expected["params"][0][-1000:])
    assert_same(call, expected)


def test_squares_of_more_elements_than_32_bits_count(op):
    grad = torch.ones(2**31 + 1001, dtype=torch.bfloat16, device="cuda")
    grad[2**31 :] = 2
    sums = torch.zeros(1024, dtype=torch.float64, device="cuda")
    op.add_squares([grad], sums)
    assert sums.sum().item() == 2**31 + 4 * 1001


@pytest.mark.parametrize("expanded", [False, True])
def test_more_elements_than_32_bits_count(op, expanded):
    """Every row is the same problem. The width is prime, so an index that wraps lands in another column."""
    rows, width = 2**19, 4099
    row = make_call("lion", [(width,)], "cuda", torch.bfloat16)
    call = row | {role: [row[role][0].expand(rows, width).contiguous()] for role in ("params", "first")}
    call["grads"] = [row["grads"][0].expand(rows, width) if expanded else row["grads"][0].repeat(rows, 1)]
    op.step(**call)
    step_and_check(op, row)
    for role in ("params", "first"):
        # Four rows make whole 64-bit words, which are quicker to compare.
        words = call[role][0].view(-1, 4 * width).view(torch.int64)
        assert torch.equal(words, row[role][0].repeat(4).view(torch.int64).expand_as(words)), role
