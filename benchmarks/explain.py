"""How fast `opsmith explain` reads logs of several shapes, and its peak memory. Needs Linux."""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path

LOGS = Path(__file__).parent.parent / "tests" / "data" / "logs"
MEGABYTE = 10**6


def shapes() -> dict[str, bytes]:
    """What each log repeats."""
    real = b"".join(data for path in sorted(LOGS.glob("*.log")) if b"\0" not in (data := path.read_bytes()))
    text = real.decode(errors="replace")
    wrapped = "".join(line[at : at + 80] + "\n" for line in text.splitlines() for at in range(0, len(line), 80))
    return {
        "The test logs, repeated": real,
        "The same in UTF-16": text.encode("utf-16-le"),
        "The same wrapped at 80 columns": wrapped.encode(),
        "The same as one line": real.translate(None, b"\r\n"),
        "Every line a different error": (LOGS / "wordings.txt").read_bytes(),
        "Every line the same error": b"a.cpp:1:10: fatal error: Python.h: No such file or directory\n",
        "Lines of one letter": b"a\n",
    }


def measure(program: str, unit: bytes, size: int) -> tuple[float, float]:
    """Megabytes a second from start to exit, and the peak in megabytes."""
    block = unit * (MEGABYTE // len(unit) + 1)
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        process = subprocess.Popen([program, "explain"], stdin=subprocess.PIPE, stdout=output)
        assert process.stdin is not None
        count = size // len(block)
        for _ in range(count):
            process.stdin.write(block)
        # The peak that wait4 reports would include this process's, from before the exec.
        status = Path(f"/proc/{process.pid}/status").read_text()
        process.stdin.close()
        if process.wait() != 0:
            raise SystemExit(f"error: {program} failed")
        seconds = time.perf_counter() - start
    return count * len(block) / MEGABYTE / seconds, int(status.split("VmHWM:")[1].split()[0]) * 1024 / MEGABYTE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the opsmith program of a Release build: bin/opsmith in the package")
    parser.add_argument("--megabytes", type=int, default=200, help="the size of each log")
    arguments = parser.parse_args()
    print("| Log | MB/s | Peak MB |\n|---|---|---|")
    for name, unit in shapes().items():
        speed, peak = measure(arguments.program, unit, arguments.megabytes * MEGABYTE)
        print(f"| {name} | {speed:.0f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
