"""Decoding and prefill on the GPU at XTTS's shape, beside plain torch, torch.compile and stock transformers."""

import argparse
import copy
from typing import Any

import torch
import transformers
from models import XTTS_SAMPLING, exactly, make_model, make_prompt
from timing import print_heading, print_row, queued_ms, wall_ms
from torch_step import TorchStep

import opsmith
from opsmith.inference.runner import Request

POSITIONS = 192
# A generation from this prompt has POSITIONS cached positions on average.
PROMPT, NEW_TOKENS = 64, 256


class OurStep:
    """What TorchStep does: blocks, cache writes, final norm and head, for one more token after a real prefill."""

    def __init__(self, model: Any, sequences: int, positions: int = POSITIONS) -> None:
        runner = model.transformer.forward.bind()[1]
        prefix = torch.randn((sequences, positions + 1, model.config.n_embd), dtype=model.dtype, device="cuda")
        past = runner.run(Request(prefix[:, :-1])).key_values
        self.cache, self.x = past.filled(), prefix[:, -1:].contiguous()
        self._stack, self._head, self._key_values = runner.stack, model.lm_head, past.extended(1)
        self._hidden = torch.empty_like(self.x)

    def __call__(self) -> torch.Tensor:
        self._stack.step(self.x, self._key_values, None, self._hidden, None)
        logits: torch.Tensor = self._head(self._hidden)
        return logits


def compare_steps(model: Any, sequences: int, *, compiled: bool) -> None:
    ours = OurStep(model, sequences)
    peer = TorchStep(model, ours.x, ours.cache, compiled=compiled)
    peer.replay()
    torch.testing.assert_close(ours()[:, 0], peer.logits, rtol=0.02, atol=0.02)
    name = "compiled graph" if compiled else "plain graph"
    print_row(f"Step, fp16, batch {sequences}", name, queued_ms(peer.replay), queued_ms(ours))


def compare_with_floor(model: Any, step_ms: float) -> None:
    source = torch.randn(2**28, device="cuda")
    target = torch.empty_like(source)
    bytes_a_ms = 2 * source.nbytes / queued_ms(lambda: target.copy_(source), calls=5)
    read = [*model.transformer.h.parameters(), model.lm_head.weight, OurStep(model, 1).cache]
    floor = sum(tensor.nbytes for tensor in read) / bytes_a_ms
    print_row("Step, fp16, batch 1", f"its bytes at copy speed, {bytes_a_ms / 1e6:.0f} GB/s", floor, step_ms)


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


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-compile", action="store_true", help="leave out the peer that takes a minute to compile")
    arguments = parser.parse_args()
    print_heading(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, transformers {transformers.__version__}")

    stock = make_model("xtts", "cuda").half()
    engine = opsmith.init_inference(copy.deepcopy(stock))
    if not arguments.no_compile:
        compare_steps(engine.module, 1, compiled=True)
    for sequences in (1, 4, 8, 16):
        compare_steps(engine.module, sequences, compiled=False)
    step_ms = queued_ms(OurStep(engine.module, 1))
    compare_with_floor(engine.module, step_ms)
    print_row("Step, fp16, 1,000 positions", "our step", step_ms, queued_ms(OurStep(engine.module, 1, 1000)))
    rounded = opsmith.init_inference(copy.deepcopy(stock), dtype=torch.float32).module
    print_row("Step, fp32 over fp16-rounded weights", "our step", step_ms, queued_ms(OurStep(rounded, 1)))
    wide = opsmith.init_inference(make_model("xtts", "cuda")).module
    print_row("Step, fp32", "our step", step_ms, queued_ms(OurStep(wide, 1)))

    compare_generation(stock, engine, step_ms)
    compare_prefill(stock, engine.module, "fp16")
    compare_prefill(stock.float(), rounded, "fp32 over fp16-rounded weights")


if __name__ == "__main__":
    main()
