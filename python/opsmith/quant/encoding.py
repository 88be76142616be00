"""`quantize`."""

import math
import numbers

import torch

from opsmith.quant.formats import Format, aligned, check_float_type, find_format, load_op, whole_number
from opsmith.quant.seeds import ROUND_TO_NEAREST, Seed, draw_seed, taking
from opsmith.quant.tensor import QuantizedTensor


def _choose_seed(stochastic: bool, seed: int | None, device: torch.device) -> Seed:
    if seed is not None:
        return whole_number("seed", seed, 0)
    return draw_seed(device) if stochastic else ROUND_TO_NEAREST


def _copy_tensor_scale(given: float | torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy, since callers update a running scale in place."""
    if isinstance(given, torch.Tensor):
        if given.numel() != 1:
            raise ValueError(f"tensor_scale has {given.numel()} elements, and must have one")
        # Reading its value would wait for the GPU. The op answers a bad one with NaN in every group.
        if given.is_cuda and device.type == "cuda":
            return given.detach().reshape(()).to(device, torch.float32, copy=True)
        given = given.item()
    if not isinstance(given, numbers.Real):
        raise TypeError(f"tensor_scale is {given!r}, and must be a number or a tensor")
    if not 0 <= float(given) <= torch.finfo(torch.float32).max:
        raise ValueError(
            f"tensor_scale is {given}, and must be finite and not negative\n"
            "  fix: pass the largest magnitude over 448 * 6, or leave it out"
        )
    return torch.full((), float(given), dtype=torch.float32, device=device)


def _empty_parts(x: torch.Tensor, layout: Format, group_size: int) -> tuple[torch.Tensor, torch.Tensor]:
    *leading, columns = x.shape or (1,)
    rows, device = math.prod(leading), x.device
    codes = torch.empty(rows, layout.row_bytes(columns), dtype=torch.uint8, device=device)
    return codes, torch.empty(rows, -(-columns // group_size), dtype=layout.scale_dtype, device=device)


def quantize_calibrated(matrix: torch.Tensor, format: str, hessian: object) -> QuantizedTensor:
    """By GPTQ, for the inputs that the op's `hessian` has had. The format has zero points."""
    layout = find_format(format, symmetric=True)
    group_size = layout.group_size(None)
    codes, scales = _empty_parts(matrix, layout, group_size)
    load_op(layout.op_name).encode_calibrated(layout.code, matrix, group_size, codes, scales, hessian)
    return QuantizedTensor._trusting(layout, group_size, matrix.shape, matrix.dtype, codes, scales, None)


def quantize(
    x: torch.Tensor,
    format: str,
    group_size: int | None = None,
    *,
    symmetric: bool = True,
    stochastic: bool = False,
    seed: int | None = None,
    tensor_scale: float | torch.Tensor | None = None,
) -> QuantizedTensor:
    """Encodes `x` with one scale for each `group_size` values along its last axis. No gradient flows through it.

    `group_size` is the format's own by default. A `seed` turns stochastic rounding on, and `stochastic` alone draws
    one from torch's generator. `tensor_scale` spares nvfp4 the pass that finds it.
    """
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"x is a {type(x).__name__}, and must be a torch tensor\n  fix: pass torch.as_tensor(x)")
    shape, dtype, device = x.shape, x.dtype, x.device
    check_float_type("x's dtype", dtype)
    layout = find_format(format, symmetric)
    group_size = layout.group_size(group_size)
    if tensor_scale is not None and not layout.has_tensor_scale:
        raise ValueError(f"{format} has no tensor scale\n  fix: leave tensor_scale out, or use nvfp4")
    chosen_seed = _choose_seed(stochastic, seed, device)

    x, op = aligned(x), load_op(layout.op_name)
    codes, scales = _empty_parts(x, layout, group_size)
    extra = None
    if not layout.symmetric:
        extra = torch.empty_like(scales)
    elif tensor_scale is not None:
        extra = _copy_tensor_scale(tensor_scale, device)
    elif layout.has_tensor_scale:
        extra = torch.empty((), dtype=torch.float32, device=device)
        op.find_tensor_scale(x, extra)
    taking(chosen_seed, op, "encode")(layout.code, x, group_size, codes, scales, extra, chosen_seed)
    return QuantizedTensor._trusting(layout, group_size, shape, dtype, codes, scales, extra)
