"""Continues a prompt with stock transformers and with opsmith, and shows how fast each one is."""

import argparse
import copy
import sys
import time
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

import opsmith

NEW_TOKENS = 64
WARM_UP_TOKENS = 8


class DemoError(Exception):
    """A problem that the user can mend, shown without a traceback."""


@dataclass
class Workload:
    name: str
    model: Any
    prompt_ids: list[int]
    to_text: Callable[[list[int]], str]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument(
        "--model",
        default="openai-community/gpt2",
        help="a GPT-2 model's name on Hugging Face, or its folder (default: %(default)s)",
    )
    weights.add_argument("--random-weights", action="store_true", help="use GPT-2 small's shape and download nothing")
    parser.add_argument("--prompt", default="The best thing about a fast computer is", help="the text to continue")
    return parser.parse_args()


def without_control_codes(text: str) -> str:
    """A model can emit any bytes, and a terminal would obey its escape sequences."""
    return "".join(char for char in text if char in "\n\t" or unicodedata.category(char) not in ("Cc", "Cf", "Cs"))


def pretrained_workload(name: str, prompt: str) -> Workload:
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False)
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # The hub client, the weight readers and the tokenizers share no narrower type.
        reason = str(error).strip().partition("\n")[0]
        raise DemoError(
            f"cannot load {name} as a language model\n  {reason}\n"
            "  fix: check the name and the network, or pass --random-weights, which downloads nothing"
        ) from error
    return Workload(name, model, tokenizer.encode(prompt), tokenizer.decode)


def random_workload(prompt: str) -> Workload:
    """With no tokenizer, the prompt's bytes serve as tokens and the continuation is shown as token ids."""
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    return Workload("GPT-2 small with random weights", model, list(prompt.encode()), lambda ids: f" {ids}")


def check_prompt_length(workload: Workload) -> None:
    longest = workload.model.config.max_position_embeddings - NEW_TOKENS
    if not 1 <= len(workload.prompt_ids) <= longest:
        raise DemoError(f"the prompt has {len(workload.prompt_ids)} tokens, and this model takes 1 to {longest}")


def accelerated_copy(workload: Workload) -> Any:
    try:
        # init_inference works in place, and the comparison needs the stock model too.
        return opsmith.init_inference(copy.deepcopy(workload.model))
    except ValueError as error:
        raise DemoError(
            f"{workload.name} is not supported\n  {error}\n  fix: pass a GPT-2 model, such as distilbert/distilgpt2"
        ) from error


def timed_continuation(generator: Any, prompt: torch.Tensor) -> tuple[list[int], float]:
    """Returns the new tokens, and the tokens a second after a warm-up."""

    def continue_by(count: int) -> list[int]:
        sequences = generator.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            min_new_tokens=count,
            max_new_tokens=count,
            do_sample=False,
            repetition_penalty=1.3,  # Greedy GPT-2 soon repeats itself without one.
            pad_token_id=0,
        )
        # Reading the tokens waits for the GPU, so the clock needs no other synchronisation.
        new_ids: list[int] = sequences[0, prompt.shape[1] :].tolist()
        return new_ids

    continue_by(WARM_UP_TOKENS)
    start = time.perf_counter()
    new_ids = continue_by(NEW_TOKENS)
    return new_ids, len(new_ids) / (time.perf_counter() - start)


def compare(workload: Workload, prompt: str) -> None:
    on_gpu = torch.cuda.is_available()
    device = torch.device("cuda" if on_gpu else "cpu")
    workload.model.to(device, torch.float32).eval()
    engine = accelerated_copy(workload)
    check_prompt_length(workload)
    prompt_ids = torch.tensor([workload.prompt_ids], device=device)

    hardware = torch.cuda.get_device_name() if on_gpu else f"the CPU, threads: {torch.get_num_threads()}"
    print(f"{workload.name}, fp32, {NEW_TOKENS} new tokens, on {hardware}", flush=True)
    speeds = []
    for label, generator in [("transformers", workload.model), ("opsmith", engine)]:
        new_ids, speed = timed_continuation(generator, prompt_ids)
        speeds.append(speed)
        print(f"\n{label}: {speed:.1f} tokens/s")
        print(without_control_codes(prompt + workload.to_text(new_ids)), flush=True)
    print(f"\nopsmith is {speeds[1] / speeds[0]:.1f} times as fast.")


def main() -> int:
    arguments = parse_arguments()
    try:
        if arguments.random_weights:
            workload = random_workload(arguments.prompt)
        else:
            workload = pretrained_workload(arguments.model, arguments.prompt)
        compare(workload, arguments.prompt)
    except (DemoError, opsmith.BuildError, torch.cuda.OutOfMemoryError) as error:
        print(without_control_codes(f"error: {error}"), file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
