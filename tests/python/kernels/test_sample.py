"""`sample` against the same rules applied with a sort, in float64."""

import pytest
import torch

RUNNING, FINISHED, INVALID = 0, 1, 2
PAD = 77777


class Sampler:
    def __init__(self, backend, shape, stop=(), temperature=1.0, top_k=0, top_p=1.0, penalty=1.0):
        self.op, device = backend.op, backend.device
        self.rules = (temperature, top_k, top_p, penalty)
        self.seen = torch.rand(shape, device=device) < 0.3
        self.status = torch.zeros(shape[0], dtype=torch.int64, device=device)
        scratch = torch.full((shape[0], 2, shape[1]), torch.nan, device=device)
        stop = torch.tensor(stop, dtype=torch.int64, device=device)
        self.handle = self.op.sampler(self.seen, scratch, self.status, stop, PAD, *self.rules)

    def pick(self, logits, noise=None, forbid_stop=False):
        tokens = torch.full_like(self.status, -1)
        self.op.sample(self.handle, logits, noise, forbid_stop, tokens)
        return tokens

    def scores(self, logits):
        """Minus infinity for the tokens that cannot be drawn. Equal scores are kept or dropped together."""
        temperature, top_k, top_p, penalty = self.rules
        scores = logits.double()
        scores = (
            torch.where(self.seen, torch.where(scores < 0, scores * penalty, scores / penalty), scores) / temperature
        )
        if top_k:
            scores = scores.where(scores >= scores.topk(min(top_k, scores.shape[1])).values[:, -1:], -torch.inf)
        if top_p < 1:
            ordered = scores.sort(descending=True).values
            last = (ordered.softmax(-1).cumsum(-1) < top_p).sum(-1, keepdim=True)
            scores = scores.where(scores >= ordered.gather(1, last), -torch.inf)
        return scores


RULES = [
    {},
    {"top_k": 1},
    {"top_k": 50, "top_p": 0.85, "temperature": 0.75, "penalty": 10.0},
    {"top_k": 300, "top_p": 0.9},
    {"top_k": 1025, "penalty": 2.0},
    {"top_p": 0.6, "temperature": 0.5},
    {"top_p": 0.0},
]


@pytest.mark.parametrize("rules", RULES, ids=str)
@pytest.mark.parametrize("vocabulary", [1, 5, 1026, 50257])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_draws(backend, rules, vocabulary, dtype):
    logits = (torch.randn(3, vocabulary, device=backend.device) * 3).to(dtype)
    sampler = Sampler(backend, logits.shape, **rules)
    for _ in range(3):
        noise = torch.empty_like(logits, dtype=torch.float32).exponential_()
        expected = (sampler.scores(logits).softmax(-1) / noise).argmax(-1)
        seen = sampler.seen.scatter(1, expected[:, None], True)
        assert torch.equal(sampler.pick(logits, noise), expected)
        assert torch.equal(sampler.seen, seen)


@pytest.mark.parametrize("rules", RULES[1:], ids=str)
@pytest.mark.parametrize("vocabulary", [1026, 9000])
def test_the_cut_falls_in_the_right_place(backend, rules, vocabulary):
    """Tiny noise makes a token win if it was kept at all. The first one dropped gets the tiniest."""
    logits = torch.randn(8, vocabulary, device=backend.device) * 2
    sampler = Sampler(backend, logits.shape, **rules)
    kept = sampler.scores(logits)
    noise = torch.where(kept.isfinite(), 1.0, 1e-36)
    last_kept = kept.nan_to_num(neginf=torch.inf).argmin(-1)
    noise.scatter_(1, last_kept[:, None], 1e-25)
    assert torch.equal(sampler.pick(logits, noise), last_kept)


@pytest.mark.parametrize("vocabulary", [7, 50257])
def test_greedy_takes_the_first_of_the_best(backend, vocabulary):
    logits = torch.randn(4, vocabulary, device=backend.device).clamp(max=1).half()
    sampler = Sampler(backend, logits.shape, penalty=2.0)
    expected = sampler.scores(logits).cpu().argmax(-1)
    assert torch.equal(sampler.pick(logits).cpu(), expected)


def test_stop_tokens(backend):
    logits = torch.tensor([[0.0, 9, 8, 1], [5, 0, 0, 1]], device=backend.device)
    sampler = Sampler(backend, logits.shape, stop=(1, 2, -5, 99))
    assert sampler.pick(logits, forbid_stop=True).tolist() == [3, 0]
    assert sampler.status.tolist() == [RUNNING, RUNNING]
    assert sampler.pick(logits).tolist() == [1, 0]
    assert sampler.status.tolist() == [FINISHED, RUNNING]
    assert sampler.pick(logits).tolist() == [PAD, 0]


def test_scores_that_are_no_distribution(backend):
    rows = [[0.0, torch.nan], [torch.inf, 0], [-torch.inf, -torch.inf], [-torch.inf, 0]]
    logits = torch.tensor(rows, device=backend.device)
    sampler = Sampler(backend, logits.shape, top_p=0.5)
    assert sampler.pick(logits, torch.ones_like(logits)).tolist() == [PAD, PAD, PAD, 1]
    assert sampler.status.tolist() == [INVALID, INVALID, INVALID, RUNNING]


@pytest.mark.parametrize(
    "rules", [{"temperature": 0.0}, {"top_k": -1}, {"top_p": 1.5}, {"penalty": float("nan")}], ids=str
)
def test_bad_rules_are_refused(backend, rules):
    with pytest.raises(ValueError, match=next(iter(rules))):
        Sampler(backend, (1, 4), **rules)
