"""What is a hit, and what is built again or refused."""

import fcntl
import os
import stat
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_op import PROGRAM, answer, build, opsmith, stand_in_compiler


def test_a_hit_survives_moves_and_needs_no_compiler_and_writes_nothing(op, cache, tmp_path):
    build(op)
    moved = cache.rename(tmp_path / "moved cache")
    op = op.rename(tmp_path / "moved op")
    (op / "compile_commands.json").unlink()
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    subprocess.run(["chmod", "-R", "a-w", moved], check=True)
    with next(moved.glob("ops-*/tiny-*/lock")).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        row = build(op, OPSMITH_CACHE=moved, PATH="", CXX="")
    assert (row["status"], answer(row)) == ("cached", 42)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_a_changed_header_rebuilds(op):
    build(op)
    (op / "answer.hpp").write_text("constexpr long kAnswer = 43;")
    assert answer(build(op)) == 43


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


def test_a_library_damaged_in_place_is_listed_as_such_and_rebuilt(op):
    library = Path(build(op)["library"])
    sound = library.read_bytes()
    library.write_bytes(sound[:-100] + bytes([sound[-100] ^ 1]) + sound[-99:])
    assert "(damaged" in opsmith("cache", "list").stdout
    row = build(op)
    assert (row["status"], Path(row["library"]).read_bytes()) == ("built", sound)
    assert "(damaged" not in opsmith("cache", "list").stdout


def test_nothing_is_loaded_from_where_others_can_write(op, tmp_path):
    library = Path(build(op)["library"])
    for path in [library, library.with_name("entry.json"), *library.parents[:4], tmp_path]:
        path.chmod(path.stat().st_mode | stat.S_IWOTH)
        result = opsmith("build", op, "--backend", "cpu")
        assert result.returncode == 1
        assert f"{path}: every user can write to it" in result.stderr
        assert build(op, OPSMITH_TRUST_CACHE=1)["status"] == "cached"
        subprocess.run(result.stderr.split("fix: ")[1].splitlines()[0], shell=True, check=True)
        assert build(op)["status"] == "cached"


def test_python_refuses_such_a_cache_too_and_builds_nothing_in_it(op, cache):
    cache.mkdir()
    cache.chmod(0o777)
    script = "import opsmith; opsmith.load('./op').prepare('cpu')"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "BuildError: other users could put code in the cache" in result.stderr
    assert "OPSMITH_TRUST_CACHE=1" in result.stderr
    assert not list(cache.iterdir())


@pytest.mark.parametrize("umask", [0o000, 0o077])
def test_what_a_build_makes_is_safe_whatever_the_umask(op, tmp_path, umask):
    cache = tmp_path / "new" / "cache"
    environment = os.environ | {"OPSMITH_CACHE": str(cache)}
    subprocess.run([*PROGRAM, "build", op], env=environment, umask=umask, check=True)
    made = [cache.parent, *cache.parent.rglob("*"), op / "compile_commands.json"]
    assert [path for path in made if path.stat().st_mode & 0o022] == []
    assert build(op, OPSMITH_CACHE=cache)["status"] == "cached"
