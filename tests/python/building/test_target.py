"""`build --target`. The real cross compilers have their turn in `./dev qemu` and `./dev wine`."""

import json
import os
import platform
import shutil

import pytest
from tiny_op import answer, build, opsmith

HERE = platform.machine()
OTHER = "aarch64" if HERE == "x86_64" else "x86_64"


@pytest.fixture
def cross_path(tmp_path):
    """A PATH on which this machine's compiler passes for the other processor's."""
    compiler = tmp_path / "cross" / f"{OTHER}-linux-gnu-g++"
    compiler.parent.mkdir()
    real = f'{shutil.which("c++")} "$@"'
    compiler.write_text(f'#!/bin/sh\ncase "$*" in *-dM*) {real} | sed s/__{HERE}__/__{OTHER}__/;; *) {real};; esac\n')
    compiler.chmod(0o755)
    return f"{compiler.parent}{os.pathsep}{os.environ['PATH']}"


def test_another_targets_entry_is_a_hit_only_for_that_target(op, cross_path):
    foreign = build(op, "--target", f"linux-{OTHER}", PATH=cross_path)
    assert foreign["status"] == "built"
    assert not (op / "compile_commands.json").exists()
    assert build(op, "--target", f"{OTHER}-unknown-linux-gnu", PATH="", CXX="") == foreign | {"status": "cached"}

    native = build(op)
    assert (native["status"], answer(native)) == ("built", 42)
    assert build(op, "--target", f"linux-{HERE}") == native | {"status": "cached"}


def test_a_compiler_for_this_machine_is_not_taken_for_another(op):
    result = opsmith("build", op, "--target", "win64", PATH="", CXX=shutil.which("c++"))
    assert result.returncode == 1
    assert "it makes code for linux, not for windows" in result.stderr
    assert "fix: put x86_64-w64-mingw32-g++ on PATH" in result.stderr


def test_cuda_is_skipped_unless_it_is_asked_for(op):
    rows = json.loads(opsmith("build", op, "--target", "win64", "--json", PATH="", CXX="").stdout)["ops"]
    assert [row["status"] for row in rows if row["backend"] == "cuda"] == ["skipped"]
    result = opsmith("build", op, "--target", "win64", "--backend", "cuda", "--arch", "9.0")
    assert result.returncode == 1
    assert "fix: build it on windows-x86_64" in result.stderr


def test_an_unknown_target_is_wrong_usage():
    result = opsmith("build", "--target", "sparc")
    assert result.returncode == 2
    assert "the targets are linux-x86_64, linux-aarch64, windows-x86_64" in result.stderr
