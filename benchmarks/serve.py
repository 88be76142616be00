"""Many unequal requests through LLM, and the time to a first token, beside init_inference. The weights are random.

With an opsmith that has no LLM, it measures init_inference alone.
"""

import argparse
import random
import tempfile
from typing import Any

import torch
from models import LLAMA_SHAPES, exactly, make_llama
from timing import Work, wall_ms

import opsmith

# For each device: the model, its type, the number of requests, and the range of their prompts' and outputs' lengths.
WORKLOADS = {
    "cuda": ("Llama-3.2-1B", "bfloat16", 256, (64, 512), (32, 256)),
    "cpu": ("SmolLM2-135M", "float32", 16, (4, 24), (48, 64)),
}
Lengths = list[tuple[int, int]]


def draw_lengths(count: int, prompt_range: tuple[int, int], output_range: tuple[int, int]) -> Lengths:
    draw = random.Random(0).randint
    return [(draw(*prompt_range), draw(*output_range)) for _ in range(count)]


class Contest:
    def __init__(self, model: Any, folder: str, repeats: int) -> None:
        self.llm = None
        if hasattr(opsmith, "LLM"):
            model.save_pretrained(folder)
            self.llm = opsmith.LLM(folder, device=str(model.device), use_tqdm_on_load=False)
        self.engine = opsmith.init_inference(model)
        self.device, self.vocabulary, self.repeats = model.device, model.config.vocab_size, repeats

    def prompts(self, lengths: Lengths) -> list[list[int]]:
        return [torch.randint(self.vocabulary - 1, (length,)).tolist() for length, _ in lengths]

    def served(self, lengths: Lengths, together: bool = True) -> Work:
        """Each run has prompts of its own, so that none finds its pages in the cache."""
        runs = [[{"prompt_token_ids": ids} for ids in self.prompts(lengths)] for _ in range(self.repeats + 1)]
        params = [opsmith.SamplingParams(temperature=0, max_tokens=new, ignore_eos=True) for _, new in lengths]

        def work() -> None:
            prompts = runs.pop()
            calls = [(prompts, params)] if together else zip(prompts, params, strict=True)
            results = [result for call in calls for result in self.llm.generate(*call, use_tqdm=False)]
            assert [len(result.outputs[0].token_ids) for result in results] == [new for _, new in lengths]

        return work

    def padded(self, lengths: Lengths) -> Work:
        """One rectangle, which runs as long as its longest request."""
        width, steps = map(max, zip(*lengths, strict=True))
        ids = torch.tensor([[0] * (width - len(row)) + row for row in self.prompts(lengths)], device=self.device)
        mask = torch.tensor([[0] * (width - length) + [1] * length for length, _ in lengths], device=self.device)
        return lambda: self.engine.generate(ids, attention_mask=mask, do_sample=False, **exactly(steps)).cpu()

    def report(self, case: str, lengths: Lengths) -> None:
        works = {"init_inference" + ", padded" * (len(lengths) > 1): self.padded(lengths)}
        if self.llm and len(lengths) > 1 and self.device.type == "cpu":
            works["LLM, one after another"] = self.served(lengths, together=False)
        if self.llm:
            works["LLM"] = self.served(lengths)
        times = wall_ms(*works.values(), repeats=self.repeats)
        tokens = sum(new for _, new in lengths)
        for way, ms in zip(works, times, strict=True):
            rate = f"{1e3 * tokens / ms:,.0f}" if tokens > 1 else ""
            ratio = f"{ms / times[-1]:.2f}" if self.llm else ""
            print(f"| {case} | {way} | {ms:.4g} | {rate} | {ratio} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=WORKLOADS, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--shape", choices=LLAMA_SHAPES)
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--requests", type=int, help="how many; 0 leaves that case out")
    parser.add_argument("--first-token", type=int, nargs="*", default=[128, 512, 2048], metavar="LENGTH")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    shape, dtype, count, prompt_range, output_range = WORKLOADS[arguments.device]
    shape, dtype = arguments.shape or shape, arguments.dtype or dtype
    count = count if arguments.requests is None else arguments.requests
    lengths = draw_lengths(count, prompt_range, output_range)

    model = make_llama(shape, arguments.device, getattr(torch, dtype))
    model.config.max_position_embeddings = 16384
    machine = torch.cuda.get_device_name() if arguments.device == "cuda" else f"{torch.get_num_threads()} CPU threads"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder, torch.no_grad():
        contest = Contest(model, folder, arguments.repeats)
        print(f"{machine}, {shape}, {dtype}\n\n| Case | Way | ms | Tokens a second | Time over LLM's |")
        print("|---|---|---|---|---|")
        if lengths:
            contest.report(f"{count} requests", lengths)
        # These are short, and the first runs of a shape capture its graph.
        contest.repeats *= 3 if arguments.device == "cuda" else 1
        for length in arguments.first_token:
            contest.report(f"first token after {length:,}", [(length, 1)])


if __name__ == "__main__":
    main()
