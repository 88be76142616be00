"""Libraries that were built elsewhere: an op's wheel of format 1, and the package's own.

The format is a promise to wheels that exist, so nothing here comes from opsmith's writer or its headers.
"""

import json
import platform
import shutil
import subprocess
import sys
from importlib.resources import files as files_of
from pathlib import Path

import pytest
from tiny_op import answer, build, isolate, make_op
from tiny_op import opsmith as program

import opsmith

LIBRARY = """
struct Value { int kind; long count; long integer; };
static int twice(const void*, const Value* arguments, int, Value* result) {
  *result = {2, 0, 2 * arguments[0].integer};
  return 0;
}
static struct { const char *name, *signature; decltype(&twice) entry; } function = {"twice", "(int x) -> int", twice};
static struct { int version, count; void *functions, *destroy; } table = {1, 1, &function, nullptr};
extern "C" void* opsmith_table() { return &table; }
"""
DRIVER = """#include <stdlib.h>
#include <string.h>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("DRIVER")); return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Card"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) {
  *value = attribute == 75 ? atoi(getenv("GPU")) / 10 : atoi(getenv("GPU")) % 10;
  return 0;
}
}"""
CODE = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90", "sm_100", "sm_120"]
RECORD = {
    "format": 1,
    "interface": 1,
    "name": "old",
    "version": "1.0",
    "platform": f"linux-{platform.machine()}",
    "backends": {
        "cpu": {"library": "cpu/old_cpu.so", "needs": []},
        "cuda": {
            "library": "cuda/old_cuda.so",
            "needs": [],
            "min_capability": 75,
            "toolkit_version": 12080,
            "architectures": CODE,
        },
    },
}


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binaries")
    for name, source in (("op.so", LIBRARY), ("libcuda.so.1", DRIVER)):
        subprocess.run(
            ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / name], input=source.encode(), check=True
        )
    return folder


@pytest.fixture
def install(tmp_path, monkeypatch, binaries):
    isolate(tmp_path, monkeypatch)
    (tmp_path / "site").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))

    def lay_out(**changes):
        record = RECORD | changes
        folder = tmp_path / "site" / "opsmith_ops" / record["name"]
        for backend in ("cpu", "cuda"):
            (folder / backend).mkdir(parents=True)
            shutil.copy(binaries / "op.so", folder / backend / f"old_{backend}.so")
        (folder / "installed.json").write_text(json.dumps(record))
        return folder

    return lay_out


def test_format_1_loads_whatever_its_sources_and_further_keys_say(install):
    folder = install(later="key")
    (folder / "source").mkdir()
    (folder / "source" / "op.json").write_text('{"format": 99}')
    assert opsmith.load("old").twice(21) == 42
    assert not Path("cache").exists()


def test_the_cpp_api_finds_it(install):
    install()
    script = """import ctypes, sys
class Pair(ctypes.Structure): _fields_ = [("a", ctypes.c_void_p), ("b", ctypes.c_void_p)]
cpu, op = ctypes.c_int64(1), ctypes.c_void_p()
sys.exit(ctypes.CDLL(sys.argv[1]).opsmith_open(b"old", cpu, Pair(), ctypes.byref(op), Pair()))"""
    subprocess.run([sys.executable, "-c", script, str(files_of("opsmith") / "lib" / "libopsmith.so")], check=True)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"format": 2, "backends": "anything"}, "wheel format 2.*\n  fix: upgrade opsmith"),
        ({"interface": 1000}, "interface version 1000.*\n  fix: upgrade opsmith"),
        ({"backends": {"cpu": 7}}, "is damaged"),
        ({"backends": {"cpu": {"library": "gone.so"}}}, "gone.so is missing"),
        ({"platform": "windows-x86_64"}, "is for windows-x86_64, not linux.*\n.*no sources"),
    ],
)
def test_what_cannot_be_loaded_is_refused(install, changes, words):
    install(**changes)
    with pytest.raises(opsmith.BuildError, match=words):
        opsmith.load("old").prepare("cpu")


def test_a_library_that_is_cut_short_or_lacks_what_it_needs_is_refused(install):
    folder = install(backends={"cpu": {"library": "cpu/old_cpu.so", "needs": ["libgone.so"]}})
    library = folder / "cpu" / "old_cpu.so"
    library.rename("libgone.so")
    subprocess.run(["c++", "-shared", "-Wl,--no-as-needed", "-L.", "-lgone", "-o", library], check=True)
    with pytest.raises(opsmith.BuildError, match=r"needs libgone\.so from this machine"):
        opsmith.load("old").prepare("cpu")
    library.write_bytes(library.read_bytes()[:5000])
    with pytest.raises(opsmith.BuildError, match="cut short"):
        opsmith.load("old").prepare("cpu")


def test_older_meanings_of_a_name_come_first(install):
    for name in ("old", "optimizer", "cpu_adam"):
        install(name=name, format=2)
    make_op(Path("old"))
    assert answer(build("old")) == 42
    opsmith.load("optimizer")
    opsmith.load("cpu_adam")
    with pytest.raises(opsmith.BuildError, match="the installed ops are: cpu_adam, old, optimizer"):
        opsmith.load("missing")


@pytest.mark.parametrize(
    ("gpu", "driver", "words"),
    [
        (75, 12000, None),
        (121, 12090, None),
        (110, 13000, None),
        (70, 12080, "the op needs sm_75 or newer"),
        (87, 12080, f"holds {' '.join(CODE)} from CUDA 12.8, which does not cover sm_87 (Card)"),
        (80, 11080, "the driver runs CUDA 11.8; a driver for CUDA 12.0 or newer would run it"),
        (110, 12060, "the driver runs CUDA 12.6; a driver for CUDA 12.8 or newer would run it"),
    ],
)
def test_a_gpu_gets_code_that_runs_on_it_or_the_reason(install, binaries, gpu, driver, words):
    install()
    result = program("build", "old", "--backend", "cuda", LD_LIBRARY_PATH=binaries, GPU=gpu, DRIVER=driver)
    assert result.returncode == (1 if words else 0)
    assert words in result.stderr if words else "old_cuda.so" in result.stdout


def test_the_package_says_what_it_holds_when_no_build_is_possible(install, binaries, tmp_path):
    package = tmp_path / "opsmith"
    shutil.copytree(str(files_of("opsmith")), package, ignore=shutil.ignore_patterns("prebuilt", "lib", "_bridge*"))
    entry = package / "prebuilt" / "ops-v1" / "optimizer-cuda-key" / "variant"
    entry.mkdir(parents=True)
    (entry / "optimizer_cuda.so").write_text("")
    record = {"format": 1, "op": "optimizer", "backend": "cuda", "size": 0, "compiler": "", "glibc_minor": 28}
    (entry / "entry.json").write_text(json.dumps(record | {"toolkit_version": 12080, "architectures": ";".join(CODE)}))
    machine = {"LD_LIBRARY_PATH": str(binaries), "GPU": "80", "DRIVER": "11080", "PATH": "", "OPSMITH_CACHE": "cache"}
    for command in ("build", "--backend=cuda"), ("report", "--json"):
        result = subprocess.run([package / "bin" / "opsmith", *command, "optimizer"], env=machine, capture_output=True)
        assert b"the package holds sm_75 sm_80" in result.stdout + result.stderr
        assert b"a driver for CUDA 12.0 or newer would run it" in result.stdout + result.stderr
