"""Checks that a release wheel holds what it should. The builder would fall back to another toolkit with just a note."""

import argparse
import json
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

# The kernels use nothing newer than Hopper's instructions, and its PTX serves every later GPU.
ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "compute_90", "sm_100", "sm_120"]
TOOLKIT = 12080
MOST_BYTES = 60_000_000
BACKENDS = sorted(
    (manifest.parent.name, backend)
    for manifest in Path(__file__).parents[1].glob("ops/*/op.json")
    for backend in json.loads(manifest.read_text()).keys() & {"cpu", "cuda"}
)


def faults_of(wheel: Path) -> Iterator[str]:
    if wheel.stat().st_size >= MOST_BYTES:
        yield f"it is {wheel.stat().st_size:,} bytes, and must be under {MOST_BYTES:,}"
    if "-cp310-abi3-" not in wheel.name:
        yield "it is not tagged cp310-abi3"
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if PurePosixPath(name).name == "entry.json"]
        entries = [json.loads(archive.read(name)) for name in names]
    held = sorted((entry["op"], entry["backend"]) for entry in entries)
    if held != BACKENDS:
        yield f"it needs {BACKENDS}, once each, but has {held}"
    for entry in entries:
        if entry["backend"] != "cuda":
            continue
        if entry["toolkit_version"] != TOOLKIT:
            yield f"{entry['op']} was built with CUDA {entry['toolkit_version']}, not {TOOLKIT}"
        if set(entry["architectures"].split(";")) != set(ARCHITECTURES):
            yield f"{entry['op']} holds {entry['architectures']}, not {';'.join(ARCHITECTURES)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("wheel", nargs="?", type=Path)
    choice.add_argument("--architectures", action="store_true", help="print the GPUs to build for")
    arguments = parser.parse_args()
    if arguments.architectures:
        print(",".join(ARCHITECTURES))
    elif faults := list(faults_of(arguments.wheel)):
        sys.exit("\n".join(f"error: {arguments.wheel.name}: {fault}" for fault in faults))


if __name__ == "__main__":
    main()
