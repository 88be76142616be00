"""Decoding and prefill on the CPU, beside stock transformers."""

import argparse
import copy
from typing import Any

import torch
import transformers
from models import SHAPES, exactly, make_model, make_prompt
from timing import print_heading, print_row, wall_ms

import opsmith

PROMPT = 160


def compare(stock: Any, name: str, tokens: int, repeats: int, weights: str | None = None) -> None:
    model = opsmith.init_inference(copy.deepcopy(stock), weights=weights).module
    prompt = make_prompt(stock, 1, PROMPT)
    # A token's time is what `tokens` more of them add to a call of `generate`.
    calls = [
        lambda m=each, n=count: m.generate(**prompt, **exactly(n))
        for each in (stock, model)
        for count in (1, tokens + 1)
    ]
    stock_one, stock_all, our_one, our_all = wall_ms(*calls, repeats=repeats)
    print_row(f"Decoding, {name}, a token", "stock", (stock_all - stock_one) / tokens, (our_all - our_one) / tokens)
    for length in (4, 32, PROMPT, 512):
        prompt = make_prompt(stock, 1, length)
        times = wall_ms(lambda p=prompt: stock(**p), lambda p=prompt: model(**p), repeats=repeats)
        print_row(f"Prefill, {name}, {length} tokens", "stock", *times)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["xtts", "gpt2"])
    parser.add_argument("--tokens", type=int, default=64, help="new tokens in a generation")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    data = torch.randn(2**28)
    bandwidth = data.nbytes / wall_ms(data.sum)[0] / 1e6
    del data
    print_heading(
        f"{torch.get_num_threads()} threads, {torch.backends.cpu.get_cpu_capability()}, "
        f"torch.sum at {bandwidth:.0f} GB/s, torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for shape in arguments.shapes:
        stock = make_model(shape, "cpu")
        compare(stock, f"{shape}, fp32", arguments.tokens, arguments.repeats)
        if shape == "xtts":
            name = f"{shape}, fp32 over fp16 weights"
            compare(stock.half().float(), name, arguments.tokens, arguments.repeats, weights="float16")


if __name__ == "__main__":
    main()
