"""The op that the bridge's tests call, and a way to call it from a new interpreter."""

import subprocess
import sys
import textwrap
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "ops" / "exerciser"


def run_script(script):
    """Runs a script in which `op` is the exerciser and torch is not yet imported, and returns its words of output."""
    source = f"import opsmith\nop = opsmith.load({str(FOLDER)!r})\n{textwrap.dedent(script)}"
    finished = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.split()
