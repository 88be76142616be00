"""`add_squares` against a sum in float64."""

import math

import pytest
import torch
from optimizer_calls import TYPES, Guarded, flat

import opsmith

pytestmark = pytest.mark.usefixtures("one_thread")

OP = "optimizer"


def sums_of(op, grads, device):
    guarded = Guarded()
    sums = guarded.place(torch.zeros(1024, dtype=torch.float64, device=device))
    op.add_squares(grads, sums)
    result = sums.to("cpu", copy=True)
    guarded.assert_intact()
    return result


def total_of(backend, grads):
    return sums_of(backend.op, grads, backend.device).sum().item()


def assert_accurate(backend, grads):
    assert total_of(backend, grads) == pytest.approx(flat(grads).square().sum().item(), rel=1e-6, abs=0)


def mixed_list(device):
    counts = [0, 200_003, *range(500), 70_000]
    return [torch.randn(count).to(device, TYPES[index % 3]) for index, count in enumerate(counts)]


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_element_counts_once(backend, dtype):
    """Small integers add up exactly, and a guard that is read adds to them."""
    for count in [*range(1, 131), *(size + extra for size in (1024, 4096, 16_384, 65_536) for extra in (-1, 0, 1))]:
        values = torch.randint(1, 4, (count,))
        grad = Guarded().place(values.to(backend.device, dtype), offset=count % 5)
        assert total_of(backend, [grad]) == values.square().sum().item(), count


def test_a_long_list_of_mixed_types(backend):
    grads = mixed_list(backend.device)
    before = flat(grads)
    assert_accurate(backend, grads)
    assert torch.equal(flat(grads), before)


def test_equal_values_do_not_drift(backend):
    """A running sum in float32 rounds the same way again and again."""
    assert_accurate(backend, [torch.full((3_000_001,), 0.1, device=backend.device)])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_layouts(backend, dtype):
    values = torch.randn(5, 17, 13, 31).to(backend.device, dtype)
    for layout in [{"order": (0, 2, 3, 1)}, {"gap": 2}, {"order": (3, 1, 0, 2), "padding": 3, "offset": 1}]:
        assert_accurate(backend, [Guarded().place(values, **layout)])
    for view in [values[0, 0, 0, 0], values[:, :1].expand_as(values), values[0, 0, 0].unfold(0, 7, 2)]:
        assert_accurate(backend, [view])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_squares_neither_overflow_nor_vanish(backend, dtype):
    for scale in (torch.finfo(dtype).max, torch.finfo(dtype).max ** 0.5, torch.finfo(dtype).tiny * 2):
        assert_accurate(backend, [((torch.rand(5003) / 2 - 1) * scale).to(backend.device, dtype)])


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_nan_and_infinity_show(backend, dtype):
    for place in (0, 2500, 5002):
        grad = torch.ones(5003, dtype=dtype, device=backend.device)
        grad[place] = -math.inf
        assert total_of(backend, [grad]) == math.inf
        grad[place] = math.nan
        assert math.isnan(total_of(backend, [grad]))


def test_sums_are_added_to(backend):
    sums = torch.arange(1024, dtype=torch.float64, device=backend.device)
    for grads in ([], [torch.ones(0, 3, device=backend.device)]):
        backend.op.add_squares(grads, sums)
        assert sums.tolist() == list(range(1024))
    for _ in range(2):
        backend.op.add_squares([torch.full((70_001,), 3.0, device=backend.device)], sums)
    assert sums.sum().item() == sum(range(1024)) + 2 * 9 * 70_001


def test_the_sums_repeat_with_any_number_of_threads(backend, set_num_threads):
    grads = mixed_list(backend.device)
    expected = sums_of(backend.op, grads, backend.device)
    assert expected.sum() > 0
    for threads in (1, 2, 3, 7):
        set_num_threads(threads)
        assert torch.equal(sums_of(backend.op, grads, backend.device), expected)


def test_an_expanded_gradient_of_more_elements_than_32_bits_count(device):
    column = torch.ones(2**19, 1, dtype=torch.bfloat16, device=device)
    column[-100:] = 2
    total = sums_of(opsmith.load(OP), [column.expand(-1, 4099)], device).sum()
    assert total == (2**19 + 3 * 100) * 4099


def test_wrong_arguments(device):
    op, grads = opsmith.load(OP), [torch.ones(3, device=device)] * 299
    sums = torch.zeros(2048, dtype=torch.float64, device=device)
    for wrong in (sums, sums[:1023], sums[:0], sums[::2], sums[:1024].float(), sums[:1024].long()):
        with pytest.raises(ValueError, match="sums"):
            op.add_squares(grads, wrong)
    for dtype in (torch.float64, torch.int32):
        with pytest.raises(ValueError, match=r"grads\[299\]"):
            op.add_squares([*grads, grads[0].to(dtype)], sums[:1024])
    with pytest.raises(ValueError, match="axes"):
        op.add_squares([*grads, Guarded().place(grads[0].new_ones((2,) * 13), padding=1)], sums[:1024])
    assert not sums.any()
