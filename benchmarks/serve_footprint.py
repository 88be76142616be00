"""What LLM costs besides its steps, on Linux and the CPU: time to start, peak memory, and growth with the requests.

Each figure comes from a new process with no torch.
"""

import argparse
import json
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import opsmith

FIRST_TOKEN = """import sys, opsmith
pieces = opsmith.LLM(sys.argv[1], device="cpu").stream([{"role": "user", "content": "Hello"}])
print(next(pieces).encode(), flush=True)"""


def seconds_to_first_token(model: str) -> float:
    start = time.perf_counter()
    with subprocess.Popen([sys.executable, "-c", FIRST_TOKEN, model], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline()
        return time.perf_counter() - start


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def serve(model: str, calls: int, requests: int, longest: int, has_text: bool) -> dict[str, Any]:
    """In the child. Prompts have up to `longest` tokens, and outputs a quarter as many."""
    python = megabytes("VmRSS")
    llm, draw = opsmith.LLM(model, device="cpu", skip_tokenizer_init=not has_text), random.Random(0)
    seconds, resident = 0.0, []
    for _ in range(calls):
        lengths = [draw.randint(longest // 8, longest) for _ in range(requests)]
        prompts = [{"prompt_token_ids": draw.choices(range(256), k=length)} for length in lengths]
        params = opsmith.SamplingParams(max_tokens=longest // 4, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        seconds += time.perf_counter() - start
        resident.append(megabytes("VmRSS"))
    stats = llm.stats()
    pages = stats["pages_allocated"] * stats["page_bytes"] / 1e6
    return {"seconds": seconds, "python": python, "peak": megabytes("VmHWM"), "pages": pages, "resident": resident}


def in_child(*arguments: Any) -> dict[str, Any]:
    return json.loads(subprocess.check_output([sys.executable, __file__, "--child", json.dumps(arguments)]))


def save_tiny_model(folder: str) -> None:
    """So small that the engine's own work is not hidden behind the model's."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=256, **sizes)).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a name on the Hub")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        return print(json.dumps(serve(*json.loads(arguments.child))))

    times = [seconds_to_first_token(arguments.model) for _ in range(6)][1:]
    print(f"From starting Python to a chat's first token: {statistics.median(times):.2f} s")

    from opsmith.llm.files import Hub

    files = Hub().find(arguments.model, weights=True, tokenizer=True).glob("model*.safetensors")
    weights = sum(file.stat().st_size for file in files) / 1e6
    for has_text in (False, True):
        run = in_child(arguments.model, 1, 16, 128, has_text)
        growth = run["peak"] - run["python"]
        print(
            f"16 requests, {'with' if has_text else 'without'} the tokenizer: at its peak Python has grown by"
            f" {growth:.0f} MB, {growth / (weights + run['pages']):.3f} times the weights ({weights:.0f} MB) and the"
            f" pages ({run['pages']:.0f} MB)"
        )

    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        few, many, repeated = (in_child(folder, *load, 64, False) for load in ((1, 1000), (1, 10_000), (10, 1000)))
    print(f"A tiny model, one call: 1,000 requests in {few['seconds']:.2f} s,", end="")
    print(f" 10,000 in {many['seconds']:.2f} s, which is {many['seconds'] / few['seconds']:.1f} times as long")
    print("MB after each of ten calls of 1,000:", ", ".join(f"{each:.1f}" for each in repeated["resident"]))


if __name__ == "__main__":
    main()
