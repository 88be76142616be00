"""The inference op's GEMM beside cuBLAS, and its grouped GEMM beside torch's, on the matrices of one block.

    python benchmarks/gemm.py [--cases NAME ...] [--tokens N ...]

Both sides start from float32 inputs, as a block's norm does, so cuBLAS's time includes torch's rounding of them; the
row "cuBLAS alone" leaves that out. Beside codes, cuBLAS multiplies 16-bit weights. A time is that of one block among
several in a CUDA graph, whose weights together outgrow the L2 cache.

A mixture of experts is two calls as FastGen's `moe_gemm` makes them: bfloat16 in and out, weights `[experts, inputs,
outputs]`, and rows that are already sorted by expert. Each token picks its experts at random.
"""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from timing import Work, print_heading, print_row, wall_ms
from torch import Tensor

import opsmith

BLOCKS = 12
GROUPED_CALLS = 4
# Each matrix's outputs and inputs.
LLAMA_1B = ((3072, 2048), (2048, 2048), (16384, 2048), (2048, 8192))
LLAMA_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
XTTS = ((3072, 1024), (1024, 1024), (4096, 1024), (1024, 4096))


@dataclass
class Case:
    shapes: tuple[tuple[int, int], ...]
    dtype: torch.dtype
    column_major: bool = False
    int4: bool = False


CASES = {
    "1B-bfloat16": Case(LLAMA_1B, torch.bfloat16),
    "8B-bfloat16": Case(LLAMA_8B, torch.bfloat16),
    "8B-int4": Case(LLAMA_8B, torch.bfloat16, int4=True),
    "XTTS-float16": Case(XTTS, torch.float16, column_major=True),
    "XTTS-float32": Case(XTTS, torch.float32, column_major=True),
}


@dataclass
class Mixture:
    shapes: tuple[tuple[int, int], ...]
    experts: int
    top_k: int


MIXTURES = {
    "Mixtral-8x7B": Mixture(((28672, 4096), (4096, 14336)), 8, 2),
    "Qwen3-30B-A3B": Mixture(((1536, 2048), (2048, 768)), 128, 8),
}


def random_matrix(op: Any, case: Case, rows: int, columns: int) -> tuple[Tensor, object]:
    """cuBLAS's weights, and the op's handle."""
    weight = torch.randn(rows, columns, dtype=case.dtype) / columns**0.5
    if case.column_major:
        weight = weight.t().contiguous().t()
    if not case.int4:
        return weight, op.matrix(weight, None)
    codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
    # The low bits of random scales are random zero points.
    scales = torch.rand(rows, columns // 64) / columns
    return weight, op.quantized_matrix("int4_zero_point", codes, scales, columns, None)


def captured(work: Work) -> Work:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def measure(op: Any, name: str, matrices: list[tuple[Tensor, object]], tokens: int) -> None:
    case = CASES[name]
    inputs = {columns: torch.randn(tokens, columns) for _, columns in case.shapes}
    rounded = {columns: x.to(case.dtype) for columns, x in inputs.items()}
    outputs = {rows: torch.empty(tokens, rows, dtype=case.dtype) for rows, _ in case.shapes}
    workspace = torch.empty(max(op.gemm_workspace_size(handle, tokens) for _, handle in matrices))

    def ours() -> None:
        for weight, handle in matrices:
            op.gemm(inputs[weight.shape[1]], handle, outputs[len(weight)], workspace)

    def cublas(given: dict[int, Tensor]) -> None:
        for weight, _ in matrices:
            torch.mm(given[weight.shape[1]].to(case.dtype), weight.t(), out=outputs[len(weight)])

    times = wall_ms(captured(ours), captured(lambda: cublas(inputs)), captured(lambda: cublas(rounded)))
    for peer, time in zip(("cuBLAS", "cuBLAS alone"), times[1:], strict=True):
        print_row(f"{name}, {tokens} tokens", peer, time / BLOCKS, times[0] / BLOCKS)


def measure_mixture(op: Any, name: str, weight: Tensor, tokens: int) -> None:
    mixture = MIXTURES[name]
    experts, columns, rows = weight.shape
    picks = torch.rand(tokens, experts).topk(mixture.top_k).indices.flatten()
    ends = picks.bincount(minlength=experts).cumsum(0)
    offsets = ends.int()
    x = torch.randn(len(picks), columns, dtype=weight.dtype)
    out = x.new_empty(len(x), rows)
    matrices = [op.expert_matrices(weight.transpose(1, 2), None)]
    workspace = torch.empty(op.grouped_gemm_workspace_size(matrices, len(x), len(x)))

    def ours() -> None:
        op.grouped_gemm(x, [], matrices, "identity", None, ends, out, workspace)

    def torchs() -> Tensor:
        return torch._grouped_mm(x, weight, offsets)

    def repeated(work: Work) -> Work:
        return captured(lambda: [work() for _ in range(GROUPED_CALLS)])

    our_time, time = (time / GROUPED_CALLS for time in wall_ms(repeated(ours), repeated(torchs)))
    torch.testing.assert_close(out, torchs(), rtol=0.02, atol=0.02)
    print_row(f"{name}, {columns} to {rows}, {tokens} tokens", "torch._grouped_mm", time, our_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=[*CASES, *MIXTURES], default=[*CASES, *MIXTURES])
    parser.add_argument("--tokens", nargs="+", type=int)
    arguments = parser.parse_args()
    op = opsmith.load("transformer_inference")
    print_heading(torch.cuda.get_device_name())
    with torch.device("cuda"):
        for name in arguments.cases:
            if name in CASES:
                matrices = [random_matrix(op, CASES[name], *shape) for shape in CASES[name].shapes * BLOCKS]
                for tokens in arguments.tokens or [64, 128, 256, 512, 2048, 8192]:
                    measure(op, name, matrices, tokens)
                continue
            for rows, columns in MIXTURES[name].shapes:
                weight = torch.randn(MIXTURES[name].experts, columns, rows, dtype=torch.bfloat16) / columns**0.5
                for tokens in arguments.tokens or [64, 768, 8192]:
                    measure_mixture(op, name, weight, tokens)


if __name__ == "__main__":
    main()
