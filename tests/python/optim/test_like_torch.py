"""What a user of torch.optim does gives what torch.optim gives."""

import inspect
import subprocess
import sys

import pytest
import torch
from optim_support import (
    NAMES,
    assert_alike,
    make_params,
    params_of,
    reference_class,
    set_grads,
    train,
    twins,
    two_groups,
)
from torch.optim import lr_scheduler

import opsmith


def test_a_bare_import_reaches_the_optimizers_without_loading_torch_first():
    code = "import opsmith, sys; assert 'torch' not in sys.modules; opsmith.optim.AdamW"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


@pytest.mark.parametrize("name", ["AdamW", "Adam", "Adagrad"])
def test_arguments_and_keys_are_torchs(name):
    def arguments(kind):
        return [(each.name, each.kind, each.default) for each in inspect.signature(kind).parameters.values()]

    ours, reference = twins(name, "cpu")
    assert arguments(type(ours))[: len(arguments(type(reference)))] == arguments(type(reference))
    assert ours.defaults.items() >= reference.defaults.items()
    train(ours, reference)
    assert ours.state_dict()["state"][0].keys() == reference.state_dict()["state"][0].keys()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *[(name, {}) for name in NAMES],
        *[(name, {"maximize": True, "weight_decay": 0.1, "lr": 0.02}) for name in NAMES],
        ("AdamW", {"amsgrad": True, "betas": (0.5, 0.6), "eps": 0.1}),
        ("Adam", {"amsgrad": True, "betas": (0.0, 0.5), "foreach": True}),
        ("Lion", {"betas": (0.7, 0.3), "lr": 0.1}),
        ("Adagrad", {"lr_decay": 0.3, "initial_accumulator_value": 2.0, "eps": 0.1}),
    ],
)
def test_options_and_groups(device, name, options):
    ours, reference = twins(name, device, two_groups, **options)
    train(ours, reference, steps=range(6))
    assert_alike(ours, reference)
    step = ours.state[params_of(ours)[0]]["step"]
    assert (step.item(), step.shape, step.dtype, step.device.type) == (6, (), torch.float64, device)


def test_adam_with_decoupled_decay_is_adamw(device):
    ours = opsmith.optim.Adam(make_params(device), weight_decay=0.5, decoupled_weight_decay=True, fused=True)
    reference = torch.optim.AdamW(make_params(device), weight_decay=0.5)
    train(ours, reference)
    assert_alike(ours, reference)


def test_tensor_hyperparameters_are_read_at_every_step(device):
    lr, beta = torch.tensor(0.1, dtype=torch.float64, device=device), torch.tensor([0.5], device=device)
    ours = opsmith.optim.AdamW(make_params(device), lr=lr, betas=(beta, torch.tensor(0.75)))
    reference = torch.optim.AdamW(make_params(device), lr=0.1, betas=(0.5, 0.75))
    train(ours, reference)
    lr.fill_(0.02)
    beta.fill_(0.25)
    reference.param_groups[0].update(lr=0.02, betas=(0.25, 0.75))
    train(ours, reference)
    assert_alike(ours, reference)


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, max_lr=0.1, total_steps=8),
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, T_max=4),
    ],
)
@pytest.mark.filterwarnings("error:.*lr_scheduler")
def test_schedulers(device, schedule):
    ours, reference = twins("AdamW", device, two_groups)
    for optimizer in (ours, reference):
        scheduler = schedule(optimizer)
        for seed in range(7):
            train(optimizer, steps=[seed])
            scheduler.step()
    assert_alike(ours, reference)


def test_a_closure_runs_with_gradients_on(device):
    def step(optimizer):
        def closure():
            optimizer.zero_grad()
            loss = sum(param.square().sum() for param in params_of(optimizer))
            loss.backward()
            return loss

        with torch.no_grad():
            return optimizer.step(closure)

    ours, reference = twins("AdamW", device)
    for _ in range(3):
        torch.testing.assert_close(step(ours), step(reference))
    assert_alike(ours, reference)


def test_step_hooks_run_once():
    opsmith.optim.Adam(make_params("cpu"))
    ours = opsmith.optim.AdamW(make_params("cpu"))
    seen = []
    ours.register_step_pre_hook(lambda *_: seen.append(len(ours.state)))
    ours.register_step_post_hook(lambda *_: seen.append(len(ours.state)))
    train(ours, steps=[0])
    assert seen == [0, len(params_of(ours))]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_nan_and_infinity_spread_as_in_torch(device, name, value):
    ours, reference = twins(name, device)
    for optimizer in (ours, reference):
        set_grads(optimizer, 0)
        params_of(optimizer)[1].grad[3] = value
        optimizer.step()
    assert_alike(ours, reference)
    train(ours, reference)
    torch.testing.assert_close(params_of(ours), params_of(reference), equal_nan=True)


@pytest.mark.parametrize("name", NAMES)
def test_layouts(device, name):
    def make(kind):
        torch.manual_seed(0)
        whole = torch.randn(9, 11).to(device)
        views = [torch.randn(2, 3, 4, 5).to(device, memory_format=torch.channels_last), whole[:4].t(), whole[5:, 1::2]]
        return whole, kind([torch.nn.Parameter(view) for view in views], lr=0.1)

    (our_whole, ours), (their_whole, reference) = make(getattr(opsmith.optim, name)), make(reference_class(name))
    train(ours, reference)
    assert_alike(ours, reference)
    torch.testing.assert_close(our_whole, their_whole)


def test_autograd_notices_a_step(device):
    (param,) = make_params(device, shapes=[(3,)])
    loss = param.square().sum()
    train(opsmith.optim.AdamW([param]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_compiled_step(device):
    ours, reference = twins("AdamW", device, two_groups)
    compiled = torch.compile(ours.step, backend="aot_eager")
    for seed in range(4):
        set_grads(ours, seed)
        ours.param_groups[0]["lr"] = reference.param_groups[0]["lr"] = 0.01 * (seed + 1)
        compiled()
        train(reference, steps=[seed])
    assert_alike(ours, reference)


@pytest.mark.gpu
def test_a_captured_step_follows_its_gradients_and_learning_rate():
    lr = torch.tensor(0.01, device="cuda")
    ours = opsmith.optim.AdamW(make_params("cuda"), lr=lr, max_grad_norm=1.0)
    reference = torch.optim.AdamW(make_params("cuda"), lr=0.01)
    train(ours, steps=[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ours.step()
    for seed in range(4):
        set_grads(reference, seed)
        if seed > 0:
            reference.param_groups[0]["lr"] = lr.fill_(0.02 * seed).item()
            for mine, theirs in zip(params_of(ours), params_of(reference), strict=True):
                mine.grad.copy_(theirs.grad)
            graph.replay()
        norm = torch.nn.utils.clip_grad_norm_(params_of(reference), 1.0)
        reference.step()
    assert_alike(ours, reference)
    torch.testing.assert_close(ours.grad_norm, norm)
