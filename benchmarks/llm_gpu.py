"""opsmith.LLM on a GPU, beside the hardware's limits and torch's compiled graph. The weights are random."""

import argparse
import contextlib
import functools
import json
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from compiled_graph import CompiledGraphs
from models import make_llama, save_checkpoint
from timing import copy_bandwidth, queued_ms, wall_ms

import opsmith

TINY, SMALL, LARGE, SPEECH = "Qwen2-0.5B", "Llama-3.2-1B", "Llama-3-8B", "Chatterbox"
BITS = {None: 16, "int8": 8.25, "fp8_e4m3": 8.25, "fp6_e3m2": 6.25, "int4": 4.5}
POSITIONS = 144
# A token's time is what the second of two generations adds to the first.
FEW_TOKENS, MORE_TOKENS = 8, 56
BATCHES, PROMPTS = (1, 8, 16, 32, 64, 128, 256), (128, 512, 2048)
# The sequences, their length, how much of it is past, and whether SDPA must take its flash kernel. For large batches
# its own choice may be faster, so they are timed both ways.
PEER_STEPS = [
    *((batch, POSITIONS, POSITIONS - 1, True) for batch in BATCHES),
    *((batch, POSITIONS, POSITIONS - 1, False) for batch in BATCHES if batch >= 64),
    *((1, length, 0, True) for length in PROMPTS),
]


@dataclass
class Row:
    part: str
    model: str
    size: int  # the batch, or the prompt's length
    ms: float
    floor_ms: float
    peer: str | None = None
    peer_ms: float | None = None


class Shape:
    """A model of one shape in torch and on disk, with the least time that its steps could take."""

    def __init__(self, name: str, folder: Path, limits: tuple[float, float]) -> None:
        self.name, self.folder, (self.bytes_a_ms, self.flops_a_ms) = name, folder / name, limits
        self.model = make_llama(name, "cuda", torch.bfloat16)
        self.config = self.model.config
        self._block_weights = sum(weight.numel() for weight in self.model.model.layers.parameters())
        if not self.folder.exists():
            save_checkpoint(self.model, self.folder)

    def floor_ms(self, weights: str | None, tokens: float, rows: float, cached: float, scores: float) -> float:
        """Of a step whose `rows` sequences read `cached` positions, and have `scores` pairs of a query and a key."""
        config, head = self.config, self.model.lm_head.weight.numel()
        width = config.num_hidden_layers * config.hidden_size
        cache_bytes = 4 * cached * width * config.num_key_value_heads / config.num_attention_heads
        moved = (self._block_weights * BITS[weights] + head * BITS[weights and "int8"]) / 8 + cache_bytes
        flops = 2 * (tokens * self._block_weights + rows * head) + 4 * scores * width
        return float(max(moved / self.bytes_a_ms, flops / self.flops_a_ms))

    def open(self, weights: str | None = None, dtype: str = "bfloat16", cap: str = "") -> Any:
        # Calibration changes the codes, and not their speed.
        options = {"calibration": False, "enable_prefix_caching": False, "use_tqdm_on_load": False}
        with mock.patch.dict(os.environ, OPSMITH_CUDA=cap):
            return opsmith.LLM(self.folder, dtype, weights, "cuda:0", **options)

    def generation(self, llm: Any, lengths: list[tuple[int, int]]) -> Any:
        """Of requests with these numbers of tokens in and out."""
        prompts = [{"prompt_token_ids": random.choices(range(self.config.vocab_size), k=size)} for size, _ in lengths]
        params = [opsmith.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True) for _, new in lengths]

        def work() -> None:
            results = llm.generate(prompts, params, use_tqdm=False)
            assert [len(result.outputs[0].token_ids) for result in results] == [new for _, new in lengths]

        return work

    def decoding(self, llm: Any, weights: str | None, batch: int, positions: int = POSITIONS) -> tuple[float, float]:
        """A step's time and its floor."""
        prompt = positions - (FEW_TOKENS + MORE_TOKENS) // 2
        works = [self.generation(llm, [(prompt, new)] * batch) for new in (FEW_TOKENS, MORE_TOKENS)]
        few_ms, more_ms = wall_ms(*works, repeats=3 if batch * positions < 8192 else 1)
        floor_ms = self.floor_ms(weights, batch, batch, batch * positions, batch * positions)
        return (more_ms - few_ms) / (MORE_TOKENS - FEW_TOKENS), floor_ms

    def first_token(self, llm: Any, weights: str | None, length: int) -> tuple[float, float]:
        [ms] = wall_ms(self.generation(llm, [(length, 1)]), repeats=9)
        return ms, self.floor_ms(weights, length, 1, length, length**2 / 2)

    @functools.cached_property
    def peer_ms(self) -> dict[tuple[int, int], float]:
        """By the step's sequences and queries. It fails unless the peer gives transformers' logits."""
        graphs = CompiledGraphs(self.model)
        times: dict[tuple[int, int], float] = {}
        for batch, length, past, flash in PEER_STEPS:
            ids = torch.randint(self.config.vocab_size, (batch, length), device="cuda")
            graph, logits = graphs.capture(ids, past, flash)
            ms = queued_ms(graph.replay, calls=3 if past == 0 else 8)
            times[batch, length - past] = min(ms, times.get((batch, length - past), ms))
            expected = self.model(ids[:1], logits_to_keep=1).logits[0, -1].float()
            if not (error := (logits[0] - expected).norm() / expected.norm()) < 0.2:
                raise SystemExit(f"the peer's logits differ from transformers' by {error:.0%} at batch {batch}")
        return times


