"""A tiny op, and ways to build it as a user does, with the real compilers."""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import time

PROGRAM = [sys.executable, "-m", "opsmith"]
AWKWARD_NAME = """a b,'c' "d" $(touch ran) `touch ran` é"""

# The table's address stands in for a table, so that a test can see which source a library came from.
SOURCE = """#include "answer.hpp"
#include "opsmith/abi.h"
extern "C" OPSMITH_EXPORT long opsmith_table() { return kAnswer; }
extern "C" OPSMITH_EXPORT long another_symbol() { return 0; }
"""
KERNEL = "__global__ void fill(int* out) { *out = sizeof(TEXT); }\nvoid launch(int* out) { fill<<<1, 1>>>(out); }\n"


def isolate(tmp_path, monkeypatch):
    """Gives a test its own working folder and no GPU, and returns its own cache."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for variable in ("TORCH_CUDA_ARCH_LIST", "NO_COLOR", "OPSMITH_TRUST_CACHE"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path / "cache"


def make_op(folder):
    folder.mkdir()
    manifest = {
        "format": 1,
        "name": "tiny",
        "defines": ['TEXT="$(touch ran)"'],
        "cpu": {"sources": ["op.cpp"]},
        "cuda": {"sources": ["op.cpp", "kernel $(touch ran).cu"], "min_arch": "7.5"},
    }
    (folder / "op.json").write_text(json.dumps(manifest))
    (folder / "op.cpp").write_text(SOURCE)
    (folder / "answer.hpp").write_text("constexpr long kAnswer = 42;")
    (folder / "kernel $(touch ran).cu").write_text(KERNEL)
    return folder


def edit_manifest(op, backend, **keys):
    manifest = json.loads((op / "op.json").read_text())
    manifest[backend] |= keys
    (op / "op.json").write_text(json.dumps(manifest))


def compute_answer(op, expression, preamble=""):
    (op / "answer.hpp").write_text(f"{preamble}\n#define kAnswer ({expression})\n")


def opsmith(*arguments, **variables):
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    return subprocess.run([*PROGRAM, *arguments], env=environment, capture_output=True, text=True, timeout=300)


def build(op, *arguments, backend="cpu", **variables):
    result = opsmith("build", op, "--backend", backend, "--json", *arguments, **variables)
    assert result.returncode == 0, result.stderr
    (row,) = json.loads(result.stdout)["ops"]
    return row


def answer(row):
    return ctypes.CDLL(row["library"]).opsmith_table()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stand_in_compiler(path, when_compiling):
    """Runs a line of shell before each compilation of the op, but not of the builder's trial."""
    case = f'case " $* " in *"TEXT="*" -c "*) {when_compiling};; esac'
    path.write_text(f'#!/bin/sh\n{case}\nexec {shutil.which("c++")} "$@"\n')
    path.chmod(0o755)
    return str(path)
