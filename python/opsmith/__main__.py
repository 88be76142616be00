"""Hands over to the native `opsmith` program, which lies in the package."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

import opsmith


def main() -> NoReturn:
    # An editable install spreads the package over the checkout and site-packages.
    programs = [Path(folder, "bin", "opsmith") for folder in opsmith.__path__]
    program = next((path for path in programs if path.is_file()), None)
    if program is None:
        sys.exit(f"error: there is no {programs[0]}\n  fix: install opsmith with pip, which builds it")
    # The program cannot tell by itself which interpreter it was installed for.
    os.environ["OPSMITH_PYTHON"] = sys.executable or ""
    # Python ignores this signal, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    try:
        os.execv(program, [str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot run {program}: {error.strerror}\n  fix: install opsmith again on this machine")


if __name__ == "__main__":
    main()
