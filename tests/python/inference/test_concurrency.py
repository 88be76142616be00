"""Generations that overlap do not disturb one another."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from .families import also_for
from .helpers import accelerate, assert_close, decode, step, tiny_model, tokens


def run_together(*jobs):
    start = threading.Barrier(len(jobs))

    def run(job):
        start.wait()
        return job()

    with ThreadPoolExecutor(len(jobs)) as pool:
        return list(pool.map(run, jobs))


def interleave(models, device):
    caches = [None] * len(models)
    results = []
    for turn in range(6):
        for index, model in enumerate(models):
            ids = tokens(2, 1 if turn else 3 + index, device, seed=10 * turn + index)
            logits, caches[index] = step(model, ids, caches[index])
            results.append(logits)
    return results


@also_for("Llama")
def test_interleaved_generations_on_one_model(pair, device):
    pair.assert_agree(lambda model: interleave([model] * 3, device))


def test_interleaved_generations_on_two_models(pair, device):
    other = accelerate(tiny_model(device, seed=1))
    assert_close(interleave([pair.fast, other.fast], device), interleave([pair.stock, other.stock], device))


@also_for("Llama")
def test_a_generation_started_from_anothers_streamer(pair, device):
    outer, inner = tokens(1, 5, device), tokens(1, 5, device, seed=1)
    inner_results = []

    class GeneratingStreamer:
        def put(self, ids):
            inner_results.append(pair.engine.generate(inner, max_new_tokens=4))

        def end(self):
            pass

    actual = pair.engine.generate(outer, max_new_tokens=4, streamer=GeneratingStreamer())
    assert_close(actual, pair.stock.generate(outer, max_new_tokens=4))
    assert_close(inner_results, [pair.stock.generate(inner, max_new_tokens=4)] * 5)


def test_direct_calls_on_two_threads(pair, device):
    first, second = tokens(2, 60, device), tokens(2, 60, device, seed=1)
    actual = run_together(lambda: decode(pair.fast, first), lambda: decode(pair.fast, second, prefill=20))
    assert_close(actual, [pair.stock(first).logits, pair.stock(second).logits])


@pytest.mark.parametrize("second_loop", ["engine", "fast"])
def test_generate_on_two_threads(pair, device, second_loop):
    first, second = tokens(1, 5, device), tokens(1, 5, device, seed=1)
    actual = run_together(
        lambda: [pair.engine.generate(first, max_new_tokens=30) for _ in range(3)],
        lambda: [getattr(pair, second_loop).generate(second, max_new_tokens=30) for _ in range(3)],
    )
    assert_close(actual, [[pair.stock.generate(ids, max_new_tokens=30)] * 3 for ids in (first, second)])


@pytest.mark.gpu
def test_two_threads_on_their_own_cuda_streams():
    pair = accelerate(tiny_model("cuda"))
    first, second = tokens(2, 60, "cuda"), tokens(2, 60, "cuda", seed=1)
    torch.cuda.synchronize()

    def decode_on_a_new_stream(ids):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            logits = decode(pair.fast, ids)
        stream.synchronize()
        return logits

    actual = run_together(lambda: decode_on_a_new_stream(first), lambda: decode_on_a_new_stream(second))
    assert_close(actual, [pair.stock(first).logits, pair.stock(second).logits])
