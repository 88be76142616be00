"""What only a GPU can get wrong: its generation's code, very long sequences, and sharing the card."""

import json
import subprocess
import sys

import pytest
import torch
from inference.helpers import gpu_code

from . import folders

pytestmark = pytest.mark.gpu

DECODING = """
import json, sys, opsmith
llm = opsmith.LLM(sys.argv[1], device="cuda:0", use_tqdm_on_load=False)
print(flush=True)
prompts = [{"prompt_token_ids": ids} for ids in json.loads(input())]
params = opsmith.SamplingParams(temperature=0, max_tokens=100)
runs = [llm.generate(prompts[: 1 + run % 3], params, use_tqdm=False)[0].outputs[0].token_ids for run in range(12)]
print(json.dumps([runs, llm.stats()["resident_steps"]]))
"""


def test_stats_name_the_code_that_runs(tiny):
    assert tiny.open("cuda:0").stats()["gpu_code"] == gpu_code()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("float16", 5e-2)])
def test_32768_positions(tmp_path, dtype, tolerance):
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    saved = folders.save(tmp_path, "Llama", max_position_embeddings=32768, **sizes)
    [prompt] = folders.token_lists(32768 - 8)
    [result] = saved.open("cuda:0", dtype=dtype).generate({"prompt_token_ids": prompt}, folders.greedy(8, logprobs=0))
    output = result.outputs[0]
    found = torch.tensor([step[token].logprob for step, token in zip(output.logprobs, output.token_ids, strict=True)])
    saved.stock.cuda().set_attn_implementation("sdpa")
    expected = saved.log_softmax(prompt, list(output.token_ids))[range(8), list(output.token_ids)]
    torch.testing.assert_close(found.double(), expected.cpu(), rtol=0, atol=tolerance)


def test_two_processes_share_the_card(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "head_dim": 64}
    saved = folders.save(tmp_path, "Llama", max_position_embeddings=256, **sizes)
    prompts = folders.token_lists(9, 5, 12)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    children = [subprocess.Popen([sys.executable, "-c", DECODING, tmp_path], **pipes) for _ in range(2)]
    try:
        for child in children:
            child.stdout.readline()
        for child in children:
            print(json.dumps(prompts), file=child.stdin, flush=True)
        answers = [json.loads(child.communicate(timeout=120)[0]) for child in children]
    finally:
        for child in children:
            child.kill()
    expected = saved.greedy(prompts[0], 100)
    for runs, resident_steps in answers:
        assert runs == [expected] * 12
        assert resident_steps > 0
