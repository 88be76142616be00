"""The drop-in cannot be taken out of a process again, so each use of it gets its own."""

import subprocess
import sys

ONE_RANK = {"WORLD_SIZE": "1", "LOCAL_SIZE": "1", "CROSS_SIZE": "1", "RANK": "0", "LOCAL_RANK": "0", "CROSS_RANK": "0"}


def python(*arguments, executable=sys.executable, **options):
    done = subprocess.run([executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
