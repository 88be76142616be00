"""The CPU optimizer and quantizers as they are built, beside a build with the compiler's vectorisers off.

One thread, on tensors that fit in the last-level cache, so that memory hides little.
"""

import argparse
import contextlib
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from timing import Work, print_heading, print_row

import opsmith
import opsmith.optim
from opsmith.deepspeed.standin_lamb import FusedLamb
from opsmith.optim.native import load_op
from opsmith.quant import deepspeed_quantizer, formats, quantize

SOURCES = Path(__file__).resolve().parents[1] / "ops"
FLAGS = ["-fno-tree-vectorize", "-fno-tree-slp-vectorize"]


def build_without_vectorizer(name: str, folder: Path) -> Any:
    manifest_file = shutil.copytree(SOURCES / name, folder / name) / "op.json"
    manifest = json.loads(manifest_file.read_text())
    manifest["cpu"]["flags"] += FLAGS
    manifest_file.write_text(json.dumps(manifest))
    op = opsmith.load(folder / name)
    op.prepare("cpu")
    return op


def optimizer_cases(x: torch.Tensor) -> Iterator[tuple[str, Work]]:
    adamw, bfloat16 = opsmith.optim.AdamW, torch.bfloat16
    kinds = {
        "AdamW": (torch.float32, adamw),
        "AdamW, bfloat16": (bfloat16, partial(adamw, state_dtype=bfloat16)),
        "AdamW, stochastic": (bfloat16, partial(adamw, state_dtype=bfloat16, stochastic_rounding=True)),
        "AdamW, masters and clipping": (bfloat16, partial(adamw, master_weights=True, max_grad_norm=1.0)),
        "Lion": (torch.float32, opsmith.optim.Lion),
        "LAMB": (torch.float32, FusedLamb),
    }
    for title, (dtype, make) in kinds.items():
        param = torch.nn.Parameter(x.to(dtype, copy=True))
        param.grad = x.flip(0).to(dtype)
        yield title, make([param]).step


def format_cases(x: torch.Tensor, names: list[str]) -> Iterator[tuple[str, Work]]:
    for name in names:
        yield f"{name}, encode", partial(quantize, x, name)
        yield f"{name}, decode", partial(quantize(x, name).dequantize, out=torch.empty_like(x))
    yield f"{names[0]}, stochastic", partial(quantize, x, names[0], seed=1)


def zero_cases(x: torch.Tensor) -> Iterator[tuple[str, Work]]:
    module, groups = deepspeed_quantizer, x.numel() // 2048
    for bits in (8, 4):
        encode = partial(module.quantize, x.half(), groups, bits, module.Symmetric)
        yield f"ZeRO++ INT{bits}, encode", encode
        yield f"ZeRO++ INT{bits}, decode", partial(module.dequantize, *encode(), groups, bits, module.Symmetric)
        arguments = *encode(), groups, groups // 8, bits, module.Symmetric, 8
        yield f"ZeRO++ INT{bits}, reduce", partial(module.quantized_reduction, *arguments)


def fastest_ms(work: Work, ops: list[Any], other: Any, repeats: int) -> tuple[float, float]:
    """With `other` in the place of `ops`, and without. They take turns, and the thread's own clock leaves out waits."""
    times: dict[bool, list[float]] = {True: [], False: []}
    work()
    for turn in range(2 * repeats):
        with contextlib.ExitStack() as patches:
            for op in ops if turn % 2 else ():
                functions = {name: getattr(other, name) for name in vars(op) if not name.startswith("_")}
                patches.enter_context(mock.patch.dict(vars(op), functions))
            start = time.thread_time()
            work()
            times[bool(turn % 2)].append((time.thread_time() - start) * 1e3)
    return min(times[True]), min(times[False])


def all_cases(x: torch.Tensor) -> dict[str, tuple[list[Any], list[tuple[str, Work]]]]:
    """By name, the package's loads of each op, and the cases that run on it."""
    integers = [*format_cases(x, ["int8", "int4"]), *zero_cases(x)]
    floats = list(format_cases(x, ["fp8_e4m3", "fp6_e3m2", "fp12_e4m7", "mxfp4", "nvfp4"]))
    return {
        "optimizer": ([load_op()], list(optimizer_cases(x))),
        "quantizer": ([formats.load_op("quantizer"), deepspeed_quantizer._op()], integers),
        "fp_quantizer": ([formats.load_op("fp_quantizer")], floats),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=25)
    repeats = parser.parse_args().repeats
    torch.set_num_threads(1)
    torch.manual_seed(0)
    print_heading(f"One {torch.backends.cpu.get_cpu_capability()} thread, 2^20 values")
    with tempfile.TemporaryDirectory() as folder:
        for name, (ops, cases) in all_cases(torch.randn(256, 4096)).items():
            other = build_without_vectorizer(name, Path(folder))
            for title, work in cases:
                print_row(title, "no vectoriser", *fastest_ms(work, ops, other, repeats))


if __name__ == "__main__":
    main()
