"""The op's functions for guidance and beams, against torch and transformers."""

import math

import pytest
import torch
import transformers
from test_sample_logits import NEUTRAL, arguments

pytestmark = pytest.mark.usefixtures("one_thread")


def empty(backend, *shape, dtype=torch.float32):
    return torch.full(shape, -7, dtype=dtype, device=backend.device)


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("vocabulary", "dtype"), [(5, torch.float32), (8194, torch.bfloat16)])
def test_guidance(backend, normalizes, vocabulary, dtype):
    logits, scores = torch.randn(6, vocabulary).to(dtype), empty(backend, 3, vocabulary)
    backend.op.guide(logits.to(backend.device), 1.75, normalizes, scores)
    positive, negative = (logits.double().log_softmax(-1) if normalizes else logits.double()).split(3)
    torch.testing.assert_close(scores.cpu(), (1.75 * positive - 0.75 * negative).float())


@pytest.mark.parametrize("vocabulary", [40, 8194, 70001])
@pytest.mark.parametrize(("normalizes", "min_kept"), [(False, 1), (True, 3)])
def test_filtered_scores_are_those_of_transformers(backend, vocabulary, normalizes, min_kept):
    settings = [
        {"penalty": 10.0, "temperature": 0.8, "top_k": 30, "top_p": 0.8},
        {"top_k": 2000},
        {"top_p": 0.5},
        {"top_p": 0.0},
        {"min_p": 0.01, "top_p": 0.9},
        {"min_p": -0.01, "top_p": 0.9},
        {"min_p": 1.0},
        {"penalty": 2.0},
    ]
    logits = 4 * torch.randn(len(settings), vocabulary, generator=torch.Generator().manual_seed(0))
    marks = [(row.topk(6).indices.tolist() * 2, row.topk(8).indices[5:].tolist()) for row in logits]
    scores = empty(backend, *logits.shape)
    sampling = backend.op.sampling(*arguments(backend, logits.shape, settings, marks=marks).values())
    backend.op.filter_logits(sampling, logits.to(backend.device), normalizes, min_kept, scores)

    def with_min_p(row, min_p):
        floor = torch.minimum(row.max() + math.log(min_p), row.topk(min_kept).values.min()) if min_p > 0 else -math.inf
        return row.masked_fill(row < floor, -math.inf)

    for found, row, own, (penalized, forbidden) in zip(
        scores.cpu(), logits.double()[:, None], settings, marks, strict=True
    ):
        temperature, top_k, top_p, min_p, penalty = {**NEUTRAL, **own}.values()
        row = row.log_softmax(-1) if normalizes else row
        row = transformers.RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([penalized]), row) / temperature
        row[:, forbidden] = -math.inf
        row = transformers.TopKLogitsWarper(top_k or vocabulary)(None, with_min_p(row, min_p))
        row = with_min_p(transformers.TopPLogitsWarper(top_p, min_tokens_to_keep=min_kept)(None, row), -min_p)
        torch.testing.assert_close(found, row[0].float(), atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("vocabulary", [4, 8194, 400_000])
def test_the_best_candidates_that_do_not_stop_become_the_beams(backend, vocabulary, draws):
    groups, beams, count = 2, 3, 7
    scores, sums = torch.randn(groups * beams, vocabulary), -torch.rand(groups, beams).cumsum(1)
    # On a GPU these are all one thread's.
    scores[0, ::1024][:5] += 6
    noise = torch.empty_like(scores).exponential_() if draws else None
    totals = (scores + sums.view(-1, 1)).view(groups, -1)
    best = (totals.double().exp() / noise.view(groups, -1) if draws else totals).topk(count).indices
    stop = best[0, :1].int() % vocabulary
    found = [
        empty(backend, groups, count, dtype=torch.int32),
        empty(backend, groups, count),
        empty(backend, 3, groups * beams, dtype=torch.int32),
    ]
    inputs = [None if each is None else each.to(backend.device) for each in (scores, sums, noise, stop)]
    backend.op.extend_beams(*inputs, *found)

    places = totals.gather(1, best).masked_fill(best % vocabulary == stop, -math.inf).topk(beams).indices
    chosen = best.gather(1, places)
    parents = chosen // vocabulary + beams * torch.arange(groups)[:, None]
    survivors = torch.stack([chosen % vocabulary, parents, places]).flatten(1)
    assert [each.tolist() for each in found] == [each.tolist() for each in (best, totals.gather(1, best), survivors)]


@pytest.mark.parametrize(("head_size", "dtype"), [(8, torch.float32), (3, torch.float16)])
def test_a_fork_shares_full_pages_and_copies_the_used_slots_of_the_last(backend, head_size, dtype):
    def int32(values):
        return torch.tensor(values, dtype=torch.int32, device=backend.device)

    cache = torch.randn(9, 2, 2, 3, 16, head_size, device=backend.device).to(dtype).permute(1, 2, 0, 3, 4, 5)
    expected, table = cache.clone(), int32([[0, 6, 0], [0, 7, 0], [0, 0, 8]])
    expected[:, :, 6:8, :, :5] = cache[:, :, 3:4, :, :5]
    backend.op.fork_pages(cache, int32([1, 1, 2]), int32([21, 21, 32]), int32([[0, 1, 0], [2, 3, 0], [4, 5, 0]]), table)
    assert table.tolist() == [[2, 6, 0], [2, 7, 0], [4, 5, 8]]
    assert torch.equal(cache, expected)
