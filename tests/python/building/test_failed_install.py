"""An install whose CUDA back ends do not compile says so at their first use."""

import shutil
import subprocess
from pathlib import Path

from tiny_op import make_op

import opsmith

ROOT = Path(__file__).parents[3]


def test_the_error_is_kept_and_told(tmp_path, monkeypatch):
    package = tmp_path / "opsmith"
    shutil.copytree(
        next(Path(folder, "bin") for folder in opsmith.__path__ if Path(folder, "bin").exists()), package / "bin"
    )
    shutil.copytree(ROOT / "include", package / "include")
    shutil.copytree(ROOT / "ops" / "common", package / "ops" / "common")
    make_op(package / "ops" / "tiny")

    def run(*command):
        return subprocess.run(command, capture_output=True, text=True)

    def install():
        variables = [f"-DCMAKE_INSTALL_PREFIX={tmp_path}", f"-Dop_cache={tmp_path}/op_cache"]
        result = run("cmake", *variables, "-P", ROOT / "cmake" / "prebuild_ops.cmake")
        assert result.returncode == 0, result.stderr

    with monkeypatch.context() as patch:
        patch.setenv("TORCH_CUDA_ARCH_LIST", "5.0")
        install()
    log = package / "prebuilt" / "failed" / "tiny-cuda.log"
    assert "sm_75" in log.read_text()
    monkeypatch.setenv("MAX_JOBS", "none")  # stops the build at once
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    program = package / "bin" / "opsmith"
    for text in (run(program, "build", "--arch", "7.5").stderr, run(program, "report", "--json").stdout):
        assert "installing opsmith failed to build tiny (cuda)" in text
        assert str(log) in text

    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST")
    monkeypatch.delenv("MAX_JOBS")
    install()  # with no GPU to build for, which is no failure
    assert not log.exists()
