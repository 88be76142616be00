"""`sample_logits`, whose rows each have their own settings, stream and marks, against a float64 reference."""

import math

import pytest
import torch
import transformers

NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "penalty": 1.0}
GREEDY = {"temperature": 0.0}
SETTINGS = [
    GREEDY,
    {**GREEDY, "penalty": 3.0, "top_k": 5, "top_p": 0.1},
    {},
    {"temperature": 0.7, "penalty": 1.3},
    {"top_k": 1},
    {"top_k": 20, "top_p": 0.8, "temperature": 0.6},
    {"top_k": 700, "penalty": 0.5},
    {"top_k": 10**12, "top_p": 0.3},
    {"top_p": 0.9, "min_p": 0.001, "penalty": 1.2, "temperature": 1.5},
    {"min_p": 0.05},
    {"min_p": 0.2, "top_k": 40, "top_p": 0.7, "temperature": 2.0},
    {"min_p": -0.1, "top_p": 0.7},
    {"min_p": 1.0},
    {"top_p": 0.0},
]
pytestmark = pytest.mark.usefixtures("one_thread")


def arguments(backend, shape, settings, *, streams=None, noise=None, marks=None, previous=None, logprobs=None):
    """Those of `sampling`. `marks` has a list of penalized tokens and one of forbidden tokens for each row."""
    rows, vocabulary = shape

    def tensor(values, dtype):
        return None if values is None else torch.as_tensor(values, dtype=dtype).to(backend.device).contiguous()

    def poisoned(shape, dtype):
        return torch.full(shape, -7 if dtype == torch.int32 else torch.nan, dtype=dtype, device=backend.device)

    lists = None if marks is None else [tokens for row in marks for tokens in row]
    return {
        "settings": tensor([list({**NEUTRAL, **row}.values()) for row in settings], torch.float64).view(rows, 5),
        "streams": tensor([(row, 0) for row in range(rows)] if streams is None else streams, torch.int64).view(rows, 2),
        "noise": tensor(noise, torch.float32),
        "mark_starts": lists and tensor(torch.tensor([0, *map(len, lists)]).cumsum(0), torch.int32),
        "marks": lists and tensor([token for tokens in lists for token in tokens], torch.int32),
        "previous": tensor(previous, torch.int32),
        "stable_sort": True,
        "scratch": poisoned((backend.op.sampling_scratch_size(rows, vocabulary),), torch.float32),
        "picks": poisoned((3, rows), torch.int32),
        "top_tokens": None if logprobs is None else poisoned((rows, 1 + logprobs), torch.int32),
        "top_logprobs": None if logprobs is None else poisoned((rows, 1 + logprobs), torch.float32),
    }


def run(backend, logits, settings, **options):
    given = arguments(backend, logits.shape, settings, **options)
    backend.op.sample_logits(backend.op.sampling(*given.values()), logits.to(backend.device))
    return given


def tokens_of(backend, logits, settings, **options):
    return run(backend, logits, settings, **options)["picks"][0].long().cpu()


def reference_scores(logits, settings, penalized=(), forbidden=()):
    """One row's, with minus infinity for the tokens that cannot be drawn."""
    temperature, top_k, top_p, min_p, penalty = {**NEUTRAL, **settings}.values()
    penalized = torch.tensor([penalized], dtype=torch.int64)
    scores = transformers.RepetitionPenaltyLogitsProcessor(penalty)(penalized, logits.double()[None].clone())[0]
    scores[list(forbidden)] = -math.inf
    if temperature == 0:
        return scores
    scores /= temperature
    scores[(scores - scores.max()).exp() < min_p] = -math.inf
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores[None])[0]
    ascending, order = scores.sort(stable=True)
    scores[order[:-1][ascending.softmax(0).cumsum(0)[:-1] <= 1 - top_p]] = -math.inf
    scores[(scores - scores.max()).exp() < -min_p] = -math.inf
    return scores


