"""Real builds with a toolkit from conda or PyPI, the system's being hidden. Too slow for CI, so it is run by name:

    python check_toolkit.py OPSMITH TOOLKIT

The Python has a CUDA torch. TOOLKIT is a conda prefix with nvcc and libcurand-dev, or site-packages/nvidia/cu13.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PROJECTS = Path(__file__).parent / "projects"
HIDE = 'for t in /usr/local/cuda* /opt/cuda*; do [ ! -d "$t" ] || mount -t tmpfs none "$t" || exit; done; exec "$@"'


def main(opsmith, toolkit, scratch):
    plain = {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin", "OPSMITH_CACHE": f"{scratch}/cache"}
    if (toolkit / "conda-meta").is_dir():
        plain |= {"CONDA_PREFIX": str(toolkit), "PATH": f"{toolkit}/bin:{plain['PATH']}"}

    def run(project, *command, works=True, **variables):
        result = subprocess.run(
            ["unshare", "-rm", "sh", "-c", HIDE, "sh", *command],
            cwd=scratch / project,
            env=plain | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert (result.returncode == 0) == works, result.stdout
        return result.stdout

    shutil.copytree(PROJECTS, scratch, dirs_exist_ok=True)
    under_exec = [opsmith, "exec", "--python", sys.executable, "--arch", "8.6", "--"]
    build = [sys.executable, "setup.py", "build_ext", "--inplace"]

    # By itself it gets the two variables that a careful user would set.
    log = run("extension", *build, works=False, CUDA_HOME=str(toolkit), TORCH_CUDA_ARCH_LIST="8.6")
    faults = [line for line in log.splitlines() if "cannot find -lcurand" in line or "fatal error" in line]
    assert faults, log
    print("the extension by itself:", faults[0])
    shutil.rmtree(scratch / "extension" / "build")
    run("extension", *under_exec, *build)
    answer = run("extension", sys.executable, "-c", "import torch, dice; print(*dice.describe())").splitlines()[-1]
    assert answer.startswith("CUDA 10"), answer
    print("under exec it builds, imports and answers:", answer)

    run("cmake", *under_exec, "sh", "-c", "cmake -S . -B build -G Ninja && cmake --build build")
    answer = run("cmake", "build/dice")
    assert answer.startswith("compiled for 860, cuRAND 10"), answer
    print("the CMake project builds under exec, and runs without it:", answer)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(os.path.realpath(shutil.which(sys.argv[1]) or sys.argv[1]), Path(sys.argv[2]).resolve(), Path(folder))
