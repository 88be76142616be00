"""Decoding on the GPU beside its memory's limit: Llama's and XTTS's shapes, quantized weights and batches."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from models import bytes_read, cache_shape, exactly, make_llama, make_model, make_prompt
from our_step import POSITIONS, OurStep
from timing import queued_ms, wall_ms
from torch_step import TorchStep

import opsmith

DEVICE = "cuda"
SMALL, LARGE, XTTS = "Llama-3.2-1B", "Llama-3-8B", "XTTS"
SHORT, LONG = 128, 8192
# A token's time is what the second of two generations adds to the first.
FEW_TOKENS, MORE_TOKENS = 8, 72
FORMATS = ("int8", "fp8_e4m3", "fp6_e3m2", "int4")
PEER_CASES = {
    "xtts": [(XTTS, 1)],
    "xtts-batches": [(XTTS, batch) for batch in (4, 16, 32)],
    "1b-batches": [(SMALL, batch) for batch in (4, 16, 32)],
}
GROUPS = ("1b", "8b", "long", "formats", *PEER_CASES)


@dataclass
class Row:
    case: str
    ms: float
    bytes: int
    peer: str | None = None
    peer_ms: float | None = None


def copy_bandwidth() -> float:
    """In GB/s, read and written."""
    source = torch.randn(2**28, device=DEVICE)
    target = torch.empty_like(source)
    return 2 * source.nbytes / queued_ms(lambda: target.copy_(source), calls=5) / 1e6


def make(shape: str) -> Any:
    return make_model("xtts", DEVICE).half() if shape == XTTS else make_llama(shape, DEVICE, torch.bfloat16)


def time_tokens(engine: Any, sequences: int, positions: int, repeats: int) -> tuple[float, int]:
    """The time and the bytes of a greedy token, among tokens that have `positions` before them on average."""
    prompt = make_prompt(engine.module, sequences, positions - (FEW_TOKENS + MORE_TOKENS) // 2)
    few_ms, more_ms = wall_ms(
        lambda: engine.generate(**prompt, **exactly(FEW_TOKENS), do_sample=False),
        lambda: engine.generate(**prompt, **exactly(MORE_TOKENS), do_sample=False),
        repeats=repeats,
    )
    return (more_ms - few_ms) / (MORE_TOKENS - FEW_TOKENS), bytes_read(engine.module, sequences, positions)


def llama_rows(groups: list[str], repeats: int) -> Iterator[Row]:
    if "1b" in groups:
        engine = opsmith.init_inference(make(SMALL))
        yield Row(f"{SMALL}, bf16", *time_tokens(engine, 1, SHORT, repeats))
    if {"8b", "long", "formats"}.intersection(groups):
        engine = opsmith.init_inference(make(LARGE))
    if "8b" in groups or "formats" in groups:
        wide = Row(f"{LARGE}, bf16", *time_tokens(engine, 1, SHORT, repeats))
        yield wide
    if "long" in groups:
        yield Row(f"{LARGE}, bf16, {LONG:,} positions", *time_tokens(engine, 1, LONG, repeats))
    if "formats" in groups:
        for format in FORMATS:
            del engine
            engine = opsmith.init_inference(make(LARGE), weights=format)
            yield Row(f"{LARGE}, {format}", *time_tokens(engine, 1, SHORT, repeats), "bf16", wide.ms)


def time_peer(model: Any, x: torch.Tensor, cache: torch.Tensor, logits: torch.Tensor, *, compiled: bool) -> float:
    """Fails unless the peer gives our `logits`, within what its 16-bit sums allow."""
    peer = TorchStep(model, x, cache, compiled=compiled)
    peer.replay()
    error = ((peer.logits - logits[:, 0]).float().norm() / logits.float().norm()).item()
    if not error < 10 * torch.finfo(model.dtype).eps:
        raise SystemExit(f"the peer's logits differ from opsmith's by {error:.2%} at batch {len(x)}")
    return queued_ms(peer.replay, calls=20)


def llama_step(model: Any, sequences: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """A step's input, the cache before it, and our logits."""
    ids = make_prompt(model, sequences, SHORT + 1)["input_ids"]
    past = model.base_model(ids[:, :-1], use_cache=True).past_key_values
    cache = torch.stack([torch.stack(layer[:2]) for layer in past])
    return model.get_input_embeddings()(ids[:, -1:]), cache, model(ids[:, -1:], past_key_values=past).logits


