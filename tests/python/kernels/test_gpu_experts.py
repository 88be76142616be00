"""The GPU's kernels for experts, on either side of each point where they change their tiling or their method."""

import pytest
import torch
from matrices import GROUPED, STORAGES, TYPES, only_on_gpu, random_matrix
from mixtures import best_experts, random_experts
from test_experts import grouped_gemm, route
from torch.nn import functional
from transformer import GENERAL_PATH, Model

pytestmark = only_on_gpu


def gated(gate, up, expert, x):
    return functional.silu(gate.matrices[expert](x)) * up.matrices[expert](x)


def assert_rows_near(found, expected, tolerance):
    error = (found.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < tolerance, f"row {error.argmax()} of {len(error)} is off by {error.max():.1e}"


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (33, 32), (128, 8), (129, 3), (1024, 32)])
def test_routing_in_one_tile_and_in_several(backend, experts, top_k):
    for tokens in (1, 32, 33, 64, 65, 1025):
        logits = torch.randn(tokens, experts, device="cuda").mul(4).round() / 4
        weights, picks = route(backend, logits, top_k, False)
        expected_weights, expected_picks = best_experts(logits, top_k, False)
        assert torch.equal(picks, expected_picks)
        torch.testing.assert_close(weights.double(), expected_weights, rtol=1e-5, atol=0)


# Slots of each expert. Blocks convert up to 4 inputs themselves, and a group has up to 8, or 16 rounded ones.
COUNTS = [
    [0, 1, 0, 1, 1],
    [2, 0, 1, 4, 3],
    [5, 0, 1, 0, 2],
    [8, 9, 0, 0, 1],
    [16, 0, 17, 1, 0],
    [0, 0, 0, 50, 0],
    [16, 16, 16, 16, 16],
    [17, 16, 16, 16, 15],
    [0] * 127 + [3, 19] + [0] * 170 + [1],
]


@pytest.mark.parametrize("storage", [*STORAGES, *GROUPED[:2]])
@pytest.mark.parametrize("out_type", TYPES, ids=str)
def test_groups_of_every_size(backend, storage, out_type):
    rows, columns = 72, 640
    norm = Model(backend, 1, 8, layers=1).norm(columns, rms=out_type != torch.float16)
    made = {
        experts: [random_experts(backend, storage, experts, rows, columns, out_type, centred=True) for _ in range(2)]
        for experts in {len(counts) for counts in COUNTS}
    }
    for counts in COUNTS:
        gate, up = made[len(counts)]
        x = torch.randn(max(counts), columns, device="cuda")
        tokens = [torch.randperm(len(x), device="cuda")[:count] for count in counts]
        expected = [gated(gate, up, expert, norm(x[own].double())) for expert, own in enumerate(tokens) if len(own)]
        found = grouped_gemm(backend, x, [gate, up], counts, torch.cat(tokens).int(), out_type, norm, "silu")
        assert_rows_near(torch.cat(found), torch.cat(expected), max(3 * torch.finfo(out_type).eps, 1e-4))


class Layer:
    """Attention adds zeros, and the router has float32 weights, so that no rounding changes a token's experts."""

    def __init__(self, backend, storage, experts, top_k, width, inner, layout="rows"):
        op, self.model = backend.op, Model(backend, 2, 32, layers=1, width=width, rms=True)
        block, self.norm, self.choice = self.model.blocks[0], self.model.norm(width, rms=True), (top_k, experts > 60)
        nothing = op.matrix(torch.zeros(width, 64, device="cuda"), None)
        attention = op.attention_of(block.attention_norm.handle, [block.qkv[0].handle], nothing, [], 2, 2, 1.0, 0)
        self.router = random_matrix(backend, torch.float32, experts, width)
        self.gate, self.up, self.down = (
            random_experts(backend, storage, experts, *shape, layout=layout, centred=True)
            for shape in ((inner, width), (inner, width), (width, inner))
        )
        matrices = [self.gate.handle, self.up.handle], self.down.handle
        layer = op.experts_of(self.norm.handle, self.router.handle, *matrices, "silu", *self.choice)
        self.stack = op.stack_without_norm([attention], [layer])

    def expected(self, x):
        normed = self.norm(x.double())
        weights, picks = best_experts(self.router(normed), *self.choice)
        return sum(
            (weights * (picks == e)).sum(1, keepdim=True) * self.down.matrices[e](gated(self.gate, self.up, e, normed))
            for e in picks.unique().tolist()
        )

    def check(self, tokens, dtype):
        """The last of its steps replay a graph, each with routes of its own."""
        op, width = self.model.backend.op, self.model.width
        room = torch.full((op.workspace_size(self.stack, tokens),), torch.nan, device="cuda")
        cache, xs = self.model.cache(tokens, 0, 1, dtype), torch.randn(6, tokens, 1, width, device="cuda")
        outs = torch.full_like(xs, torch.nan)
        for x, out in zip(xs, outs, strict=True):
            assert op.step(self.stack, x, cache, 0, None, room, out, None) == GENERAL_PATH
        tolerance = max(3 * torch.finfo(dtype).eps, 1e-4) if tokens > 4 else 1e-4
        assert_rows_near((outs - xs).view(-1, width), self.expected(xs.view(-1, width)), tolerance)


@pytest.mark.parametrize(
    ("storage", "dtype", "shape"),
    [
        (torch.bfloat16, torch.bfloat16, (128, 8, 512, 192)),
        (torch.float16, torch.float16, (8, 2, 1024, 5120)),
        (torch.float32, torch.float32, (129, 32, 64, 40)),
        (torch.float16, torch.float32, (60, 4, 256, 264)),
        ("int4_zero_point/64", torch.bfloat16, (128, 8, 256, 192)),
        ("int8", torch.bfloat16, (5, 5, 2048, 384)),
    ],
    ids=str,
)
def test_a_layer_at_every_batch_size(backend, storage, dtype, shape):
    layer = Layer(backend, storage, *shape)
    for tokens in (1, 2, 4, 5, 17, 65):
        layer.check(tokens, dtype)


@pytest.mark.parametrize(
    ("storage", "layout"),
    [(storage, "rows") for storage in (*STORAGES, *GROUPED[:2])]
    + [(torch.float32, "columns"), (torch.bfloat16, "columns"), (torch.float16, "separate")],
    ids=str,
)
def test_a_single_token(backend, storage, layout):
    """Its down matrices are one product, with one stage to an expert or several, and with inputs in several rounds."""
    for shape in ((70, 8, 256, 768), (33, 32, 64, 1408), (1, 1, 2176, 128)):
        Layer(backend, storage, *shape, layout).check(1, torch.bfloat16)
