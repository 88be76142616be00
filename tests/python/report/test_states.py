"""Each status says what a build and a call would really do."""

import os
import subprocess
import sys

import pytest

from .helpers import compiler_script, compiler_that_cannot_link, opsmith, report, row


def test_an_op_is_buildable_then_ready_until_it_is_edited(op):
    assert row(report(op), "cpu")["status"] == "buildable"
    assert opsmith("build", op).returncode == 0
    ready = row(report(op), "cpu")
    assert ready["status"] == "ready"
    assert os.access(ready["library"], os.R_OK)
    source = next(op.rglob("*.cpp"))
    source.write_text(source.read_text() + "// edited\n")
    assert row(report(op), "cpu")["status"] == "buildable"


def test_every_bundled_op_has_a_row_for_each_back_end():
    rows = {(op["name"], op["backend"]): op for op in report()["ops"]}
    assert rows["transformer_inference", "cpu"]["status"] in ("ready", "buildable")
    assert rows["transformer_inference", "cuda"]["status"] == "unavailable"
    assert "no GPU" in rows["transformer_inference", "cuda"]["reason"]
    assert "--arch" in rows["transformer_inference", "cuda"]["fix"]


def test_a_library_for_another_machine_is_never_ready(op):
    assert row(report(op, TORCH_CUDA_ARCH_LIST="8.0"), "cuda")["architectures"] == ["sm_80"]
    assert opsmith("build", op, "--backend", "cuda", "--arch", "8.0").returncode == 0
    cuda = row(report(op, TORCH_CUDA_ARCH_LIST="8.0"), "cuda")
    assert cuda["status"] == "buildable"
    assert "no GPU here" in cuda["reason"]


def test_a_wrong_architecture_list_is_named(op):
    cuda = row(report(op, TORCH_CUDA_ARCH_LIST="8.6;Amper"), "cuda")
    assert (cuda["status"], cuda["reason"]) == (
        "unavailable",
        'TORCH_CUDA_ARCH_LIST: "Amper" is not a GPU architecture',
    )


def test_a_compiler_that_answers_but_cannot_build_fails_its_trial(op, tmp_path):
    broken = compiler_that_cannot_link(tmp_path / "cxx")
    found = report(op, CXX=broken)
    assert row(found, "cpu")["status"] == "buildable"
    assert row(found, "cpu")["notes"] == [f"not using CXX={broken}  the trial compile failed: ld: cannot find crti.o"]


def test_with_no_working_compiler_the_fix_is_a_command(op, tmp_path):
    # Every compiler, wherever it is found, reads this header in place of its own.
    (tmp_path / "span").write_text("#error no span here\n")
    cpu = row(report(op, CPLUS_INCLUDE_PATH=tmp_path), "cpu")
    assert cpu["status"] == "unavailable"
    assert "no span here" in cpu["reason"]
    assert cpu["fix"].startswith("apt install g++")


def test_a_cache_that_cannot_be_written_to_is_not_called_buildable(op, tmp_path):
    (tmp_path / "file").touch()
    cpu = row(report(op, OPSMITH_CACHE=tmp_path / "file" / "cache"), "cpu")
    assert cpu["status"] == "unavailable"
    assert "OPSMITH_CACHE" in cpu["fix"]


def test_a_library_that_a_load_would_refuse_is_not_called_ready(op, tmp_path):
    cache = tmp_path / "cache"
    assert opsmith("build", op, OPSMITH_CACHE=cache).returncode == 0
    cache.chmod(0o777)
    cpu = row(report(op, OPSMITH_CACHE=cache), "cpu")
    assert cpu["status"] == "unavailable"
    assert "other users" in cpu["reason"]
    assert row(report(op, OPSMITH_CACHE=cache, OPSMITH_TRUST_CACHE=1), "cpu")["status"] == "ready"


