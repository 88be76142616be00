"""DeepSpeed's optimizer calls in terms of the `optimizer` op."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from opsmith.optim.native import load_op

# Bounds the temporaries of what torch computes: ZeRO hands over shards of gigabytes.
_PIECE_ELEMENTS = 1 << 18


@dataclass
class Step:
    """The numbers may be tensors of one element, as they are after loading one of torch's checkpoints."""

    rule: str
    lr: float
    weight_decay: float
    number: int = 1
    beta1: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0
    bias_correction: bool = False

    def run(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        first: Sequence[Tensor],
        second: Sequence[Tensor],
        *,
        masters: Sequence[Tensor] = (),
        grad_scale: float = 1.0,
        dry_run: bool = False,
    ) -> None:
        factor = None if grad_scale == 1 else torch.tensor(float(grad_scale), dtype=torch.float32, device="cpu")
        tensors = map(list, (params, grads, first, second, (), masters))
        numbers = map(float, (self.lr, self.beta1, self.beta2, self.eps, self.weight_decay, 0.0))
        flags = (bool(self.bias_correction), False)
        with torch.no_grad():
            load_op().step(
                self.rule, *tensors, True, [], int(self.number), *numbers, *flags, None, factor, None, -1, dry_run
            )


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching views that together cover tensors of one shape."""
    rows = [torch.atleast_1d(tensor.detach()) for tensor in tensors]
    count = max(_PIECE_ELEMENTS // max(rows[0].shape[1:].numel(), 1), 1)
    return zip(*(tensor.split(count) for tensor in rows), strict=True)


def shaped_like(param: Tensor, copy: Tensor) -> Tensor:
    """A view of the tensor that is to receive the new values of `param`."""
    if copy.numel() != param.numel():
        raise ValueError(
            f"the copy has {copy.numel()} elements, but the parameter has {param.numel()}\n"
            "  fix: pass a tensor of the parameter's size"
        )
    return copy.detach().view(param.shape)
