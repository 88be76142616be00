"""What each quantized format costs a real model, in perplexity and KL divergence, beside llama.cpp's Q4_0.

Q4_0 is rounded by llama.cpp's `gguf` package. It covers only the blocks' matrices, and computes in float32.
"""

import argparse
import copy
import hashlib
import math
import time
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import opsmith

FORMATS = ("int8", "fp8_e4m3", "fp6_e3m2", "int4", "int4-uncalibrated")
WINDOW = 1024


def as_q4_0(model: Any) -> Any:
    kind = gguf.GGMLQuantizationType.Q4_0
    for module in model.base_model.modules():
        if isinstance(module, nn.Linear | Conv1D):
            rows = module.weight.t() if isinstance(module, Conv1D) else module.weight
            rows.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(rows.contiguous().cpu().numpy(), kind), kind)))
    return model


def quantized(model: Any, format: str) -> Any:
    if format == "Q4_0":
        return as_q4_0(model)
    weights, _, is_uncalibrated = format.partition("-")
    return opsmith.init_inference(model, weights=weights, calibration=False if is_uncalibrated else None)


def log_probabilities(model: Any, ids: Tensor) -> Tensor:
    """A window is read on its own, and every token but its first is predicted."""
    logits: Tensor = model(ids[None], use_cache=False).logits
    return logits[0, :-1].log_softmax(-1)


def compare(model: Any, windows: Tensor, exact: list[Tensor]) -> tuple[float, float]:
    """The rise in perplexity, and the mean KL divergence from the exact distributions, in nats."""
    rise = divergence = 0.0
    for ids, wanted in zip(windows, exact, strict=True):
        lost = wanted - log_probabilities(model, ids)
        rise += lost.gather(1, ids[1:, None]).mean().item()
        divergence += lost.mul_(wanted.exp()).sum(1).mean().item()
    return math.expm1(rise / len(windows)), divergence / len(windows)


def read_windows(file: Path, tokenizer: Any, count: int) -> Tensor:
    data = file.read_bytes()
    ids = tokenizer(data.decode("utf-8-sig").replace("\r\n", "\n"), verbose=False).input_ids
    if len(ids) < count * WINDOW:
        raise ValueError(
            f"it has {len(ids)} tokens, and {count * WINDOW} are needed: give a longer one, or fewer --windows"
        )
    print(f"{file.name}: {count * WINDOW} tokens of the text with SHA-256 {hashlib.sha256(data).hexdigest()}")
    return torch.tensor(ids[: count * WINDOW]).view(count, WINDOW)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "texts", nargs="+", type=Path, help="UTF-8 files; docs/performance.md names those that it reports"
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4, help=f"how many, of {WINDOW} tokens, from each text's start")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error(f"--windows is {arguments.windows}, and must be at least 1")
    tokenizer, texts = AutoTokenizer.from_pretrained(arguments.model), []
    for file in arguments.texts:
        try:
            texts.append(read_windows(file, tokenizer, arguments.windows).to(arguments.device))
        except (OSError, ValueError) as error:
            parser.error(f"cannot use {file}: {error}")

    stock = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device, torch.float32).eval()
    exact = [[log_probabilities(stock, ids) for ids in windows] for windows in texts]
    for file, windows, wanted in zip(arguments.texts, texts, exact, strict=True):
        losses = [-each.gather(1, ids[1:, None]).mean().item() for ids, each in zip(windows, wanted, strict=True)]
        print(
            f"{arguments.model} in float32 has the perplexity {math.exp(sum(losses) / len(losses)):.3f} on {file.name}"
        )
    print(
        "\n| Weights | Text | Rise in perplexity | KL divergence | Over Q4_0's | Seconds to quantize | Core-seconds |"
    )
    print("|---" * 7 + "|")
    peer: dict[Path, float] = {}
    for format in ("Q4_0", *arguments.formats):
        model = copy.deepcopy(stock)
        wall, cores = time.perf_counter(), time.process_time()
        model = quantized(model, format)
        if arguments.device != "cpu":
            torch.cuda.synchronize(arguments.device)
        times = f"{time.perf_counter() - wall:.1f} | {time.process_time() - cores:.1f}"
        for file, windows, wanted in zip(arguments.texts, texts, exact, strict=True):
            rise, divergence = compare(model, windows, wanted)
            ratio = divergence / peer.setdefault(file, divergence)
            print(f"| `{format}` | {file.name} | {rise:+.2%} | {divergence:.4f} | {ratio:.2f} | {times} |", flush=True)


if __name__ == "__main__":
    main()
