"""OffloadAdamW's checkpoints, and its copies."""

import copy
import io

import pytest
import torch
from offload_support import CHUNK, Reference, assert_identical, make_params, snapshot, train

from opsmith.optim import AdamW, OffloadAdamW


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize("weights_first", [True, False])
@pytest.mark.parametrize("release", [False, True])
def test_a_resumed_run_is_bit_identical(device, weights_first, release):
    params = make_params(device)
    optimizer = OffloadAdamW(params, lr=0.01, amsgrad=True, chunk_bytes=CHUNK)
    train(params, optimizer, range(3))
    weights, checkpoint = through_a_file((torch.nn.ParameterList(params).state_dict(), optimizer.state_dict()))
    train(params, optimizer, range(3, 6))

    others = make_params(device)
    resumed = OffloadAdamW(others, chunk_bytes=4 * CHUNK, release_gradients=release)
    train(others, resumed, [9])
    loads = [
        lambda: torch.nn.ParameterList(others).load_state_dict(weights),
        lambda: resumed.load_state_dict(checkpoint),
    ]
    for load in loads if weights_first else reversed(loads):
        load()
    assert all(value.is_cpu for state in resumed.state.values() for value in state.values())
    train(others, resumed, range(3, 6))
    assert_identical(snapshot(others, resumed), snapshot(params, optimizer))


@pytest.mark.parametrize(
    ("dtype", "make_other"),
    [
        (torch.float32, torch.optim.AdamW),
        (torch.bfloat16, lambda params: AdamW(params, master_weights=True, state_dtype=torch.float32)),
    ],
    ids=["torch", "opsmith"],
)
def test_checkpoints_go_both_ways(device, dtype, make_other):
    params = make_params(device, dtype)
    reference = Reference(params, lr=0.01)
    optimizer = OffloadAdamW(params, lr=0.01, chunk_bytes=CHUNK)
    train(params, optimizer, [0, 1])
    for successor, seeds in ((make_other(params), [2, 3]), (OffloadAdamW(params, chunk_bytes=CHUNK), [4, 5])):
        successor.load_state_dict(through_a_file(optimizer.state_dict()))
        optimizer = successor
        train(params, optimizer, seeds)
    reference.train(range(6))
    reference.check(params, optimizer)


def test_a_mismatched_checkpoint_changes_nothing(device):
    params = make_params(device)
    optimizer = OffloadAdamW(params, chunk_bytes=CHUNK)
    train(params, optimizer, [0])
    checkpoint = through_a_file(optimizer.state_dict())
    checkpoint["state"][6]["exp_avg"] = torch.zeros(3, 5)
    train(params, optimizer, [1])
    before = snapshot(params, optimizer)
    with pytest.raises(ValueError, match=r"parameter 6 of group 0, exp_avg has shape \[3, 5\]"):
        optimizer.load_state_dict(checkpoint)
    assert_identical(snapshot(params, optimizer), before)


def test_state_that_a_framework_moved_comes_back(device):
    params = make_params(device)
    reference, optimizer = Reference(params), OffloadAdamW(params, chunk_bytes=CHUNK)
    train(params, optimizer, [0])
    for state in optimizer.state.values():
        state.update({key: value.to(device, torch.float64) for key, value in state.items()})
    train(params, optimizer, [1])
    reference.train([0, 1])
    reference.check(params, optimizer)


@pytest.mark.parametrize("release", [False, True])
def test_a_deep_copy_goes_on_by_itself(device, release):
    params = make_params(device)
    optimizer = OffloadAdamW(params, lr=0.01, max_grad_norm=0.1, chunk_bytes=CHUNK, release_gradients=release)
    train(params, optimizer, [0])
    others, duplicate = copy.deepcopy((params, optimizer))
    train(params, optimizer, [1, 2])
    train(others, duplicate, [1, 2])
    assert_identical(snapshot(others, duplicate), snapshot(params, optimizer))
