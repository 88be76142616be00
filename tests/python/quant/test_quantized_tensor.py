"""`QuantizedTensor`: chosen rows, `out`, copies and the constructor."""

import copy
import pickle

import pytest
import torch
from quant_support import assert_same, every_format, noise

from opsmith.quant import QuantizedTensor, quantize

INDEXES = [
    *(0, -1, [], [3, 0, 3, -5], [[1, 2], [-1, 0]], range(1, 3)),
    *(slice(None), slice(1, -1), slice(-2, 99), slice(0, 5, 3), slice(4, 2)),
    *(
        torch.tensor(2),
        torch.tensor([[4, -4, 0], [1, 1, 2]], dtype=torch.int32).T,
        torch.zeros(2, 0, dtype=torch.int64),
    ),
]


@every_format
@pytest.mark.parametrize("shape", [(5, 37), (5, 2, 3, 9), (301,), (5, 0, 3), (5, 0)])
def test_rows_index_as_torch_does(format, symmetric, shape, device):
    q = quantize(noise(*shape, device=device), format, symmetric=symmetric)
    whole = q.dequantize()
    for rows in (*INDEXES, torch.arange(-shape[0], shape[0], device=device)):
        assert torch.equal(q.dequantize(rows=rows), whole[rows, ...]), rows


def test_narrow_indices_and_backward_slices():
    q = quantize(noise(300, 2, 8), "int8")
    whole = q.dequantize()
    assert torch.equal(q.dequantize(rows=torch.tensor([-1, 100], dtype=torch.int8)), whole[[-1, 100]])
    assert torch.equal(q.dequantize(rows=slice(None, None, -1)), whole.flip(0))


@pytest.mark.parametrize("shape", [(5,), (5, 8), (5, 4, 8), (5, 0)])
@pytest.mark.parametrize("row", [5, -6, 2**62, -(2**63)])
def test_a_row_out_of_range_is_an_index_error(shape, row, device):
    q = quantize(noise(*shape, device=device), "fp4_e2m1")
    for rows in (row, [0, row], torch.tensor([[0], [row]], device=device)):
        with pytest.raises(IndexError, match=f"row {row} is out of range for 5 rows"):
            q.dequantize(rows=rows)


def test_a_tensor_with_no_axes_has_no_rows():
    with pytest.raises(IndexError, match="no axes"):
        quantize(torch.tensor(1.0), "int8").dequantize(rows=[0])


@pytest.mark.parametrize("rows", [[0.0], [True, False], torch.ones(2, dtype=torch.uint8), (0, 1), "0", [[0], [0, 1]]])
def test_what_is_not_a_row_number_is_refused(rows):
    with pytest.raises(TypeError, match="must be an integer, a slice"):
        quantize(noise(2, 8), "int8").dequantize(rows=rows)


@pytest.mark.gpu
def test_rows_can_be_decoded_in_a_graph():
    q, rows = quantize(noise(5, 64, device="cuda"), "int4"), torch.tensor([0, 1, 2], device="cuda")
    whole, graph = q.dequantize(), torch.cuda.CUDAGraph()
    assert torch.equal(q.dequantize(rows=rows), whole[:3])
    with torch.cuda.graph(graph):
        got = q.dequantize(rows=rows)
    rows.copy_(torch.tensor([3, -1, -6]))
    graph.replay()
    assert torch.equal(got[:2], whole[3:]) and got[2].isnan().all()


def test_out_is_filled_and_gives_the_type(device):
    q = quantize(noise(4, 40, dtype=torch.bfloat16, device=device), "fp8_e4m3")
    out = torch.zeros(4, 40, device=device)
    assert q.dequantize(rows=[3, 0], out=out[1:3]).data_ptr() == out[1].data_ptr()
    assert torch.equal(out[1:3], q.dequantize(torch.float32)[[3, 0]]) and not out[[0, 3]].any()
    assert q.dequantize(out=out) is out
    assert torch.equal(out.bfloat16(), q.dequantize())


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": torch.float64}, TypeError, "torch.float64, and must be"),
        ({"out": torch.ones(3, 2, 8)}, ValueError, r"out is torch.float32 \[3, 2, 8\].* \[2, 3, 8\]"),
        ({"out": torch.ones(2, 3, 8), "dtype": torch.float16}, ValueError, "must be a torch.float16"),
        ({"out": torch.ones(2, 3, 8, device="meta")}, ValueError, "on meta"),
        ({"out": torch.ones(2, 3, 16)[..., ::2]}, ValueError, "not contiguous"),
    ],
)
def test_a_wrong_result_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        quantize(noise(2, 3, 8), "int8").dequantize(**options)


@every_format
def test_copies_are_equal_and_share_nothing(format, symmetric, device):
    q = quantize(noise(2, 3, 37, dtype=torch.float16, device=device), format, symmetric=symmetric)
    for made in (copy.deepcopy(q), pickle.loads(pickle.dumps(q))):
        assert_same(made, q)
        assert made.device == q.device and torch.equal(made.dequantize(), q.dequantize())
        made.codes.zero_()
        assert q.codes.any()


@pytest.mark.gpu
@every_format
def test_it_moves_between_devices(format, symmetric):
    q = quantize(noise(3, 37), format, symmetric=symmetric)
    moved = q.cuda()
    assert moved.device.type == "cuda" and moved.to("cuda") is moved
    assert torch.equal(moved.dequantize().cpu(), q.dequantize())
    assert torch.equal(moved.cpu().dequantize(), q.dequantize())


def test_to_moves_every_part_and_takes_no_dtype():
    q = quantize(noise(3, 37), "int4", symmetric=False)
    assert q.cpu() is q
    moved = q.to("meta")
    assert moved.codes.is_meta and moved.scales.is_meta and moved.offsets.is_meta
    with pytest.raises(TypeError, match="call dequantize"):
        q.to(torch.float16)


def from_parts(**changes):
    parts = {"codes": torch.tensor([[0x21, 0x0F]], dtype=torch.uint8), "scales": torch.tensor([[0.5, 9, 3]])[:, ::2]}
    fields = {"format": "int4", "shape": (1, 3), "dtype": torch.float32, "group_size": 2}
    return QuantizedTensor(**parts | fields | changes)


def test_it_is_made_from_parts_and_stays_as_made():
    q = from_parts()
    assert q.dequantize().tolist() == [[0.5, 1, -3]]
    assert repr(q) == "QuantizedTensor(format='int4', group_size=2, shape=[1, 3], dtype=torch.float32, device='cpu')"
    with pytest.raises(AttributeError):
        q.shape = (1, 4)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"shape": (1, 5)}, r"codes is torch.uint8 \[1, 2\] on cpu, and must be a torch.uint8 \[1, 3\]"),
        ({"shape": (1, -3)}, "a size in shape is -3"),
        ({"group_size": 3}, "scales is"),
        ({"scales": torch.ones(1, 2).half()}, "scales is torch.float16"),
        ({"scales": torch.ones(1, 2, device="meta")}, "on meta"),
        ({"codes": b"12"}, "codes is a bytes"),
        ({"symmetric": False}, "offsets is missing"),
        ({"offsets": torch.ones(1, 2)}, "offsets is given"),
        ({"tensor_scale": torch.tensor(1.0)}, "tensor_scale is given"),
        ({"format": "nvfp4", "group_size": 16, "scales": torch.ones(1, 1).byte()}, "tensor_scale is missing"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        from_parts(**changes)
