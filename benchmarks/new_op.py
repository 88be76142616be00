"""The op that `opsmith new` writes, against the same op through torch.utils.cpp_extension.load.

Builds are cold and counted in CPU seconds, compilers included; starting Python and importing torch are left out.
It needs nvcc and ninja, but no GPU.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch.utils import cpp_extension

import opsmith

# As in torch's tutorial "Custom C++ and CUDA Extensions": a binding file, and the kernel in a file of its own.
BINDING = """
#include <torch/extension.h>

void run(const torch::Tensor& x, torch::Tensor& out, float factor);

void scale(torch::Tensor x, torch::Tensor out, double factor) {
  TORCH_CHECK(x.scalar_type() == torch::kFloat && x.is_contiguous());
  TORCH_CHECK(out.scalar_type() == torch::kFloat && out.is_contiguous() && out.sizes() == x.sizes());
  TORCH_CHECK(x.device() == out.device());
  run(x, out, factor);
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("scale", &scale); }
"""
CPU_KERNEL = """
void run(const torch::Tensor& x, torch::Tensor& out, float factor) {
  const float* source = x.data_ptr<float>();
  float* target = out.data_ptr<float>();
  at::parallel_for(0, x.numel(), 32768, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) target[index] = source[index] * factor;
  });
}
"""
CUDA_KERNEL = """
#include <c10/cuda/CUDAStream.h>
#include <torch/extension.h>

__global__ void kernel(const float* x, float* out, int64_t count, float factor) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) out[index] = x[index] * factor;
}

void run(const torch::Tensor& x, torch::Tensor& out, float factor) {
  const int64_t count = x.numel();
  if (count == 0) return;
  kernel<<<(count + 255) / 256, 256, 0, c10::cuda::getCurrentCUDAStream()>>>(
      x.data_ptr<float>(), out.data_ptr<float>(), count, factor);
}
"""
PEER_SOURCES = {"cpu": {"op.cpp": BINDING + CPU_KERNEL}, "cuda": {"op.cpp": BINDING, "kernel.cu": CUDA_KERNEL}}

# A new process, so that importing the bridge and loading the library both count.
FIRST_LOAD = """
import sys, time
start = time.perf_counter()
import opsmith
opsmith.load(sys.argv[1]).prepare("cpu")
print((time.perf_counter() - start) * 1e3)
"""


def cpu_seconds() -> float:
    usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


def output_of(*command: object) -> str:
    return subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True).stdout


def our_build_seconds(folder: Path, backend: str, arch: str) -> float:
    """Through the program, which needs no GPU to build for one. Every run has an empty cache, and so probes afresh."""
    os.environ["OPSMITH_CACHE"] = tempfile.mkdtemp(dir=folder.parent)
    program = next(path for root in opsmith.__path__ if (path := Path(root, "bin", "opsmith")).is_file())
    target = ["--arch", arch] if backend == "cuda" else []
    start = cpu_seconds()
    result = output_of(program, "build", folder, "--backend", backend, *target, "--json")
    seconds = cpu_seconds() - start
    assert json.loads(result)["ops"][0]["status"] == "built"
    return seconds


def peer_build(folder: Path, backend: str) -> tuple[float, Callable[..., None]]:
    folder.mkdir()
    for name, text in PEER_SOURCES[backend].items():
        (folder / name).write_text(text)
    sources = [str(folder / name) for name in PEER_SOURCES[backend]]
    start = cpu_seconds()
    module = cpp_extension.load(folder.name, sources, build_directory=str(folder))
    return cpu_seconds() - start, module.scale


def call_microseconds(scale: Callable[..., None]) -> float:
    x, out = torch.arange(16.0), torch.zeros(16)
    names = {"scale": scale, "x": x, "out": out}
    rounds = timeit.repeat("scale(x, out, 2.0)", timer=time.thread_time, globals=names, number=50_000, repeat=9)
    assert torch.equal(out, x * 2)
    return statistics.median(rounds) / 50_000 * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="9.0", help="the one GPU architecture")
    parser.add_argument("--no-peer", action="store_true", help="leave out cpp_extension, which takes minutes")
    options = parser.parse_args()
    os.environ["TORCH_CUDA_ARCH_LIST"] = options.arch

    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        folder, peers = Path(scratch, "scale"), {}
        output_of(sys.executable, "-m", "opsmith", "new", folder)
        # The CPU comes last, since what follows loads from its cache.
        for backend in ("cuda", "cpu"):
            ours = statistics.median(our_build_seconds(folder, backend, options.arch) for _ in range(3))
            theirs = None
            if not options.no_peer:
                theirs, peers[backend] = peer_build(Path(scratch, f"peer_{backend}"), backend)
            rows.append((f"Cold build, {backend}, CPU s", theirs, ours))
        loads = [float(output_of(sys.executable, "-c", FIRST_LOAD, folder)) for _ in range(9)]
        rows.append(("Import and cached load, ms", None, statistics.median(loads)))
        theirs = call_microseconds(peers["cpu"]) if peers else None
        rows.append(("Call on 16 elements, µs", theirs, call_microseconds(opsmith.load(folder).scale)))

    print(f"torch {torch.__version__}, GPU architecture {options.arch}\n")
    print("| Case | cpp_extension | opsmith | cpp_extension over opsmith |\n|---|---|---|---|")
    for case, theirs, ours in rows:
        peer, ratio = ("", "") if theirs is None else (f"{theirs:.3g}", f"{theirs / ours:.1f}")
        print(f"| {case} | {peer} | {ours:.3g} | {ratio} |")


if __name__ == "__main__":
    main()
