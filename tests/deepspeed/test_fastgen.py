"""The unmodified FastGen and MII run on our ops, with no compiler and no deepspeed-kernels."""

import importlib.util
from pathlib import Path

import pytest
from running import python

import opsmith


@pytest.fixture
def run_checks(no_compiler, tmp_path):
    assert not importlib.util.find_spec("dskernels")

    def run(device, when, *checks):
        opsmith.load("fp_quantizer").prepare("cpu")
        for place in {"cpu", device}:
            opsmith.load("transformer_inference").prepare(place.replace("cuda", "cuda:0"))
        (models := tmp_path / "models").mkdir()
        output = python(Path(__file__).with_name("use_fastgen.py"), when, models, *checks, env=no_compiler(device))
        assert all(f"{check} agrees" in output for check in checks)

    return run


def test_its_engine_gives_transformers_logits_or_an_error(run_checks, device):
    run_checks(device, "after", "families", "fp6", "errors")


@pytest.mark.gpu
def test_mii_gives_transformers_greedy_tokens(run_checks):
    run_checks("cuda", "before", "mii")
