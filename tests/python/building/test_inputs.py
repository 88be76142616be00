"""An edit to anything that the compiler or the linker read takes effect, by whatever route they found it."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
from tiny_op import answer, build, compute_answer, edit_manifest, opsmith, stand_in_compiler


def write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def write_header(folder, value):
    """The value lies a level down, where only the compiler's own list leads."""
    write(folder / "k.h", '#include "deep/value.h"\n')
    write(folder / "deep" / "value.h", f"#define K {value}\n")


def write_archive(folder, value, mode="rcs"):
    write(folder / "k.cpp", f"long helper() {{ return {value}; }}")
    subprocess.run(["c++", "-fPIC", "-c", "k.cpp"], cwd=folder, check=True)
    subprocess.run(["ar", mode, "libk.a", "k.o"], cwd=folder, check=True)


def outcome(op, *arguments, **variables):
    row = build(op, *arguments, **variables)
    return row["status"], answer(row)


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["-Ivendor"], {}),
        (["-I{vendor}"], {}),
        (["-I", "~/op/vendor"], {}),
        (["-include", "vendor/k.h"], {}),
        (["-include", "{vendor}/k.h"], {}),
        (["@more.rsp"], {}),
        ([], {"CPATH": "op/vendor"}),
        (["-g"], {"CPLUS_INCLUDE_PATH": "op/vendor:"}),
    ],
    ids=str,
)
def test_an_edited_header_rebuilds(op, tmp_path, monkeypatch, flags, variables):
    monkeypatch.setenv("HOME", str(tmp_path))
    write(op / "more.rsp", "-isystem vendor")
    compute_answer(op, "K", "" if "-include" in flags else "#include <k.h>")
    edit_manifest(op, "cpu", flags=[flag.format(vendor=op / "vendor") for flag in flags])
    for value, status in [(2, "built"), (3, "built"), (2, "cached")]:
        write_header(op / "vendor", value)
        assert outcome(op, **variables) == (status, value)


@pytest.mark.parametrize(
    ("keys", "variables", "mode"),
    [
        ({"flags": ["-L../sdk", "-lk"]}, {}, "rcs"),
        ({"flags": ["-L{sdk}"], "libraries": ["k"]}, {}, "rcs"),
        ({"flags": ["-Wl,{sdk}/libk.a"]}, {}, "rcs"),
        ({"libraries": ["k"]}, {"LIBRARY_PATH": "sdk"}, "rcs"),
        ({"libraries": ["../sdk/libk.a"]}, {}, "rcsT"),
    ],
    ids=str,
)
def test_an_edited_library_rebuilds(op, tmp_path, keys, variables, mode):
    sdk = tmp_path / "sdk"
    compute_answer(op, "helper()", "long helper();")
    edit_manifest(op, "cpu", **{key: [item.format(sdk=sdk) for item in items] for key, items in keys.items()})
    for value in (2, 3):
        write_archive(sdk, value, mode)
        assert outcome(op, **variables) == ("built", value)
    assert outcome(op, **variables) == ("cached", 3)


def test_the_report_finds_a_library_by_a_relative_path(op):
    write_archive(op / "lib", 2)
    edit_manifest(op, "cpu", flags=["-L", "lib"], libraries=["k"])
    assert json.loads(opsmith("report", op, "--json").stdout)["ops"][0]["status"] == "buildable"


def test_a_search_that_leads_elsewhere_rebuilds(op, tmp_path):
    compute_answer(op, "K", "#if __has_include(<k.h>)\n#include <k.h>\n#else\n#define K 1\n#endif")
    write_header(tmp_path / "two", 2)
    write_header(tmp_path / "three", 3)
    assert outcome(op) == ("built", 1)
    assert outcome(op, CPATH="two") == ("built", 2)
    assert outcome(op, CPATH="three:two") == ("built", 3)
    assert outcome(op, CPATH="two:three") == ("cached", 2)
    assert outcome(op) == ("cached", 1)


def test_an_edit_that_changes_no_code_is_built_once(op, tmp_path):
    compute_answer(op, "K", "#include <k.h>")
    for value, status in [("2", "built"), ("1 + 1", "built"), ("1 + 1", "cached")]:
        write_header(tmp_path / "sdk", value)
        assert outcome(op, CPATH="sdk") == (status, 2)


def test_a_cache_serves_a_machine_without_the_headers_unless_it_holds_two_versions(op, tmp_path):
    sdk = tmp_path / "sdk"
    compute_answer(op, "K", "#include <k.h>")
    edit_manifest(op, "cpu", flags=[f"-I{sdk}"])
    write_header(sdk, 2)
    build(op)
    shutil.rmtree(sdk)
    assert outcome(op, PATH="", CXX="") == ("cached", 2)
    write_header(sdk, 3)
    build(op)
    shutil.rmtree(sdk)
    assert "k.h: No such file" in opsmith("build", op, "--backend", "cpu").stderr


def test_a_copy_of_the_op_is_judged_by_its_own_files(op, tmp_path):
    write(op / "more.rsp", "-Ivendor")
    compute_answer(op, "K", "#include <k.h>")
    edit_manifest(op, "cpu", flags=["@more.rsp"])
    write_header(op / "vendor", 2)
    build(op)
    twin = shutil.copytree(op, tmp_path / "twin")
    assert outcome(twin) == ("cached", 2)
    write_header(twin / "vendor", 3)
    assert outcome(twin) == ("built", 3)


def test_a_header_edited_during_the_build_is_not_cached(op, tmp_path):
    compute_answer(op, "K", "#include <k.h>")
    write_header(tmp_path / "sdk", 2)
    compiler = stand_in_compiler(tmp_path / "editing", f"sleep 0.05; touch {tmp_path}/sdk/deep/value.h")
    assert "changed while the op was being built" in opsmith("build", op, CXX=compiler, CPATH="sdk").stderr


def test_nvcc_is_followed_too(op, tmp_path):
    def built(**variables):
        return outcome(op, "--arch", "7.5", backend="cuda", **variables)

    compute_answer(op, "K + MORE", "#include <k.h>\n#ifndef MORE\n#define MORE 0\n#endif")
    edit_manifest(op, "cuda", sources=["op.cpp"], flags=[f"-I{tmp_path}/sdk"])
    for value in (2, 3):
        write_header(tmp_path / "sdk", value)
        assert built() == ("built", value)
    assert built(NVCC_APPEND_FLAGS="-DMORE=10") == ("built", 13)
    assert built(NVCC_APPEND_FLAGS="-allow-unsupported-compiler") == ("cached", 3)


def test_the_linkers_trace_is_not_shown(op):
    assert "libc" not in opsmith("build", op, "--backend", "cpu").stderr


def test_a_wheel_holds_what_the_flags_name(op, tmp_path):
    write_header(op / "vendor", 2)
    write_archive(op / "lib", 3)
    compute_answer(op, "K + helper()", "long helper();")
    edit_manifest(op, "cpu", flags=["-include", "vendor/k.h", "-Llib", "-lk"])
    assert opsmith("wheel", op, "--cpu").returncode == 0
    shutil.unpack_archive(next(Path("dist").iterdir()), "unpacked", "zip")
    shutil.rmtree(op)
    assert outcome(tmp_path / "unpacked/opsmith_ops/tiny/source") == ("built", 5)