def test_an_op_whose_library_is_missing_is_not_called_buildable(op):
    manifest = op / "op.json"
    manifest.write_text(manifest.read_text().replace('"cpu": {', '"cpu": {"libraries": ["m"], '))
    assert row(report(op), "cpu")["status"] == "buildable"
    manifest.write_text(manifest.read_text().replace('["m"]', '["nosuch"]'))
    cpu = row(report(op), "cpu")
    assert cpu["status"] == "unavailable"
    assert "-lnosuch" in cpu["reason"]


def test_a_job_limit_that_stops_every_build_is_named(op):
    report(op)
    assert "MAX_JOBS" in row(report(op, MAX_JOBS=0), "cpu")["reason"]


def test_a_broken_driver_gets_its_own_fix_and_fails_the_check(op, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    source = """int cuInit(unsigned flags) { return 803; }
    int nvmlInit_v2(void) { return 0; }
    int nvmlSystemGetDriverVersion(char* text, unsigned size) { text[0] = '9'; text[1] = 0; return 0; }"""
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(["c++", "-shared", "-fPIC", "-xc", "-", "-o", name], input=source, text=True, check=True)
    result = opsmith("report", op, "--check", LD_LIBRARY_PATH=tmp_path)
    assert "fix: reboot" in result.stdout
    assert result.returncode == 1


def test_a_trial_is_remembered_until_a_header_that_it_read_changes(op, tmp_path):
    log, header = tmp_path / "log", tmp_path / "a header.h"
    header.write_text("")
    counting = compiler_script(
        tmp_path / "cxx",
        f'case " $* " in *" -c "*) echo >> "{log}"; set -- -include "{header}" "$@";; esac',
    )
    assert row(report(op, CXX=counting), "cpu")["notes"] == []
    compiles = log.read_text()
    assert row(report(op, CXX=counting), "cpu")["notes"] == []
    assert log.read_text() == compiles

    header.write_text("#error spoilt\n")
    assert "spoilt" in row(report(op, CXX=counting), "cpu")["notes"][0]
    header.write_text("\n")
    assert row(report(op, CXX=counting), "cpu")["notes"] == []


def test_check_builds_and_runs_the_op(op):
    cpu = row(report(op, "--check"), "cpu")
    assert (cpu["status"], cpu["reason"]) == ("ready", "passed its check")
    (op / "check.json").unlink()
    assert row(report(op, "--check"), "cpu")["reason"] == "loads; it has no check"


def test_check_catches_an_op_that_builds_but_is_wrong(op):
    source = op / "cpu" / "scale.cpp"
    source.write_text(source.read_text().replace("source[index] * ", "source[index] + "))
    result = opsmith("report", op, "--check")
    assert result.returncode == 1
    assert "unavailable  its check failed" in result.stdout


@pytest.mark.gpu
def test_check_runs_every_bundled_op_on_the_gpu(monkeypatch):
    monkeypatch.undo()
    for op in report("--check")["ops"]:
        reason = "loads; it has no check" if op["name"] == "async_io" else "passed its check"
        assert (op["status"], op["reason"]) == ("ready", reason)


def test_it_works_when_python_is_broken(op, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nkill -SEGV $$\n")
    python.chmod(0o755)
    found = report(op, "--python", python)
    assert found["machine"]["python"]["problem"]
    assert row(found, "cpu")["status"] == "buildable"


def test_it_never_imports_torch(op, tmp_path):
    (tmp_path / "site" / "torch").mkdir(parents=True)
    (tmp_path / "site" / "torch" / "__init__.py").write_text("import os; os.abort()\n")
    (tmp_path / "site" / "torch" / "version.py").write_text("__version__ = '9.9.9'\ncuda = '14.1'\n")
    result = opsmith("report", op, PYTHONPATH=os.pathsep.join([str(tmp_path / "site"), *sys.path]))
    assert result.returncode == 0
    assert "9.9.9, CUDA 14.1" in result.stdout


@pytest.mark.parametrize("words", [["--json", "--markdown"], ["--facts", "x", "--check"], ["--python"], ["--fast"]])
def test_wrong_usage(words):
    result = subprocess.run([sys.executable, "-m", "opsmith", "report", *words], capture_output=True, check=False)
    assert (result.returncode, result.stdout) == (2, b"")
