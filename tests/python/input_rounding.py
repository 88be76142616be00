"""How the CPU's integer kernels round the inputs of int4 and int8 weights, written from the docs in torch."""

import contextlib
import os
import platform
from pathlib import Path

import instruction_sets
import torch
from torch.nn import functional

OUTLIER_RATIOS = {"int8": 12, "int4": 16}


def is_in_force(device):
    """For an op that is loaded now."""
    if torch.device(device).type != "cpu" or os.environ.get("OPSMITH_CPU") == "baseline":
        return False
    if "neon" in instruction_sets.OFFERED:
        return platform.system() != "Linux" or "asimddp" in Path("/proc/cpuinfo").read_text()
    return "avx2" in instruction_sets.OFFERED


def _to_int8(blocks):
    """The scale and its inverse are float32, so that a value next to a tie goes the same way."""
    largest = blocks.abs().amax(-1, keepdim=True).float()
    inverse = torch.full_like(largest, 127) / largest
    return (blocks * inverse.where(largest > 0, 0)).round() * (largest / 127)


def rounded(x, format, group=128):
    """In float64. The weights have this format and group size."""
    size = min(group, 64)

    def in_blocks(values):
        return functional.pad(values, (0, -values.shape[-1] % size)).unflatten(-1, (-1, size))

    blocks = in_blocks(x.float().double())
    first = _to_int8(blocks)
    means = blocks.abs().sum(-1, keepdim=True) / in_blocks(torch.ones(x.shape[-1])).sum(-1, keepdim=True)
    has_outlier = blocks.abs().amax(-1, keepdim=True) > OUTLIER_RATIOS[format[:4]] * means
    return (first + has_outlier * _to_int8((blocks - first).float().double())).flatten(-2)[..., : x.shape[-1]]


@contextlib.contextmanager
def applied_to(modules, format):
    """Makes torch's modules round their inputs too."""
    hooks = [each.register_forward_pre_hook(lambda _, args: rounded(args[0], format).to(args[0])) for each in modules]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def allowance(exact, with_rounding):
    """How far from `exact` a chain of such products may be, given a reference that rounds as they do.

    That reference cannot be matched closely: an input that differs in its last bits may round the other way, and so
    may many after it. But both are draws of one noise, whose largest errors differ by far less than a factor of two.
    """
    return 2 * (with_rounding - exact).abs().max().item()
