"""The square of a small gradient is zero in float16, so no route may leave a sum of squares in that type."""

import pytest
import torch

import opsmith

NAMES = ["AdamW", "Adam", "Adagrad"]


def run(optimizer, seeds):
    """Returns how far each weight moved."""
    (param,) = optimizer.param_groups[0]["params"]
    before = param.detach().float().clone()
    for seed in seeds:
        grad = (torch.randn(512, generator=torch.Generator().manual_seed(seed)) * 1e-4).half()
        param.grad = grad.to(param)
        optimizer.step()
    return (param.detach().float() - before).cpu()


def make(module, name, device, dtype, **options):
    options |= {"amsgrad": True} if name == "Adam" else {}
    return getattr(module, name)([torch.nn.Parameter(torch.zeros(512, device=device, dtype=dtype))], 1e-3, **options)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("state_dtype", [None, torch.float16])
@pytest.mark.parametrize("resume", [False, True])
def test_small_gradients_move_weights_as_in_float32(device, name, state_dtype, resume):
    ours = make(opsmith.optim, name, device, torch.float16, state_dtype=state_dtype)
    moved = run(ours, range(15))
    if resume:
        checkpoint, params = ours.state_dict(), ours.param_groups[0]["params"]
        ours = getattr(opsmith.optim, name)(params, state_dtype=state_dtype)
        ours.load_state_dict(checkpoint)
    moved += run(ours, range(15, 30))
    expected = run(make(torch.optim, name, "cpu", torch.float32), range(30))
    assert expected.abs().max() > 4e-3
    torch.testing.assert_close(moved, expected, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", [*NAMES, "Lion"])
def test_float16_moments_are_widened_as_they_load(device, name):
    source = make(opsmith.optim, name, device, torch.float32)
    run(source, [0])
    checkpoint = source.state_dict()
    saved = checkpoint["state"][0] = {key: value.half() for key, value in checkpoint["state"][0].items()}
    ours = make(opsmith.optim, name, device, torch.float16)
    ours.load_state_dict(checkpoint)
    (state,) = ours.state.values()
    for key in saved.keys() - {"step"}:
        torch.testing.assert_close(state[key], saved[key].float(), rtol=0, atol=0)
