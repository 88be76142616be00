"""Hands over to the native `opsmith` program, which lies in the package. `generate` and `quantize` stay in Python."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

if sys.platform == "win32":
    import subprocess

    _PROGRAM = "opsmith.exe"

    def _hand_over(command: list[str]) -> NoReturn:
        # Windows has no exec: os.execv would return to the shell at once, and lose the status and the quoting.
        # Ctrl-C reaches the program too, and we stay until it has cleaned up.
        for key in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(key, lambda *_: None)
        status = subprocess.call(command)
        # A crash's status has its top bit set, and sys.exit takes a signed number.
        sys.exit(status - (status >> 31 << 32))

else:
    _PROGRAM = "opsmith"

    def _hand_over(command: list[str]) -> NoReturn:
        # Python ignores this signal, and the program would inherit that.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execv(command[0], command)


def program_path() -> Path:
    """Where the program is, or else where it belongs."""
    # An editable install spreads the package over the checkout and site-packages.
    programs = [Path(folder, "bin", _PROGRAM) for folder in sys.modules["opsmith"].__path__]
    return next(filter(Path.is_file, programs), programs[0])


def main() -> NoReturn:
    if sys.argv[1:2] == ["generate"]:
        from opsmith.llm import command

        sys.exit(command.main(sys.argv[2:]))
    if sys.argv[1:2] == ["quantize"]:
        from opsmith.llm import quantize_command

        sys.exit(quantize_command.main(sys.argv[2:]))
    program = program_path()
    if not program.is_file():
        sys.exit(f"error: there is no {program}\n  fix: run `pip install .` in opsmith's checkout, which builds it")
    # The program cannot tell by itself which interpreter it was installed for.
    os.environ["OPSMITH_PYTHON"] = sys.executable or ""
    try:
        _hand_over([str(program), *sys.argv[1:]])
    except OSError as error:
        sys.exit(f"error: cannot run {program}: {error.strerror}\n  fix: install opsmith again on this machine")


if __name__ == "__main__":
    main()
