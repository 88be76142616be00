"""The command runs as it would from a shell."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from .helpers import ON_CPU, PROGRAM, run, write


def logs_in(cache):
    return sorted(cache.glob("exec-v1/logs/*"))


def test_streams_and_status_pass_through_and_are_logged(cache):
    result = subprocess.run(
        [*ON_CPU, "sh", "-c", "cat; echo oops >&2; exit 7"], input=b"\xff\x1b[1m" * 50_000, capture_output=True
    )
    assert (result.returncode, result.stdout) == (7, b"\xff\x1b[1m" * 50_000)
    (log,) = logs_in(cache)
    assert b"oops\n" in result.stderr
    assert bytes(log) in result.stderr
    assert log.read_bytes().replace(b"oops\n", b"") == result.stdout
    assert log.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_output_is_live_and_signals_reach_the_command(number):
    script = f"trap 'echo caught; exit 9' {int(number)}; echo ready; while :; do sleep 0.05; done"
    with subprocess.Popen(
        [*ON_CPU, "sh", "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(number)
        output, errors = process.communicate(timeout=60)
    assert (process.returncode, output) == (9, "caught\n")
    assert "failed" not in errors


def test_a_reader_that_leaves_stops_the_command():
    with subprocess.Popen([*ON_CPU, "yes"], stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"y\n"
        process.stdout.close()
        assert process.wait(timeout=60) == 128 + signal.SIGPIPE


def test_a_server_that_the_command_leaves_is_not_waited_for():
    result = run(*ON_CPU, "sh", "-c", "sleep 600 & echo $!")
    os.kill(int(result.stdout), signal.SIGKILL)
    assert result.returncode == 0


@pytest.mark.parametrize(
    ("command", "status"), [(["no-such-program"], 127), (["./plain"], 126), (["sh", "-c", "kill -9 $$"], 137)]
)
def test_statuses_are_a_shells(command, status):
    write(Path("plain"))
    assert run(*ON_CPU, *command).returncode == status


@pytest.mark.parametrize("words", [[], ["--arch", "fast", "--", "true"], ["--cpu", "--", "echo", "@CUDA_HOME@"]])
def test_wrong_usage(words):
    assert run(*PROGRAM, "exec", *words).returncode == 2


def test_a_dry_run_prints_a_script_that_does_the_same(cache):
    words = ["", "a b", "it's", "$(touch ran)", "*", "--help", "é\nx"]
    command = ["sh", "-c", 'printf "<%s>" "$MAX_JOBS" "$@"', "sh", *words]
    script = run(*PROGRAM, "exec", "--cpu", "--dry-run", "--", *command, env=os.environ | {"MAX_JOBS": "5"}).stdout
    assert run("sh", "-c", script).stdout == "".join(f"<{word}>" for word in ["5", *words])
    assert not Path("ran").exists()
    assert not logs_in(cache)


def test_logs_are_bounded_listed_and_cleaned(cache):
    old = [write(cache / "exec-v1" / "logs" / f"10{index:02}-1.log") for index in range(25)]
    run(*ON_CPU, "echo", "new")
    *kept, latest = logs_in(cache)
    assert (kept, latest.read_text()) == (old[-19:], "new\n")
    assert str(latest) in run(*PROGRAM, "cache", "list").stdout
    assert "20 logs" in run(*PROGRAM, "cache", "clean").stdout
    assert not logs_in(cache)


def test_it_runs_without_a_place_for_the_log(cache):
    write(cache)
    result = run(*ON_CPU, "echo", "done")
    assert (result.returncode, result.stdout) == (0, "done\n")
    assert "no log" in result.stderr