def exponential_noise(seed, draw, vocabulary):
    """The stream as the op defines it, so that both back ends are held to the same draws."""

    def scramble(bits):
        bits = (bits + 0x9E3779B97F4A7C15) % 2**64
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB % 2**64
        return bits ^ bits >> 31

    high, low = divmod(scramble(scramble(seed) + draw), 2**32)
    mask = 2**32 - 1
    bits = (torch.arange(vocabulary) + low) & mask
    bits = (bits ^ bits >> 16) * 0x7FEB352D & mask
    bits = (bits ^ bits >> 15 ^ high) * 0x846CA68B & mask
    bits = (bits ^ bits >> 16) * 0x9E3779B1 & mask
    return -torch.log1p(-((bits ^ bits >> 15).double() + 0.5) / 2**32)


@pytest.mark.parametrize(
    ("vocabulary", "dtype", "spread"),
    [
        (1, torch.float32, 1),
        (7, torch.float16, 1),
        (1026, torch.bfloat16, 1),
        (8193, torch.float32, 0.3),
        (20011, torch.bfloat16, 3),
    ],
    ids=str,
)
@pytest.mark.parametrize("given_noise", [False, True])
def test_each_row_follows_its_own_settings(backend, vocabulary, dtype, spread, given_noise):
    settings = SETTINGS * 2
    logits = (torch.randn(len(settings), vocabulary) * spread).to(dtype)
    marks = []
    for row, values in enumerate(logits):
        best = values.float().topk(min(vocabulary - 1, 6)).indices.tolist()
        penalized = best[::2] * 2 + torch.randint(vocabulary, (300,)).tolist()[: vocabulary // 4]
        marks.append((penalized, best[1:3]) if row % 2 else ([], []))
    streams = [(-(3**row) if row % 3 else row, row // 2) for row in range(len(settings))]
    noise = torch.stack([exponential_noise(*stream, vocabulary) for stream in streams])
    expected = []
    for values, rules, lists, own_noise in zip(logits, settings, marks, noise, strict=True):
        scores = reference_scores(values, rules, *lists)
        expected.append(int((scores if rules.get("temperature") == 0 else scores.softmax(0) / own_noise).argmax()))

    options = {"streams": streams}
    if given_noise:
        options = {"streams": [(row, 99) for row in reversed(range(len(settings)))], "noise": noise.flip(0)}
    picks = run(backend, logits, settings, marks=marks, **options)["picks"].tolist()
    assert picks == [expected, [0] * len(settings), [0] * len(settings)]


def test_a_vocabulary_of_a_third_of_a_million(backend):
    logits = torch.randn(3, 333_333) * 2
    logits[:, -1] = 9
    settings = [GREEDY, {"top_k": 50, "top_p": 0.9}, {"min_p": 0.01}]
    scores = [reference_scores(*pair) for pair in zip(logits, settings, strict=True)]
    draws = [scores[0], *(scores[row].exp() / exponential_noise(row, 0, 333_333) for row in (1, 2))]
    assert tokens_of(backend, logits, settings).tolist() == [int(draw.argmax()) for draw in draws]


def assert_counts_fit(counts, probabilities):
    """Pearson's statistic lies within five standard deviations of its mean."""
    possible = probabilities > 0
    assert counts[~possible].sum() == 0
    expected = probabilities[possible] * counts.sum()
    freedom = len(expected) - 1
    assert abs(((counts[possible] - expected) ** 2 / expected).sum() - freedom) < 5 * math.sqrt(2 * freedom)


@pytest.mark.parametrize("settings", [{}, {"top_p": 0.7, "temperature": 1.4}, {"min_p": 0.3}], ids=str)
@pytest.mark.parametrize("varied", ["seed", "draw"])
def test_tokens_come_as_often_as_their_probability(backend, settings, varied):
    rows, logits = 20000, torch.randn(300) * 0.7
    streams = torch.stack([torch.arange(rows), torch.full((rows,), 5)], 1)
    streams = streams if varied == "seed" else streams.flip(1)
    tokens = tokens_of(backend, logits.repeat(rows, 1), [settings] * rows, streams=streams)
    assert_counts_fit(tokens.bincount(minlength=300), reference_scores(logits, settings).softmax(0))


@pytest.mark.parametrize("neighbour", [(0, 1), (1, 0), (1, -1)], ids=str)
def test_neighbouring_streams_are_independent(backend, neighbour):
    pairs = 4000
    first = torch.stack([torch.arange(pairs) // 64, torch.arange(pairs) % 64], 1) * 2
    streams = torch.cat([first, first + torch.tensor(neighbour)])
    tokens = tokens_of(backend, torch.zeros(2 * pairs, 12), [{}] * 2 * pairs, streams=streams)
    assert_counts_fit((tokens[:pairs] * 12 + tokens[pairs:]).bincount(minlength=144), torch.full((144,), 1 / 144))


def test_a_long_tail_gets_its_share(backend):
    """Half of the probability is spread over 152,000 tokens, each of which wins only by very small noise."""
    rows, vocabulary = 100, 152_001
    logits = torch.zeros(rows, vocabulary, dtype=torch.float16, device=backend.device)
    logits[:, 0] = math.log(vocabulary - 1)
    batches = [[(seed, draw) for seed in range(rows)] for draw in range(4)]
    tokens = torch.cat([tokens_of(backend, logits, [{}] * rows, streams=streams) for streams in batches])
    eighths = (tokens + 18_999) // 19_000
    assert_counts_fit(eighths.bincount(minlength=9), torch.tensor([8.0] + [1] * 8) / 16)


def test_marks_name_previous_tokens_and_ignore_unknown_ones(backend):
    logits = torch.tensor([[1.0, 4, 3, 2.5]]).repeat(4, 1)
    marks = [([-2], []), ([-1, 4, 2**31 - 1], [-3]), ([1, 1, 1], [2, 3]), ([1], [-1, -2, 3])]
    tokens = tokens_of(backend, logits, [{**GREEDY, "penalty": 2.0}] * 4, marks=marks, previous=[2, 1, 77])
    assert tokens.tolist() == [2, 1, 1, 0]


@pytest.mark.parametrize("vocabulary", [4, 9000])
@pytest.mark.parametrize("settings", [GREEDY, {"top_p": 0.5, "top_k": 2}], ids=str)
def test_invalid_scores_are_flagged_and_get_the_argmax(backend, vocabulary, settings):
    nan, inf = math.nan, math.inf
    ends = [[0, nan, 1, nan], [inf, 0, -nan, 0], [0, inf, inf, 0], [-inf] * 4, [-inf, 3, -inf, -inf], [nan, 0, 30, 0]]
    logits = torch.full((7, vocabulary), -inf)
    logits[:, [0, 1, -2, -1]] = torch.tensor([*ends, [5, -inf, -inf, -inf]])
    given = run(backend, logits, [settings] * 7, marks=[([], [])] * 5 + [([], [0])] * 2, logprobs=2)
    tokens, invalid, _ = given["picks"].tolist()
    assert tokens == [*logits[:5].argmax(-1).tolist(), vocabulary - 2, 0]
    assert invalid == [1, 1, 1, 1, 0, 0, 1]
    assert given["top_logprobs"][:4].isnan().all()
    assert given["top_tokens"].min() >= 0
    assert given["top_tokens"][4].tolist() == [1, 1, 0]
    assert given["top_logprobs"][4].tolist() == [0, 0, -inf]


@pytest.mark.parametrize(("vocabulary", "count"), [(20, 20), (1026, 0), (1026, 1), (20011, 20)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_logprobs_are_those_of_the_raw_logits(backend, vocabulary, count, dtype):
    logits = (torch.randn(len(SETTINGS), vocabulary) * 2 - 90).to(dtype)
    marks = [([int(row.float().argmax())], [3]) for row in logits]
    given = run(backend, logits, SETTINGS, marks=marks, logprobs=count)
    tokens = tokens_of(backend, logits, SETTINGS, marks=marks)[:, None]
    logprobs = logits.double().log_softmax(-1)
    expected = torch.cat([tokens, logprobs.sort(descending=True, stable=True).indices[:, :count]], 1)
    assert torch.equal(given["top_tokens"].long().cpu(), expected)
    torch.testing.assert_close(given["top_logprobs"].double().cpu(), logprobs.gather(1, expected), atol=1e-5, rtol=0)
    assert given["picks"][2].tolist() == (logprobs >= logprobs.gather(1, tokens)).sum(-1).tolist()


def test_threads_do_not_change_the_tokens(backend, set_num_threads):
    logits = torch.randn(3 * len(SETTINGS), 3000)
    alone = tokens_of(backend, logits, SETTINGS * 3)
    set_num_threads(3)
    assert torch.equal(tokens_of(backend, logits, SETTINGS * 3), alone)


def test_no_rows_are_no_work(backend):
    assert run(backend, torch.zeros(0, 9), [])["picks"].shape == (3, 0)


def test_the_scratch_is_small(backend):
    assert backend.op.sampling_scratch_size(256, 128_256) <= 256 * 128_256 / 8


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("scratch must hold", {"scratch": torch.zeros(3)}),
        ("noise must have 9000 columns", {"noise": torch.ones(1, 8)}),
        ("given together", {"marks": int32(1)}),
        ("given together", {"top_logprobs": torch.zeros(1, 1)}),
        ("from 1 to 21 columns", {"top_tokens": int32([0] * 22), "top_logprobs": torch.zeros(1, 22)}),
        ("settings must be float64", {"settings": torch.ones(1, 5)}),
    ],
)
def test_bad_tensors_are_refused(backend, message, changes):
    given = arguments(backend, (1, 9000), [{}]) | {name: value.to(backend.device) for name, value in changes.items()}
    with pytest.raises(ValueError, match=message):
        backend.op.sample_logits(backend.op.sampling(*given.values()), torch.zeros(1, 9000, device=backend.device))


def test_previous_cannot_be_this_steps_picks(backend):
    given = arguments(backend, (2, 4), [{}] * 2)
    with pytest.raises(ValueError, match="previous must not share"):
        backend.op.sampling(*(given | {"previous": given["picks"][0]}).values())


def test_each_kind_of_handle_has_its_own_function(backend):
    logits = torch.zeros(1, 4, device=backend.device)
    state = torch.zeros(1, dtype=torch.int64, device=backend.device)
    sampler = backend.op.sampler(logits.bool(), logits.new_zeros(1, 2, 4), state, state[:0], 0, 1.0, 0, 1.0, 1.0)
    with pytest.raises(ValueError, match="is one from sampler"):
        backend.op.sample_logits(sampler, logits)
    sampling = backend.op.sampling(*arguments(backend, (1, 4), [{}]).values())
    with pytest.raises(ValueError, match="is one from sampling"):
        backend.op.sample(sampling, logits, None, False, state)


@pytest.mark.parametrize("backend", ["baseline"], indirect=True)
@pytest.mark.parametrize(
    ("message", "settings", "changes"),
    [
        ("temperature", {"temperature": -1}, {}),
        ("top_k", {"top_k": 1.5}, {}),
        ("top_p", {"top_p": math.nan}, {}),
        ("min_p", {"min_p": 2}, {}),
        ("repetition_penalty", {"penalty": 0}, {}),
        ("noise has 1 rows", {}, {"noise": torch.ones(1, 4), "streams": torch.tensor([[1, 0]])}),
        ("mark_starts", {}, {"mark_starts": int32(0, 1, 2), "marks": int32(0)}),
        ("mark_starts", {}, {"mark_starts": int32(0, 1, 0), "marks": int32(0)}),
        ("previous holds 1", {}, {"mark_starts": int32(0, 1, 1), "marks": int32(-2), "previous": int32(0)}),
    ],
)
def test_the_cpu_refuses_bad_values(backend, message, settings, changes):
    given = arguments(backend, (1, 4), [settings]) | changes
    with pytest.raises(ValueError, match=message):
        backend.op.sample_logits(backend.op.sampling(*given.values()), torch.zeros(1, 4))
    assert given["picks"].eq(-7).all()
