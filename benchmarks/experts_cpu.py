"""One layer of Qwen3-30B-A3B's experts on the CPU, against the memory's bandwidth and beside torch."""

import argparse
import functools
from typing import Any

import torch
from decode_llama_cpu import Memory, positive
from timing import wall_ms
from torch.nn import functional

import opsmith

EXPERTS, TOP_K, WIDTH, INNER = 128, 8, 2048, 768
# The format's name in the op, its bits, and the columns of a group.
FORMATS = {"int8": ("int8", 8, 128), "fp8": ("fp8_e4m3", 8, 128), "int4": ("int4_zero_point", 4, 64)}


def repeated(matrix: torch.Tensor) -> torch.Tensor:
    """Every expert gets a copy, which is quicker than drawing each."""
    return matrix.repeat(EXPERTS, 1, 1)


class Layer:
    def __init__(self, storage: str) -> None:
        self.op = opsmith.load("transformer_inference")
        self.tensors: list[torch.Tensor] = []
        self.up = [self._matrices(storage, INNER, WIDTH) for _ in range(2)]
        self.down = [self._matrices(storage, WIDTH, INNER)]
        self.expert_bytes = sum(tensor.nbytes for tensor in self.tensors) // EXPERTS

    def _matrices(self, storage: str, rows: int, columns: int) -> Any:
        if storage not in FORMATS:
            self.tensors.append(repeated((torch.randn(rows, columns) / columns**0.5).bfloat16()))
            return self.op.expert_matrices(self.tensors[-1], None)
        name, bits, group = FORMATS[storage]
        self.tensors.append(repeated(torch.randint(127, (rows, columns * bits // 8), dtype=torch.uint8)))
        self.tensors.append(repeated(torch.full((rows, columns // group), 2**-10)))
        return self.op.quantized_expert_matrices(name, *self.tensors[-2:], columns, None)


class Steps:
    """A layer's work for some tokens. Each call has other routes, so that no weights stay in a cache."""

    def __init__(self, layer: Layer, tokens: int) -> None:
        self.layer, self.x = layer, torch.randn(tokens, WIDTH)
        self.logits = torch.randn(max(64 // tokens, 1), tokens, EXPERTS).unbind()
        self.weights, self.slots = torch.empty(tokens, TOP_K), torch.empty(tokens, TOP_K, dtype=torch.int32)
        self.slot_tokens, self.ends = self.slots.flatten().clone(), torch.empty(EXPERTS, dtype=torch.int64)
        self.inner, self.rows = (torch.empty(tokens * TOP_K, size, dtype=torch.bfloat16) for size in (INNER, WIDTH))
        self.out, self.workspace = torch.empty_like(self.x), torch.empty(0)

    def bytes_read(self) -> int:
        return sum(len(logits.topk(TOP_K).indices.unique()) for logits in self.logits) * self.layer.expert_bytes

    def ours(self) -> None:
        op, ends, workspace = self.layer.op, self.ends, self.workspace
        for logits in self.logits:
            op.route(logits, True, self.weights, self.slots, self.slot_tokens, ends, workspace)
            op.grouped_gemm(self.x, [], self.layer.up, "silu", self.slot_tokens, ends, self.inner, workspace)
            op.grouped_gemm(self.inner, [], self.layer.down, "identity", None, ends, self.rows, workspace)
            op.weighted_sum(self.rows, self.weights, self.slots, None, None, None, self.out)

    def in_torch(self, layer: Layer) -> None:
        """A product for each chosen expert, in bfloat16."""
        x, (gate, up, down) = self.x.bfloat16(), layer.tensors
        for logits in self.logits:
            best, picks = logits.topk(TOP_K)
            weights, out = best.softmax(-1).bfloat16(), torch.zeros_like(x)
            for expert in picks.unique().tolist():
                tokens, places = torch.where(picks == expert)
                rows = x[tokens]
                inner = functional.silu(functional.linear(rows, gate[expert])) * functional.linear(rows, up[expert])
                out.index_add_(0, tokens, functional.linear(inner, down[expert]) * weights[tokens, places, None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--storages", nargs="+", choices=["bf16", *FORMATS], default=["bf16", *FORMATS])
    parser.add_argument("--tokens", nargs="+", type=positive, default=[1, 16, 512])
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--no-torch", action="store_true", help="its bfloat16 is very slow without AVX-512")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    memory, floats = Memory(), Layer("bf16")
    print(f"{arguments.threads} threads, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}\n")
    print("| Weights | Tokens | ms a layer | Bandwidth, GB/s | Share of bandwidth | torch in bf16 over opsmith |")
    print("|---" * 6 + "|")
    for storage in arguments.storages:
        layer = floats if storage == "bf16" else Layer(storage)
        for tokens in arguments.tokens:
            steps = Steps(layer, tokens)
            peers = [] if arguments.no_torch else [functools.partial(steps.in_torch, floats)]
            ms, *peer_ms = wall_ms(steps.ours, *peers, repeats=3)
            bandwidth = memory.bandwidth()
            cells = f"{ms / len(steps.logits):.3g} | {bandwidth:.1f} | {steps.bytes_read() / bandwidth / 1e6 / ms:.0%}"
            print(f"| {storage} | {tokens} | {cells} | {f'{peer_ms[0] / ms:.2f}' if peer_ms else ''} |", flush=True)


if __name__ == "__main__":
    main()
