"""Real DeepSpeed trains on our ops where it could not build its own."""

import json
import subprocess
import sys

import pytest
import torch
import zero_rank


@pytest.mark.parametrize(("accelerator", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_zero_matches_one_process_adamw(accelerator, ranks, no_compiler, tmp_path):
    runs = [(stage, offload) for stage in (2, 3) for offload in (True, False)]
    environment = no_compiler(accelerator) | {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    command = [sys.executable, zero_rank.__file__, tmp_path, json.dumps(runs)]
    processes = [
        subprocess.Popen(command, env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(ranks)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0] * ranks
    finally:
        for process in processes:
            process.kill()

    expected = dict.fromkeys(runs, zero_rank.reference())
    for rank in range(ranks):
        trained = dict(zip(runs, torch.load(tmp_path / f"{rank}.pt"), strict=True))
        torch.testing.assert_close(trained, expected, rtol=0, atol=2e-5)
