"""LAMB under DeepSpeed's engine."""

from pathlib import Path

from running import ONE_RANK, python


def test_the_engine_trains_as_the_formula_does(device, no_compiler, tmp_path):
    python(Path(__file__).with_name("lamb_rank.py"), tmp_path, env=no_compiler(device) | ONE_RANK)
