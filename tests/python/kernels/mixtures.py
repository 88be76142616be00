"""Random mixtures of experts: given to the inference op, and written out in torch in float64."""

import itertools
from dataclasses import dataclass, replace

import torch
from matrices import TYPES, Matrix, random_matrix
from test_forward import Served
from transformer import Block, Model, activated, handles


@dataclass
class ExpertMatrices:
    handle: object
    matrices: list[Matrix]


def spaced(tensors, gap):
    """Stacks tensors that have one layout, and keeps it. `gap` elements lie before each."""
    first = tensors[0]
    stride = first.numel() + gap
    whole = first.new_zeros(len(tensors) * stride).as_strided(
        (len(tensors), *first.shape), (stride, *first.stride()), gap
    )
    return whole.copy_(torch.stack(tensors))


def random_experts(backend, storage, experts, rows, columns, bias_type=None, layout="rows", gap=0, centred=False):
    """`layout` is "rows" or "columns" within one tensor, or "separate" for row-major tensors of their own."""
    whole = random_matrix(backend, storage, experts * rows, columns, bias_type, centred=centred)

    def of_expert(expert):
        own = slice(expert * rows, (expert + 1) * rows)
        optional = {name: value[own] for name in ("bias", "ranges") if (value := getattr(whole, name)) is not None}
        return replace(whole, weight=whole.weight[own], **optional)

    op, matrices = backend.op, [of_expert(expert) for expert in range(experts)]
    parts = [tensor.split(rows) for tensor in whole.tensors]
    if layout == "separate":
        # Made from the last to the first, so that some lie before the first.
        own = [op.matrix(weight.clone(), None) for weight in reversed(parts[0])][::-1]
        offsets = torch.empty(experts, dtype=torch.int64, device=backend.device)
        return ExpertMatrices(op.separate_expert_matrices(own, offsets), matrices)
    if layout == "columns":
        parts = [[weight.t().contiguous().t() for weight in parts[0]]]
    tensors = [spaced(part, gap) for part in parts]
    bias = None if bias_type is None else spaced(whole.bias.split(rows), gap)
    if storage in TYPES:
        return ExpertMatrices(op.expert_matrices(*tensors, bias), matrices)
    return ExpertMatrices(op.quantized_expert_matrices(storage.partition("/")[0], *tensors, columns, bias), matrices)


def best_experts(logits, top_k, normalizes):
    """Each token's weights and experts."""
    picks = logits.argsort(dim=-1, descending=True, stable=True)[..., :top_k]
    weights = logits.double().softmax(-1).gather(-1, picks)
    return weights / weights.sum(-1, keepdim=True) if normalizes else weights, picks


@dataclass
class ExpertBlock(Block):
    """`up` and `down` are the shared expert's, which counts only if there is a gate for it."""

    router: Matrix
    expert_up: list[ExpertMatrices]
    expert_down: ExpertMatrices
    shared_gate: Matrix | None


@dataclass
class Mixture(Model):
    kinds: tuple[str, ...] = ("routed",)  # the layers take them in turn: "dense", "routed" or "shared"
    experts: int = 6
    top_k: int = 2
    expert_inner: int = 40
    normalizes: bool = True
    layout: str = "rows"

    def __post_init__(self):
        self.next_kind = itertools.cycle(self.kinds)
        super().__post_init__()

    def expert_matrices(self, rows, columns):
        bias_type = self.dtype if self.biases else None
        return random_experts(
            self.backend, self.storage, self.experts, rows, columns, bias_type, self.layout, centred=self.centred
        )

    def block(self, window):
        block, kind = super().block(window), next(self.next_kind)
        if kind == "dense":
            return block
        return ExpertBlock(
            **vars(block),
            router=random_matrix(self.backend, self.dtype, self.experts, self.width),
            expert_up=[self.expert_matrices(self.expert_inner, self.width) for _ in range(1 + self.gated)],
            expert_down=self.expert_matrices(self.width, self.expert_inner),
            shared_gate=random_matrix(self.backend, self.dtype, 1, self.width) if kind == "shared" else None,
        )

    def mlp_of(self, block):
        if not isinstance(block, ExpertBlock):
            return super().mlp_of(block)
        op, parts = self.backend.op, (block.router.handle, handles(block.expert_up), block.expert_down.handle)
        layer = op.experts_of(block.mlp_norm.handle, *parts, self.activation, self.top_k, self.normalizes)
        if block.shared_gate is None:
            return layer
        return op.with_shared_expert(layer, handles(block.up), block.down.handle, block.shared_gate.handle)

    def mlp(self, block, normed):
        """Every expert takes every token, with a weight of zero unless it was picked."""
        if not isinstance(block, ExpertBlock):
            return super().mlp(block, normed)
        self.last_normed, self.last_logits = normed, block.router(normed)
        weights, picks = best_experts(self.last_logits, self.top_k, self.normalizes)
        weights = torch.zeros_like(self.last_logits).scatter(-1, picks, weights)
        total = block.shared_gate(normed).sigmoid() * super().mlp(block, normed) if block.shared_gate else 0
        for expert, down in enumerate(block.expert_down.matrices):
            inner = activated(self.activation, [up.matrices[expert] for up in block.expert_up], normed)
            total = total + weights[..., expert, None] * down(inner)
        return total


class ServedMixture(Served):
    """For models that round, and whose last layer alone has experts.

    A rounding may change the picks of a token whose logits nearly tie. So a step is drawn again until most of its
    tokens are clear of ties, and those are checked.
    """

    MARGIN = 0.06

    def clear_rows(self, counts):
        margins = []
        for name, count in counts.items():
            self.expected(name)
            best = self.model.last_logits[0, -count:].topk(self.model.top_k + 1).values
            margins.append(best[:, -2] - best[:, -1])
        return (torch.cat(margins) > self.MARGIN).nonzero().flatten().tolist()

    def arguments(self, counts):
        while True:
            arguments = super().arguments(counts)
            self.rows = self.clear_rows(counts)
            if 2 * len(self.rows) > sum(counts.values()):
                return arguments
            for name, count in counts.items():
                del self.tokens[name][-count:]

    def rows_to_check(self, counts):
        return self.rows
