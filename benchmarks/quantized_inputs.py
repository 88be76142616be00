"""What the CPU's quantized inputs add to a real model's perplexity, over the same weights multiplied in float32."""

import argparse
from pathlib import Path

import torch
from perplexity import WINDOW, compare, log_probabilities, read_windows
from transformers import AutoModelForCausalLM, AutoTokenizer

import opsmith


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--models", nargs="+", default=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
    parser.add_argument("--windows", type=int, default=4, help=f"how many, of {WINDOW} tokens, from the text's start")
    arguments = parser.parse_args()
    if arguments.windows < 1:
        parser.error(f"--windows is {arguments.windows}, and must be at least 1")
    try:
        texts = [
            read_windows(arguments.text, AutoTokenizer.from_pretrained(name), arguments.windows)
            for name in arguments.models
        ]
    except (OSError, ValueError) as error:
        parser.error(str(error))

    print("\n| Model | Weights | Rise in perplexity | KL divergence |\n|---|---|---|---|")
    for name, windows in zip(arguments.models, texts, strict=True):
        for weights in ("int8", "int4"):
            model, decoded = (AutoModelForCausalLM.from_pretrained(name).float().eval() for _ in range(2))
            opsmith.init_inference(model, weights=weights, calibration=False)
            decoded.load_state_dict(model.state_dict())
            rise, divergence = compare(model, windows, [log_probabilities(decoded, ids) for ids in windows])
            print(f"| {name} | `{weights}` | {rise:+.2%} | {divergence:.4f} |", flush=True)


if __name__ == "__main__":
    main()
