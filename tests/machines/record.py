"""Records this machine as a test case. Usage: record.py OUTPUT.json

To the report's facts it adds what a real build of transformer_inference does with each pair of toolkit and compiler.
Those builds go straight to nvcc, so they owe nothing to the resolver. Each one that works takes about a minute.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
OP = ROOT / "ops" / "transformer_inference"


def really_builds(toolkit, compiler, architecture):
    sources = json.loads((OP / "op.json").read_text())["cuda"]["sources"]
    flags = ["-std=c++20", "--expt-relaxed-constexpr", "-DOPSMITH_BACKEND_CUDA", "-shared", "-Xcompiler=-fPIC"]
    folders = [f"-I{OP}", f"-I{ROOT}/include", f"-I{ROOT}/ops", f"-L{Path(toolkit['static_runtime']).parent}"]
    with tempfile.TemporaryDirectory() as scratch:
        command = [toolkit["nvcc"], "-ccbin", *compiler, f"-arch={architecture}", *flags, *folders, *sources]
        result = subprocess.run([*command, "-o", f"{scratch}/op.so"], cwd=OP, capture_output=True, check=False)
    return result.returncode == 0


def record(output):
    report = json.loads(subprocess.check_output([sys.executable, "-m", "opsmith", "report", "--json", "--verbose"]))
    toolkits = {toolkit["nvcc"]: toolkit for toolkit in report["machine"]["tools"]["toolkits"]}
    architecture = next(trial["architectures"][0] for trial in report["trials"] if trial["nvcc"])
    for pair in report["pairs"]:
        pair["really_builds"] = really_builds(toolkits[pair["nvcc"]], pair["compiler"], architecture)
        print(pair, flush=True)
    output.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    record(Path(sys.argv[1]))