def label(shape: Shape, weights: str | None) -> str:
    return shape.name + (f", {weights}" if weights else "")


def paths(shape: Shape, caps: list[str]) -> Iterator[Row]:
    """One sequence in float16, and at a speech model's shape a few, under each OPSMITH_CUDA."""
    for weights in (None, "int8", "int4") if shape.name == LARGE else (None,):
        own_ms = None
        for cap in ("", *caps):
            llm = shape.open(weights, "float16", cap)
            name = label(shape, weights) + (f", as {cap}" if cap else "")
            one = Row("paths", name, 1, *shape.decoding(llm, weights, 1), own_ms and "this GPU's own path", own_ms)
            own_ms = own_ms or one.ms
            yield one
            for batch in (2, 4) if shape.name == SPEECH else ():
                yield Row("paths", name, batch, *shape.decoding(llm, weights, batch), "batch 1", one.ms)
            del llm


def formats(shape: Shape) -> Iterator[Row]:
    for weights in ("fp8_e4m3", "fp6_e3m2"):
        yield Row("formats", label(shape, weights), 1, *shape.decoding(shape.open(weights), weights, 1))
    yield Row("formats", f"{shape.name}, 8,192 positions", 1, *shape.decoding(shape.open(), None, 1, 8192))


def beside_peer(shape: Shape, parts: list[str]) -> Iterator[Row]:
    peer = "compiled graph, bf16"
    for weights in (None, "int4") if shape.name == LARGE else (None,):
        llm, name = shape.open(weights), label(shape, weights)
        for batch in BATCHES if "batches" in parts else ():
            yield Row("batches", name, batch, *shape.decoding(llm, weights, batch), peer, shape.peer_ms[batch, 1])
        for size in PROMPTS if "prompts" in parts else ():
            yield Row("prompts", name, size, *shape.first_token(llm, weights, size), peer, shape.peer_ms[1, size])
        del llm


def requests(shape: Shape) -> Iterator[Row]:
    """The floor is that of all prompts in one step, and then of each decoding step."""
    draw = random.Random(0).randint
    lengths = [(draw(64, 512), draw(32, 256)) for _ in range(256)]
    [ms] = wall_ms(shape.generation(shape.open(), lengths), repeats=3)
    tokens = sum(size for size, _ in lengths)
    floor_ms = shape.floor_ms(None, tokens, len(lengths), tokens, sum(size**2 / 2 for size, _ in lengths))
    for step in range(1, max(new for _, new in lengths)):
        running = [size + step for size, new in lengths if new > step]
        floor_ms += shape.floor_ms(None, len(running), len(running), sum(running), sum(running))
    rate = 1e3 * sum(new for _, new in lengths) / ms
    yield Row("requests", f"{shape.name}, {rate:,.0f} tokens a second", len(lengths), ms, floor_ms)


