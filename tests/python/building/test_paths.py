"""A path that no shell has expanded, and one that is used after a chdir."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_op import answer, build, compute_answer, edit_manifest, opsmith, stand_in_compiler


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir("work")
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def test_a_tilde_in_arguments_variables_and_the_manifest(op, home):
    (home / "sdk").mkdir()
    (home / "sdk" / "k.h").write_text("#define K 7")
    compute_answer(op, "K", "#include <k.h>")
    edit_manifest(op, "cpu", include_dirs=["~/sdk"])
    stand_in_compiler(home / "compiler", f"touch {home}/compiled")
    row = build("~/op", OPSMITH_CACHE="~/other cache", CXX="~/compiler")
    assert answer(row) == 7
    assert Path(row["library"]).is_relative_to(home / "other cache")
    assert (home / "compiled").exists()

    (home / "cuda").symlink_to(home / "sdk")
    (home / "python").symlink_to(sys.executable)
    (home / "report.json").write_text(
        opsmith("report", "~/op", "--json", "--python=~/python", CUDA_HOME="~/cuda").stdout
    )
    machine = json.loads((home / "report.json").read_text())["machine"]
    assert machine["python"]["version"].startswith("3.")
    assert f"there is no {home}/cuda/bin/nvcc" in machine["tools"]["toolkits"][0]["problem"]
    for command in (
        ["report", "--facts=~/report.json"],
        ["explain", "~/report.json"],
        ["new", "~/fresh"],
        ["wheel", "~/op", "--cpu", "--out=~/wheels"],
    ):
        result = opsmith(*command)
        assert result.returncode == 0, result.stderr
    assert (home / "fresh" / "op.json").exists()
    assert list(home.glob("wheels/*.whl"))
    assert not list(Path().iterdir())


def test_an_op_its_copies_and_the_variables_outlast_a_chdir(home, monkeypatch):
    assert opsmith("new", "op").returncode == 0
    Path("compiler").symlink_to(shutil.which("c++"))
    monkeypatch.setenv("OPSMITH_CACHE", "near")
    monkeypatch.setenv("CXX", "./compiler")
    script = """
import os, pickle, numpy, opsmith
op = opsmith.load("op")
os.chdir("..")
x = numpy.ones(1, "float32")
for loaded in (pickle.loads(pickle.dumps(op)), op, opsmith.load("~/work/op")):
    loaded.scale(x, x, 2)
print(x[0])
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "8.0\n", result.stderr
    assert [path.name for path in home.iterdir()] == ["work"]
    assert f"{home}/work/./compiler" in Path("op/compile_commands.json").read_text()
