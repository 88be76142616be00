"""DeepSpeed's `inference_core_ops` module: norms, activations and products."""

import torch
from torch import Tensor

from opsmith.deepspeed.fastgen.native import (
    ACTIVATIONS,
    GATED_ACTIVATIONS,
    activation_name,
    left_out,
    op,
    with_workspace,
)
from opsmith.quant import QuantizedTensor, quantize

_FP6 = "fp6_e3m2"
_FP6_LARGEST = 28.0
_FP6_GROUP = 128

blas_4d_matmul = left_out("blas_4d_matmul")


def layer_norm(out: Tensor, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> None:
    with_workspace(op().fastgen_norm, out, None, x, None, gamma, beta, epsilon)


def post_layer_norm(out: Tensor, x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> None:
    with_workspace(op().fastgen_norm, out, None, x, residual, gamma, beta, epsilon)


def pre_layer_norm(
    residual_out: Tensor, out: Tensor, x: Tensor, residual: Tensor, gamma: Tensor, beta: Tensor, epsilon: float
) -> None:
    with_workspace(op().fastgen_norm, out, residual_out, x, residual, gamma, beta, epsilon)


def rms_norm(out: Tensor, x: Tensor, gamma: Tensor, epsilon: float) -> None:
    with_workspace(op().fastgen_norm, out, None, x, None, gamma, None, epsilon)


def rms_pre_norm(out: Tensor, residual_out: Tensor, x: Tensor, residual: Tensor, gamma: Tensor, epsilon: float) -> None:
    with_workspace(op().fastgen_norm, out, residual_out, x, residual, gamma, None, epsilon)


def bias_activation(x: Tensor, bias: Tensor | None, activation: int) -> None:
    op().fastgen_activation(x, x, bias, activation_name(activation, ACTIVATIONS), False)


def gated_activation(out: Tensor, x: Tensor, bias: Tensor | None, activation: int) -> None:
    op().fastgen_activation(out, x, bias, activation_name(activation, GATED_ACTIVATIONS), True)


def create_handle() -> None:
    """It would be cuBLAS's, which we do not use."""


def blas_linear(out: Tensor, x: Tensor, weight: Tensor) -> None:
    with_workspace(op().fastgen_linear, out, x, op().matrix(weight, None))


def round_to_fp6(weight: Tensor, num_bits: int = 6, exp_bits: int = 3) -> tuple[Tensor, Tensor]:
    """The E3M2 values, in float16, and each row's scale. It takes the place of DeepSpeed's call of qtorch."""
    if (num_bits, exp_bits) != (6, 3):
        raise ValueError(f"FP6 has 6 bits and 3 of exponent, not {num_bits} and {exp_bits}")
    rows = quantize(weight, _FP6, weight.shape[1])
    unscaled = QuantizedTensor(
        rows.codes, torch.ones_like(rows.scales), format=_FP6, shape=rows.shape, dtype=torch.float16,
        group_size=rows.group_size,
    )  # fmt: skip
    return unscaled.dequantize(), rows.scales


def preprocess_weight(weight: Tensor) -> list[Tensor]:
    """DeepSpeed's two parts are private. Ours are the engine's codes, `[rows, bytes]`, and an empty tensor."""
    if weight.dim() != 2:
        raise ValueError(f"weight must have 2 axes, but has {weight.dim()}")
    # Four of the largest value make a row's scale 1, and their codes are three whole bytes.
    padded = torch.nn.functional.pad(weight, (4, 0), value=_FP6_LARGEST)
    rows = quantize(padded, _FP6, padded.shape[1])
    if not bool((rows.scales == 1).all()):
        raise ValueError("weight has a value that is not finite or is beyond 28\n  fix: divide each row by its scale")
    return [rows.codes[:, 3:].contiguous(), rows.codes.new_empty(0)]


def cuda_wf6af16_linear(
    out: Tensor,
    x: Tensor,
    codes: Tensor,
    second_part: Tensor,
    scales: Tensor,
    workspace: Tensor | None,
    rows: int,
    tokens: int,
    columns: int,
    split_k: int,
) -> None:
    """The engine sizes its own workspace and chooses its own splits."""
    if second_part.numel():
        raise ValueError(
            "these FP6 weights are in the private layout of DeepSpeed's own kernel\n"
            "  fix: build the engine from the original checkpoint"
        )
    if out.shape != (tokens, rows):
        raise ValueError(f"out must be {[tokens, rows]}, but is {list(out.shape)}")
    of_groups = scales.reshape(rows, 1).float().expand(rows, -(-columns // _FP6_GROUP)).contiguous()
    with_workspace(op().fastgen_linear, out, x, op().quantized_matrix(_FP6, codes, of_groups, columns, None))
