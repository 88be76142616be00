"""The text, Markdown and JSON forms, and facts fed back."""

import json
import re
from pathlib import Path

import pytest

from .helpers import opsmith, report, row

MACHINES = sorted((Path(__file__).parents[2] / "machines").glob("*.json"))


def save(facts, path=Path("facts.json")):
    path.write_text(json.dumps(facts))
    return path


def test_a_wrong_cuda_home_is_named_even_with_no_gpu(op):
    text = opsmith("report", op, CUDA_HOME="/no/such\x1b[2Jfolder").stdout
    assert re.search(r"CUDA_HOME=/no/such\S+folder  unusable: ", text)
    assert "\x1b" not in text


def test_markdown_hides_the_user_and_unrelated_variables(op, tmp_path):
    home = tmp_path / "people" / "zelda"
    variables = {
        "HOME": home,
        "USER": "zelda",
        "CUDA_HOME": home / "```",
        "CUDA_PATH": "/data/zelda_2",
        "KEY": "hush",
    }
    text = opsmith("report", op, "--markdown", "--verbose", CC="zelda", **variables).stdout
    assert "zelda" not in text
    assert "people" not in text
    assert "hush" not in text
    assert "CUDA_HOME=~/```" in text
    assert "CUDA_PATH=/data/<user>_2" in text
    assert "\n````text\n" in text


def test_the_facts_in_a_bug_report_give_the_same_verdicts(op, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0")
    facts = json.loads(re.search(r"```json\n(.*)\n```", opsmith("report", op, "--markdown").stdout)[1])
    assert row(facts, "cuda")["status"] == "buildable"
    assert report(op, "--facts", save(facts), PATH="", TORCH_CUDA_ARCH_LIST="")["ops"] == facts["ops"]


def test_a_machine_that_needed_no_trial_is_judged_by_its_versions(op):
    opsmith("build", op)
    cpu = row(report(op, "--facts", save(report(op))), "cpu")
    assert cpu["status"] == "buildable"
    assert "no trial is on record" in cpu["reason"]


def test_eight_cards_fit_one_screen(op):
    facts = report(op)
    facts["machine"]["nvml"]["cards"] = [{"name": "H100", "capability": "9.0"}] * 8
    assert opsmith("report", op, "--facts", save(facts)).stdout.count("unavailable, InfoROM") == 8
    assert "power" not in opsmith("report", op, "--facts", save(facts)).stdout
    assert opsmith("report", op, "--facts", save(facts), "--verbose").stdout.count("power unavailable") == 8


def test_edited_facts_change_the_verdict(op):
    facts = report(op, TORCH_CUDA_ARCH_LIST="8.0")
    facts["machine"]["driver"] = {"cuda_version": "11.4", "gpus": [{"name": "A100", "capability": "8.0"}]}
    cuda = row(report(op, "--facts", save(facts)), "cuda")
    assert cuda["status"] == "unavailable"
    assert "too new for the driver, which runs CUDA 11.4" in cuda["reason"]
    assert cuda["fix"].startswith("update the NVIDIA driver")


@pytest.mark.parametrize(
    ("facts", "complaint"),
    [
        ([], 'no "machine"'),
        ({"format": 2, "machine": {}}, "a later opsmith"),
        ({"format": 1, "machine": {}, "trials": [3]}, '"trials"'),
        ({"format": 1, "machine": {"tools": {"compilers": 3}}}, "compilers"),
    ],
)
def test_wrong_facts_are_refused(facts, complaint):
    result = opsmith("report", "--facts", save(facts))
    assert result.returncode == 1
    assert "facts.json" in result.stderr
    assert complaint in result.stderr


@pytest.mark.parametrize("machine", MACHINES, ids=lambda path: path.stem)
def test_the_verdict_on_each_recorded_pair_is_what_its_real_build_did(machine):
    recorded = json.loads(machine.read_text())["pairs"]
    judged = report("--facts", machine, "--verbose")["pairs"]
    assert [(pair["nvcc"], pair["compiler"], pair["problem"] is None) for pair in judged] == [
        (pair["nvcc"], pair["compiler"], pair["really_builds"]) for pair in recorded
    ]


def test_the_recorded_machines_hold_both_outcomes():
    pairs = [pair for machine in MACHINES for pair in json.loads(machine.read_text())["pairs"]]
    assert {pair["really_builds"] for pair in pairs} == {True, False}
