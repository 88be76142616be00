"""`sample` against transformers' logits processors on the same device."""

import pytest
import torch
import transformers

RUNNING, FINISHED, INVALID = 0, 1, 2
PAD = 77777


def sort_is_stable():
    """torch.sort leaves the order of ties open. On the CPU, older versions keep it."""
    return bool(torch.zeros(64).sort().indices.diff().eq(1).all())


class Sampler:
    def __init__(self, backend, shape, stop=(), temperature=1.0, top_k=0, top_p=1.0, penalty=1.0):
        self.op, device = backend.op, backend.device
        self.rules = (temperature, top_k, top_p, penalty)
        self.seen = torch.rand(shape, device=device) < 0.3
        self.status = torch.zeros(shape[0], dtype=torch.int64, device=device)
        scratch = torch.full((shape[0], 2, shape[1]), torch.nan, device=device)
        stop = torch.tensor(stop, dtype=torch.int64, device=device)
        make = self.op.stable_sampler if sort_is_stable() else self.op.sampler
        self.handle = make(self.seen, scratch, self.status, stop, PAD, *self.rules)

    def pick(self, logits, noise=None, forbid_stop=False):
        tokens = torch.full_like(self.status, -1)
        self.op.sample(self.handle, logits, noise, forbid_stop, tokens)
        return tokens

    def scores(self, logits):
        """Minus infinity for the tokens that cannot be drawn."""
        temperature, top_k, top_p, penalty = self.rules
        scores = logits.float()
        every_token = torch.arange(scores.shape[1], device=scores.device).expand_as(scores)
        penalised = transformers.RepetitionPenaltyLogitsProcessor(penalty)(every_token, scores.clone())
        scores = transformers.TemperatureLogitsWarper(temperature)(None, penalised.where(self.seen, scores))
        if top_k:
            scores = transformers.TopKLogitsWarper(top_k)(None, scores)
        return transformers.TopPLogitsWarper(top_p)(None, scores) if top_p < 1 else scores


def can_win(sampler, logits, tokens):
    """Whether each row's token is kept. Tiny noise makes it win if it was kept at all."""
    noise = torch.ones_like(logits, dtype=torch.float32).scatter_(1, tokens[:, None], 1e-30)
    return sampler.pick(logits, noise) == tokens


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


@pytest.mark.parametrize("rules", [*RULES[1:], {"top_p": 0.9}, {"top_k": 20, "top_p": 0.5}], ids=str)
@pytest.mark.parametrize("vocabulary", [40, 1026, 20000])
def test_a_tie_at_the_cut_is_split_as_transformers_splits_it(backend, rules, vocabulary):
    row = (torch.randn(1, vocabulary, device=backend.device) * 4).round().clamp(max=8) / 2
    one = Sampler(backend, row.shape, **rules)
    one.seen[:] = False
    kept = one.scores(row)[0].isfinite()
    tied = row[0] == row[0][kept].min()
    # The first and last few of the tie that are kept, and of those that are dropped.
    groups = [(tied & side).nonzero().flatten() for side in (kept, ~kept)]
    tokens = torch.cat([end for group in groups for end in (group[:12], group[-12:])])
    many = Sampler(backend, (len(tokens), vocabulary), **rules)
    many.seen[:] = False
    assert torch.equal(can_win(many, row.repeat(len(tokens), 1), tokens), kept[tokens])


@pytest.mark.parametrize("top_p", [0, 1e-9, 0.25, 0.5, 0.75, 0.99])
def test_a_cut_that_falls_exactly_on_a_token(backend, top_p):
    logits = torch.zeros(64, 64, device=backend.device)
    sampler = Sampler(backend, logits.shape, top_p=top_p)
    kept = sampler.scores(logits)[0].isfinite()
    assert torch.equal(can_win(sampler, logits, torch.arange(64, device=backend.device)), kept)


def test_the_stable_sampler_drops_the_lower_tokens_of_a_tie(backend, monkeypatch):
    monkeypatch.setitem(globals(), "sort_is_stable", lambda: True)
    logits, tokens = torch.zeros(100, 100, device=backend.device), torch.arange(100, device=backend.device)
    assert torch.equal(can_win(Sampler(backend, logits.shape, top_p=0.295), logits, tokens), tokens >= 70)


@pytest.mark.parametrize("penalty", [1.05, 1.1, 1.2, 1.3, 1.5])
def test_a_penalised_score_ties_where_it_does_in_transformers(backend, penalty):
    """torch divides on the CPU, and multiplies by the reciprocal on a GPU."""
    repeated = torch.arange(1, 257, device=backend.device) / 8
    pairs = torch.stack([repeated, (repeated.double() / penalty).float()], 1)
    for logits, column in ((pairs, 0), (pairs.flip(1), 1)):
        sampler = Sampler(backend, logits.shape, penalty=penalty)
        sampler.seen[:] = torch.arange(2, device=backend.device) == column
        expected = sampler.scores(logits).argmax(-1)
        assert torch.equal(sampler.pick(logits), expected)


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
