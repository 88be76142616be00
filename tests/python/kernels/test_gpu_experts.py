"""The GPU's kernels for experts, on either side of each point where they change their tiling or their method."""

from types import SimpleNamespace

import pytest
import torch
from matrices import GROUPED, STORAGES, TYPES, only_on_gpu, random_matrix
from torch.nn import functional
from transformer import GENERAL_PATH, Model

pytestmark = only_on_gpu


def random_experts(backend, storage, experts, rows, columns, bias_type=None):
    """One tall matrix, cut into experts."""
    op = backend.op

    def cut(*tensors):
        return [None if each is None else each.unflatten(0, (experts, rows)) for each in tensors]

    def quantized(name, codes, scales, columns, bias):
        return op.quantized_expert_matrices(name, *cut(codes, scales), columns, *cut(bias))

    cutting = SimpleNamespace(matrix=lambda *both: op.expert_matrices(*cut(*both)), quantized_matrix=quantized)
    tall = random_matrix(
        SimpleNamespace(op=cutting, device="cuda"), storage, experts * rows, columns, bias_type, centred=True
    )
    weight, bias = cut(tall.weight, tall.bias)
    return SimpleNamespace(
        handle=tall.handle, of=lambda e, x: functional.linear(x, weight[e], None if bias is None else bias[e].double())
    )


def assert_rows_near(found, expected, tolerance):
    error = (found.double() - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < tolerance, f"row {error.argmax()} of {len(error)} is off by {error.max():.1e}"


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (33, 32), (128, 8), (129, 3), (1024, 32)])
def test_routing_in_one_tile_and_in_several(backend, experts, top_k):
    for tokens in (1, 32, 33, 64, 65, 1025):
        logits = torch.randn(tokens, experts, device="cuda").mul(4).round() / 4
        weights = logits.new_empty(tokens, top_k)
        slots, slot_tokens = (torch.full_like(weights, -1, dtype=torch.int32) for _ in range(2))
        ends = torch.full((experts,), -1, device="cuda")
        room = logits.new_full((backend.op.route_workspace_size(logits, top_k),), torch.nan)
        backend.op.route(logits, False, weights, slots, slot_tokens.view(-1), ends, room)

        picks = logits.sort(dim=1, descending=True, stable=True).indices[:, :top_k]
        order = picks.flatten().sort(stable=True).indices
        torch.testing.assert_close(weights.double(), logits.double().softmax(1).gather(1, picks), rtol=1e-5, atol=0)
        assert slots.flatten().tolist() == order.argsort().tolist()
        assert slot_tokens.flatten().tolist() == (order // top_k).tolist()
        assert ends.tolist() == picks.flatten().bincount(minlength=experts).cumsum(0).tolist()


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
    op, rows, columns = backend.op, 72, 640
    norm = Model(backend, 1, 8, layers=1).norm(columns, rms=out_type != torch.float16)
    made = {
        experts: [random_experts(backend, storage, experts, rows, columns, out_type) for _ in range(2)]
        for experts in {len(counts) for counts in COUNTS}
    }
    for counts in COUNTS:
        gate, up = made[len(counts)]
        x = torch.randn(max(counts), columns, device="cuda")
        tokens = [torch.randperm(len(x), device="cuda")[:count] for count in counts]
        normed = [(e, norm(x[own].double())) for e, own in enumerate(tokens) if len(own)]
        expected = torch.cat([functional.silu(gate.of(e, own)) * up.of(e, own) for e, own in normed])
        out = x.new_full((sum(counts) + 1, rows), torch.nan, dtype=out_type)
        matrices, ends = [gate.handle, up.handle], torch.tensor(counts, device="cuda").cumsum(0)
        room = x.new_full((op.grouped_gemm_workspace_size(matrices, len(x), sum(counts)),), torch.nan)
        op.grouped_gemm(x, [norm.handle], matrices, "silu", torch.cat(tokens).int(), ends, out[:-1], room)
        assert_rows_near(out[:-1], expected, max(3 * torch.finfo(out_type).eps, 1e-4))
        assert out[-1].isnan().all()


@pytest.mark.parametrize(
    ("storage", "dtype", "experts", "top_k", "width", "inner"),
    [
        (torch.bfloat16, torch.bfloat16, 128, 8, 512, 192),
        (torch.float16, torch.float16, 8, 2, 1024, 5120),
        (torch.float32, torch.float32, 129, 32, 64, 40),
        (torch.float16, torch.float32, 60, 4, 256, 264),
        ("int4_zero_point/64", torch.bfloat16, 128, 8, 256, 192),
        ("int8", torch.bfloat16, 5, 5, 2048, 384),
    ],
)
def test_a_layer_replays_its_graph_for_other_routes(backend, storage, dtype, experts, top_k, width, inner):
    """Attention adds zeros, and the router has float32 weights, so that no rounding changes a token's experts."""
    op, model = backend.op, Model(backend, 2, 32, torch.float32, layers=1, width=width, rms=True)
    block, norm = model.blocks[0], model.norm(width, rms=True)
    nothing = op.matrix(torch.zeros(width, 64, device="cuda"), None)
    attention = op.attention_of(block.attention_norm.handle, [block.qkv[0].handle], nothing, [], 2, 2, 1.0, 0)
    router = random_matrix(backend, torch.float32, experts, width)
    gate, up = (random_experts(backend, storage, experts, inner, width) for _ in range(2))
    down = random_experts(backend, storage, experts, width, inner)
    layer = op.experts_of(
        norm.handle, router.handle, [gate.handle, up.handle], down.handle, "silu", top_k, experts > 60
    )
    stack = op.stack_without_norm([attention], [layer])

    def expected(x):
        normed, total = norm(x.double()), torch.zeros_like(x, dtype=torch.float64)
        weights, picks = router(normed).softmax(1).topk(top_k)
        weights = weights / weights.sum(1, keepdim=True) if experts > 60 else weights
        for e in picks.unique().tolist():
            outputs = down.of(e, functional.silu(gate.of(e, normed)) * up.of(e, normed))
            total += (weights * (picks == e)).sum(1, keepdim=True) * outputs
        return total

    for tokens in (1, 2, 4, 5, 17, 65):
        room = torch.full((op.workspace_size(stack, tokens),), torch.nan, device="cuda")
        cache, xs = model.cache(tokens, 0, 1, dtype), torch.randn(6, tokens, 1, width, device="cuda")
        outs = torch.full_like(xs, torch.nan)
        for x, out in zip(xs, outs, strict=True):
            assert op.step(stack, x, cache, 0, None, room, out, None) == GENERAL_PATH
        tolerance = max(3 * torch.finfo(dtype).eps, 1e-4) if tokens > 4 else 1e-4
        assert_rows_near((outs - xs).view(-1, width), expected(xs.view(-1, width)), tolerance)
