"""A projection as the op reads it: the user's tensor where it lies, or the memory of a stored weight."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from opsmith.inference import native
from opsmith.inference.description import Norm, Projection, UnsupportedError
from opsmith.quant import QuantizedTensor
from opsmith.quant.stored.store import Store, gathered_codes
from opsmith.quant.stored.weight import StoredWeight


def vector(parameter: nn.Parameter) -> Tensor:
    """A bias or a norm's weight."""
    if type(parameter) is not nn.Parameter or parameter.dim() != 1 or not parameter.is_contiguous():
        raise UnsupportedError("a bias or the weight of a norm is not a contiguous vector")
    return parameter.data


def bind_norm(norm: Norm) -> Any:
    op = native.load_op()
    if norm.bias is None:
        return (op.offset_rms_norm if norm.adds_one else op.rms_norm)(vector(norm.weight), float(norm.epsilon))
    return op.layer_norm(vector(norm.weight), vector(norm.bias), float(norm.epsilon))


def _packed_store(projection: Projection) -> Store | None:
    weight: Tensor = projection.weight
    if not isinstance(weight, StoredWeight) or weight.store.format is None:
        return None
    if not weight.is_whole() or weight.store.transposed != projection.transposed:
        raise UnsupportedError("a weight is a slice or the transpose of a stored one")
    return weight.store


def _in_place(projection: Projection) -> Tensor:
    """[outputs, inputs], row-major or column-major; or one such matrix for each expert."""
    weight: Tensor = projection.weight
    memory = weight.decoded() if isinstance(weight, StoredWeight) else weight.data
    if memory.dim() < 2 or not (memory.is_contiguous() or memory.mT.is_contiguous()):
        raise UnsupportedError("a weight is neither a row-major nor a column-major matrix")
    return memory.t() if projection.transposed else memory


class Matrix:
    def __init__(self, projection: Projection, beside: Sequence["Matrix"] = ()) -> None:
        """It shares an equal input order with one `beside` it, so that the op gathers their input once."""
        self._op = op = native.load_op()
        store = _packed_store(projection)
        self._weight = _in_place(projection) if store is None else store.matrix
        bias = None if projection.bias is None else vector(projection.bias)
        self.rows, self.columns = projection.shape
        self.dtype, self.device = projection.weight.dtype, projection.weight.device
        self.device_type = self.device.type
        self.is_as_torch_reads_it = isinstance(self._weight, Tensor) and self._weight.dtype == self.dtype
        if isinstance(self._weight, QuantizedTensor):
            codes = self._weight
            self._product = op.quantized_matrix(codes.format, codes.codes, codes.scales, self.columns, bias)
        else:
            self._product = op.matrix(self._weight, bias)
        self.handle, self._order = self._product, None if store is None else store.input_order
        if (order := self._order) is not None:
            equal = (each._order for each in beside if each._order is not None and each._order.equal(order))
            self.handle = op.reordered(self._product, next(equal, order))

    def multiply(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        op, out = self._op, x.new_empty((*x.shape[:-1], self.rows), dtype=dtype)
        x = x if self._order is None else x.index_select(-1, self._order)
        x = x.float().contiguous()
        if x.is_cuda and (tokens := x.numel() // self.columns) > 4:  # what a GPU takes at once without a workspace
            op.gemm(x, self._product, out, x.new_empty(op.gemm_workspace_size(self._product, tokens)))
        else:
            op.multiply(x, self._product, out)
        return out


def bind_matrices(projections: Sequence[Projection]) -> list[Any]:
    """Matrices that share an input, or UnsupportedError. The op is fastest if they are stored in one way."""
    stores = list(map(_packed_store, projections))
    if None in stores:
        # An edit has widened one, and the others follow it.
        for store in stores:
            if store is not None and not store.is_quantized:
                store.widen()
    matrices: list[Matrix] = []
    for projection in projections:
        matrices.append(Matrix(projection, matrices))
    if len({matrix.dtype for matrix in matrices}) != 1:
        raise UnsupportedError("matrices that share an input differ in type")
    return [matrix.handle for matrix in matrices]


def _bind_coded_experts(like: QuantizedTensor, codes: Tensor, scales: Tensor) -> Any:
    return native.load_op().quantized_expert_matrices(like.format, codes, scales, like.shape[-1], None)


def bind_stacked_experts(projections: Sequence[Projection], parts: int) -> list[Any]:
    """For one weight of [experts, outputs, inputs], in which each expert has so many matrices."""
    (projection,) = projections
    store = _packed_store(projection)
    weight = _in_place(projection) if store is None else store.matrix
    if isinstance(weight, Tensor):
        return [native.load_op().expert_matrices(part, None) for part in weight.chunk(parts, 1)]
    pairs = zip(weight.codes.chunk(parts, 1), weight.scales.chunk(parts, 1), strict=True)
    return [_bind_coded_experts(weight, *pair) for pair in pairs]


def bind_listed_experts(projections: Sequence[Projection], parts: int) -> list[Any]:
    """For so many runs of a matrix from each expert. The op finds floats by their offsets, and codes by a stride."""
    count, device = len(projections) // parts, projections[0].weight.device
    runs = [slice(start, start + count) for start in range(0, len(projections), count)]
    stores: list[Any] = list(map(_packed_store, projections))
    if all(store is not None and store.is_quantized for store in stores) and all(x.bias is None for x in projections):
        return [_bind_coded_experts(stores[run][0].matrix, *gathered_codes(stores[run])) for run in runs]
    handles, tables = bind_matrices(projections), torch.empty((parts, count), dtype=torch.int64, device=device)
    return list(map(native.load_op().separate_expert_matrices, map(handles.__getitem__, runs), tables))
