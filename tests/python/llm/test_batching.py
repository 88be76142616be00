"""A request's tokens do not depend on how it was scheduled."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import opsmith

from .folders import assert_idle, greedy, token_lists, tokens_of

PROMPTS = token_lists(1, 15, 16, 33, 70, 5, 48)
# Each has settings and a length of its own.
PARAMS = [
    greedy(20 + 5 * seed) if seed % 2 else opsmith.SamplingParams(seed=seed, top_p=0.9, max_tokens=50 - 3 * seed)
    for seed in range(len(PROMPTS))
]


@pytest.fixture
def alone(tiny, device):
    llm = tiny.open(device, enable_prefix_caching=False)
    made = [tokens_of(llm, [prompt], params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]
    assert made[1] == tiny.greedy(PROMPTS[1], PARAMS[1].max_tokens)
    return made


def test_neighbours(llm, alone):
    assert tokens_of(llm, PROMPTS, PARAMS) == alone
    assert llm.stats()["steps"] <= max(map(len, alone)) + 1


@pytest.mark.parametrize("limits", [{"max_num_batched_tokens": 7}, {"max_num_seqs": 2}], ids=str)
def test_small_steps(tiny, device, alone, limits):
    llm = tiny.open(device, **limits)
    assert tokens_of(llm, PROMPTS, PARAMS) == alone
    assert llm.stats()["steps"] > max(map(len, alone)) + 10


def test_preemption(llm, tiny, device, alone):
    pages = 9 if device == "cpu" else 5
    small = tiny.open(device, kv_cache_memory_bytes=pages * llm.stats()["page_bytes"])
    assert tokens_of(small, PROMPTS, PARAMS) == alone
    assert small.stats()["preemptions"] > 0
    assert small.stats()["pages_allocated"] <= pages
    assert_idle(small)


def test_prefix_hits(llm, tiny, device):
    """Only whole pages are shared: 16 tokens on the CPU, and 32 on a GPU."""
    start, *ends = token_lists(56, 3, 9, seed=1)
    results = [llm.generate({"prompt_token_ids": start + end}, greedy(8))[0] for end in ends]
    assert [result.num_cached_tokens for result in results] == [0, 48 if device == "cpu" else 32]
    assert [result.outputs[0].token_ids for result in results] == [tiny.greedy(start + end, 8) for end in ends]


def test_seeds(llm):
    def samples(seed):
        (result,) = llm.generate(
            {"prompt_token_ids": PROMPTS[3]}, opsmith.SamplingParams(n=3, seed=seed, temperature=2)
        )
        return {tuple(output.token_ids) for output in result.outputs}

    assert samples(7) == samples(7)
    assert len(samples(7) | samples(1000) | samples(None) | samples(None)) == 12


def test_the_seed_of_an_llm_repeats_a_whole_run(tiny, device):
    params = opsmith.SamplingParams(temperature=2)
    first, again, other = (tokens_of(tiny.open(device, seed=seed), [[5], [5]], params) for seed in (3, 3, 4))
    assert first == again != other
    assert first[0] != first[1]


def test_threads(llm, alone):
    together = threading.Barrier(len(PROMPTS) + 1)

    def call(prompt, params):
        together.wait()
        return tokens_of(llm, [prompt], params)[0]

    with ThreadPoolExecutor(len(PROMPTS) + 1) as pool:
        bad = pool.submit(call, [10**6], greedy(4))
        assert list(pool.map(call, PROMPTS, PARAMS)) == alone
    assert isinstance(bad.exception(), ValueError)


def test_calls_share_their_steps(llm, tiny):
    pieces = llm.stream({"prompt_token_ids": PROMPTS[1]}, greedy(20, detokenize=False))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(tokens_of, llm, PROMPTS[:1], greedy(20)).result() == [tiny.greedy(PROMPTS[0], 20)]
    assert list(pieces) == tiny.greedy(PROMPTS[1], 20)
    assert llm.stats()["steps"] <= 21
