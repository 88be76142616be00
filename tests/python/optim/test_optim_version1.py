"""What the first release saved after three steps, with the weights that it reached three steps later.

Users have such files, so never make them anew.
"""

from pathlib import Path

import pytest
import torch

import opsmith

FOLDER = Path(__file__).parents[2] / "data" / "version1" / "optim"
CASES = [
    "adagrad",
    "adam_amsgrad",
    "adamw",
    "adamw_bfloat16_stochastic",
    "adamw_float16_moments",
    "adamw_master_weights",
    "lion",
    "offload",
    "offload_released",
]


def assert_goes_on(optimizer, record):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for index, param in enumerate(params):
        saved = record["checkpoint"]["state"][index]
        torch.testing.assert_close(optimizer.state[param], saved, rtol=0, atol=0, check_dtype=False, check_device=False)
    for grads in record["later_grads"]:
        torch.autograd.backward(params, [grad.to(params[0].device) for grad in grads])
        optimizer.step()
        optimizer.zero_grad()
    for param, before, later in zip(params, record["params"], record["later_params"], strict=True):
        assert not torch.equal(before, later)
        if param.dtype == torch.float16:
            # The first release went on rounding these moments to float16.
            assert optimizer.state[param]["exp_avg_sq"].dtype == torch.float32
            torch.testing.assert_close(param.detach().cpu(), later, rtol=2e-3, atol=1e-4)
        else:
            torch.testing.assert_close(param.detach().cpu(), later, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_resumes(device, case):
    record = torch.load(FOLDER / f"{case}.pt", weights_only=True)
    groups = [{"params": [torch.nn.Parameter(param.to(device, copy=True))]} for param in record["params"]]
    optimizer = getattr(opsmith.optim, record["kind"])(groups, **record["options"])
    optimizer.load_state_dict(record["checkpoint"])
    assert_goes_on(optimizer, record)


@pytest.mark.parametrize("case", CASES)
def test_a_pickled_optimizer_resumes(case):
    optimizer = torch.load(FOLDER / f"{case}.pickled.pt", weights_only=False)
    assert_goes_on(optimizer, torch.load(FOLDER / f"{case}.pt", weights_only=True))


@pytest.mark.parametrize("name", ["AdamW", "OffloadAdamW"])
def test_a_later_version_is_refused(name):
    kind = getattr(opsmith.optim, name)
    optimizer = kind([torch.nn.Parameter(torch.ones(1))])
    assert optimizer.state_dict()["opsmith_format"] == optimizer.__getstate__()["opsmith_format"] == 1
    for load in (optimizer.load_state_dict, kind.__new__(kind).__setstate__):
        with pytest.raises(ValueError, match=r"(?s)has format 2.*upgrade opsmith"):
            load({"opsmith_format": 2})
