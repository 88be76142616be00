"""The `opsmith` program, run as a user runs it, with the real compilers."""

import ctypes
import os
import pty
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from tiny_op import AWKWARD_NAME, PROGRAM, answer, build, isolate, make_op, opsmith

# Answers as a CUDA 13.9 driver with one GPU does.
DRIVER = """extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13090; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int, int) { *name = 'G'; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 8 : 6; return 0; }
}"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    return isolate(tmp_path, monkeypatch)


@pytest.fixture
def op(tmp_path):
    return make_op(tmp_path / "op")


def test_script_and_module_are_one_program():
    script = subprocess.run([Path(sys.executable).with_name("opsmith"), "--version"], capture_output=True, text=True)
    assert script.stdout == opsmith("--version").stdout == f"opsmith {version('opsmith')}\n"


@pytest.mark.parametrize(("arguments", "words"), [([], "cache"), (["build"], "--arch LIST"), (["cache"], "clean")])
def test_help(arguments, words):
    result = opsmith(*arguments, "--help")
    assert (result.returncode, result.stderr) == (0, "")
    assert words in result.stdout


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([], "a command is needed"),
        (["bild"], 'no command "bild"'),
        (["build", "--fast"], "no option --fast"),
        (["build", "--arch"], "--arch needs a value"),
        (["build", "--arch=;"], "--arch names no architecture"),
        (["build", "--arch", "nine"], '"nine" is not a GPU architecture'),
        (["build", "--backend", "tpu"], "must be cpu or cuda"),
        (["build", "--backend=cpu", "--arch=9.0"], "does not go with"),
        (["build", "--json=1"], "takes no value"),
        (["cache", "purge"], "list or clean"),
    ],
)
def test_wrong_usage(arguments, words):
    result = opsmith(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert words in result.stderr


def test_unknown_op_lists_the_valid_ones_and_stays_text():
    result = opsmith("build", "nope\x1b[2J")
    assert result.returncode == 1
    assert "transformer_inference" in result.stderr
    assert "nope\\x1b[2J" in result.stderr
    assert "\x1b" not in result.stderr


@pytest.mark.parametrize(("no_color", "coloured"), [("", True), ("1", False)])
def test_colour_on_a_terminal(no_color, coloured):
    screen, terminal = pty.openpty()
    subprocess.run(PROGRAM, stderr=terminal, env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"})
    assert (b"\x1b[" in os.read(screen, 4096)) == coloured
    os.close(screen)
    os.close(terminal)


def test_library_runs_and_exports_one_symbol(op):
    row = build(op)
    assert (row["status"], answer(row)) == ("built", 42)
    assert not hasattr(ctypes.CDLL(row["library"]), "another_symbol")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PATH": "", "CXX": "nope"}, "CXX=nope  no such program"),
        ({"MAX_JOBS": "many"}, 'MAX_JOBS is "many"'),
        ({"OPSMITH_CACHE": "/dev/null/cache"}, "fix: set OPSMITH_CACHE"),
    ],
)
def test_a_bad_setting_is_named(op, variables, words):
    result = opsmith("build", op, "--backend", "cpu", **variables)
    assert result.returncode == 1
    assert words in result.stderr


def test_with_no_gpu_cuda_is_skipped_unless_asked_for(op):
    result = opsmith("build", op)
    assert result.returncode == 0
    assert "cuda  skipped" in result.stdout
    result = opsmith("build", op, "--backend", "cuda")
    assert result.returncode == 1
    assert "--arch" in result.stderr


def test_awkward_paths_stay_text(tmp_path):
    op = make_op(tmp_path / AWKWARD_NAME)
    places = {"OPSMITH_CACHE": op / "cache", "TMPDIR": op}
    assert answer(build(op, **places)) == 42
    row = build(op, backend="cuda", TORCH_CUDA_ARCH_LIST="7.0;9.0a", **places)
    assert (row["architectures"], answer(row)) == (["sm_90a"], 42)
    assert not list(tmp_path.rglob("ran"))


def test_cuda_code_follows_the_gpu_and_any_entry_that_runs_is_a_hit(op, tmp_path):
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", "libcuda.so.1"], input=DRIVER, text=True, check=True)
    with_gpu = {"LD_LIBRARY_PATH": tmp_path, "TORCH_CUDA_ARCH_LIST": "9.0a"}
    assert build(op, backend="cuda", **with_gpu)["architectures"] == ["sm_86"]

    ptx = build(op, "--arch", "compute_75", backend="cuda", OPSMITH_CACHE="ptx")
    assert build(op, backend="cuda", OPSMITH_CACHE="ptx", **with_gpu) == ptx | {"status": "cached"}
    needed = subprocess.run(["readelf", "-d", ptx["library"]], capture_output=True, text=True, check=True).stdout
    assert "libc.so" in needed
    assert "libcuda" not in needed
