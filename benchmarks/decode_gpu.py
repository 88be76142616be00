"""XTTS's shape on the GPU: steps beside torch.compile, and generation and prefill beside stock transformers."""

import argparse
import copy
from typing import Any

import torch
import transformers
from models import XTTS_SAMPLING, exactly, make_model, make_prompt
from our_step import OurStep
from timing import print_heading, print_row, queued_ms, wall_ms
from torch_step import TorchStep

import opsmith

# A generation from this prompt has the step's 192 cached positions on average.
PROMPT, NEW_TOKENS = 64, 256


def compare_generation(stock: Any, engine: Any, step_ms: float) -> None:
    prompt = make_prompt(stock, 1, PROMPT) | exactly(NEW_TOKENS)
    for case, options in (("greedy", {}), ("sampling", XTTS_SAMPLING)):
        arguments = prompt | options
        (stock_ms,) = wall_ms(lambda a=arguments: stock.generate(**a), repeats=1)
        model_ms, engine_ms = wall_ms(
            lambda a=arguments: engine.module.generate(**a), lambda a=arguments: engine.generate(**a)
        )
        print_row(f"`model.generate`, {case}, a token", "stock", stock_ms / NEW_TOKENS, model_ms / NEW_TOKENS)
        print_row(f"`engine.generate`, {case}, a token", "stock", stock_ms / NEW_TOKENS, engine_ms / NEW_TOKENS)
        print_row(f"`engine.generate`, {case}, a token", "our step", step_ms, engine_ms / NEW_TOKENS)


def compare_prefill(stock: Any, model: Any, name: str) -> None:
    for sequences, length in ((1, 16), (1, 64), (1, 192), (8, 1024)):
        prompt = make_prompt(stock, sequences, length)
        times = wall_ms(lambda p=prompt: stock(**p), lambda p=prompt: model(**p))
        print_row(f"Prefill, {name}, {sequences} x {length}", "stock", *times)


def compare_batches(model: Any, batches: list[int]) -> None:
    """Fails unless the peer gives our logits, within what its 16-bit sums allow."""
    for batch in batches:
        step = OurStep(model, batch)
        peer, logits = TorchStep(model, step.x, step.cache), step()[:, 0].float()
        peer.replay()
        if not (error := (peer.logits - logits).norm() / logits.norm()) < 10 * torch.finfo(model.dtype).eps:
            raise SystemExit(f"the peer's logits differ from opsmith's by {error:.2%} at batch {batch}")
        print_row(f"Step, fp16, batch {batch}", "compiled graph", queued_ms(peer.replay, calls=20), queued_ms(step))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 4, 16, 32], help="to time beside torch.compile")
    arguments = parser.parse_args()
    print_heading(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")

    stock = make_model("xtts", "cuda").half()
    engine = opsmith.init_inference(copy.deepcopy(stock), weights="float16")
    step_ms = queued_ms(OurStep(engine.module, 1))
    print_row("Step, fp16, 1,000 positions", "our step", step_ms, queued_ms(OurStep(engine.module, 1, 1000)))
    rounded = opsmith.init_inference(copy.deepcopy(stock), dtype=torch.float32, weights="float16").module
    print_row("Step, fp32 over fp16 weights", "our step", step_ms, queued_ms(OurStep(rounded, 1)))
    in_place = opsmith.init_inference(copy.deepcopy(stock)).module
    print_row("Step, fp16, read in place", "our step", step_ms, queued_ms(OurStep(in_place, 1)))
    wide = opsmith.init_inference(make_model("xtts", "cuda")).module
    print_row("Step, fp32, read in place", "our step", step_ms, queued_ms(OurStep(wide, 1)))

    compare_generation(stock, engine, step_ms)
    compare_prefill(stock, engine.module, "fp16")
    compare_prefill(stock.float(), rounded, "fp32 over fp16 weights")
    compare_batches(engine.module, arguments.batches)


if __name__ == "__main__":
    main()
