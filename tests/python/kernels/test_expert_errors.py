"""What the inference op's functions for experts refuse."""

import pytest
import torch
from matrices import random_matrix
from mixtures import Mixture, random_experts
from test_inference_errors import assert_refusals
from transformer import Scales

# The checks do not depend on the instruction set.
pytestmark = pytest.mark.parametrize(
    "backend", ["baseline", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


class Parts:
    """Makes arguments on the back end's device."""

    def __init__(self, backend):
        self.backend, self.op, self.is_cpu = backend, backend.op, backend.device == "cpu"

    def ones(self, *shape, dtype=torch.float32):
        return torch.ones(shape, dtype=dtype, device=self.backend.device)

    def ints(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.backend.device)

    def norm(self, width):
        return self.op.rms_norm(self.ones(width), 1e-5)

    def matrix(self, rows, columns, storage=torch.float32, **options):
        return random_matrix(self.backend, storage, rows, columns, **options).handle

    def experts(self, experts, rows, columns, storage=torch.float32, **options):
        return random_experts(self.backend, storage, experts, rows, columns, **options).handle


@pytest.fixture
def make(backend):
    return Parts(backend)


def test_expert_matrices(make):
    cases = [
        ({"weight": make.ones(4, 8)}, "weight must have 3 axes"),
        ({"weight": make.ones(0, 4, 8)}, "1 to 1024 experts, but there are 0"),
        ({"weight": make.ones(1025, 4, 8)}, "1 to 1024 experts, but there are 1025"),
        ({"weight": make.ones(3, 4, 0)}, "axis 2 of weight must have a size from 1"),
        ({"weight": make.ones(3, 4, 16)[..., :8]}, "each matrix of weight must be contiguous .* strides 16 and 1"),
        ({"weight": make.ones(3, 4, 8, dtype=torch.int8)}, "weight must be float32, float16 or bfloat16"),
        ({"bias": make.ones(4)}, "bias must have 2 axes"),
        ({"bias": make.ones(2, 4)}, "axis 0 of bias must have size 3"),
        ({"bias": make.ones(4, 3).t()}, "the rows of bias must be contiguous"),
        ({"bias": make.ones(3, 4, dtype=torch.float64)}, "bias must be float32"),
    ]
    assert_refusals(make.op.expert_matrices, {"weight": make.ones(3, 4, 8), "bias": make.ones(3, 4)}, cases)


def test_quantized_expert_matrices(make):
    codes = make.ones(3, 4, 64, dtype=torch.uint8)
    good = {"format": "int4", "codes": codes, "scales": make.ones(3, 4, 2), "columns": 128, "bias": None}
    cases = [
        ({"format": "int3"}, "format must be"),
        ({"codes": codes[0]}, "codes must have 3 axes"),
        ({"codes": codes.char()}, "codes must be uint8"),
        ({"columns": 130}, "axis 2 of codes must have size 65"),
        ({"codes": codes.repeat(1, 2, 1)[:, ::2]}, "each matrix of codes and of scales must be contiguous"),
        ({"scales": make.ones(3, 2, 4).mT}, "each matrix of codes and of scales must be contiguous"),
        ({"scales": make.ones(4, 2)}, "scales must have 3 axes"),
        ({"scales": make.ones(2, 4, 2)}, "axis 0 of scales must have size 3"),
        ({"scales": make.ones(3, 4, 3)}, "one value for every 32, 64 or 128 of 128 columns, but has 3"),
    ]
    assert_refusals(make.op.quantized_expert_matrices, good, cases)


def test_separate_expert_matrices(make):
    first, offsets = make.matrix(4, 8), make.ones(2, dtype=torch.int64)
    plain = [
        make.matrix(4, 8, "int8"),
        make.matrix(4, 8, bias_type=torch.float32),
        make.op.reordered(first, make.ints(range(8))),
    ]
    unlike = [make.matrix(5, 8), make.matrix(4, 8, torch.float16), make.matrix(4, 8, column_major=True)]
    cases = [
        ({"matrices": []}, "1 to 1024 experts"),
        ({"offsets": offsets[:1]}, "axis 0 of offsets must have size 2"),
        ({"offsets": offsets.int()}, "offsets must be int64"),
        *(({"matrices": [first, other]}, r"matrices\[1\] must be a matrix of floats, with no bias") for other in plain),
        *(({"matrices": [first, other]}, r"matrices\[1\] must have the shape, layout and type") for other in unlike),
    ]
    if not make.is_cpu:
        cases.append(({"matrices": [first, make.matrix(4, 8, offset=1)]}, "a multiple of 16 bytes"))
    assert_refusals(
        make.op.separate_expert_matrices, {"matrices": [first, make.matrix(4, 8)], "offsets": offsets}, cases
    )


def layer_arguments(make):
    up, down = make.experts(3, 4, 8), make.experts(3, 8, 4)
    parts = {"norm": make.norm(8), "router": make.matrix(3, 8), "up": [up, up], "down": down}
    return parts | {"activation": "silu", "top_k": 2, "normalizes": True}


def test_experts_of(make):
    good = layer_arguments(make)
    gate = good["up"][0]
    unlike = [
        make.experts(2, 4, 8),
        make.experts(3, 5, 8),
        make.experts(3, 4, 8, "int8"),
        make.experts(3, 4, 8, layout="columns"),
    ]
    cases = [
        ({"router": make.matrix(4, 8)}, "router must have a row for each of 3 experts"),
        ({"router": make.matrix(3, 7)}, "but has 3 rows and 7 columns"),
        ({"up": []}, "up must hold one item, or a gate and one, but holds 0"),
        ({"up": [make.matrix(4, 8)]}, r"up\[0\] is a handle of another kind"),
        *(({"up": [gate, other]}, r"up\[1\] must have the experts, shape, layout and type") for other in unlike),
        ({"up": [make.experts(3, 4, 7)]}, "up must have the norm's width, 8"),
        ({"up": [make.experts(3, 5, 8)]}, "up must have as many rows as down has columns, 4"),
        ({"down": make.experts(2, 8, 4)}, "down must have the 3 experts of up"),
        ({"down": make.experts(3, 7, 4)}, "down must have 8 rows"),
        ({"activation": "swish"}, "activation must be"),
        ({"top_k": 0}, "top_k must be from 1 to 3, but is 0"),
        ({"top_k": 2**32 + 1}, "top_k must be from 1 to 3"),
    ]
    assert_refusals(make.op.experts_of, good, cases)


def test_with_shared_expert(make):
    up, down = [make.matrix(5, 8)], make.matrix(8, 5)
    good = {
        "experts": make.op.experts_of(*layer_arguments(make).values()),
        "up": up,
        "down": down,
        "gate": make.matrix(1, 8),
    }
    cases = [
        ({"experts": make.op.mlp_of(make.norm(8), up, down, "silu")}, "must be a handle from experts_of"),
        ({"experts": make.op.with_shared_expert(*good.values())}, "already has a shared expert"),
        ({"down": make.matrix(8, 6)}, "as many rows as down has columns"),
        ({"gate": make.matrix(2, 8)}, "gate must have one row of the norm's width, 8, but has 2 of 8"),
    ]
    assert_refusals(make.op.with_shared_expert, good, cases)


def test_what_a_stack_with_experts_cannot_have(backend):
    with pytest.raises(ValueError, match="cannot have output norms"):
        Mixture(backend, 1, 8, output_norms=True)
    with pytest.raises(ValueError, match="residual must be 1 in a stack with experts"):
        Mixture(backend, 1, 8, scales=Scales(residual=0.5))


def test_route(make):
    logits, slots = make.ones(3, 40), make.ones(3, 2, dtype=torch.int32)
    good = {"logits": logits, "normalizes": True, "weights": make.ones(3, 2), "slots": slots}
    good |= {"slot_tokens": slots.flatten() + 0, "ends": make.ones(40, dtype=torch.int64)}
    good["workspace"] = make.ones(make.op.route_workspace_size(logits, 2))
    cases = [
        ({"logits": logits.half()}, "logits must be float32"),
        ({"logits": logits[:0]}, "axis 0 of logits must have a size from 1"),
        ({"logits": make.ones(3, 1025)}, "1 to 1024 experts"),
        ({"weights": make.ones(3, 33)}, "top_k must be from 1 to 32, but is 33"),
        ({"weights": make.ones(2, 2)}, "axis 0 of weights must have size 3"),
        ({"slots": slots.long()}, "slots must be int32"),
        ({"slot_tokens": slots[:, 0]}, "axis 0 of slot_tokens must have size 6"),
        ({"slot_tokens": slots.flatten()}, "slots must not overlap slot_tokens"),
        ({"weights": logits.flatten()[:6].view(3, 2)}, "weights must not overlap logits"),
        ({"ends": good["ends"][1:]}, "axis 0 of ends must have size 40"),
        ({"workspace": slots}, "workspace must be float32"),
    ]
    assert_refusals(make.op.route, good, cases)


def test_grouped_gemm(make):
    x, weight = make.ones(3, 8), make.ones(2, 4, 8)
    matrices = [make.op.expert_matrices(weight, None)]
    good = {"x": x, "norm": [make.norm(8)], "matrices": matrices, "activation": "identity"}
    good |= {"slot_tokens": make.ints([0, 1, 0, 1, 2]), "ends": make.ints([2, 5], torch.int64), "out": make.ones(5, 4)}
    good["workspace"] = make.ones(make.op.grouped_gemm_workspace_size(matrices, 3, 5))
    cases = [
        ({"x": make.ones(3, 7)}, "axis 1 of x must have size 8"),
        ({"x": x[:0]}, "x must have a row"),
        ({"x": x.half()}, "x must be float32 beside a norm"),
        ({"norm": [make.norm(7)]}, "norm must have the width of x"),
        ({"norm": good["norm"] * 2}, "norm must hold no norm or one"),
        ({"slot_tokens": None}, "axis 0 of out must have size 3"),
        ({"slot_tokens": make.ints([0])}, "axis 0 of slot_tokens must have size 5"),
        ({"ends": make.ints([2, 5])}, "ends must be int64"),
        ({"out": x.flatten()[:20].view(5, 4)}, "out must not overlap x"),
        ({"out": weight[1].flatten()[:20].view(5, 4)}, "out must not overlap the weights"),
    ]
    if make.is_cpu:
        cases += [
            ({"ends": make.ints([2, 1], torch.int64)}, r"ends\[1\] must be from 2 to 5, but is 1"),
            ({"ends": make.ints([3, 6], torch.int64)}, r"ends\[1\] must be from 3 to 5, but is 6"),
            ({"ends": make.ints([4, 5], torch.int64)}, r"ends\[0\] must be from 0 to 3, but is 4"),
            ({"slot_tokens": make.ints([0, 1, 0, 1, 3])}, r"slot_tokens\[4\] is 3, but x has 3 rows"),
            ({"slot_tokens": make.ints([-1, 1, 0, 1, 2])}, r"slot_tokens\[0\] is -1"),
        ]
    assert_refusals(make.op.grouped_gemm, good, cases)


def test_weighted_sum(make):
    rows, stream = make.ones(4, 8), make.ones(3, 8)
    good = {"rows": rows, "weights": make.ones(2, 2), "slots": make.ints([[3, 0], [1, 2]]), "residual": stream[:2]}
    good |= {"shared": make.ones(2, 8), "shared_gate": make.ones(2), "out": stream[:2]}
    cases = [
        ({"rows": rows[:3]}, "axis 0 of rows must have size 4"),
        ({"weights": make.ones(2, 3)}, "axis 1 of slots must have size 3"),
        ({"residual": stream[:2].half()}, "residual must be float32"),
        ({"shared_gate": None}, "must both be tensors or both be None"),
        ({"shared_gate": make.ones(2, 1)}, "shared_gate must have 1 axes"),
        ({"out": rows[2:]}, "out must not overlap rows"),
        ({"out": stream[1:]}, "out must not overlap residual"),
    ]
    if make.is_cpu:
        cases.append(({"slots": make.ints([[3, 0], [4, 2]])}, r"slots\[1, 0\] is 4, but there are 4 rows"))
    assert_refusals(make.op.weighted_sum, good, cases)
