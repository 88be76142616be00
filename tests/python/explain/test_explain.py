"""`opsmith explain` as a user runs it. The rules themselves are tested in tests/cpp/explain."""

import gzip
import json
import subprocess
from pathlib import Path

import pytest
from tiny_op import PROGRAM, isolate, make_op, opsmith

from opsmith import BuildError, load

LOGS = Path(__file__).resolve().parents[2] / "data" / "logs"


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    return isolate(tmp_path, monkeypatch)


@pytest.mark.parametrize("arguments", [[LOGS / "033.log"], ["-"], []])
def test_json_from_a_file_or_a_pipe(arguments):
    log = (LOGS / "033.log").read_bytes()
    result = subprocess.run([*PROGRAM, "explain", "--json", *arguments], input=log, capture_output=True, check=True)
    answer = json.loads(result.stdout)
    assert list(answer) == ["format", "cause", "sure", "summary", "evidence", "fix"]
    assert answer["cause"] == "cuda-library-missing"
    (evidence,) = answer["evidence"]
    assert evidence["text"] == log.decode().splitlines()[evidence["line"] - 1]


def test_a_log_without_its_cause_has_this_machine_checked():
    result = opsmith("explain", LOGS / "055.log", CXX="no-such-compiler")
    assert result.returncode == 0
    assert "FAILED:" in result.stdout
    assert "CXX=no-such-compiler" in result.stdout


@pytest.mark.parametrize(
    ("name", "words"), [("absent", "No such file"), (".", "folder"), ("packed", "binary"), ("huge", "2 GiB")]
)
def test_refusals(name, words):
    Path("packed").write_bytes(gzip.compress(b"error"))
    with Path("huge").open("wb") as file:
        file.truncate(2**31 + 1)
    result = opsmith("explain", name)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"cannot explain {name}: " in result.stderr
    assert words in result.stderr


@pytest.mark.parametrize(("source", "fits"), [("#include <cutlass/absent.h>", True), ("not C++", False)])
def test_our_own_failed_builds_end_with_the_cause_if_a_rule_fits(tmp_path, source, fits):
    op = tmp_path / "op"
    make_op(op)
    (op / "op.cpp").write_text(source)
    with pytest.raises(BuildError) as raised:
        load(op).answer()
    for message in (str(raised.value), opsmith("build", op, "--backend", "cpu").stderr):
        assert ("[cutlass-missing]\n  fix: " in message) == ("cause: " in message) == fits
