"""Builds that fail, race, are killed or run out of room."""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess
from pathlib import Path

import pytest
from tiny_op import PROGRAM, answer, build, compute_answer, opsmith, stand_in_compiler, wait_until

CROWD = 16


def test_a_failed_build_shows_the_compilers_error(op, cache):
    (op / "answer.hpp").write_text("constexpr long kAnswer = undeclared_name;")
    result = opsmith("build", op, "--backend", "cpu", "--json")
    assert result.returncode == 1
    assert "answer.hpp:1" in result.stderr
    assert "undeclared_name" in json.loads(result.stdout)["ops"][0]["reason"]
    assert not [*cache.rglob("*.so"), *cache.rglob("*scratch*")]


def test_a_compilers_carriage_returns_are_not_shown(op, tmp_path):
    script = r"printf 'first: fault\r\nsecond: fault\r\n'; exit 1"
    result = opsmith("build", op, "--backend", "cpu", CXX=stand_in_compiler(tmp_path / "crlf", script))
    assert re.search("first: fault\n *second: fault", result.stderr), result.stderr


def run_crowd(op, tmp_path):
    """The compiler is held back until all the others wait for it. Returns each one's result."""
    compiler = stand_in_compiler(tmp_path / "gated", "echo >> compiled; until [ -e open ]; do sleep 0.05; done")
    logs = [tmp_path / f"log{index}" for index in range(CROWD)]
    runs = []
    for log in logs:
        with log.open("w") as errors:
            command = [*PROGRAM, "build", op, "--backend", "cpu", "--json"]
            environment = os.environ | {"CXX": compiler}
            runs.append(subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=errors))
    try:
        wait_until(lambda: sum("waiting for another" in log.read_text() for log in logs) == CROWD - 1)
    finally:
        Path("open").touch()
    return [json.loads(run.communicate()[0])["ops"][0] for run in runs]


def compilations():
    return Path("compiled").read_text().count("\n")


def test_a_crowd_compiles_once(op, tmp_path):
    rows = run_crowd(op, tmp_path)
    assert sorted(row["status"] for row in rows) == ["built"] + ["cached"] * (CROWD - 1)
    assert ({answer(row) for row in rows}, compilations()) == ({42}, 1)


def test_a_crowd_shares_one_failure_and_a_later_attempt_compiles_again(op, tmp_path):
    compute_answer(op, "undeclared_name")
    rows = run_crowd(op, tmp_path)
    assert all(row["status"] == "failed" and "undeclared_name" in row["reason"] for row in rows)
    assert compilations() == 1
    assert "undeclared_name" in opsmith("build", op, CXX=tmp_path / "gated").stderr
    assert compilations() == 2


def is_locked(path):
    with path.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGKILL])
def test_a_killed_build_leaves_nothing_behind(op, cache, tmp_path, how):
    # The lock on "alive" lasts as long as any of the compiler's descendants.
    compiler = stand_in_compiler(tmp_path / "slow", "flock alive sh -c 'touch started; sleep 120'")
    run = subprocess.Popen([*PROGRAM, "build", op], env=os.environ | {"CXX": compiler}, stderr=subprocess.DEVNULL)
    wait_until(Path("started").exists)
    run.send_signal(how)
    assert run.wait(60) == -how
    wait_until(lambda: not is_locked(Path("alive")))
    assert answer(build(op)) == 42
    assert not list(cache.rglob("*scratch*"))


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_one_who_waits_takes_over_from_a_killed_build(op, tmp_path, how):
    compiler = stand_in_compiler(tmp_path / "slow once", "[ -e started ] || { touch started; sleep 120; }")
    command = [*PROGRAM, "build", op, "--backend", "cpu", "--json"]
    pipes = {"env": os.environ | {"CXX": compiler}, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first:
        wait_until(Path("started").exists)
        second = subprocess.Popen(command, **pipes)
        assert b"waiting for another" in second.stderr.readline()
        first.send_signal(how)
    assert answer(json.loads(second.communicate(timeout=60)[0])["ops"][0]) == 42


# The builder's own files are the first not to fit, or else the compiler's.
@pytest.mark.parametrize("limit", [0, 1 << 10, 1 << 20])
def test_a_full_disk_is_reported_and_poisons_nothing(op, cache, limit):
    compute_answer(op, "kBulk[0]", "static const volatile char kBulk[1 << 21] = {42};")
    result = subprocess.run(
        [*PROGRAM, "build", op, "--backend", "cpu"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr or "File size limit" in result.stderr
    assert not list(cache.rglob("*scratch*"))
    assert answer(build(op)) == 42
