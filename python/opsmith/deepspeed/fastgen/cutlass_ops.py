"""DeepSpeed's `cutlass_ops` module: the experts' product."""

from torch import Tensor

from opsmith.deepspeed.fastgen.native import ACTIVATIONS, activation_name, left_out, op, workspace

mixed_gemm = left_out("mixed_gemm")
mixed_moe_gemm = left_out("mixed_moe_gemm")


def moe_gemm(out: Tensor, x: Tensor, weights: Tensor, bias: Tensor | None, ends: Tensor, activation: int) -> None:
    """`weights` is `[experts, inputs, outputs]`."""
    matrices = [op().expert_matrices(weights.transpose(-1, -2), bias)]
    room = workspace(op().grouped_gemm_workspace_size(matrices, len(x), len(x)), x)
    op().grouped_gemm(x, [], matrices, activation_name(activation, ACTIVATIONS), None, ends, out, room)
