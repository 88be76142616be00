import json
import os
import shlex
import shutil
import subprocess
import sys
import uuid


def opsmith(*arguments, **variables):
    environment = {**os.environ, **{name: str(value) for name, value in variables.items()}}
    command = [sys.executable, "-m", "opsmith", *map(str, arguments)]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)


def report(*arguments, **variables):
    result = opsmith("report", "--json", *arguments, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads(result.stdout)


def row(found, backend):
    (only,) = [op for op in found["ops"] if op["backend"] == backend]
    return only


def make_op(parent):
    """The op of `opsmith new`, with sources that no cache has seen."""
    folder = parent / "fresh"
    assert opsmith("new", folder).returncode == 0
    for source in [*folder.rglob("*.cpp"), *folder.rglob("*.cu")]:
        source.write_text(f"{source.read_text()}// {uuid.uuid4()}\n")
    return folder


def compiler_script(path, before):
    """A g++ that runs the shell text `before` first."""
    path.write_text(f'#!/bin/sh\n{before}\nexec {shlex.quote(shutil.which("g++"))} "$@"\n')
    path.chmod(0o755)
    return path


def compiler_that_cannot_link(path):
    return compiler_script(path, 'case " $* " in *" -shared "*) echo "ld: cannot find crti.o"; exit 1;; esac')
