"""Evoformer attention beside its peers, forward and with backward. It has both biases, and the pair bias's gradient.

    python benchmarks/evoformer.py [--device cpu] [--dtype T] [--peers NAME ...] [--cases NAME ...]

Each peer gets the same values in its own layout, made ahead of the clock. trifast and cuequivariance are packages from
PyPI. On a GPU a time is that of one call among many that are queued, so it includes Python's where that is longer.
"""

import argparse
import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch
from timing import Work, queued_ms, wall_ms
from torch import Tensor

import opsmith

# N, L, H, D
CASES = {
    "triangle-256": (256, 256, 4, 32),
    "triangle-384": (384, 384, 4, 32),
    "triangle-768": (768, 768, 4, 32),
    "triangle-501": (501, 501, 4, 32),
    "msa-rows": (512, 384, 8, 32),
    "extra-msa-rows": (5120, 256, 8, 8),
    "msa-columns": (384, 512, 8, 32),
    "diffusion": (48, 384, 16, 48),
}


@dataclass
class Inputs:
    """In opsmith's layout."""

    qkv: list[Tensor]
    d_out: Tensor
    keep: Tensor
    mask: Tensor
    pair: Tensor | None


@dataclass
class Call:
    """A peer's function of `leaves`, and the view of its result in opsmith's layout."""

    attend: Callable[..., Tensor]
    leaves: list[Tensor]
    to_ours: Callable[[Tensor], Tensor]


def make_inputs(case: str, dtype: torch.dtype, device: str) -> Inputs:
    rows, length, heads, size = CASES[case]
    *qkv, d_out = torch.randn(4, 1, rows, length, heads, size, dtype=dtype, device=device)
    keep = torch.rand(1, rows, 1, 1, length, device=device) < 0.9
    pair = None if case == "msa-columns" else torch.randn(1, 1, heads, length, length, dtype=dtype, device=device)
    return Inputs(qkv, d_out, keep, (1e9 * (keep.float() - 1)).to(dtype), pair)


def with_heads_first(x: Inputs, attend: Callable[..., Tensor]) -> Call:
    """For attend(q, k, v, pair=None) over [N, H, L, D], with a pair bias of [1, H, L, L]."""
    leaves = [tensor[0].transpose(1, 2) for tensor in x.qkv] + ([] if x.pair is None else [x.pair[0]])
    return Call(attend, leaves, lambda out: out.transpose(1, 2)[None])


def ours(x: Inputs) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor, pair: Tensor | None = None) -> Tensor:
        return opsmith.evoformer_attention(q, k, v, [x.mask, pair])

    return Call(attend, x.qkv + ([] if x.pair is None else [x.pair]), lambda out: out)


def plain(x: Inputs) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor, pair: Tensor | None = None) -> Tensor:
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2)
        scores += x.mask[0]
        if pair is not None:
            scores += pair
        return scores.softmax(-1) @ v

    return with_heads_first(x, attend)


def sdpa(x: Inputs) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor, pair: Tensor | None = None) -> Tensor:
        bias = x.mask[0] if pair is None else x.mask[0] + pair
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)

    return with_heads_first(x, attend)


def flex(x: Inputs) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    mask = x.mask[0, :, 0, 0]

    def attend(q: Tensor, k: Tensor, v: Tensor, pair: Tensor | None = None) -> Tensor:
        by_head = None if pair is None else pair[0]

        def add_biases(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + mask[row, key] if by_head is None else score + mask[row, key] + by_head[head, query, key]

        out: Tensor = flex_attention(q, k, v, add_biases)
        return out

    torch.compiler.reset()
    return with_heads_first(x, torch.compile(attend, dynamic=False))


def trifast(x: Inputs) -> Call:
    from trifast import triangle_attention

    if x.pair is None or x.d_out.shape[1] != x.d_out.shape[2]:
        raise ValueError("it takes triangle attention only")
    hidden = ~x.keep[:, :, 0, 0]
    leaves = [tensor.permute(0, 3, 1, 2, 4) for tensor in x.qkv] + [x.pair[:, 0]]
    return Call(lambda *tensors: triangle_attention(*tensors, hidden), leaves, lambda out: out.permute(0, 2, 3, 1, 4))


def cuequivariance(x: Inputs) -> Call:
    from cuequivariance_torch import triangle_attention

    if x.pair is None:
        raise ValueError("it needs a pair bias")
    leaves = [tensor.transpose(2, 3) for tensor in x.qkv] + [x.pair]
    return Call(lambda *tensors: triangle_attention(*tensors, x.keep), leaves, lambda out: out.transpose(2, 3))


PEERS = {peer.__name__: peer for peer in (plain, sdpa, flex, trifast, cuequivariance)}


def works_of(call: Call, x: Inputs, expected: Tensor) -> list[Work]:
    """The forward pass and both passes, after a check that the peer computes what opsmith does."""
    leaves = [leaf.contiguous().detach().requires_grad_() for leaf in call.leaves]

    def forward() -> Tensor:
        with torch.no_grad():
            return call.attend(*leaves)

    out = forward()
    if not (call.to_ours(out) - expected).float().norm() < 0.02 * expected.float().norm():
        raise ValueError("its output differs")
    d_out = torch.empty_like(out)
    call.to_ours(d_out).copy_(x.d_out)
    return [forward, lambda: torch.autograd.grad(call.attend(*leaves), leaves, d_out)]


def measure(case: str, peers: list[str], dtype: torch.dtype, device: str) -> None:
    x = make_inputs(case, dtype, device)
    expected = opsmith.evoformer_attention(x.qkv[0], x.qkv[1], x.qkv[2], [x.mask, x.pair])
    our_times: list[float] = []
    for name, make in [("opsmith", ours), *[(name, PEERS[name]) for name in peers]]:
        try:
            works = works_of(make(x), x, expected)
            times = [queued_ms(work, calls=10) for work in works] if device == "cuda" else wall_ms(*works)
        except (ImportError, RuntimeError, ValueError) as error:
            if make is ours:
                raise
            print(f"| {case} | {name} | no result: {str(error).strip().splitlines()[0][:80]} | | | |", flush=True)
            continue
        our_times = our_times or times
        cells = [f"{time:.3g} | {time / our:.2f}" for time, our in zip(times, our_times, strict=True)]
        print(f"| {case} | {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: all on a GPU; plain and sdpa on the CPU")
    parser.add_argument("--cases", nargs="+", choices=CASES, help="default: all on a GPU; triangle-256 on the CPU")
    arguments = parser.parse_args()
    on_gpu = arguments.device == "cuda"
    peers = list(PEERS)[: None if on_gpu else 2] if arguments.peers is None else arguments.peers
    machine = torch.cuda.get_device_name() if on_gpu else f"{platform.machine()}, {torch.get_num_threads()} threads"
    print(f"{machine}, torch {torch.__version__}, {arguments.dtype}\n")
    print(
        "| Case | Kernel | Forward, ms | Over opsmith | With backward, ms | Over opsmith |\n|---|---|---|---|---|---|"
    )
    torch.manual_seed(0)
    for case in arguments.cases or list(CASES)[: None if on_gpu else 1]:
        measure(case, peers, getattr(torch, arguments.dtype), arguments.device)


if __name__ == "__main__":
    main()
