"""The check of `./dev cuda`, on what ptxas really prints."""

import os
import runpy
import shutil
import subprocess
from pathlib import Path

faults_in = runpy.run_path(str(Path(__file__).parents[2] / "tools/kernel_limits.py"))["faults_in"]

KERNELS = """
extern "C" __global__ void lean(float* x) { x[threadIdx.x] += 1; }
extern "C" __global__ __launch_bounds__(1024, 2) void crowded(float* x) { x[threadIdx.x] += 1; }
extern "C" __global__ __launch_bounds__(1024, 1) void spilling(volatile float* x) {
  float held[128];
  _Pragma("unroll") for (int i = 0; i < 128; ++i) held[i] = x[i];
  _Pragma("unroll") for (int i = 0; i < 128; ++i) x[i + 1] = held[i];
}
"""


def test_it_names_the_kernels_that_do_not_fit(tmp_path):
    nvcc = shutil.which(Path(os.environ.get("CUDA_HOME", ""), "bin", "nvcc")) or "nvcc"
    (tmp_path / "kernels.cu").write_text(KERNELS)
    command = [nvcc, "-cubin", "-arch=sm_75", "--resource-usage", "kernels.cu"]
    faults = list(faults_in(subprocess.check_output(command, cwd=tmp_path, stderr=subprocess.STDOUT, text=True)))
    assert [name for name in ("lean", "crowded", "spilling") for fault in faults if name in fault] == [
        "crowded",
        "spilling",
    ]


def test_a_log_without_kernels_is_a_fault():
    assert list(faults_in("transformer_inference cuda cached"))