def peer_rows(cases: list[tuple[str, int]], repeats: int, *, compiled: bool) -> Iterator[Row]:
    peer = "compiled graph" if compiled else "plain graph"
    for shape in dict(cases):
        engine = opsmith.init_inference(make(shape), weights="float16" if shape == XTTS else None)
        model = engine.module
        for batch in (batch for name, batch in cases if name == shape):
            if shape == XTTS:
                step = OurStep(model, batch)
                case, ours = f"{XTTS}, fp16", (queued_ms(step), bytes_read(model, batch, POSITIONS))
                peer_ms = time_peer(model, step.x, step.cache, step(), compiled=compiled)
            else:
                case, ours = f"{shape}, bf16", time_tokens(engine, batch, SHORT, repeats)
                peer_ms = time_peer(model, *llama_step(model, batch), compiled=compiled)
            yield Row(f"{case}, batch {batch}", *ours, peer, peer_ms)


def compile_peer(shape: str, batch: int) -> None:
    model = make(shape)
    cache = torch.randn(cache_shape(model, batch, POSITIONS if shape == XTTS else SHORT), device=DEVICE)
    x = torch.randn((batch, 1, model.config.hidden_size), device=DEVICE)
    TorchStep(model, x.to(model.dtype), cache.to(model.dtype), compiled=True)


def warm_compile_cache(cases: list[tuple[str, int]], folder: str) -> None:
    """Compiles every peer at once. Their tuning is dropped, as they disturbed each other's timings."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = folder
    torch.cuda.empty_cache()
    # Under multiprocessing, torch gives the same graph another key in its cache.
    command = [sys.executable, sys.argv[0], "--only-compile"]
    environment = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "1"}
    for worker in [subprocess.Popen([*command, shape, str(batch)], env=environment) for shape, batch in cases]:
        worker.wait()
    for choice in Path(folder).rglob("*.best_config"):
        choice.unlink()


def measure(arguments: argparse.Namespace) -> Iterator[Row]:
    yield from llama_rows(arguments.rows, arguments.repeats)
    cases = [case for group, cases in PEER_CASES.items() if group in arguments.rows for case in cases]
    with tempfile.TemporaryDirectory() as folder:
        if len(cases) > 1 and not arguments.no_compile:
            warm_compile_cache(cases, folder)
        yield from peer_rows(cases, arguments.repeats, compiled=not arguments.no_compile)


def print_row(row: Row, bandwidth: float) -> None:
    floor_ms = row.bytes / bandwidth / 1e6
    peer = "|" if row.peer_ms is None else f"{row.peer}, {row.peer_ms:.3f} | {row.peer_ms / row.ms:.2f}"
    print(f"| {row.case} | {row.ms:.3f} | {floor_ms:.3f} | {floor_ms / row.ms:.1%} | {peer} |", flush=True)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=GROUPS, default=GROUPS, help="the groups of rows; all by default")
    parser.add_argument("--no-compile", action="store_true", help="take the plain graph as the peer")
    parser.add_argument("--repeats", type=int, choices=range(1, 10), default=3, metavar="N", help="of each generation")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the rows there, for chart.py")
    parser.add_argument("--only-compile", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA GPU")
    if arguments.only_compile:
        compile_peer(arguments.only_compile[0], int(arguments.only_compile[1]))
        return

    machine = f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}"
    bandwidth = copy_bandwidth()
    print(f"{machine}. A device copy moves {bandwidth:,.0f} GB/s.\n")
    print("| Case | ms a token | Floor, ms | Share of copy bandwidth | Peer, ms | Times as fast |")
    print("|---|---|---|---|---|---|")
    rows = []
    for row in measure(arguments):
        print_row(row, bandwidth)
        rows.append(asdict(row))
        if arguments.json:
            report = {"version": 1, "machine": machine, "copy_gb_per_s": bandwidth, "rows": rows}
            arguments.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
