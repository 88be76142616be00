"""Llama's decoding on the CPU in each storage, against the memory's bandwidth and beside llama.cpp."""

import argparse
import copy
import statistics
import time
from pathlib import Path
from typing import Any

import torch
import transformers
from models import LLAMA_SHAPES, bytes_read, exactly, make_llama, make_prompt
from timing import wall_ms

import opsmith

TYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
STORAGES = [*TYPES, "int8", "fp8_e4m3", "fp6_e3m2", "int4"]


class Memory:
    def __init__(self) -> None:
        data, x, out = torch.ones(125_001, 2048), torch.ones(2048), torch.empty(125_001)
        op = opsmith.load("transformer_inference")
        self._bytes = data.nbytes
        matrix = op.matrix(data, None)
        self._readers = (data.sum, lambda: torch.mv(data, x, out=out), lambda: op.multiply(x, matrix, out))

    def bandwidth(self) -> float:
        """In GB/s: the best of three ways to read 1 GB, our own product among them."""
        return self._bytes / min(wall_ms(*self._readers, repeats=3)) / 1e6


def load(name: str) -> Any:
    """Weights that fit 16 bits would be read from 16-bit copies, so real ones are nudged."""
    if name in LLAMA_SHAPES:
        return make_llama(name, "cpu", torch.float32)
    model = transformers.LlamaForCausalLM.from_pretrained(name).float().requires_grad_(False)
    for weight in model.parameters():
        weight.mul_(1 + 2**-20)
    return model


class Stopwatch:
    """A streamer. It is given the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        self.token_ms = (self.times[-1] - self.times[1]) / (len(self.times) - 2) * 1e3


def measure(stock: Any, storage: str, memory: Memory, arguments: argparse.Namespace) -> tuple[float, int, float]:
    """The time and the bytes of a greedy token, and the bandwidth meanwhile: a shared machine's drifts."""
    weights = None if storage in TYPES else storage
    engine = opsmith.init_inference(copy.deepcopy(stock), TYPES.get(storage), weights, calibration=False)
    prompt = make_prompt(stock, 1, arguments.prompt)
    watches = [Stopwatch() for _ in range(arguments.repeats)]
    bandwidths = []
    for watch in watches:
        engine.generate(**prompt, **exactly(arguments.tokens + 1), do_sample=False, streamer=watch)
        bandwidths.append(memory.bandwidth())
    positions = arguments.prompt + arguments.tokens // 2
    ms = statistics.median(watch.token_ms for watch in watches)
    return ms, bytes_read(engine.module, 1, positions), statistics.median(bandwidths)


def peer_cells(stock: Any, storage: str, arguments: argparse.Namespace) -> str:
    import llama_bench

    if storage not in llama_bench.TYPES:
        return " |" * len(arguments.llama_bench)
    with llama_bench.as_gguf(stock, storage) as path:
        run = (path, arguments.prompt, arguments.tokens, arguments.repeats)
        return "".join(f" {llama_bench.token_ms(program, *run):.3g} |" for program in arguments.llama_bench)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        nargs="+",
        default=["Llama-3.2-1B", "HuggingFaceTB/SmolLM2-135M-Instruct"],
        help=f"pretrained Llamas, or shapes with random weights: {', '.join(LLAMA_SHAPES)}",
    )
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=STORAGES)
    parser.add_argument("--prompt", type=positive, default=16, help="tokens before the first new one")
    parser.add_argument("--tokens", type=positive, default=32, help="timed tokens in a generation")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--llama-bench", nargs="+", default=[], metavar="PROGRAM", help="each gets a column")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    memory = Memory()
    print(
        f"{arguments.threads} threads, {torch.backends.cpu.get_cpu_capability()}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}\n"
    )
    columns = ["Model", "Weights", "MB a token", "ms a token", "Bandwidth, GB/s", "Share of bandwidth", "Times fp32"]
    columns += [f"{Path(program).name}, ms" for program in arguments.llama_bench]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for name in arguments.models:
        stock, times = load(name), {}
        for storage in arguments.storages:
            ms, size, bandwidth = measure(stock, storage, memory, arguments)
            times[storage] = ms
            speedup = f"{times['fp32'] / ms:.2f}" if "fp32" in times else ""
            peers = peer_cells(stock, storage, arguments) if arguments.llama_bench else ""
            share = size / bandwidth / 1e6 / ms
            cells = f"{size / 1e6:,.0f} | {ms:.3g} | {bandwidth:.1f} | {share:.0%} | {speedup}"
            print(f"| {name} | {storage} | {cells} |{peers}", flush=True)


if __name__ == "__main__":
    main()
