"""The C++ API on a GPU, from a program with a CUDA runtime of its own."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
from exerciser import FOLDER

import opsmith

PROGRAM = r"""
#include <cstdio>
#include "opsmith/host.hpp"
namespace host = opsmith::host;

int main(int, char** words) {
  float values[] = {1, 2, 3};
  float* memory = nullptr;
  cudaStream_t stream = nullptr;
  cudaMalloc(&memory, 2 * sizeof values);
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  const host::Op op = host::Op(words[1], host::cuda()).on_stream(stream);
  const host::Tensor x(memory, {3}, host::cuda());
  const host::Tensor out(memory + 3, {3}, host::cuda());

  cudaMemcpyAsync(memory, values, sizeof values, cudaMemcpyHostToDevice, stream);
  op.call("scale", x, out, 2);
  const auto scaler = op.call<host::Handle>("make_scaler", out, x);
  op.call("run_scaler", scaler, 5);
  cudaMemcpyAsync(values, memory, sizeof values, cudaMemcpyDeviceToHost, stream);
  cudaStreamSynchronize(stream);
  const bool on_stream = op.call<int64_t>("stream_for", x) == reinterpret_cast<intptr_t>(stream);
  std::printf("%g %g %g %d", values[0], values[1], values[2], on_stream);
}
"""


@pytest.mark.gpu
def test_a_program_runs_an_op_on_its_own_memory_and_stream(tmp_path):
    nvcc = shutil.which(Path(os.environ.get("CUDA_HOME", ""), "bin", "nvcc")) or "nvcc"
    include = Path(__file__).parents[2] / "include"
    lib = next(Path(folder, "lib") for folder in opsmith.__path__ if Path(folder, "lib").is_dir())
    (tmp_path / "main.cu").write_text(PROGRAM)
    link = [f"-L{lib}", "-lopsmith", "-Xlinker", f"-rpath={lib}"]
    subprocess.run([nvcc, "-std=c++17", f"-I{include}", "main.cu", *link], cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out", FOLDER], text=True) == "10 20 30 1"
