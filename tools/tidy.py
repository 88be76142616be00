"""Runs clang-tidy, from beside this Python, on every C++ and CUDA source. Usage: tidy.py CMAKE_BUILD_FOLDER"""

import json
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDER_SETS = {"x86_64": {"avx2": ["-march=x86-64-v3"], "avx512": ["-march=x86-64-v4"]}, "aarch64": {"neon": []}}
# threadIdx and its kin are unsigned, dynamic shared memory is declared as a global, and launches take void pointers.
CUDA_EXEMPTIONS = [
    "bugprone-multi-level-implicit-pointer-conversion",
    "bugprone-narrowing-conversions",
    "clang-diagnostic-sign-compare",
    "cppcoreguidelines-avoid-non-const-global-variables",
]
MINGW = "x86_64-w64-mingw32-g++-posix"
JSON = Path(sysconfig.get_path("purelib"), "nlohmann_json", "include")
WINDOWS_TEST_PATHS = ["PUPPET", "NEEDED_DLL", "NEEDING_DLL", "FAKE_TORCH"]
# Windows passes handles as integers and as void pointers, and gcc warns of casting one function's type to another's.
WINDOWS_EXEMPTIONS = [
    "bugprone-casting-through-void",
    "bugprone-multi-level-implicit-pointer-conversion",
    "performance-no-int-to-ptr",
]


def cuda_flags():
    nvcc = shutil.which(Path(os.environ.get("CUDA_HOME", ""), "bin", "nvcc")) or shutil.which("nvcc")
    toolkit = Path(nvcc).resolve().parent.parent
    return [
        *["-xcuda", "--cuda-host-only", "--cuda-gpu-arch=sm_75", "-nocudalib", "-Wno-unknown-cuda-version"],
        *[f"--cuda-path={toolkit}", f"-isystem{toolkit}/include/cccl", "-DOPSMITH_BACKEND_CUDA"],
    ]


def op_jobs(manifest_file):
    """The builder compiles ops, so CMake does not know their flags."""
    folder, manifest = manifest_file.parent, json.loads(manifest_file.read_text())
    flags = ["--", "-std=c++20", "-Wall", "-Wextra", f"-I{folder}", f"-I{ROOT}/include", f"-I{ROOT}/ops"]
    cpu = manifest.get("cpu", {})
    for source in cpu.get("sources", []):
        yield [folder / source, *flags]
    for source in cpu.get("simd_sources", []):
        for isa, features in {"baseline": [], **WIDER_SETS.get(platform.machine(), {})}.items():
            yield [folder / source, *flags, *features, f"-DOPSMITH_ISA={isa}", f"-DOPSMITH_SIMD_{isa.upper()}"]
    for source in manifest.get("cuda", {}).get("sources", []):
        if source not in cpu.get("sources", []):
            yield [folder / source, "--checks=-" + ",-".join(CUDA_EXEMPTIONS), *flags, *cuda_flags()]


def windows_flags():
    """Only MinGW's headers can parse the Windows sources. The macros are paths that CMake gives their tests."""
    search = subprocess.run([MINGW, "-E", "-xc++", "-v", os.devnull], capture_output=True, text=True, check=True)
    libraries = [line.strip() for line in search.stderr.splitlines() if line.startswith(" /") and "/c++" in line]
    return [
        "--checks=-" + ",-".join(WINDOWS_EXEMPTIONS),
        *["--", "--target=x86_64-w64-mingw32", "-std=c++20", "-Wall", "-Wextra", "-DNOMINMAX"],
        *[f"-I{ROOT / folder}" for folder in ("include", "ops", "src", "tests/cpp")],
        *[f"-isystem{folder}" for folder in [*libraries, "/usr/src/googletest/googletest/include", JSON]],
        *[f'-D{macro}=""' for macro in WINDOWS_TEST_PATHS],
    ]


def all_jobs(build_folder):
    for manifest in [*ROOT.glob("ops/**/op.json*"), *ROOT.glob("tests/ops/*/op.json")]:
        yield from op_jobs(manifest)
    for_windows = windows_flags()
    for source in sorted(
        [*ROOT.glob("src/**/*.cpp"), *ROOT.glob("tests/cpp/**/*.cpp"), *ROOT.glob("ops/*/*_windows.cpp")]
    ):
        is_for_windows = source.stem.removesuffix("_test").endswith("_windows")
        yield [source, *(for_windows if is_for_windows else ["-p", build_folder])]


def passes(job):
    program = Path(sys.executable).with_name("clang-tidy")
    result = subprocess.run([program, "--quiet", *job], capture_output=True, text=True, check=False)
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


if __name__ == "__main__":
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(passes, all_jobs(sys.argv[1])))
    print(f"{sum(results)} of {len(results)} compilations are clean")
    sys.exit(not all(results))
