"""The `opsmith` program, run as a user runs it, with the real compilers."""

import ctypes
import fcntl
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest

PROGRAM = [sys.executable, "-m", "opsmith"]
AWKWARD_NAME = """a b,'c' "d" $(touch ran) `touch ran` é"""

# The table's address stands in for a table, so that a test can see which source a library came from.
SOURCE = """#include "answer.hpp"
#include "opsmith/abi.h"
extern "C" OPSMITH_EXPORT long opsmith_table() { return kAnswer; }
extern "C" OPSMITH_EXPORT long another_symbol() { return 0; }
"""
KERNEL = "__global__ void fill(int* out) { *out = sizeof(TEXT); }\nvoid launch(int* out) { fill<<<1, 1>>>(out); }\n"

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
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPSMITH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for variable in ("TORCH_CUDA_ARCH_LIST", "NO_COLOR"):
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


@pytest.fixture
def op(tmp_path):
    return make_op(tmp_path / "op")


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


def test_a_hit_survives_moves_and_needs_no_compiler_and_writes_nothing(op, cache, tmp_path):
    build(op)
    moved = cache.rename(tmp_path / "moved cache")
    before = {path: path.stat().st_mtime_ns for path in moved.rglob("*")}
    with next(moved.rglob("lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        row = build(op.rename(tmp_path / "moved op"), OPSMITH_CACHE=moved, PATH="", CXX="")
    assert (row["status"], answer(row)) == ("cached", 42)
    assert {path: path.stat().st_mtime_ns for path in moved.rglob("*")} == before


def test_a_changed_header_rebuilds(op):
    build(op)
    (op / "answer.hpp").write_text("constexpr long kAnswer = 43;")
    assert answer(build(op)) == 43


def test_a_failed_build_shows_the_compilers_error(op, cache):
    (op / "answer.hpp").write_text("constexpr long kAnswer = undeclared_name;")
    result = opsmith("build", op, "--backend", "cpu", "--json")
    assert result.returncode == 1
    assert "answer.hpp:1" in result.stderr
    assert "undeclared_name" in json.loads(result.stdout)["ops"][0]["reason"]
    assert [path.name for path in cache.rglob("*") if path.is_file()] == ["lock"]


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


def test_many_processes_build_once(op):
    command = [*PROGRAM, "build", op, "--backend", "cpu", "--json"]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) for _ in range(8)]
    statuses = sorted(json.loads(run.communicate()[0])["ops"][0]["status"] for run in runs)
    assert statuses == ["built"] + ["cached"] * 7


def stand_in_compiler(path, when_compiling):
    path.write_text(f'#!/bin/sh\ncase " $* " in *" -c "*) {when_compiling};; esac\nexec {shutil.which("c++")} "$@"\n')
    path.chmod(0o755)
    return str(path)


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_killed_build_leaves_nothing_behind(op, cache, tmp_path, how):
    # The lock on "alive" lasts as long as any of the compiler's descendants.
    compiler = stand_in_compiler(tmp_path / "slow", "flock alive sh -c 'touch started; sleep 120'")
    run = subprocess.Popen([*PROGRAM, "build", op], env=os.environ | {"CXX": compiler}, stderr=subprocess.DEVNULL)
    wait_until(Path("started").exists)
    run.send_signal(how)
    assert run.wait(60) == -how
    wait_until(lambda: not is_locked(Path("alive")))
    assert answer(build(op)) == 42
    assert not list(cache.rglob("*scratch*"))


def test_an_edit_during_the_build_is_not_cached_under_the_old_key(op, tmp_path):
    compiler = stand_in_compiler(tmp_path / "editing", "echo 'constexpr long kAnswer = 43;' > op/answer.hpp")
    assert "changed while it was being built" in opsmith("build", op, CXX=compiler).stderr
    (op / "answer.hpp").write_text("constexpr long kAnswer = 42;")
    assert answer(build(op)) == 42


def test_cache_list_and_clean(op):
    library = Path(build(op)["library"])
    assert "tiny  cpu" in opsmith("cache", "list").stdout
    assert "removed 1 library" in opsmith("cache", "clean").stdout
    assert "tiny" not in opsmith("cache", "list").stdout
    assert not library.exists()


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
