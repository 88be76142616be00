"""DeepSpeed hands out our ops, whenever the drop-in is enabled."""

import json
import re
from pathlib import Path

import pytest
from running import python

# DeepSpeed's name for each op of ours.
OURS = dict.fromkeys(["cpu_adam", "fused_adam", "cpu_lion", "fused_lion", "fused_lamb", "cpu_adagrad"], "optimizer") | {
    name: name for name in ("evoformer_attn", "fp_quantizer", "quantizer", "async_io")
}
OURS |= dict.fromkeys(["inference_core_ops", "ragged_device_ops", "ragged_ops", "cutlass_ops"], "transformer_inference")
COLUMNS = {"ready": ("YES", "OKAY"), "buildable": ("NO", "OKAY"), "unavailable": ("NO", "NO")}
DS_REPORT = "import opsmith; opsmith.deepspeed.enable(); from deepspeed.env_report import op_report; op_report()"


def check_against_the_docs(names):
    """Their table has every op of ds_report, and says whose it is."""
    page = (Path(__file__).parents[2] / "docs/deepspeed.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"^\| (`.*?`) \| (opsmith|DeepSpeed) \|", page.split("\n## Ops\n")[1].split("\n#")[0], re.MULTILINE
    )
    owners = {name: owner for cell, owner in rows for name in re.findall(r"`(\w+)`", cell)}
    assert set(names) <= owners.keys()
    assert {name for name, owner in owners.items() if owner == "opsmith"} == {*OURS, "pin_memory", "utils"}


def check_against_our_report(ds_report, environment):
    """Returns our row for each of DeepSpeed's names."""
    report = json.loads(python("-m", "opsmith", "report", "--json", env=environment))
    rows = {(row["name"], row["backend"]): row for row in report["ops"]}
    device = environment["DS_ACCELERATOR"]
    ours = {name: rows[op, "cpu" if name.startswith(("cpu_", "async_")) else device] for name, op in OURS.items()}
    table = re.findall(r"^(\w+) \.+ \S*\[(YES|NO)\]\S* \.+ \S*\[(OKAY|NO)\]", ds_report, re.MULTILINE)
    theirs = {name: (installed, compatible) for name, installed, compatible in table if name in OURS}
    assert theirs == {name: COLUMNS[row["status"]] for name, row in ours.items()}
    check_against_the_docs(name for name, _, _ in table)
    return ours


@pytest.mark.parametrize("when", ["before", "after"])
def test_its_classes_run_on_our_ops_and_its_report_shows_them(when, device, no_compiler):
    environment = no_compiler(device)
    report = python(Path(__file__).with_name("use_builders.py"), when, env=environment)
    assert check_against_our_report(report, environment)["fused_adam"]["status"] == "ready"


def test_its_report_says_why_an_op_is_unavailable(no_compiler):
    environment = no_compiler("cpu") | {"DS_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    del environment["TORCH_CUDA_ARCH_LIST"]
    report = python("-c", DS_REPORT, env=environment)
    ours = check_against_our_report(report, environment)
    assert (ours["cpu_adam"]["status"], ours["fused_adam"]["status"]) == ("ready", "unavailable")
    assert f"fused_adam: {ours['fused_adam']['reason']}\n  fix: {ours['fused_adam']['fix']}" in report


def test_no_probe_shows_what_a_compiler_says(no_compiler, tmp_path):
    compiler = tmp_path / "bin" / "cc"
    compiler.write_text(f"#!/bin/sh\necho NOISE; echo NOISE >&2; : >{tmp_path / 'probed'}; exit 1\n")
    compiler.chmod(0o755)
    environment = no_compiler("cpu") | {"DS_ACCELERATOR": "cuda", "CC": str(compiler), "CUDA_HOME": str(tmp_path)}
    report = python("-c", f"import os; os.dup2(1, 2); {DS_REPORT}", env=environment)
    assert (tmp_path / "probed").exists() and re.search(r"^gds \.+ .*\[NO\]", report, re.MULTILINE)
    assert not re.search("NOISE|libaio|cufile|test\\.c", report)


def test_importing_deepspeed_waits_for_no_report():
    script = """
import sys, opsmith
sys.addaudithook(lambda event, arguments: event == "subprocess.Popen" and print("started", arguments[1]))
opsmith.deepspeed.enable()
import deepspeed
print("imported")
deepspeed.ops.op_builder.CPUAdamBuilder().is_compatible()
"""
    before, after = python("-c", script).split("imported\n")
    assert "'report'" not in before and "'report'" in after


def test_enabling_imports_nothing_else_and_adds_one_finder():
    script = """
import sys
modules, finders = set(sys.modules), len(sys.meta_path)
import opsmith
opsmith.deepspeed.enable()
opsmith.deepspeed.enable()
print(len(sys.meta_path) - finders, *sorted(set(sys.modules) - modules))
"""
    assert python("-c", script).split() == ["1", "opsmith", "opsmith.deepspeed", "opsmith.errors"]


@pytest.mark.parametrize(("version", "builder"), [("0.13.5", "theirs"), ("0.14.0+abc", "CPUAdamBuilder")])
def test_versions_before_0_14_keep_their_builders(version, builder, tmp_path):
    files = {
        "__init__.py": "def init_inference(model): pass",
        "git_version_info_installed.py": f"version = {version!r}",
        "accelerator/__init__.py": "",
        "accelerator/cpu_accelerator.py": "class CPU_Accelerator:\n"
        "    _name = 'cpu'\n"
        "    get_op_builder = create_op_builder = lambda self, name: type('theirs', (), {})",
    }
    for name, text in files.items():
        (tmp_path / "deepspeed" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "deepspeed" / name).write_text(text)
    script = """
import opsmith
opsmith.deepspeed.enable()
from deepspeed.accelerator.cpu_accelerator import CPU_Accelerator
print(CPU_Accelerator().get_op_builder("CPUAdamBuilder").__name__)
"""
    assert python("-c", script, cwd=tmp_path).split() == [builder]
