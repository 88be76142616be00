"""A batch job on Ray Data, with one LLM in each worker. It needs opsmith[llm] and ray[data] on every machine.

Each line of INPUT, a JSON Lines file or a folder of them, has a "prompt". OUTPUT gets the lines with an "answer" added,
in any order. A prompt that the model refuses gets an "error" instead, and the job goes on.
"""

import argparse
from pathlib import Path
from typing import Any

import ray

import opsmith


class Worker:
    def __init__(self, model: str, device: str, max_tokens: int) -> None:
        self.llm = opsmith.LLM(model, device=device)
        self.params = opsmith.SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        answers, errors = zip(*self.answer(list(batch["prompt"])), strict=True)
        return {**batch, "answer": list(answers), "error": list(errors)}

    def answer(self, prompts: list[str]) -> list[tuple[str, str]]:
        try:
            results = self.llm.chat([[{"role": "user", "content": prompt}] for prompt in prompts], self.params)
        except (TypeError, ValueError) as error:
            # A bad prompt fails its call before any work is done, so halving finds it cheaply.
            half = len(prompts) // 2
            return self.answer(prompts[:half]) + self.answer(prompts[half:]) if half else [("", str(error))]
        return [(result.outputs[0].text, "") for result in results]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", metavar="INPUT", type=Path)
    parser.add_argument("output", metavar="OUTPUT", type=Path, help="a folder that every machine can reach")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--gpu", action="store_true", help="give each worker a GPU")
    parser.add_argument("--batch-size", type=int, default=1024, help="prompts a call; the engine schedules them")
    parser.add_argument("--max-tokens", type=int, default=128)
    arguments = parser.parse_args()

    prompts = ray.data.read_json(str(arguments.input.resolve()), lines=True)
    answers = prompts.map_batches(
        Worker,
        fn_constructor_args=(arguments.model, "cuda" if arguments.gpu else "cpu", arguments.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
        # If the workers reserved every core, the tasks that read and write would wait for ever.
        num_cpus=0,
        num_gpus=int(arguments.gpu),
        batch_size=arguments.batch_size,
    )
    answers.write_json(str(arguments.output.resolve()), force_ascii=False)


if __name__ == "__main__":
    main()
