"""A ragged batch in DeepSpeed's layout, and the comparison that FastGen's tests share."""

import itertools

import torch

from opsmith.deepspeed.op_module import OpModule

core, ragged, cutlass, buffers = map(OpModule, ("inference_core_ops", "ragged_device_ops", "cutlass_ops", "ragged_ops"))
HALVES = [torch.float16, torch.bfloat16]
FLOATS = [*HALVES, torch.float32]


def assert_rounded(actual, expected, noise=1e-5):
    """Within one rounding to its type of the float64 result, plus `noise` for the arithmetic."""
    assert expected.dtype == torch.float64
    torch.testing.assert_close(actual.double(), expected, rtol=0.51 * torch.finfo(actual.dtype).eps, atol=noise)


def assert_product(actual, expected, x, weight, roundings=3):
    """`expected` comes from `x @ weight.T`, by a function with a slope of at most 1.13, which is GELU's.

    A GPU's 16-bit GEMM rounds sums of whole tiles of 64 columns, each by at most eps / 2 of itself. A tile is in at
    most three such sums: a stream-K helper's, its split's, and the whole. So each of them costs at most eps / 2 of the
    magnitudes of the tiles' sums. A grouped GEMM rounds only the whole.
    """
    eps, noise = torch.finfo(actual.dtype).eps, 1e-4
    if actual.is_cuda and actual.element_size() == 2:
        tiles = zip(x.double().split(64, -1), weight.double().split(64, -1), strict=True)
        noise += 1.13 * roundings * eps / 2 * sum((inputs @ weights.T).abs() for inputs, weights in tiles)
    assert actual.shape == expected.shape and expected.dtype == torch.float64
    excess = (actual.double() - expected).abs() - (0.51 * eps * expected.abs() + noise)
    assert (excess <= 0).all(), f"beyond the bound by up to {float(excess.max()):.1e}"


def unwritten(*shape, dtype, device):
    return torch.full(shape, torch.nan, dtype=dtype, device=device)


def integers(values, device, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=device)


class Batch:
    """`sizes` has each sequence's cached and new tokens. Its blocks are scattered, from `first_block` on."""

    def __init__(self, sizes, device, block_size=16, padding=0, first_block=0):
        self.sizes, self.block_size = sizes, block_size
        needs = [-(-(past + new) // block_size) for past, new in sizes]
        self.blocks = first_block + sum(needs)
        # Each has memory of its own, in no order.
        pieces = (first_block + torch.randperm(sum(needs), dtype=torch.int32)).split(needs)
        self.tables = [piece.to(device, copy=True) for piece in pieces]
        self.starts = list(itertools.accumulate((new for _, new in sizes), initial=0))
        self.tokens = self.starts[-1]
        self.rows = self.tokens + padding
        self.positions = torch.cat([torch.arange(past, past + new) for past, new in sizes]).to(device)
        self.batch = integers([self.tokens, len(sizes)], device)
        self.seqs = integers([[self.starts[index], new, past, 0] for index, (past, new) in enumerate(sizes)], device)
        owners = [index for index, (_, new) in enumerate(sizes) for _ in range(new)]
        self.kv_ptrs = integers([table.data_ptr() for table in self.tables], device, torch.int64)
        self.meta = (self.batch, self.seqs, integers(owners + [-1] * padding, device), self.kv_ptrs)

    def places(self, sequence):
        """The block and the slot of each of its positions."""
        positions = torch.arange(sum(self.sizes[sequence]), device=self.batch.device)
        return self.tables[sequence].long()[positions // self.block_size], positions % self.block_size

    def atoms(self):
        """In a buffer with just a row for each sequence, which is all that DeepSpeed promises."""
        atoms = torch.empty(len(self.sizes), 8, dtype=torch.int32)
        count = ragged.build_atoms(atoms, self.batch.cpu(), self.seqs.cpu(), self.kv_ptrs.cpu(), 64, self.block_size)
        return atoms[:count].to(self.batch.device)
