"""A ZeRO checkpoint passes between DeepSpeed's own cpu_adam, which is compiled here, and ours.

That takes minutes, so pytest runs this file only when it is named.
"""

import os
import sys
from pathlib import Path

import torch
import zero_rank
from running import ONE_RANK, python


def test_a_run_that_changes_its_op_twice_matches_an_unbroken_one(no_compiler, tmp_path):
    ours = no_compiler("cpu") | ONE_RANK
    theirs = os.environ | ours | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    script = Path(__file__).with_name("resuming_rank.py")
    python(script, tmp_path, "theirs", "0", "2", env=theirs)
    python(script, tmp_path, "ours", "2", "4", env=ours)
    python(script, tmp_path, "theirs", "4", str(zero_rank.STEPS), env=theirs)
    torch.testing.assert_close(torch.load(tmp_path / "weights.pt"), zero_rank.reference(), rtol=0, atol=2e-5)
