"""compile_commands.json, for editors."""

import json
import subprocess
from pathlib import Path

import pytest
from tiny_op import AWKWARD_NAME, build, compute_answer, make_op, opsmith


def commands_in(op):
    return json.loads((op / "compile_commands.json").read_text())


def test_each_back_end_has_commands_for_the_real_files(tmp_path):
    op = make_op(tmp_path / AWKWARD_NAME)
    build(op, "--arch", "7.5", backend="cuda")
    for value in (1, 2):
        compute_answer(op, value)
        build(op)
    commands = commands_in(op)
    assert [command["file"] for command in commands] == [str(op / "op.cpp")] * 2 + [str(op / "kernel $(touch ran).cu")]
    assert ["-DOPSMITH_BACKEND_CUDA" in command["arguments"] for command in commands] == [False, True, True]
    assert "-xcuda" in commands[2]["arguments"]

    # The plain C++ commands find every header and macro, the toolkit's included.
    compute_answer(op, "sizeof(TEXT)", "#ifdef OPSMITH_BACKEND_CUDA\n#include <cuda_runtime.h>\n#endif")
    for command in commands[:2]:
        assert set(command) == {"directory", "file", "arguments", "output"}
        subprocess.run(["c++", *command["arguments"][1:], "-fsyntax-only"], cwd=command["directory"], check=True)


def test_a_build_that_fails_writes_them_too_and_a_move_renews_them(op, tmp_path):
    build(op)
    moved = op.rename(tmp_path / "moved")
    compute_answer(moved, "undeclared_name")
    assert opsmith("build", moved).returncode == 1
    assert [command["file"] for command in commands_in(moved)] == [str(moved / "op.cpp")]


@pytest.mark.parametrize("text", ['[{"directory": "/", "file": "a.c", "command": "cc a.c"}]', "[]", "notes"])
def test_the_users_own_file_is_left_alone(op, text):
    (op / "compile_commands.json").write_text(text)
    build(op)
    assert (op / "compile_commands.json").read_text() == text


def test_a_link_is_left_alone(op):
    (op / "compile_commands.json").symlink_to("build/compile_commands.json")
    build(op)
    assert (op / "compile_commands.json").readlink() == Path("build/compile_commands.json")


def test_a_read_only_folder_builds_without_them(op):
    before = sorted(op.iterdir())
    op.chmod(0o555)
    assert build(op)["status"] == "built"
    assert sorted(op.iterdir()) == before
