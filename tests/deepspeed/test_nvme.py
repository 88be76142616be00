"""Real DeepSpeed offloads to disk on our async_io, with no compiler."""

import re
from pathlib import Path

from running import ONE_RANK, python


def test_zero_infinity_fast_persist_and_ds_io(device, no_compiler, tmp_path):
    output = python(Path(__file__).with_name("nvme_rank.py"), tmp_path, env=no_compiler(device) | ONE_RANK)
    assert set(re.findall(r"E2E (Read|Write) Speed", output)) == {"Read", "Write"}
