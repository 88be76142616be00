import subprocess
import sys

PROGRAM = [sys.executable, "-m", "opsmith"]
ON_CPU = [*PROGRAM, "exec", "--cpu", "--"]


def run(*command, **options):
    return subprocess.run([str(word) for word in command], capture_output=True, text=True, timeout=120, **options)


def write(file, text=""):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)
    return file