def compile_peer(name: str, index: int) -> None:
    batch, length, past, flash = PEER_STEPS[index]
    graphs = CompiledGraphs(make_llama(name, "cuda", torch.bfloat16, num_hidden_layers=1, vocab_size=64))
    graphs.capture(torch.zeros((batch, length), dtype=torch.int64, device="cuda"), past, flash)


def warm_compile_cache(shapes: list[str]) -> None:
    """Compiles all the peer's shapes at once. Their tuning is dropped, as they disturbed each other's timings."""
    # Under multiprocessing, torch gives the same graph another key in its cache.
    command = [sys.executable, __file__, "--only-compile"]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    cases = [(name, str(index)) for name in shapes for index in range(len(PEER_STEPS))]
    for worker in [subprocess.Popen([*command, *case], env=environment) for case in cases]:
        worker.wait()
    for choice in Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).rglob("*.best_config"):
        choice.unlink()


def measure(arguments: argparse.Namespace, folder: Path, limits: tuple[float, float]) -> Iterator[Row]:
    parts = arguments.parts
    has_peer = [name for name in arguments.shapes if name in (SMALL, LARGE) and {"batches", "prompts"} & set(parts)]
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    if not (folder / "inductor").exists():
        warm_compile_cache(has_peer)
    for name in arguments.shapes:
        shape = Shape(name, folder, limits)
        yield from beside_peer(shape, parts) if name in has_peer else ()
        yield from requests(shape) if "requests" in parts and name == SMALL else ()
        yield from paths(shape, arguments.caps) if "paths" in parts else ()
        yield from formats(shape) if "formats" in parts and name == LARGE else ()
        del shape
        torch.cuda.empty_cache()


def product_rate() -> float:
    """In TFLOP/s."""
    matrix = torch.randn((8192, 8192), device="cuda", dtype=torch.bfloat16)
    return 2 * 8192**3 / queued_ms(lambda: matrix @ matrix, calls=5) / 1e9


@torch.no_grad()
def main() -> None:
    parts, shapes = ["batches", "prompts", "requests", "paths", "formats"], [SMALL, LARGE, TINY, SPEECH]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts, help="all by default")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes, help="all by default")
    parser.add_argument("--caps", nargs="*", default=["sm_86", "sm_75"], help="the values of OPSMITH_CUDA for `paths`")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the checkpoints and compiled peers there")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there, for chart.py")
    parser.add_argument("--only-compile", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    if arguments.only_compile:
        compile_peer(arguments.only_compile[0], int(arguments.only_compile[1]))
        return

    machine, bandwidth, rate = (
        f"{torch.cuda.get_device_name()}, torch {torch.__version__}",
        copy_bandwidth(),
        product_rate(),
    )
    print(f"{machine}. A copy moves {bandwidth:,.0f} GB/s, and a bfloat16 product runs at {rate:,.0f} TFLOP/s.\n")
    print(
        "| Part | Model | Batch or prompt | ms | Floor over ours | Peer | Peer, ms | Times as fast |\n"
        + "|---" * 8
        + "|"
    )
    rows = []
    with contextlib.nullcontext(arguments.keep) if arguments.keep else tempfile.TemporaryDirectory() as folder:
        for row in measure(arguments, Path(folder), (bandwidth * 1e6, rate * 1e9)):
            peer = "| |" if row.peer_ms is None else f"{row.peer} | {row.peer_ms:.3f} | {row.peer_ms / row.ms:.2f}"
            ours = f"{row.size:,} | {row.ms:.3f} | {row.floor_ms / row.ms:.0%}"
            print(f"| {row.part} | {row.model} | {ours} | {peer} |", flush=True)
            rows.append(asdict(row))
            if arguments.json:
                report = {"version": 2, "machine": machine, "rows": rows}
                arguments.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
