"""Run by a Python that has opsmith[llm] and nothing else: the documented examples, and the command."""

import importlib.util
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def output_of(*arguments):
    with tempfile.TemporaryDirectory() as elsewhere:
        done = subprocess.run([sys.executable, *arguments], cwd=elsewhere, stdout=subprocess.PIPE, encoding="utf-8")
    done.check_returncode()
    return done.stdout


class WithoutTorch(unittest.TestCase):
    def test_the_environment_is_bare(self):
        self.assertEqual([name for name in ("torch", "numpy", "transformers") if importlib.util.find_spec(name)], [])

    def test_the_examples_run(self):
        pages = "".join((CHECKOUT / page).read_text(encoding="utf-8") for page in ("README.md", "docs/llm.md"))
        examples = {code for code in re.findall(r"(?s)```python\n(.*?)```", pages) if f'LLM("{MODEL}"' in code}
        self.assertTrue(examples)
        for code in examples:
            self.assertRegex(output_of("-X", "utf8", "-c", code), r"\w+ \w+")

    def test_the_command_answers(self):
        question = "What is the capital of France?"
        words = ["generate", MODEL, question, "--chat", "--temperature=0", "--stop=."]
        self.assertEqual(output_of("-m", "opsmith", *words), "The capital of France is Paris\n")

    def test_embeddings_are_taken_as_lists(self):
        import opsmith

        llm, params = opsmith.LLM(MODEL), opsmith.SamplingParams(temperature=0, max_tokens=1, logprobs=0)
        rows = [[[(sign * column) % 7 / 7 for column in range(576)]] * 2 for sign in (1, 1, -1)]
        results = llm.generate([{"prompt_embeds": each} for each in rows], params)
        one, same, other = (result.outputs[0].cumulative_logprob for result in results)
        self.assertAlmostEqual(one, same, places=2)
        self.assertNotAlmostEqual(one, other, places=2)


if __name__ == "__main__":
    unittest.main()
