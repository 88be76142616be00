"""Inputs, attention as plain torch writes it, and the comparison of both with float64."""

import itertools

import torch

import opsmith

TYPES = [torch.float32, torch.float16, torch.bfloat16]
NAMES = ["out", "dq", "dk", "dv", "d_mask", "d_pair"]


def make_inputs(shape, dtype, device, biases="both"):
    """q, k, v, the mask, the pair bias and d_out. A third of the keys are masked, but never a row's last."""
    batch, rows, length, heads, _ = shape
    q, k, v, d_out = torch.randn(4, *shape, device=device).to(dtype)
    mask = torch.randn(batch, rows, 1, 1, length, device=device)
    mask[..., :-1] -= 1e9 * (torch.rand_like(mask[..., :-1]) < 1 / 3)
    pair = torch.randn(batch, 1, heads, length, length, device=device)
    mask = mask.to(dtype) if biases in ("both", "mask") else None
    pair = pair.to(dtype) if biases in ("both", "pair") else None
    return [q, k, v, mask, pair, d_out]


def plain_attention(q, k, v, biases):
    q, k, v = (tensor.transpose(-2, -3) for tensor in (q, k, v))
    scores = q @ k.transpose(-1, -2) * q.shape[-1] ** -0.5
    for bias in biases:
        scores = scores if bias is None else scores + bias
    return (scores.softmax(-1) @ v).transpose(-2, -3)


def results_of(attention, inputs, mask_gradient=True):
    """The output and five gradients, with None for an absent bias. Models ask for no gradient of the mask."""
    leaves = [None if tensor is None else tensor.detach().requires_grad_() for tensor in inputs[:5]]
    if leaves[3] is not None:
        leaves[3].requires_grad_(mask_gradient)
    out = attention(*leaves[:3], leaves[3:])
    wanted = [leaf is not None and leaf.requires_grad for leaf in leaves]
    gradients = list(torch.autograd.grad(out, list(itertools.compress(leaves, wanted)), inputs[5]))
    return [out.detach(), *[gradients.pop(0) if is_wanted else None for is_wanted in wanted]]


def our_results(inputs, mask_gradient=True):
    return results_of(opsmith.evoformer_attention, inputs, mask_gradient)


def our_results_both_ways(inputs):
    """On a GPU, dk and dv take a quicker path when the mask needs no gradient."""
    results = our_results(inputs)
    if not inputs[0].is_cuda:
        return [results]
    without = our_results(inputs, mask_gradient=False)
    return [results, [*without[:4], results[4], without[5]]]


def _plain_in(dtype):
    """torch 2.1 has no float16 products on the CPU. Later ones compute in float32 and round each result, as here."""
    if dtype != torch.float16 or torch.__version__ >= "2.2":
        return plain_attention

    def attention(q, k, v, biases):
        if q.is_cuda:
            return plain_attention(q, k, v, biases)
        q, k, v = (tensor.transpose(-2, -3) for tensor in (q, k, v))
        scores = (q.float() @ k.float().transpose(-1, -2)).half() * q.shape[-1] ** -0.5
        for bias in biases:
            scores = scores if bias is None else scores + bias
        return (scores.float().softmax(-1).half().float() @ v.float()).half().transpose(-2, -3)

    return attention


def plain_results(inputs, dtype=None):
    """Some rows at a time, so that the scores fit any GPU. The chunks' shares of d_pair are added in float64."""
    dtype = dtype or inputs[0].dtype
    batch, rows, length, heads, _ = inputs[0].shape
    step = max(1, 2**27 // (batch * heads * length * length))
    chunks = []
    for first in range(0, rows, step):
        part = [x if x is None or index == 4 else x[:, first : first + step] for index, x in enumerate(inputs)]
        chunks.append(results_of(_plain_in(dtype), [None if x is None else x.to(dtype) for x in part]))
    *by_row, d_pair = zip(*chunks, strict=True)
    results = [None if parts[0] is None else torch.cat(parts, 1) for parts in by_row]
    return [*results, None if d_pair[0] is None else sum(part.double() for part in d_pair).to(dtype)]


def assert_as_accurate_as_torch(inputs):
    """Each error is within 1.5 times plain torch's in that type. An error is the norm of the gap to float64."""
    plain, exact = plain_results(inputs), plain_results(inputs, torch.float64)
    for ours in our_results_both_ways(inputs):
        for name, our, theirs, truth in zip(NAMES, ours, plain, exact, strict=True):
            if truth is not None:
                assert (our.shape, our.dtype) == (theirs.shape, theirs.dtype), name
                ratio = ((our.double() - truth).norm() / (theirs.double() - truth).norm()).item()
                assert ratio <= 1.5, name


def assert_identical(results, others):
    for name, one, other in zip(NAMES, results, others, strict=True):
        assert (one is None and other is None) or torch.equal(one, other), name


def assert_near(results, expected):
    """To a few roundings of the type, by the norm. For cases where torch's own error is no yardstick."""
    for name, one, truth in zip(NAMES, results, expected, strict=True):
        if truth is not None:
            bound = (16 if one.dtype == torch.float32 else 2) * torch.finfo(one.dtype).eps
            assert (one.double() - truth.double()).norm() <= bound * truth.double().norm(), name
