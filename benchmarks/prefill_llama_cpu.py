"""Llama's prefill on the CPU in each storage, through LLM and init_inference, beside llama.cpp. Weights are random."""

import argparse
import copy
import tempfile
from typing import Any

import torch
from decode_llama_cpu import STORAGES, TYPES, positive
from models import LLAMA_SHAPES, exactly, make_llama, make_prompt
from timing import wall_ms

import opsmith


def our_ms(stock: Any, storage: str, arguments: argparse.Namespace) -> list[list[float]]:
    """For each length, the time to the first token through LLM and through init_inference."""
    weights = None if storage in TYPES else storage
    model = copy.deepcopy(stock).to(TYPES.get(storage, torch.bfloat16))
    one_token = opsmith.SamplingParams(temperature=0, max_tokens=1)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model.save_pretrained(folder)
        llm = opsmith.LLM(
            folder,
            weights=weights,
            calibration=False,
            device="cpu",
            enable_prefix_caching=False,
            use_tqdm_on_load=False,
        )
        engine = opsmith.init_inference(model, weights=weights, calibration=False)

        def measure(prompt: dict[str, torch.Tensor]) -> list[float]:
            ids = {"prompt_token_ids": prompt["input_ids"][0].tolist()}
            return wall_ms(
                lambda: llm.generate(ids, one_token, use_tqdm=False),
                lambda: engine.generate(**prompt, **exactly(1), do_sample=False),
                repeats=arguments.repeats,
            )

        return [measure(make_prompt(stock, 1, length)) for length in arguments.lengths]


def peer_ms(stock: Any, storage: str, arguments: argparse.Namespace) -> list[float]:
    """Empty without the program, or where it has no such type."""
    if arguments.llama_bench is None:
        return []
    import llama_bench

    if storage not in llama_bench.TYPES:
        return []
    with llama_bench.as_gguf(stock, storage) as path:
        return llama_bench.prefill_ms(arguments.llama_bench, path, arguments.lengths, arguments.repeats)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=LLAMA_SHAPES, default=["Llama-3.2-1B", "SmolLM2-135M"])
    parser.add_argument("--storages", nargs="+", choices=STORAGES, default=[*TYPES, "int8", "int4"])
    parser.add_argument("--lengths", nargs="+", type=positive, default=[128, 512], help="of the prompts")
    parser.add_argument("--repeats", type=positive, default=3)
    parser.add_argument("--threads", type=positive, default=torch.get_num_threads())
    parser.add_argument("--llama-bench", metavar="PROGRAM")
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    print(f"{arguments.threads} threads, {torch.backends.cpu.get_cpu_capability()}; tokens a second\n")
    columns = ["Model", "Weights", "Prompt", "LLM", "init_inference", "llama.cpp", "LLM over llama.cpp"]
    print(f"| {' | '.join(columns)} |\n|{'---|' * len(columns)}")
    for shape in arguments.shapes:
        stock = make_llama(shape, "cpu", torch.float32)
        for storage in arguments.storages:
            ours, peer = our_ms(stock, storage, arguments), peer_ms(stock, storage, arguments)
            for index, length in enumerate(arguments.lengths):
                cells = [f"{1e3 * length / ms:,.0f}" for ms in ours[index] + peer[index : index + 1]]
                cells += [f"{peer[index] / ours[index][0]:.2f}"] if peer else ["", ""]
                print(f"| {shape} | {storage} | {length:,} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
