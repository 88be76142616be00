"""A wrong argument is named."""

import re

import pytest
import torch
from evoformer_support import make_inputs

import opsmith
from opsmith import evoformer_attention

SHAPE = (2, 3, 5, 4, 8)


@pytest.mark.parametrize(
    ("index", "spoil", "message"),
    [
        (0, lambda x: x[0], "q must have the 5 axes [B, N, L, H, D], but has 4"),
        (0, lambda x: x.double(), "q must be float32, float16 or bfloat16, but is float64"),
        (0, lambda x: x.repeat(1, 1, 1, 1, 17), "the last axis of q, must be from 2 to 128, but is 136"),
        (1, lambda x: x[:, :, :4], "axis 2 of k must have size 5, but has size 4"),
        (1, lambda x: x.half(), "k must be float32, but is float16"),
        (2, lambda x: x[..., :4], "axis 4 of v must have size 8, but has size 4"),
        (2, lambda x: x.to("meta"), "v is on meta, but q is on"),
        (3, lambda x: x[:1], "biases[0] is the mask, [B, N, 1, 1, L], so it must have the shape [2, 3, 1, 1, 5]"),
        (3, lambda x: x > 0, "biases[0] must be float32, but is bool"),
        (
            4,
            lambda x: x[:, 0],
            "biases[1] is the pair bias, [B, 1, H, L, L], so it must have the shape [2, 1, 4, 5, 5]",
        ),
        (4, lambda x: x.bfloat16(), "biases[1] must be float32, but is bfloat16"),
        (4, lambda x: x.to("meta"), "biases[1] is on meta, but q is on"),
    ],
)
@pytest.mark.parametrize("is_training", [False, True])
def test_a_wrong_tensor(device, index, spoil, message, is_training):
    inputs = make_inputs(SHAPE, torch.float32, device)[:5]
    inputs[index] = spoil(inputs[index])
    inputs[0] = inputs[0].clone().requires_grad_(is_training)
    with pytest.raises(ValueError, match=re.escape(message)):
        evoformer_attention(*inputs[:3], inputs[3:])


def test_a_wrong_list():
    q, k, v, mask, pair, _ = make_inputs(SHAPE, torch.float32, "cpu")
    with pytest.raises(TypeError, match="biases must be a list"):
        evoformer_attention(q, k, v, mask)
    with pytest.raises(ValueError, match="biases may hold two tensors"):
        evoformer_attention(q, k, v, [mask, pair, pair])
    with pytest.raises(ValueError, match=re.escape("biases[0] is the mask")):
        evoformer_attention(q, k, v, [pair])
    with pytest.raises(TypeError, match="k must be a tensor, but is a NoneType"):
        evoformer_attention(q, None, v)


def test_the_op_checks_what_it_writes(device):
    op = opsmith.load("evoformer_attn")
    q, k, v, mask, pair, d_out = make_inputs(SHAPE, torch.float32, device)
    out, dq, dk, dv = torch.zeros(4, *SHAPE, device=device)
    statistics = torch.zeros(2, 3, 4, 5, 2, device=device)
    workspace = torch.empty(op.backward_workspace(q, k, v, [mask], []), dtype=torch.uint8, device=device)
    right = {"d_out": d_out, "q": q, "k": k, "v": v, "biases": [mask], "out": out, "statistics": statistics}
    right |= {"dq": dq, "dk": dk, "dv": dv, "d_biases": [], "workspace": workspace}
    op.backward(**right)
    for wrong, message in [
        ({"d_out": d_out[:1]}, "axis 0 of d_out must have size 2"),
        ({"statistics": statistics[..., :1]}, "axis 4 of statistics must have size 2"),
        ({"dq": d_out}, "dq must not share memory with d_out"),
        ({"dk": dv}, "dv must not share memory with dk"),
        ({"dv": dv.transpose(0, 1).contiguous().transpose(0, 1)}, "dv must be contiguous"),
        ({"d_biases": [None, pair]}, "d_biases[1] must be None"),
        ({"d_biases": [mask.half()]}, "d_biases[0] must be float32"),
        ({"workspace": workspace[:-1]}, f"workspace must have {len(workspace)} bytes"),
    ]:
        with pytest.raises(ValueError, match=re.escape(message)):
            op.backward(**right | wrong)
