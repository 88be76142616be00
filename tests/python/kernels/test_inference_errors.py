"""What the inference op's matrices, layers and rotary steps refuse."""

import pytest
import torch
from matrices import random_matrix
from transformer import LLAMA, Model

# The checks do not depend on the instruction set.
pytestmark = pytest.mark.parametrize(
    "backend", ["baseline", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def ones(backend):
    return lambda *shape, dtype=torch.float32: torch.ones(shape, dtype=dtype, device=backend.device)


@pytest.fixture
def matrix(backend):
    return lambda rows, columns, storage=torch.float32: random_matrix(backend, storage, rows, columns).handle


def assert_refusals(function, good, cases):
    for change, message in cases:
        with pytest.raises(ValueError, match=message):
            function(*(good | change).values())
    function(*good.values())


def test_rms_norm(backend, ones):
    cases = [
        ({"weight": ones(2, 2)}, "weight must have 1"),
        ({"weight": ones(0)}, "must have a size from 1"),
        ({"weight": ones(4, dtype=torch.int32)}, "weight must be float32, float16 or bfloat16"),
        ({"epsilon": -1.0}, "epsilon must not be negative"),
        ({"epsilon": torch.nan}, "epsilon must not be negative"),
    ]
    assert_refusals(backend.op.rms_norm, {"weight": ones(4), "epsilon": 0.0}, cases)


def test_rows_of(backend, ones, matrix):
    cases = [
        ({"matrix": backend.op.matrix(ones(4, 6).t(), None)}, "matrix must be row-major"),
        ({"first": -1}, "has 6 rows, and so not 4 from row -1 on"),
        ({"first": 3}, "not 4 from row 3 on"),
        ({"count": 0}, "not 0 from row 2 on"),
        ({"count": 2**63 - 1}, "matrix has 6 rows"),
    ]
    assert_refusals(backend.op.rows_of, {"matrix": matrix(6, 4), "first": 2, "count": 4}, cases)


def test_changes_to_a_layer(backend, ones, matrix):
    op, norm = backend.op, backend.op.rms_norm(ones(8), 0.0)
    attention = op.attention_of(norm, [matrix(24, 8)], matrix(8, 8), [], 1, 1, 1.0, 0)
    cases = [({"rotated": rotated}, "an even number from 2 to a head's size, 8") for rotated in (0, 3, 10)]
    assert_refusals(op.partly_rotated, {"attention": attention, "rotated": 4}, cases)
    mlp = op.mlp_of(norm, [matrix(4, 8)], matrix(8, 4), "relu")
    for function, layer in [(op.normed_attention, attention), (op.normed_mlp, mlp)]:
        cases = [
            ({"layer": function(layer, norm)}, "already has an output norm"),
            ({"norm": op.rms_norm(ones(4), 0.0)}, "an RMS norm of the layer's width, 8"),
            ({"norm": op.layer_norm(ones(8), ones(8), 0.0)}, "must be an RMS norm"),
        ]
        assert_refusals(function, {"layer": layer, "norm": norm}, cases)


def test_changes_to_a_stack(backend, ones):
    op, stack = backend.op, {"stack": Model(backend, 1, 16, rotated=8).handle}
    scales = dict.fromkeys(["table", "inputs", "residual", "logits"], 2.0)
    cases = [({name: bad}, f"{name} must be a finite float32") for name in scales for bad in (torch.nan, 1e39)]
    assert_refusals(op.scaled, stack | scales, cases)
    assert_refusals(op.soft_capped, stack | {"cap": 30.0}, [({"cap": 0.0}, "cap must be positive")])
    cases = [({"frequencies": ones(8)}, "frequencies"), ({"frequencies": ones(4).half()}, "must be float32")]
    assert_refusals(op.with_local_rope, stack | {"frequencies": ones(4), "amplitude": 1.0}, cases)


def test_matrix(backend, ones):
    cases = [
        ({"weight": ones(3)}, "weight must have 2"),
        ({"weight": ones(3, 0)}, "must have a size from 1"),
        ({"weight": ones(3, 8)[:, :4]}, "transpose of a contiguous tensor, but has strides 8 and 1"),
        ({"weight": ones(4, 6)[:, :3].t()}, "but has strides 1 and 6"),
        ({"weight": ones(3, 8)[:, ::2]}, "but has strides 8 and 2"),
        ({"weight": ones(3, 1).expand(3, 4)}, "but has strides 1 and 0"),
        ({"weight": ones(3, 4, dtype=torch.float64)}, "weight must be float32, float16 or bfloat16"),
        ({"bias": ones(4)}, "axis 0 of bias must have size 3"),
    ]
    assert_refusals(backend.op.matrix, {"weight": ones(3, 4), "bias": ones(3)}, cases)


def test_quantized_matrix(backend, ones):
    codes = ones(3, 98, dtype=torch.uint8)
    good = {"format": "fp6_e3m2", "codes": codes, "scales": ones(3, 2), "columns": 130, "bias": ones(3)}
    cases = [
        ({"format": "uint4"}, "format must be int8, int4, int8_zero_point, int4_zero_point, fp8_e4m3 or fp6_e3m2"),
        ({"format": "int8"}, "axis 1 of codes must have size 130"),
        ({"columns": 131}, "axis 1 of codes must have size 99"),
        ({"columns": 0}, "columns must be from 1"),
        ({"columns": 2**62}, "columns must be from 1"),
        ({"codes": codes.char()}, "codes must be uint8"),
        ({"codes": codes.t().contiguous().t()}, "codes must be contiguous"),
        ({"codes": codes[:0]}, "must have a size from 1"),
        ({"scales": ones(3, 1)}, "scales must have one value for every"),
        ({"scales": ones(2, 2)}, "axis 0 of scales must have size 3"),
        ({"scales": ones(3, 2).half()}, "scales must be float32"),
        ({"scales": ones(2, 3).t()}, "scales must be contiguous"),
        ({"bias": ones(2)}, "axis 0 of bias must have size 3"),
    ]
    assert_refusals(backend.op.quantized_matrix, good, cases)


def test_multiply(backend, ones, matrix):
    x, weight = ones(4, 4), ones(4, 4)
    cases = [
        ({"x": ones(4, 5)}, "takes rows of 4 to rows of 4, but x and out have rows of 5 and 4"),
        ({"out": ones(4, 3)}, "have rows of 4 and 3"),
        ({"out": ones(3, 4)}, "as many rows"),
        ({"x": x.half()}, "x must be float32"),
        ({"x": x.t()}, "x must be contiguous"),
        ({"out": x}, "out must not overlap x"),
        ({"matrix": backend.op.matrix(weight, None), "out": weight}, "out must not overlap weight"),
        ({"matrix": backend.op.rms_norm(ones(4), 0.0)}, "matrix"),
    ]
    assert_refusals(backend.op.multiply, {"x": x, "matrix": matrix(4, 4, "int4"), "out": ones(4, 4)}, cases)
    assert x.eq(1).all() and weight.eq(1).all()


def test_attention_of(backend, ones, matrix):
    op = backend.op
    queries, keys, head_norm = matrix(16, 12), matrix(8, 12), op.rms_norm(ones(4), 0.0)
    good = {
        "norm": op.rms_norm(ones(12), 0.0),
        "qkv": [queries, keys, keys],
        "output": matrix(12, 16),
        "head_norms": [head_norm, head_norm],
        "heads": 4,
        "key_heads": 2,
        "scale": 1.0,
        "window": 0,
    }
    rows = "qkv must have 16 rows of queries, and 8 each of keys and values"
    cases = [
        ({"qkv": []}, "one matrix or three, but holds 0"),
        ({"qkv": [queries, queries]}, "one matrix or three, but holds 2"),
        ({"qkv": [keys] * 4}, "one matrix or three, but holds 4"),
        ({"qkv": [queries]}, rows),
        ({"qkv": [keys, queries, keys]}, rows),
        ({"qkv": [queries, matrix(4, 12), matrix(12, 12)]}, rows),
        ({"qkv": [queries, matrix(8, 11), keys]}, r"qkv\[1\] must have the norm's width, 12"),
        ({"output": matrix(11, 16)}, "output must have 12 rows"),
        ({"head_norms": [head_norm]}, "no norm or two"),
        ({"head_norms": [head_norm, good["norm"]]}, "RMS norms of a head's size, 4"),
        ({"head_norms": [op.layer_norm(ones(4), ones(4), 0.0), head_norm]}, "RMS norms of a head's size, 4"),
        ({"heads": 0}, "cannot split 16 values into 0 heads"),
        ({"heads": 6}, "cannot split 16 values into 6 heads"),
        ({"key_heads": 0}, "cannot share 0 key heads"),
        ({"key_heads": 3}, "cannot share 3 key heads"),
        ({"window": -1}, "window must not be negative"),
    ]
    assert_refusals(op.attention_of, good, cases)


def test_mlp_of(backend, ones, matrix):
    up = matrix(9, 4, "int8")
    good = {"norm": backend.op.rms_norm(ones(4), 0.0), "up": [up, up], "down": matrix(4, 9), "activation": "silu"}
    cases = [
        ({"up": []}, "but holds 0"),
        ({"up": [up] * 3}, "but holds 3"),
        ({"up": [up, matrix(8, 4, "int8")]}, r"up\[1\] must have as many rows as down has columns, 9"),
        ({"up": [matrix(9, 5)]}, r"up\[0\] must have the norm's width, 4"),
        ({"down": matrix(5, 9)}, "down must have 4 rows"),
        ({"activation": "mish"}, "activation must be"),
    ]
    assert_refusals(backend.op.mlp_of, good, cases)


def test_a_stack_has_one_kind_of_heads(backend, ones, matrix):
    op = backend.op
    norm = op.rms_norm(ones(8), 0.0)
    own, shared = (op.attention_of(norm, [matrix(8 + 8 * n, 8)], matrix(8, 8), [], 2, n, 1.0, 0) for n in (2, 1))
    mlp = op.mlp_of(norm, [matrix(8, 8)], matrix(8, 8), "relu")
    good = {"attentions": [own, own], "mlps": [mlp, mlp], "final_norm": norm}
    assert_refusals(op.stack, good, [({"attentions": [own, shared]}, "block 1 must have the heads of block 0")])


def test_rotary_step(backend, ones):
    model = Model(backend, 4, 8, key_heads=2, **LLAMA)
    positions = ones(2, 3, dtype=torch.int64)
    good = {
        "stack": model.handle,
        "x": model.tokens(2, 3),
        "positions": positions,
        "frequencies": ones(4),
        "amplitude": 1.0,
        "cache": model.cache(2, 0, 3),
        "past": 0,
        "mask": None,
        "workspace": model.workspace(6),
        "out": model.tokens(2, 3),
        "block_inputs": None,
    }
    cases = [
        ({"stack": Model(backend, 4, 7, width=32).handle}, "heads of an even size, but these have 7"),
        ({"positions": positions.int()}, "positions must be int64"),
        ({"positions": positions[:1]}, "axis 0 of positions must have size 2"),
        ({"positions": positions[:1].expand(2, 3)}, "positions must be contiguous"),
        ({"frequencies": ones(8)}, "last axis of frequencies must have size 4"),
        ({"frequencies": ones(4).half()}, "frequencies must be float32"),
        ({"cache": ones(2, 2, 2, 4, 3, 8)}, "axis 3 of cache must have size 2"),
        ({"mask": ones(2, 2, 3, 3)}, "axis 1 of mask must have size 4"),
        ({"past": 1}, "room for 3 positions"),
    ]
    assert_refusals(backend.op.rotary_step, good, cases)
