"""The drop-in cannot be taken out of a process again, so each use of it gets its own."""

import subprocess
import sys


def python(*arguments, executable=sys.executable, **options):
    done = subprocess.run([executable, *arguments], capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
