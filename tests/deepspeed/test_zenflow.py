"""ZenFlow's functions, under DeepSpeed's engine and alone."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from running import ONE_RANK, python

from opsmith.deepspeed.op_module import OpModule

# lr, beta1, beta2, eps, weight_decay and bias_correction, for two groups.
SETTINGS = [[0.5, 0.25], [0.9] * 2, [0.99] * 2, [0.0] * 2, [0.0] * 2, [1] * 2]


def test_the_engine_trains_and_outlives_its_worker(device, no_compiler, tmp_path):
    python(Path(__file__).with_name("zenflow_rank.py"), tmp_path, env=no_compiler(device) | ONE_RANK)


@pytest.fixture
def pair():
    """A module, a control block's address and a worker with two groups, whose two gradients are 1 and -1."""
    op = OpModule("cpu_adam")
    control = torch.zeros(op.zenflow_adam_ctrl_size(), dtype=torch.uint8)
    op.zenflow_adam_ctrl_init(control.data_ptr(), 2)
    op.create_adam(7)
    worker, stale = op.zenflow_adam_create(7, range(torch.get_num_threads())), []
    for dtype in (torch.float32, torch.bfloat16):
        param, *moments, snapshot = torch.zeros(6, 70, dtype=dtype)
        op.zenflow_adam_register_group(worker, param, param + 1, param - 1, *moments, snapshot)
        stale.append(snapshot)
    yield op, control.data_ptr(), worker, stale


def test_steps_queue_up_and_completions_are_counted(pair):
    op, control, worker, stale = pair
    # The first step with each set of moments moves by lr against its gradient. The second has half that lr.
    op.zenflow_adam_submit(control, 0, 1, *SETTINGS)
    op.zenflow_adam_submit(control, 1, 1, [0.25, 0.125], *SETTINGS[1:])
    assert not op.zenflow_adam_wait(control, 0.01)
    op.zenflow_adam_ctrl_exit(control)
    op.zenflow_adam_run_worker(worker, control)
    assert [op.zenflow_adam_wait(control, 0) for _ in range(3)] == [True, True, False]
    torch.testing.assert_close(stale, [torch.full((70,), -0.25), torch.full((70,), -0.125, dtype=torch.bfloat16)])


def test_a_failed_or_absent_worker_is_an_error(pair):
    op, control, worker, _ = pair
    with pytest.raises(ValueError, match="six lists of 2"):
        op.zenflow_adam_submit(control, 0, 1, [0.5], *SETTINGS[1:])
    op.zenflow_adam_submit(control, 0, 0, *SETTINGS)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(op.zenflow_adam_run_worker, worker, control)
        with pytest.raises(RuntimeError, match="ended before"):
            op.zenflow_adam_wait(control, 300)
    assert "step must be 1 or more" in str(running.exception())
    with pytest.raises(RuntimeError, match="steps behind"):
        for _ in range(8):
            op.zenflow_adam_submit(control, 0, 1, *SETTINGS)
