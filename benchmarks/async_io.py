"""`aio_handle` beside fio and DeepSpeed's own op on libaio, on one file system, with direct I/O."""

import argparse
import importlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from timing import print_heading, print_row

from opsmith.deepspeed import async_io

BLOCK = 1 << 20
SMALL, SMALL_COUNT = 1 << 16, 1000

# Makes the transfers, and returns their time in ms.
Run = Callable[[], float]


def with_fio(path: Path, size: int, depth: int, direction: str) -> float:
    """fio's own clock, which leaves out its start."""
    options = f"--name=peer --rw={direction} --size={size} --bs={BLOCK} --iodepth={depth} --ioengine=libaio --direct=1"
    command = ["fio", *options.split(), f"--filename={path.name}", "--output-format=json"]
    # Huge pages, as the others' buffers have: on a virtual drive they can double the rate.
    environment = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    done = subprocess.run(command, cwd=path.parent, env=environment, capture_output=True, check=True)
    return float(json.loads(done.stdout)["jobs"][0][direction]["runtime"])


def with_handle(handle: Any, parts: list[tuple[torch.Tensor, str]], direction: str) -> float:
    submit = handle.async_pread if direction == "read" else handle.async_pwrite
    start = time.perf_counter()
    for tensor, path in parts:
        submit(tensor, path, 0)
    if handle.wait() != len(parts):
        raise SystemExit("a transfer was not counted")
    return (time.perf_counter() - start) * 1e3


def compare(title: str, runs: dict[str, Run], repeats: int) -> None:
    """They take turns, in an order that rotates. The first round creates the files, and is not counted."""
    names, times = list(runs), {name: [] for name in runs}
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            times[name].append(runs[name]())
    medians = {name: statistics.median(each[1:]) for name, each in times.items()}
    ours = medians.pop("opsmith")
    for name, ms in medians.items():
        print_row(title, name, ms, ours)


def run_cases(folder: Path, modules: dict[str, Any], arguments: argparse.Namespace) -> None:
    size = arguments.mib << 20
    handles = {name: module.aio_handle(BLOCK, arguments.depth, False, True, 1) for name, module in modules.items()}
    values = torch.randint(256, (size,), dtype=torch.uint8)
    buffers = {name: handle.new_cpu_locked_tensor(size, values).copy_(values) for name, handle in handles.items()}
    if arguments.device == "cuda":
        buffers = {name: buffer.cuda() for name, buffer in buffers.items()}
    for length, count in ((size, 1), (SMALL, SMALL_COUNT)):
        paths = [str(folder / f"{length}-{index}") for index in range(count)]
        parts = {name: list(zip(buffer.split(length), paths, strict=False)) for name, buffer in buffers.items()}
        for direction in ("write", "read"):
            runs = {name: partial(with_handle, handles[name], parts[name], direction) for name in handles}
            if count == 1:
                # A file of its own, since it writes other bytes.
                runs["fio"] = partial(with_fio, folder / "fio", size, arguments.depth, direction)
            if direction == "read":
                buffers["opsmith"][: length * count].zero_()
            compare(f"{count} x {length >> 10} KiB, {direction}", runs, arguments.repeats)
        if not torch.equal(buffers["opsmith"].cpu(), values):
            raise SystemExit("opsmith read other bytes than were written")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default=".", help="on the drive to measure")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="where the tensors lie")
    parser.add_argument("--mib", type=int, default=1024, help="the size of the large transfer, from 63")
    parser.add_argument("--depth", type=int, default=8, help="the queue depth; ZeRO's default is 8")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--no-deepspeed", action="store_true")
    arguments = parser.parse_args()
    if not shutil.which("fio"):
        sys.exit("error: fio is not on PATH\n  fix: install it, as with apt install fio")
    modules = {"opsmith": async_io}
    if not arguments.no_deepspeed:
        modules["DeepSpeed"] = importlib.import_module("deepspeed.ops.op_builder").AsyncIOBuilder().load(verbose=False)
        if "opsmith" in modules["DeepSpeed"].aio_handle.__module__:
            sys.exit("error: the drop-in is on, so DeepSpeed has no op of its own\n  fix: opsmith disable")
    print_heading(f"{Path(arguments.folder).resolve()}, blocks of 1 MiB, depth {arguments.depth}")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        run_cases(Path(folder), modules, arguments)


if __name__ == "__main__":
    main()
