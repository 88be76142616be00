"""Fine-tunes distilgpt2 for a few steps with torch's AdamW and with opsmith's, and prints both runs' losses."""

import copy
import sys
from typing import Any

import torch
import transformers

import opsmith

MODEL = "distilbert/distilgpt2"
STEPS = 6
TEXT = (
    "The smith heats the iron until it glows, lays it on the anvil and strikes it a little at a time. "
    "An optimizer works a model in the same way: many small blows, each aimed by the last."
)


def fine_tune(pretrained: Any, tokens: torch.Tensor, make_optimizer: Any) -> list[float]:
    model = copy.deepcopy(pretrained)
    optimizer = make_optimizer(model.parameters(), lr=1e-4, weight_decay=0.01)
    losses = []
    for _ in range(STEPS):
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    except OSError as error:
        sys.exit(f"error: cannot load {MODEL}: {error}")
    # Without dropout, the two runs differ only in their optimizer.
    model = model.to(device).eval()
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)

    theirs = fine_tune(model, tokens, torch.optim.AdamW)
    ours = fine_tune(model, tokens, opsmith.optim.AdamW)

    print(f"{MODEL} on {device}\nstep    torch  opsmith")
    for step, (their_loss, our_loss) in enumerate(zip(theirs, ours, strict=True), start=1):
        print(f"{step:4} {their_loss:8.4f} {our_loss:8.4f}")


if __name__ == "__main__":
    main()
