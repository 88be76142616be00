"""torch tensors as arguments."""

import exerciser
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import opsmith

# DLPack's code and the number of bits.
TYPES = {
    torch.bool: (6, 8),
    torch.uint8: (1, 8),
    torch.int8: (0, 8),
    torch.int16: (0, 16),
    torch.int32: (0, 32),
    torch.int64: (0, 64),
    torch.float16: (2, 16),
    torch.bfloat16: (4, 16),
    torch.float32: (2, 32),
    torch.float64: (2, 64),
    torch.complex64: (5, 64),
    torch.float8_e4m3fn: (10, 8),
    torch.float8_e5m2: (12, 8),
}


@pytest.fixture(scope="module")
def op():
    return opsmith.load(exerciser.FOLDER)


def describe(op, tensor):
    facts = torch.empty(3 + 2 * tensor.ndim, dtype=torch.int64)
    op.describe(tensor, facts)
    return facts.tolist()


def negated_view():
    return torch.tensor([1 + 2j, 3 + 4j]).conj().imag


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_a_view_arrives_without_a_copy(op, dtype):
    view = torch.empty(4, 6, dtype=dtype)[1:, ::3].t()
    assert describe(op, view) == [*TYPES[dtype], view.data_ptr(), 2, 3, 3, 6]


def test_scalar_and_empty_tensors(op):
    scalar = torch.tensor(1.0)
    assert describe(op, scalar) == [2, 32, scalar.data_ptr()]
    assert describe(op, torch.empty(0, 3))[3:5] == [0, 3]
    assert op.fill_each([torch.empty(0)], [1]) == 1


def test_parameters_and_subclasses(op):
    class Tagged(torch.Tensor):
        pass

    weight = torch.nn.Parameter(torch.zeros(2))
    op.scale(torch.ones(2).as_subclass(Tagged), weight, 2)
    assert weight.tolist() == [2, 2]


def test_inference_tensors_can_be_written(op):
    with torch.inference_mode():
        tensor = torch.ones(2)
        op.scale(tensor, tensor, 2)
    op.scale(tensor, tensor, 3)
    assert tensor.tolist() == [6, 6]


def test_autograd_notices_a_write(op):
    saved = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * saved).sum()
    op.scale(torch.ones(2), saved, 5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_only_written_tensors_get_a_new_version(op):
    read, written, listed = torch.ones(2), torch.ones(2), torch.ones(2)
    op.scale(read, written, 1)
    op.fill_each([None, listed], [0, 0])
    assert (read._version, written._version, listed._version) == (0, 1, 1)


def test_a_negated_view_is_resolved_for_reading(op):
    out = torch.zeros(2)
    op.scale(negated_view(), out, 1)
    assert out.tolist() == [-2, -4]


def test_a_lazy_view_is_refused_for_writing(op):
    with pytest.raises(ValueError, match="out is written, but is a negated or conjugated view"):
        op.scale(torch.ones(2), negated_view(), 1)
    with pytest.raises(ValueError, match="out is written, but is a negated or conjugated view"):
        op.scale(torch.ones(1), torch.tensor([1j]).conj(), 1)


def test_an_expanded_tensor_can_be_read_but_not_written(op):
    expanded, out = torch.ones(1).expand(3), torch.zeros(3)
    op.scale(expanded, out, 2)
    assert out.tolist() == [2, 2, 2]
    with pytest.raises(ValueError, match="out is written, but has elements that share memory"):
        op.scale(out, expanded, 2)
    with pytest.raises(ValueError, match="targets is written, but has elements that share memory"):
        op.fill_each([out, torch.ones(5).unfold(0, 3, 1)], [0, 0])


@pytest.mark.parametrize("offset", [0, 4])
def test_freed_storage_is_refused(op, offset):
    view = torch.ones(8)[offset:]
    view.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="argument 1 has no memory"):
        op.is_given(view)


def test_a_fake_tensor_is_refused(op):
    with pytest.raises(ValueError, match="argument 1 is a FakeTensor, which only stands for data"):
        op.is_given(FakeTensorMode().from_tensor(torch.ones(2)))


def test_a_dtensor_is_refused_and_its_shard_is_not(op):
    from torch.distributed._tensor import DeviceMesh, DTensor, Replicate
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    try:
        spread = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0]), [Replicate()], run_check=False)
        with pytest.raises(ValueError, match=r"is a DTensor.*to_local\(\)"):
            op.is_given(spread)
        assert op.is_given(spread.to_local())
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, lambda tensor: tensor.to("meta")], ids=["sparse", "meta"])
def test_a_tensor_without_dense_data_is_refused(op, convert):
    with pytest.raises(ValueError, match=r"^is_given: argument 1 .*the CPU or a CUDA GPU") as caught:
        op.is_given(convert(torch.ones(2)))
    assert "\n" not in str(caught.value)


def test_torch_may_be_imported_after_the_first_call():
    assert exerciser.run_script("""
        op.halve(1)
        import torch
        weight = torch.nn.Parameter(torch.ones(1))
        op.scale(weight, weight, 2)
        print(weight.item(), weight._version)
    """) == ["2.0", "1"]


def freed():
    view = torch.ones(8)[4:]
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (negated_view, "negated"),
        (freed, "has no memory"),
        (lambda: torch.ones(2, device="meta"), "meta"),
        (lambda: torch.ones(2).to_sparse(), "dense"),
    ],
)
def test_a_list_item_meets_the_same_checks(op, make, complaint):
    sound = torch.ones(2)
    with pytest.raises(ValueError, match=complaint):
        op.fill_each([sound, make()], [5, 5])
    assert sound.tolist() == [1, 1]


def test_a_list_item_arrives_with_its_offset_and_may_be_an_inference_tensor(op):
    with torch.inference_mode():
        whole = torch.zeros(5)
    op.fill_each([whole[1:3], whole[4]], [7, 8])
    assert whole.tolist() == [0, 7, 7, 0, 8]
