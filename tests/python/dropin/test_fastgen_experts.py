"""FastGen's four steps of a mixture of experts, against float64."""

import pytest
import torch
import torch.nn.functional as F
from fastgen_support import HALVES, assert_product, assert_rounded, cutlass, integers, ragged, unwritten

ACTIVATIONS = {0: lambda x: F.gelu(x, approximate="tanh"), 1: F.relu, 2: F.silu, 6: lambda x: x}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("tokens", "padding", "experts", "top_k", "width"),
    [(1, 0, 8, 2, 64), (37, 5, 7, 3, 45), (131, 0, 300, 8, 24), (3, 0, 4, 1, 12296)],
)
def test_gating_scatter_and_gather(device, dtype, tokens, padding, experts, top_k, width):
    rows = tokens + padding
    # Many are equal, and expert 2 is never chosen.
    logits = (torch.randint(-8, 8, (rows, experts), device=device) / 4).to(dtype)
    logits[:, 2] = -9
    counts, scores = integers([0] * experts, device), unwritten(rows, top_k, dtype=torch.float32, device=device)
    assignments, offsets, slots = torch.full((3, rows, top_k), -7, dtype=torch.int32, device=device)
    ragged.top_k_gating(counts, scores, assignments, offsets, logits, integers([tokens, 1], device))
    picks = logits[:tokens].double().sort(descending=True, stable=True).indices[:, :top_k]
    weights = logits[:tokens].double().softmax(-1).gather(1, picks)
    assert_rounded(scores[:tokens], weights, 1e-6)
    assert torch.equal(assignments[:tokens].long(), picks) and (assignments[tokens:] == -1).all()
    assert torch.equal(counts.long(), picks.flatten().bincount(minlength=experts)) and counts[2] == 0

    x = torch.randn(rows, width, device=device).to(dtype)
    spread, ends = unwritten(rows * top_k, width, dtype=dtype, device=device), integers([0] * experts, device).long()
    ragged.moe_scatter(spread, ends, slots, x, counts, assignments, offsets)
    own = slots[:tokens].long()
    assert torch.equal(ends, counts.cumsum(0)) and (slots[tokens:] == -1).all()
    assert sorted(own.flatten().tolist()) == list(range(tokens * top_k))
    assert torch.equal(own, (ends - counts)[picks] + offsets[:tokens])
    assert torch.equal(torch.searchsorted(ends, own, right=True), picks)
    assert torch.equal(spread[own], x[:tokens, None].expand(-1, top_k, -1))

    results = torch.randn_like(spread)
    for normalize in (False, True):
        out = unwritten(rows, width, dtype=dtype, device=device)
        ragged.moe_gather(out, results, scores, slots, counts.fill_(3), normalize)
        shares = weights / weights.sum(1, keepdim=True) if normalize else weights
        assert_rounded(out[:tokens], (shares[..., None] * results[own].double()).sum(1))
        assert not counts.any()


def test_gating_adds_to_the_counts(device):
    counts, scores = integers([5, 0, 9], device), torch.empty(3, 1, device=device)
    assignments, offsets = torch.empty(2, 3, 1, dtype=torch.int32, device=device)
    logits = torch.eye(3, device=device)[[2, 0, 2]]
    ragged.top_k_gating(counts, scores, assignments, offsets, logits, integers([3, 1], device))
    assert counts.tolist() == [6, 0, 11] and offsets.flatten().tolist() == [9, 5, 10]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("inputs", "outputs"), [(45, 37), (136, 200)])
@pytest.mark.parametrize("counts", [[0, 1, 0, 1], [3, 0, 0, 9, 1], [0, 150, 1, 70, 0]], ids=str)
def test_moe_gemm_with_empty_experts(device, dtype, inputs, outputs, counts):
    weights = (torch.randn(len(counts), inputs, outputs, device=device) / inputs**0.5).to(dtype)
    biases = torch.randn(len(counts), outputs, device=device).to(dtype)
    # Two rows of padding belong to no expert.
    x = torch.randn(sum(counts) + 2, inputs, device=device).to(dtype)
    sizes = integers(counts, device, torch.int64)
    for code, function in ACTIVATIONS.items():
        bias = biases if code % 4 < 2 else None
        out = unwritten(len(x), outputs, dtype=dtype, device=device)
        cutlass.moe_gemm(out, x, weights, bias, sizes.cumsum(0), code)
        for expert, (rows, results) in enumerate(zip(x[:-2].split(counts), out[:-2].split(counts), strict=True)):
            expected = function(rows.double() @ weights[expert].double() + (0 if bias is None else bias[expert]))
            assert_product(results, expected, rows, weights[expert].T, roundings=1)
        assert out[-2:].isnan().all()
