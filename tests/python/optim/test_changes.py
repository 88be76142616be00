"""Whatever a user changes between steps, the next step sees."""

import weakref

import pytest
import torch
from optim_support import assert_alike, make_params, params_of, set_grads, train, twins, two_groups

import opsmith


def replace_a_moment(optimizer, param):
    optimizer.state[param]["exp_avg"] = torch.ones_like(param)


def replace_a_step_count(optimizer, param):
    optimizer.state[param]["step"] = torch.tensor(40.0)


def replace_a_state(optimizer, param):
    optimizer.state[param] = {key: value * 2 for key, value in optimizer.state[param].items()}


def empty_a_state(optimizer, param):
    optimizer.state[param].clear()


def reorder_the_states(optimizer, param):
    optimizer.state[param] = optimizer.state.pop(param)


def clear_all_state(optimizer, _):
    optimizer.state.clear()


def replace_data(_, param):
    param.data = param.data * 2


def replace_a_parameter(optimizer, param):
    """An equal one, which == would not tell from the old."""
    optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(param.detach().clone())


def grow_a_parameter(optimizer, param):
    grown = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.cat([param.detach()] * 2))
    optimizer.state[grown] = {k: torch.cat([v, v]) if v.ndim else v for k, v in optimizer.state.pop(param).items()}


def reverse_a_list(optimizer, _):
    optimizer.param_groups[0]["params"] = optimizer.param_groups[0]["params"][::-1]


def move_to_the_next_group(optimizer, _):
    optimizer.param_groups[1]["params"].insert(0, optimizer.param_groups[0]["params"].pop())


def add_a_group(optimizer, param):
    optimizer.add_param_group({"params": make_params(param.device, shapes=[(4,)]), "amsgrad": True})


@pytest.mark.parametrize(
    "change",
    [
        replace_a_moment,
        replace_a_step_count,
        replace_a_state,
        empty_a_state,
        reorder_the_states,
        clear_all_state,
        replace_data,
        replace_a_parameter,
        grow_a_parameter,
        reverse_a_list,
        move_to_the_next_group,
        add_a_group,
    ],
)
def test_a_change_between_steps(device, change):
    ours, reference = twins("AdamW", device, two_groups)
    train(ours, reference)
    for optimizer in (ours, reference):
        change(optimizer, params_of(optimizer)[0])
    train(ours, reference)
    assert_alike(ours, reference)


def test_gradients_that_come_and_go(device):
    ours, reference = twins("AdamW", device, two_groups)
    for seed, absent in enumerate([[0], [0], [3], [], [0, 1], [0, 1, 2, 3, 4], [1, 3]]):
        for optimizer in (ours, reference):
            set_grads(optimizer, seed)
            for index in absent:
                params_of(optimizer)[index].grad = None
            optimizer.step()
        assert_alike(ours, reference)
        assert len(ours.state) == len(reference.state)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize(
    "arrange",
    [
        lambda params: [params[0], params[1], params[0]],
        lambda params: [params[0], torch.nn.Parameter(params[0].data), params[1]],
        lambda params: two_groups([params[0], params[1], torch.nn.Parameter(params[0].data), *params[2:]]),
    ],
    ids=["listed twice", "shared in a group", "shared between groups"],
)
def test_shared_memory_is_stepped_in_turn(device, arrange):
    ours, reference = twins("Adam", device, arrange, lr=0.1, weight_decay=0.5, foreach=False)
    train(ours, reference)
    assert_alike(ours, reference)


def test_memory_that_comes_to_be_shared(device):
    ours, reference = (
        kind(make_params(device, shapes=[(200_000,)] * 2), lr=0.1, weight_decay=0.5, eps=0.1, foreach=False)
        for kind in (opsmith.optim.Adam, torch.optim.Adam)
    )
    for optimizer in (ours, reference):
        train(optimizer, steps=[0])
        params_of(optimizer)[1].data = params_of(optimizer)[0].data
        train(optimizer, steps=[1, 2])
    assert_alike(ours, reference)


def test_nothing_keeps_old_gradients_or_state_alive():
    ours, _ = twins("AdamW", "cpu")
    train(ours)
    param = params_of(ours)[0]
    watched = [weakref.ref(param.grad), weakref.ref(ours.state[param]["exp_avg"])]
    ours.zero_grad()
    ours.state.clear()
    assert [each() for each in watched] == [None, None]


@pytest.mark.gpu
def test_state_follows_parameters_between_devices():
    ours, reference = twins("AdamW", "cpu", extras={"max_grad_norm": 1e9})
    for places in (["cpu"] * 5, ["cuda"] * 5, ["cuda", "cpu", "cuda", "cpu", "cpu"], ["cpu"] * 5):
        ours.zero_grad()
        for param, place in zip(params_of(ours), places, strict=True):
            param.data = param.data.to(place)
        train(ours, reference)
        assert [ours.state[param]["exp_avg"].device.type for param in params_of(ours)] == places
        torch.testing.assert_close(ours.grad_norm.cpu(), torch.nn.utils.clip_grad_norm_(params_of(reference), 1e9))
    assert_alike(ours, reference)
