"""The perplexity of a real model on a text, with its own weights and with each quantized format."""

import argparse
import copy
import hashlib
import math
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

import opsmith

FORMATS = ("int8", "fp8_e4m3", "fp6_e3m2", "int4")
WINDOW = 1024


def perplexity(model: Any, windows: torch.Tensor) -> float:
    """Each window is read on its own, and every token but its first is predicted."""
    losses = [functional.cross_entropy(model(ids[None], use_cache=False).logits[0, :-1], ids[1:]) for ids in windows]
    return math.exp(torch.stack(losses).mean().item())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file; docs/performance.md names the one that it reports")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=8, help=f"how many, of {WINDOW} tokens, from the text's start")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error(f"--windows is {arguments.windows}, and must be at least 1")
    try:
        data = arguments.text.read_bytes()
        text = data.decode("utf-8-sig").replace("\r\n", "\n")
    except (OSError, UnicodeError) as error:
        parser.error(f"cannot read {arguments.text} as UTF-8: {error}")
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    needed = arguments.windows * WINDOW
    if len(ids) < needed:
        parser.error(f"the text has {len(ids)} tokens, and {needed} are needed: give a longer one, or fewer --windows")
    windows = torch.tensor(ids[:needed], device=arguments.device).view(-1, WINDOW)

    stock = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device, torch.float32).eval()
    print(f"{arguments.model} in float32, {needed} tokens of the text with SHA-256 {hashlib.sha256(data).hexdigest()}")
    original = perplexity(stock, windows)
    print(f"\n| Weights | Perplexity | Rise |\n|---|---|---|\n| the model's own, in transformers | {original:.3f} | |")
    for format in FORMATS:
        measured = perplexity(opsmith.init_inference(copy.deepcopy(stock), weights=format), windows)
        print(f"| `{format}` | {measured:.3f} | {measured / original - 1:+.2%} |", flush=True)


if __name__ == "__main__":
    main()
