"""Libraries that look for DeepSpeed find the stand-in, and go on working."""

import sys
from pathlib import Path

import pytest
from environments import run


@pytest.mark.parametrize("when", ["before", "after"])
def test_accelerate_trainer_and_peft_train_beside_it_and_are_refused_zero(when, tmp_path):
    result = run(sys.executable, Path(__file__).with_name("use_libraries.py"), when, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
