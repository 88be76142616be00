"""The builder finds its way past tools that do not work."""

import json

from .helpers import compiler_script, compiler_that_cannot_link, opsmith


def build_cuda(op, arch, **variables):
    result = opsmith("build", op, "--backend", "cuda", "--arch", arch, "--json", **variables)
    return json.loads(result.stdout)["ops"][0], result.stderr


def test_a_compiler_that_fails_its_trial_gives_way_to_the_next(op, tmp_path):
    broken = compiler_that_cannot_link(tmp_path / "cxx")
    result = opsmith("build", op, CXX=broken)
    assert result.returncode == 0, result.stderr
    assert f"note: not using CXX={broken}  the trial compile failed: ld: cannot find crti.o" in result.stderr


def test_a_mistake_in_the_op_is_not_blamed_on_the_compiler(op):
    source = next(op.rglob("*.cpp"))
    source.write_text(source.read_text() + "#error my own mistake\n")
    result = opsmith("build", op)
    assert result.returncode == 1
    assert "my own mistake" in result.stderr
    assert "not using" not in result.stderr


def test_a_wrong_cuda_home_and_a_compiler_too_new_are_named_and_passed_over(op, tmp_path, monkeypatch):
    # Where CUDA_HOME is the only way to the toolkit, the other variable takes over.
    real = json.loads(opsmith("report", op, "--json").stdout)["machine"]["tools"]["toolkits"][0]["nvcc"]
    monkeypatch.setenv("CUDA_PATH", real.removesuffix("/bin/nvcc"))
    future = compiler_script(tmp_path / "cxx", 'set -- -U__GNUC__ -D__GNUC__=99 "$@"')
    built, log = build_cuda(op, "8.0", CUDA_HOME=tmp_path, CXX=future)
    assert built["status"] == "built", log
    assert f"note: not using CUDA_HOME={tmp_path}  " in log
    assert ", not gcc 99." in log


def test_architectures_that_cannot_be_had_are_dropped_with_a_note(op):
    manifest = op / "op.json"
    manifest.write_text(manifest.read_text().replace('"cuda": {', '"cuda": {"min_arch": "7.5", '))
    built, log = build_cuda(op, '"6.0;8.0;29.0;"')
    assert (built["status"], built["architectures"]) == ("built", ["sm_80"])
    assert "note: dropped sm_60: the op needs sm_75 or newer" in log
    assert "note: dropped sm_290, which nvcc" in log
    assert build_cuda(op, "6.0;8.0;29.0")[0]["status"] == "cached"


def test_no_architecture_left_is_an_error(op):
    failed, _ = build_cuda(op, "29.0")
    assert failed["status"] == "failed"
    assert "has no sm_290" in failed["reason"]
    assert "no GPU" in build_cuda(op, "native")[0]["reason"]
