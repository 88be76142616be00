"""The inference op's GEMM beside cuBLAS, on the matrices of one block.

    python benchmarks/gemm.py [--cases NAME ...] [--tokens N ...]

Both sides start from float32 inputs, as a block's norm does, so cuBLAS's time includes torch's rounding of them; the
row "cuBLAS alone" leaves that out. Beside codes, cuBLAS multiplies 16-bit weights. A time is that of one block among
several in a CUDA graph, whose weights together outgrow the L2 cache.
"""

import argparse
from dataclasses import dataclass
from typing import Any

import torch
from timing import Work, print_heading, print_row, wall_ms
from torch import Tensor

import opsmith

BLOCKS = 12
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[64, 128, 256, 512, 2048, 8192])
    arguments = parser.parse_args()
    op = opsmith.load("transformer_inference")
    print_heading(torch.cuda.get_device_name())
    with torch.device("cuda"):
        for name in arguments.cases:
            matrices = [random_matrix(op, CASES[name], *shape) for shape in CASES[name].shapes * BLOCKS]
            for tokens in arguments.tokens:
                measure(op, name, matrices, tokens)


if __name__ == "__main__":
    main()
