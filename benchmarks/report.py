"""`opsmith report`, with its trial compiles cached, against DeepSpeed's `ds_report`. Both are found on PATH."""

import argparse
import shutil
import subprocess
import sys
from functools import partial

from timing import print_heading, print_row, wall_ms


def find(program: str, package: str) -> str:
    return shutil.which(program) or sys.exit(f"error: {program} is not on PATH\n  fix: pip install {package}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="timed runs, after one that fills the caches")
    repeats = parser.parse_args().repeats
    commands = [[find("ds_report", "deepspeed")], [find("opsmith", "opsmith"), "report"]]
    works = [partial(subprocess.run, command, capture_output=True, check=True) for command in commands]
    print_heading(" against ".join(command[0] for command in reversed(commands)))
    print_row("Report, from start to exit", "ds_report", *wall_ms(*works, repeats=repeats))


if __name__ == "__main__":
    main()
