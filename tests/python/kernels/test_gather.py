"""Matrices whose columns are in another order than their inputs, and unlike ones that share an input."""

import dataclasses
import itertools

import pytest
import torch
from matrices import Matrix, random_matrix
from transformer import LLAMA, Model

pytestmark = pytest.mark.usefixtures("one_thread")


@dataclasses.dataclass
class Irregular(Model):
    """The matrices take the storages in turn, and the numbers of their orders. Order 0 is none."""

    storages: tuple = (torch.float16,)
    orders: tuple = (0,)

    def __post_init__(self):
        self.next_storage, self.next_order, self.made = itertools.cycle(self.storages), itertools.cycle(self.orders), {}
        super().__post_init__()

    def matrix(self, rows, columns):
        matrix = random_matrix(
            self.backend, next(self.next_storage), rows, columns, self.dtype if self.biases else None
        )
        if not (number := next(self.next_order)):
            return matrix
        order = self.made.setdefault((number, columns), torch.randperm(columns, device=self.backend.device).int())
        return Matrix(self.backend.op.reordered(matrix.handle, order), matrix.weight[:, order.argsort()], matrix.bias)


@pytest.mark.parametrize("shape", [{}, LLAMA], ids=["GPT-2", "Llama"])
@pytest.mark.parametrize(
    "kind",
    [
        {"orders": (1,)},
        {"orders": (1, 2, 0)},
        {"storages": (torch.float16, torch.float32, torch.bfloat16)},
        {"storages": (torch.float16, torch.float32), "orders": (0, 1, 1)},
    ],
    ids=["one order", "several orders", "several types", "both"],
)
@pytest.mark.parametrize(("width", "inner"), [(37, 51), (320, 544)])
def test_a_step(backend, shape, kind, width, inner):
    model = Irregular(backend, 4, 32, key_heads=2, width=width, inner=inner, **shape, **kind)
    # A GPU replays a graph from the fourth on.
    for sequences, queries in [(1, 1)] * 5 + [(3, 1), (2, 40)]:
        model.check_random(sequences, queries, 6)


def test_refusals(backend):
    op, matrix = backend.op, random_matrix(backend, torch.float32, 4, 4).handle
    order = torch.arange(4, device=backend.device, dtype=torch.int32)
    reordered, x = op.reordered(matrix, order), torch.ones(1, 4, device=backend.device)
    for wrong in (order[:3], order.long()):
        with pytest.raises(ValueError, match="input_order"):
            op.reordered(matrix, wrong)
    with pytest.raises(ValueError, match="already has an input order"):
        op.reordered(reordered, order)
    with pytest.raises(ValueError, match="must have no input order"):
        op.multiply(x, reordered, torch.empty_like(x))
