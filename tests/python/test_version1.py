"""An op's wheel, with its op.json and check.json, and a report, all as commit 1afc668 wrote them."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_op import isolate, opsmith

DATA = Path(__file__).parents[1] / "data" / "version1"
INSTALLED = Path("site/opsmith_ops/scale")


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    isolate(tmp_path, monkeypatch)
    shutil.unpack_archive(next(DATA.glob("opsmith_op_scale-*.whl")), "site", "zip")
    shutil.copy(DATA / "report.json", "report.json")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")


def cpu_row(*arguments):
    result = opsmith("report", "--json", *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["ops"][0]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the wheel is for x86-64")
def test_the_wheels_library_runs():
    script = "import numpy, opsmith; x = numpy.float32([1, 2]); opsmith.load('scale').scale(x, x, 3); print(x)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[3. 6.]\n", "")  # with no word of a build


def test_its_manifest_builds_and_its_check_is_run():
    assert cpu_row(INSTALLED / "source", "--check")["reason"] == "passed its check"
    check = INSTALLED / "source" / "check.json"
    check.write_text(check.read_text().replace("-5", "-6"))
    assert "element 1 of out is -5, but should be -6" in opsmith("report", INSTALLED / "source", "--check").stdout


def test_every_fact_of_the_report_is_read():
    def within(old, new):
        if isinstance(old, dict):
            return all(key in new and within(value, new[key]) for key, value in old.items())
        if isinstance(old, list):
            return len(old) == len(new) and all(map(within, old, new))
        return old == new

    written = json.loads(Path("report.json").read_text())
    read = json.loads(opsmith("report", INSTALLED / "source", "--facts", "report.json", "--json").stdout)
    assert within({key: written[key] for key in ("machine", "trials", "ops")}, read)


@pytest.mark.parametrize(
    ("file", "command", "words"),
    [
        (INSTALLED / "installed.json", ["build", "scale"], "knows none later than 1"),
        (INSTALLED / "source/op.json", ["build", INSTALLED / "source"], "needs a later opsmith"),
        (INSTALLED / "source/check.json", ["report", INSTALLED / "source", "--check"], "needs a later opsmith"),
        (Path("report.json"), ["report", "--facts", "report.json"], "needs a later opsmith"),
    ],
    ids=["wheel", "op.json", "check.json", "report"],
)
def test_a_later_version_is_refused_whatever_else_it_holds(file, command, words):
    file.write_text('{"new": [], "format": 2}')
    result = opsmith(*command)
    assert result.returncode == 1
    assert words in result.stdout + result.stderr
