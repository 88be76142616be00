"""The facts in `opsmith report --json`, against what Python, torch and the system say of themselves."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

MIB = 2**20

NVML = r"""#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static bool is(const char* fault) { return strcmp(getenv("FAULT"), fault) == 0; }
typedef unsigned long long Bytes;
struct Memory { unsigned version; Bytes total, reserved, free, used; };
extern "C" {
int cuInit(unsigned) { return is("crash") ? 0 : atoi(getenv("FAULT")); }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "First"); return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int) { *value = attribute == 75 ? 12 : 1; return 0; }

int nvmlInit_v2() {
  printf("a banner with no end of line");
  if (is("crash")) raise(SIGKILL);
  return atoi(getenv("FAULT"));
}
int nvmlSystemGetDriverVersion(char* text, unsigned) { strcpy(text, "570.26"); return 0; }
int nvmlDeviceGetCount_v2(unsigned* count) { *count = 3; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long* card) { *card = index; return index == 2 ? 15 : 0; }
int nvmlDeviceGetName(long card, char* text, unsigned) { strcpy(text, card ? "Old \xff" : "First"); return 0; }
int nvmlDeviceGetVbiosVersion(long card, char* text, unsigned) { strcpy(text, "96.00"); return card ? 3 : 0; }
int nvmlDeviceGetInforomImageVersion(long card, char* text, unsigned) { strcpy(text, "G520"); return card ? 14 : 0; }
int nvmlDeviceGetCudaComputeCapability(long card, int* major, int* minor) { *major = 12; *minor = 1; return card * 3; }
int nvmlDeviceGetMemoryInfo_v2(long card, Memory* memory) {
  if (card || memory->version != 0x02000028) return 25;
  *memory = {0, 80ULL << 30, 1, 70, 9};
  return 0;
}
int nvmlDeviceGetMemoryInfo(long, Bytes* memory) { memory[0] = 30; memory[1] = 20; memory[2] = 10; return 0; }
int nvmlDeviceGetUtilizationRates(long card, unsigned* busy) { busy[0] = 0; busy[1] = 7; return card * 3; }
int nvmlDeviceGetPowerUsage(long card, unsigned* power) { *power = 71500; return card * 3; }
int nvmlDeviceGetEnforcedPowerLimit(long card, unsigned* power) { *power = 700000; return card * 999; }
int nvmlDeviceGetClockInfo(long card, int type, unsigned* mhz) { *mhz = 100 + type; return card * 3; }
int nvmlDeviceGetMaxClockInfo(long card, int type, unsigned* mhz) { *mhz = 200 + type; return card * 3; }
}"""


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    cache = tmp_path_factory.mktemp("cache")

    def run(*arguments, **variables):
        command = [sys.executable, "-m", "opsmith", "report", "--json", *arguments]
        environment = os.environ | {name: str(value) for name, value in {"OPSMITH_CACHE": cache, **variables}.items()}
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, timeout=120).stdout)[
            "machine"
        ]

    return run


def compile_library(file, source, *flags):
    file.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["c++", "-shared", "-fPIC", *flags, "-xc++", "-", "-o", file], input=source.encode(), check=True)


@pytest.fixture(scope="module")
def with_driver(facts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    compile_library(folder / "libcuda.so.1", NVML)
    shutil.copy(folder / "libcuda.so.1", folder / "libnvidia-ml.so.1")
    path = os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    # With no compiler on PATH there are no trial compiles to wait for.
    return lambda fault, **variables: facts(LD_LIBRARY_PATH=path, FAULT=fault, PATH="", CXX="", **variables)


@pytest.fixture
def venv(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "my env"], check=True)
    return tmp_path / "my env/bin/python", next(tmp_path.glob("my env/lib/*/site-packages"))


def test_this_machine(facts):
    machine = facts(MAX_JOBS=3, HF_TOKEN="a secret")
    system, python = machine["system"], machine["python"]
    assert system["platform"]["processor"] == platform.machine()
    assert system["kernel"] == platform.release()
    assert system["distribution"] == platform.freedesktop_os_release()["PRETTY_NAME"]
    assert f"2.{system['glibc_minor']}" == platform.libc_ver()[1]
    assert 1 <= system["cores"] <= len(os.sched_getaffinity(0))
    assert (
        0 < system["memory_free"] <= system["memory_total"] <= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )
    assert system["shm_total"] == shutil.disk_usage("/dev/shm").total
    assert ("avx2" in system["instruction_sets"]) == ("avx2" in Path("/proc/cpuinfo").read_text().split())
    assert (python["executable"], python["version"]) == (sys.executable, platform.python_version())
    assert python["torch"] == {
        "problem": None,
        "version": torch.__version__,
        "cuda": torch.version.cuda,
        "hip": torch.version.hip,
        "cxx11_abi": torch.compiled_with_cxx11_abi(),
        "architectures": torch._C._cuda_getArchFlags().split() if torch.version.cuda else [],
    }
    assert machine["variables"]["MAX_JOBS"] == "3"
    assert "a secret" not in json.dumps(machine)


def test_a_real_compiler(facts):
    compiler = facts(CXX="g++", CUDAHOSTCXX="")["tools"]["compilers"][0]
    assert compiler["number"] == subprocess.check_output(["g++", "-dumpfullversion"], text=True).strip()
    assert (compiler["family"], compiler["processor"]) == ("gcc", platform.machine())
    headerless = facts(CXX="g++ -nostdinc++", CUDAHOSTCXX="")["tools"]["compilers"][0]
    assert headerless["problem"] == "it has no C++ standard headers"


def test_each_card_shows_what_it_has(with_driver):
    machine = with_driver(0)
    assert machine["driver"] == {
        "problem": None,
        "cuda_version": "12.8",
        "gpus": [{"name": "First", "capability": "12.1"}],
    }
    assert machine["nvml"]["driver_version"] == "570.26"
    full, old, lost = ({k: v for k, v in card.items() if v is not None} for card in machine["nvml"]["cards"])
    assert full == {
        **{"name": "First", "capability": "12.1", "vbios": "96.00", "inforom": "G520"},
        **{"memory_total": 80 << 30, "memory_free": 70, "memory_used": 9, "gpu_percent": 0, "memory_percent": 7},
        **{"power_milliwatts": 71500, "power_limit_milliwatts": 700000},
        **{"sm_mhz": 101, "max_sm_mhz": 201, "memory_mhz": 102, "max_memory_mhz": 202},
    }
    assert old == {
        **{"problem": "the GPU's InfoROM is corrupt", "name": "Old \ufffd"},
        **{"memory_total": 30, "memory_free": 20, "memory_used": 10},
    }
    assert lost == {"problem": "the GPU has fallen off the bus"}


@pytest.mark.parametrize(
    ("part", "code", "words"),
    [
        ("nvml", 4, "no permission"),
        ("nvml", 9, "not loaded"),
        ("nvml", 17, "blocks access"),
        ("nvml", 18, "no reboot"),
        ("nvml", 999, "NVML error 999"),
        ("driver", 34, "stub"),
        ("driver", 100, 'no GPU with CUDA_VISIBLE_DEVICES=""'),
        ("driver", 802, "fabric manager"),
        ("driver", 803, "no reboot"),
        ("driver", 804, "forward-compatibility"),
    ],
)
def test_driver_errors_are_told_apart(with_driver, part, code, words):
    assert words in with_driver(code, CUDA_VISIBLE_DEVICES="")[part]["problem"]


def test_a_crash_in_nvml_spares_the_other_facts(with_driver):
    machine = with_driver("crash")
    assert "crashed with signal 9" in machine["nvml"]["problem"]
    assert machine["driver"]["gpus"][0]["name"] == "First"


@pytest.mark.parametrize(
    ("file", "code", "words"),
    [
        ("bad.pth", "import absent_module", "bad.pth"),
        ("sitecustomize.py", "print('hello'); 1 / 0", "ZeroDivisionError"),
        ("sitecustomize.py", "import os; os.kill(os.getpid(), 9)", "crashed with signal 9"),
    ],
)
def test_a_broken_python_is_a_problem_not_a_failure(facts, venv, file, code, words):
    python, site = venv
    (site / file).write_text(code)
    if file == "sitecustomize.py":
        # Debian's Python has a sitecustomize of its own, further up the path.
        (site / "first.pth").write_text(f"import sys; sys.path.insert(0, {str(site)!r})")
    assert words in facts("--python", python)["python"]["problem"]


@pytest.mark.parametrize(("name", "words"), [("absent", "there is no program"), ("true", "does not answer as Python")])
def test_something_that_is_not_python(facts, name, words):
    assert words in facts("--python", name)["python"]["problem"]


def test_torch_is_read_from_its_files_and_never_imported(facts, venv, tmp_path):
    python, site = venv
    bare = facts("--python", python, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    assert {str(tmp_path), str(site)} <= set(bare["python"]["site_folders"])
    assert bare["python"]["torch"] is None

    package = site / "torch"
    source = """#include <string>
    namespace c10 { void warn(const std::string&) {} }
    namespace std::__cxx11 { void from_the_static_runtime() {} }
    const char* texts[] = {"needs sm_80 or sm_90 or sm_100", "sm_90", "sm_50 sm_90a compute_90"};"""
    compile_library(package / "lib/libc10.so", source, "-std=c++17", "-D_GLIBCXX_USE_CXX11_ABI=0")
    bindings = Path(shutil.copy(package / "lib/libc10.so", package / "lib/libtorch_python.so"))
    (package / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    (package / "version.py").write_text("__version__ = '2.1.2'\ncuda: Optional[str] = '12.1'\nhip = None\n")
    assert facts("--python", python)["python"]["torch"] == {
        **{"problem": None, "version": "2.1.2", "cuda": "12.1", "hip": None, "cxx11_abi": False},
        "architectures": ["sm_50", "sm_90a", "compute_90"],
    }
    assert not (tmp_path / "imported").exists()

    bindings.write_bytes(bindings.read_bytes()[:5000])
    damaged = facts("--python", python)["python"]["torch"]
    assert (damaged["version"], damaged["problem"]) == ("2.1.2", f"{bindings} is cut short or damaged")


# For each of a card's keys: nvidia-smi's field and, for a number, its unit and how far it may move between readings.
SMI_FIELDS = {
    "name": ("name", None, None),
    "capability": ("compute_cap", None, None),
    "vbios": ("vbios_version", None, None),
    "inforom": ("inforom.img", None, None),
    "memory_total": ("memory.total", MIB, 1),
    "memory_free": ("memory.free", MIB, 32),
    "memory_used": ("memory.used", MIB, 32),
    "gpu_percent": ("utilization.gpu", 1, 10),
    "memory_percent": ("utilization.memory", 1, 10),
    "power_milliwatts": ("power.draw", 1000, 20),
    "power_limit_milliwatts": ("enforced.power.limit", 1000, 0.01),
    "sm_mhz": ("clocks.sm", 1, 30),
    "max_sm_mhz": ("clocks.max.sm", 1, 0),
    "memory_mhz": ("clocks.mem", 1, 30),
    "max_memory_mhz": ("clocks.max.mem", 1, 0),
}


def ask_smi(*fields):
    command = ["nvidia-smi", f"--query-gpu={','.join(fields)}", "--format=csv,noheader,nounits"]
    rows = [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]
    return [[None if value.startswith("[") or value == "N/A" else value for value in row] for row in rows]


def agrees(ours, theirs, unit, slack):
    if unit is None or ours is None or theirs is None:
        return ours == theirs
    return abs(ours / unit - float(theirs)) <= slack


@pytest.mark.gpu
def test_nvml_agrees_with_nvidia_smi(facts):
    # Load, power and clocks move, so each field has a few readings in which to agree.
    unmatched = None
    for _ in range(5):
        machine = facts()
        rows = ask_smi(*(field for field, _, _ in SMI_FIELDS.values()))
        differences = {
            (index, key): (card[key], theirs)
            for index, (card, row) in enumerate(zip(machine["nvml"]["cards"], rows, strict=True))
            for (key, (_, unit, slack)), theirs in zip(SMI_FIELDS.items(), row, strict=True)
            if not agrees(card[key], theirs, unit, slack)
        }
        unmatched = {key: pair for key, pair in differences.items() if unmatched is None or key in unmatched}
        if not unmatched:
            break
    assert not unmatched
    assert machine["nvml"]["driver_version"] == ask_smi("driver_version")[0][0]
    assert machine["driver"]["gpus"] == [
        {
            "name": torch.cuda.get_device_name(index),
            "capability": "{}.{}".format(*torch.cuda.get_device_capability(index)),
        }
        for index in range(torch.cuda.device_count())
    ]
