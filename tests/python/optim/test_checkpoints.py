"""Checkpoints: our own, torch's and DeepSpeed's."""

import copy
import io

import pytest
import torch
from optim_support import (
    NAMES,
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


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)


def resume(source, target):
    for saved, param in zip(params_of(source), params_of(target), strict=True):
        param.data.copy_(saved.data)
    target.load_state_dict(through_a_file(source.state_dict()))


def flavours(name, device):
    fuses = hasattr(torch, "_fused_adagrad_") if device == "cpu" else name != "Adagrad"
    return [{"foreach": False}, {"foreach": True}, *[{"fused": True}] * fuses]


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adagrad"])
def test_to_torch_and_back(device, name):
    def arrange(params):
        # Some of torch's fused kernels mishandle an empty tensor.
        return two_groups(params[:-1])

    options = {"lr_decay": 0.1} if name == "Adagrad" else {"amsgrad": True}
    for flavour in flavours(name, device):
        ours, theirs = twins(name, device, arrange, **options, **flavour)
        _, unbroken = twins(name, device, arrange, **options)
        train(theirs, unbroken)
        resume(theirs, ours)
        train(ours, unbroken, steps=[3, 4])
        assert_alike(ours, unbroken)
        assert {state["step"].device.type for state in ours.state_dict()["state"].values()} == {"cpu"}
        resume(ours, theirs)
        train(theirs, unbroken, steps=[5, 6])
        assert_alike(theirs, unbroken)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adagrad"])
def test_a_checkpoint_from_before_the_first_step_loads_into_torch(name):
    ours, theirs = twins(name, "cpu")
    resume(ours, theirs)
    train(ours, theirs)
    assert_alike(ours, theirs)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "extras",
    [{}, {"state_dtype": torch.float32}, {"master_weights": True}, {"stochastic_rounding": True, "max_grad_norm": 1}],
    ids=str,
)
def test_a_resumed_run_equals_an_unbroken_one(device, name, extras):
    unbroken, resumed = (
        getattr(opsmith.optim, name)(two_groups(make_params(device, torch.bfloat16)), lr=lr, **extras)
        for lr in (0.01, 0.5)
    )
    train(unbroken)
    train(resumed, steps=[9])
    resume(unbroken, resumed)
    train(unbroken, resumed, steps=range(3, 8))
    assert_unchanged(resumed, snapshot(unbroken))


def test_loaded_state_is_a_copy_laid_out_as_its_parameter(device):
    ours, theirs = twins("AdamW", device)
    param = params_of(ours)[3]
    param.data = param.data.contiguous(memory_format=torch.channels_last)
    train(theirs)
    before = snapshot(theirs)
    ours.load_state_dict(theirs.state_dict())
    assert ours.state[param]["exp_avg"].stride() == param.stride()
    assert torch.equal(ours.state[param]["exp_avg"], before[1][3]["exp_avg"])
    train(ours)
    assert_unchanged(theirs, before)


def deepspeed_checkpoint(first, second, **settings):
    """As DeepSpeedCPUAdam writes it, with float32 moments. Up to 0.19 it took amsgrad, and kept no peak."""
    group = {"lr": 0.01, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0, "bias_correction": True}
    return {
        "state": {0: {"step": 3, "exp_avg": first, "exp_avg_sq": second}},
        "param_groups": [{**group, "amsgrad": False, "params": [0], **settings}],
    }


@pytest.mark.parametrize("amsgrad", [False, True])
@pytest.mark.parametrize("bias_correction", [False, True])
def test_deepspeeds_checkpoint(device, amsgrad, bias_correction):
    (param,) = make_params(device, shapes=[(50,)])
    first, second = torch.linspace(-1, 1, 50), torch.linspace(0.1, 2, 50)
    ours = opsmith.optim.AdamW([param])
    ours.load_state_dict(deepspeed_checkpoint(first, second, amsgrad=amsgrad, bias_correction=bias_correction))
    set_grads(ours, 0)
    grad = param.grad.cpu()
    mean, square = 0.9 * first + 0.1 * grad, 0.999 * second + 0.001 * grad**2
    if amsgrad:
        square = square.maximum(second)
    if bias_correction:
        mean, square = mean / (1 - 0.9**4), square / (1 - 0.999**4)
    expected = param.detach().cpu() - 0.01 * mean / (square.sqrt() + 1e-8)
    ours.step()
    torch.testing.assert_close(param.detach().cpu(), expected, rtol=0, atol=5e-7)


