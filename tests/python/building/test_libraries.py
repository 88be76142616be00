"""The manifest's `libraries`, and flags that the link needs too."""

import shutil
import subprocess
import sys

import pytest
from tiny_op import AWKWARD_NAME, build, compute_answer, edit_manifest, make_op, opsmith


def answer_of(row):
    """Asks in a new process, which has no library loaded, and unloads the op afterwards."""
    script = "import ctypes, _ctypes, sys; op = ctypes.CDLL(sys.argv[1]); print(op.opsmith_table())"
    command = [sys.executable, "-c", script + "; _ctypes.dlclose(op._handle)", row["library"]]
    return int(subprocess.run(command, env={}, capture_output=True, text=True, check=True).stdout)


def make_library(file, value, *flags):
    source = f"long helper() {{ return {value}; }}"
    compile_it = ["c++", "-fPIC", "-xc++", "-", *flags]
    file.parent.mkdir(exist_ok=True)
    if file.suffix == ".a":
        subprocess.run([*compile_it, "-c", "-o", "helper.o"], input=source, text=True, check=True)
        subprocess.run(["ar", "rcs", file, "helper.o"], check=True)
    else:
        subprocess.run([*compile_it, "-shared", "-o", file], input=source, text=True, check=True)


def test_a_library_of_the_system_is_linked_by_name(op):
    compute_answer(op, "parse()", '#include <resolv.h>\ninline long parse() { return ns_get16((u_char*)"\\1\\2"); }')
    assert "undefined" in opsmith("build", op, "--backend", "cpu").stderr
    edit_manifest(op, "cpu", libraries=["resolv"])
    assert answer_of(build(op)) == 0x0102


@pytest.mark.parametrize(
    ("name", "flags"), [("libhelper.a", []), ("libhelper.so", []), ("libhelper.so", ["-Wl,-soname,libhelper.so.3"])]
)
def test_a_library_of_the_op_moves_with_the_cache_and_counts_as_a_source(tmp_path, name, flags):
    op = make_op(tmp_path / AWKWARD_NAME)
    library = f"{AWKWARD_NAME}/{name}"
    make_library(op / library, 7, *flags)
    (op / "in $(touch ran), é").mkdir()
    (op / "in $(touch ran), é" / "helper.hpp").write_text("long helper();")
    compute_answer(op, "helper()", "#include <helper.hpp>")
    edit_manifest(op, "cpu", libraries=[library], include_dirs=["in $(touch ran), é"])
    assert answer_of(build(op)) == 7

    cache = (tmp_path / "cache").rename(tmp_path / f"{AWKWARD_NAME}: cache")
    op = op.rename(tmp_path / "moved")
    row = build(op, OPSMITH_CACHE=cache)
    assert (row["status"], answer_of(row)) == ("cached", 7)
    make_library(op / library, 8, *flags)
    assert answer_of(build(op, OPSMITH_CACHE=cache)) == 8
    assert not list(tmp_path.rglob("ran"))


def test_a_lost_copy_of_a_library_is_made_again(op, cache):
    make_library(op / "libhelper.so", 7)
    compute_answer(op, "helper()", "long helper();")
    edit_manifest(op, "cpu", libraries=["helper"])
    build(op)
    next(cache.rglob("libhelper.so")).unlink()
    assert answer_of(build(op)) == 7


COUNT_THREADS = """#include <omp.h>
inline long count() {
  long threads = 0;
#pragma omp parallel num_threads(3) reduction(+ : threads)
  threads += 1;
  return threads;
}"""


def test_openmp_reaches_the_link(op):
    compute_answer(op, "count()", COUNT_THREADS)
    edit_manifest(op, "cpu", flags=["-fopenmp"])
    assert answer_of(build(op, CXX=shutil.which("g++"))) == 3


def test_curand_and_openmp_and_awkward_paths_in_a_cuda_op(op):
    make_library(op / AWKWARD_NAME / "libhelper.so", 100)
    (op / AWKWARD_NAME / "helper.hpp").write_text("long helper();")
    preamble = f"""#include <curand.h>
#include <helper.hpp>
{COUNT_THREADS}
inline long is_this_curand() {{
  int version = 0;
  return curandGetVersion(&version) == CURAND_STATUS_SUCCESS && version / 1000 == CURAND_VER_MAJOR;
}}"""
    compute_answer(op, "helper() + 10 * count() + is_this_curand()", preamble)
    edit_manifest(
        op,
        "cuda",
        sources=["op.cpp"],
        include_dirs=[AWKWARD_NAME],
        libraries=["curand", f"{AWKWARD_NAME}/libhelper.so"],
        flags=["-Xcompiler", "-fopenmp", "-lineinfo"],
    )
    assert answer_of(build(op, "--arch", "7.5", backend="cuda")) == 131
    assert build(op, "--arch", "7.5", backend="cuda", PATH="")["status"] == "cached"
    assert not list(op.parent.rglob("ran"))
