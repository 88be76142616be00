"""DeepSpeed hands out our ops, whenever the drop-in is enabled."""

import re
from pathlib import Path

import pytest
from running import python

OURS = {"cpu_adam", "fused_adam", "cpu_lion", "fused_lion", "cpu_adagrad", "fp_quantizer", "quantizer"}


@pytest.mark.parametrize("when", ["before", "after"])
def test_its_classes_run_on_our_ops_and_its_report_shows_them(when, device, no_compiler):
    report = python(Path(__file__).with_name("use_builders.py"), when, env=no_compiler(device))
    assert set(re.findall(r"^(\w+) \.+ \S*\[YES\]\S* \.+ \S*\[OKAY\]", report, re.MULTILINE)) == OURS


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