@pytest.mark.parametrize(("state_dtype", "kept"), [(None, torch.float32), (torch.bfloat16, torch.bfloat16)])
def test_moments_are_narrowed_only_on_request(device, state_dtype, kept):
    (param,) = make_params(device, torch.bfloat16, shapes=[(50,)])
    moment = torch.linspace(0.1, 2, 50)
    ours = opsmith.optim.AdamW([param], state_dtype=state_dtype)
    ours.load_state_dict(deepspeed_checkpoint(moment, moment))
    torch.testing.assert_close(ours.state[param]["exp_avg_sq"].cpu(), moment.to(kept), rtol=0, atol=0)


def test_a_master_weight_that_torch_rounded_is_dropped(device):
    params = make_params(device, torch.bfloat16)
    ours, theirs = opsmith.optim.AdamW(params, master_weights=True), torch.optim.AdamW(params)
    train(ours)
    resume(ours, theirs)
    resume(theirs, ours)
    assert "master_weight" not in ours.state[params[0]]
    train(ours)
    assert torch.equal(ours.state[params[0]]["master_weight"].bfloat16(), params[0])


def test_hooks_see_the_whole_state():
    ours, theirs = twins("AdamW", "cpu")
    train(theirs)
    seen = []
    ours.register_load_state_dict_pre_hook(lambda _, wrapped: wrapped["inner"])
    ours.register_load_state_dict_post_hook(lambda _: seen.append(len(ours.state)))
    ours.register_state_dict_post_hook(lambda _, saved: seen.append(saved["opsmith_format"]))
    ours.load_state_dict({"inner": theirs.state_dict()})
    ours.state_dict()
    assert seen == [len(theirs.state), 1]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved.pop("state"), "lacks 'state'"),
        (lambda saved: saved["param_groups"].pop(), "has 1 parameter groups"),
        (lambda saved: saved["param_groups"][1]["params"].pop(), "group 1 has 2 parameters"),
        (lambda saved: saved.update(opsmith_format=2), "has format 2"),
        (lambda saved: saved["param_groups"][1].update(eps=-1), "in group 1, eps is -1"),
        (lambda saved: saved["state"][3].update(exp_avg=torch.ones(5)), r"parameter 1 of group 1, exp_avg has shape"),
        (lambda saved: saved["state"][3].update(exp_avg=None), "exp_avg is a NoneType"),
        (lambda saved: saved["state"][3].update(exp_avg=torch.ones(2, 3, 4, 5).byte()), "exp_avg is torch.uint8"),
        (lambda saved: saved["state"][3].update(step=-1), "step is -1"),
        (lambda saved: saved["state"][3].pop("exp_avg_sq"), "but this optimizer keeps"),
        (lambda saved: saved["state"][3].pop("step"), "but this optimizer keeps"),
    ],
)
def test_a_mismatched_checkpoint_changes_nothing(spoil, message):
    ours, theirs = twins("AdamW", "cpu", two_groups)
    train(ours)
    checkpoint = copy.deepcopy(ours.state_dict())
    checkpoint["param_groups"][0]["lr"] = 0.5
    spoil(checkpoint)
    train(ours)
    with pytest.raises(ValueError, match=f"(?s){message}.*\n  fix: "):
        ours.load_state_dict(checkpoint)
    train(ours)
    train(theirs, steps=[0, 1, 2] * 3)
    assert_alike(ours, theirs)


@pytest.mark.parametrize(("saver", "loader"), [("AdamW", "Lion"), ("Lion", "AdamW"), ("Adagrad", "Adam")])
def test_another_rules_checkpoint(saver, loader):
    source, _ = twins(saver, "cpu")
    train(source)
    with pytest.raises(ValueError, match="but this optimizer keeps"):
        twins(loader, "cpu")[0].load_state_dict(source.state_dict())
