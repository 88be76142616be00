"""Mixtures of experts: each of their three jobs alone, and their layers in a step."""

import itertools

import pytest
import torch
from input_rounding import allowance
from matrices import FORMATS, GROUPED, TYPES, assert_product_with, tolerance_for, with_rounding
from mixtures import Mixture, ServedMixture, best_experts, random_experts
from test_forward import Served
from transformer import AMPLITUDE, EPSILON, LLAMA, Norm, activated, assert_near, handles

pytestmark = pytest.mark.usefixtures("one_thread")

# For code that is the same on every instruction set.
on_each_device = pytest.mark.parametrize(
    "backend", ["baseline", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)


def scratch(backend, floats):
    return torch.full((floats,), torch.nan, device=backend.device)


def route(backend, logits, top_k, normalizes):
    """Checks that the slots are sorted as they must be, and returns the weights and the experts."""
    tokens, experts = logits.shape
    weights = torch.full((tokens, top_k), -1.0, device=backend.device)
    slots, slot_tokens = weights.int(), weights.int().flatten()
    ends = torch.full((experts,), -1, device=backend.device)
    workspace = scratch(backend, backend.op.route_workspace_size(logits, top_k))
    backend.op.route(logits, normalizes, weights, slots, slot_tokens, ends, workspace)
    picks = torch.bucketize(slots.long(), ends, right=True)
    order = picks.flatten().argsort(stable=True)
    assert torch.equal(slots.flatten().long(), order.argsort())
    assert torch.equal(slot_tokens.long(), order // top_k)
    assert torch.equal(ends, picks.flatten().bincount(minlength=experts).cumsum(0))
    assert (picks.sort().values.diff() > 0).all()
    return weights, picks


@on_each_device
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (5, 5), (8, 2), (60, 4), (32, 32), (331, 9), (1024, 32)])
def test_routing(backend, experts, top_k, normalizes):
    for tokens, has_ties in itertools.product((1, 3, 33, 1100 if experts < 100 else 130), (False, True)):
        logits = torch.randn(tokens, experts, device=backend.device) * 3 + 100
        logits = logits.round() if has_ties else logits
        weights, picks = route(backend, logits, top_k, normalizes)
        expected_weights, expected_picks = best_experts(logits, top_k, normalizes)
        assert torch.equal(picks, expected_picks)
        torch.testing.assert_close(weights.double(), expected_weights, rtol=2e-5, atol=0)


@on_each_device
@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize("experts", [4, 70])
def test_routing_of_logits_that_are_not_finite(backend, experts, normalizes):
    logits = torch.randn(9, experts, device=backend.device)
    logits[0], logits[1], logits[2, 0], logits[3, -1] = torch.nan, -torch.inf, torch.nan, -torch.nan
    logits[4, 2], logits[5, :-1], logits[6, 1], logits[7, :2] = (
        torch.inf,
        -torch.inf,
        -torch.inf,
        torch.tensor([-0.0, 0.0]),
    )
    logits[7, 2:] = -1
    weights, picks = route(backend, logits, 3, normalizes)
    expected_weights, expected_picks = best_experts(logits, 3, normalizes)
    assert weights[:5].isnan().all()
    assert torch.equal(picks[5:], expected_picks[5:])
    torch.testing.assert_close(weights[5:].double(), expected_weights[5:], rtol=2e-5, atol=0)


def grouped_gemm(backend, x, parts, counts, slot_tokens=None, dtype=torch.float32, norm=None, activation="identity"):
    """Returns each expert's outputs. Without slot_tokens, x may have rows that no expert takes."""
    op, matrices = backend.op, handles(parts)
    slots = len(x if slot_tokens is None else slot_tokens)
    out = torch.full((slots + 1, len(parts[0].matrices[0].weight)), torch.nan, dtype=dtype, device=backend.device)
    ends = torch.tensor(counts, device=backend.device).cumsum(0)
    workspace = scratch(backend, op.grouped_gemm_workspace_size(matrices, len(x), slots))
    op.grouped_gemm(x, [norm.handle] if norm else [], matrices, activation, slot_tokens, ends, out[:-1], workspace)
    assert out[sum(counts) :].isnan().all()
    return out[: sum(counts)].split(counts)


def check_groups(backend, storage, experts, counts, dtype=torch.float32):
    x = torch.randn(sum(counts) + 2, experts.matrices[0].weight.shape[1], device=backend.device).to(dtype)
    found = grouped_gemm(backend, x, [experts], counts, dtype=dtype)
    tolerance = max(tolerance_for(backend, storage), 2 * torch.finfo(dtype).eps)
    for out, rows, matrix in zip(found, x[:-2].split(counts), experts.matrices, strict=True):
        if len(rows):
            assert_product_with(out, rows, matrix, tolerance)


DECODING, PREFILL = [0, 1, 0, 3, 1, 2, 0], [35, 0, 1, 70, 6, 13, 0]


@pytest.mark.parametrize("storage", [*TYPES, *FORMATS, *GROUPED], ids=str)
def test_every_storage(backend, storage):
    dtype = storage if storage in TYPES else torch.bfloat16
    for rows, columns, gap, bias_type in [(13, 75, 3, dtype), (48, 256, 64, None)]:
        experts = random_experts(backend, storage, len(DECODING), rows, columns, bias_type, gap=gap)
        check_groups(backend, storage, experts, DECODING)
        check_groups(backend, storage, experts, PREFILL)
        check_groups(backend, storage, experts, PREFILL, dtype)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("layout", ["columns", "separate"])
def test_every_layout(backend, layout, dtype):
    for (rows, columns), counts in itertools.product([(13, 75), (64, 192)], (DECODING, PREFILL)):
        experts = random_experts(
            backend, dtype, len(counts), rows, columns, None if layout == "separate" else dtype, layout
        )
        check_groups(backend, dtype, experts, counts, dtype)


@pytest.mark.parametrize(
    ("storage", "rows", "columns", "counts"),
    [
        (torch.bfloat16, 8, 32, [0, 0, 0]),
        (torch.bfloat16, 1, 1, [2]),
        (torch.bfloat16, 16, 64, [expert % 7 // 5 for expert in range(333)]),
        (torch.float16, 400, 32, [300, 0, 20]),
        (torch.bfloat16, 24, 2112, [130, 1, 17]),
        ("int4_zero_point/64", 24, 2112, [130, 1, 17]),
    ],
    ids=["no slots", "one weight", "many experts", "many blocks", "long rows", "long rows of codes"],
)
def test_extreme_sizes(backend, storage, rows, columns, counts):
    check_groups(backend, storage, random_experts(backend, storage, len(counts), rows, columns), counts)


def random_slots(backend, tokens, counts):
    return torch.cat([torch.randperm(tokens)[:count].sort().values for count in counts]).int().to(backend.device)


@pytest.mark.parametrize("storage", [torch.float16, "int4_zero_point/64"], ids=str)
def test_gathered_rows_of_16_bits(backend, storage):
    experts = random_experts(backend, storage, len(DECODING), 48, 256)
    x = torch.randn(max(DECODING), 256, device=backend.device).half()
    slot_tokens = random_slots(backend, len(x), DECODING)
    found = grouped_gemm(backend, x, [experts], DECODING, slot_tokens, x.dtype)
    tolerance = max(tolerance_for(backend, storage), 2 * torch.finfo(x.dtype).eps)
    for out, rows, matrix in zip(found, x[slot_tokens.long()].split(DECODING), experts.matrices, strict=True):
        if len(rows):
            assert_product_with(out, rows, matrix, tolerance)


@pytest.mark.parametrize("counts", [DECODING, PREFILL], ids=["decoding", "prefill"])
@pytest.mark.parametrize(
    ("storage", "dtype", "columns"),
    [
        (torch.float32, torch.float32, 75),
        (torch.float16, torch.float32, 3904),
        (torch.bfloat16, torch.bfloat16, 128),
        ("int4_zero_point/64", torch.float32, 192),
        ("fp8_e4m3", torch.float16, 128),
    ],
    ids=str,
)
def test_a_gate_over_normed_and_gathered_rows(backend, storage, dtype, columns, counts):
    up = [random_experts(backend, storage, len(counts), 24, columns, dtype, gap=gap, centred=True) for gap in (0, 32)]
    weight = torch.rand(columns, device=backend.device) + 0.5
    norm = Norm(backend.op.rms_norm(weight, EPSILON), weight, None)
    x = torch.randn(max(counts), columns, device=backend.device) * torch.rand(max(counts), 1, device=backend.device) * 9
    slot_tokens = random_slots(backend, len(x), counts)
    found = torch.cat(grouped_gemm(backend, x, up, counts, slot_tokens, dtype, norm, "silu"))

    def reference():
        groups = enumerate(norm(x.double())[slot_tokens.long()].split(counts))
        return torch.cat(
            [activated("silu", [part.matrices[e] for part in up], rows) for e, rows in groups if len(rows)]
        )

    expected, eps = reference(), torch.finfo(dtype).eps
    slack = allowance(expected, with_rounding(reference)) + 8 * eps
    assert_near(found, expected, "the inner values", rtol=2e-4 + 2 * eps, slack=slack)


@on_each_device
def test_experts_over_2_to_the_31_elements_apart(backend):
    """Pages that nothing touches take no memory on the host."""
    experts = random_experts(backend, "int8", 3, 16, 128)
    codes, scales = (tensor.view(3, 16, -1) for tensor in experts.matrices[0].tensors)
    far = torch.empty_strided(codes.shape, (2**30 + 4096, 128, 1), dtype=torch.uint8, device=backend.device)
    experts.handle = backend.op.quantized_expert_matrices("int8", far.copy_(codes), scales, 128, None)
    for counts in ([1, 0, 1], [0, 40, 50]):
        check_groups(backend, "int8", experts, counts)


@pytest.mark.parametrize("storage", [torch.bfloat16, "int4_zero_point/64"], ids=str)
def test_results_repeat_on_any_number_of_threads(backend, storage, set_num_threads):
    counts = [1, 0, 40, 2, 9]
    up = [random_experts(backend, storage, len(counts), 200, 320) for _ in range(2)]
    x, slot_tokens = torch.randn(40, 320, device=backend.device), random_slots(backend, 40, counts)
    results = []
    for threads in (1, 2, 7):
        set_num_threads(threads)
        results.append(torch.cat(grouped_gemm(backend, x, up, counts, slot_tokens, activation="silu")))
    assert results[0].std() > 0.1
    assert all(torch.equal(result, results[0]) for result in results[1:])


@on_each_device
@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(("tokens", "top_k", "width"), [(1, 1, 1), (1, 8, 2048), (7, 3, 531), (70, 32, 24)])
def test_the_weighted_sum(backend, tokens, top_k, width, dtype):
    def random(*shape):
        return torch.randn(shape, device=backend.device)

    rows, weights, shared, gate = (
        random(tokens * top_k, width).to(dtype),
        random(tokens, top_k),
        random(tokens, width),
        random(tokens),
    )
    gate[::3] *= 1e3
    slots = torch.randperm(tokens * top_k, device=backend.device).view(tokens, top_k)
    expected = (weights[..., None].double() * rows[slots]).sum(1)
    out = torch.full((tokens + 1, width), torch.nan, dtype=dtype, device=backend.device)
    backend.op.weighted_sum(rows, weights, slots.int(), None, None, None, out[:-1])
    torch.testing.assert_close(out[:-1].double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-5)
    assert out[-1].isnan().all()

    stream = random(tokens, width)
    expected += stream + gate.double().sigmoid()[:, None] * shared
    backend.op.weighted_sum(rows, weights, slots.int(), stream, shared, gate, stream)
    torch.testing.assert_close(stream.double(), expected, rtol=0, atol=1e-5)


MIXED = ("dense", "routed", "shared")


@pytest.mark.parametrize(
    "options",
    [
        {"width": 37, "expert_inner": 19, "layout": "columns", "experts": 3, "top_k": 3},
        {**LLAMA, "storage": torch.bfloat16, "width": 128, "expert_inner": 64, "layout": "separate"},
        {**LLAMA, "storage": "fp6_e3m2", "width": 128, "expert_inner": 64, "normalizes": False},
    ],
    ids=["odd", "separate", "fp6"],
)
def test_dense_steps_through_mixed_layers(backend, options):
    model = Mixture(backend, 2, 32, layers=3, kinds=MIXED, **options)
    # A GPU replays a graph from the fourth on, while the routes change.
    workspace = model.workspace(2)
    for _ in range(6 if backend.device == "cuda" else 1):
        model.check(model.tokens(2), model.cache(2, 5, 2), 5, workspace=workspace)
    model.check_random(2, 40, 3)


@on_each_device
def test_prompts_and_decodes_in_one_step(backend):
    served = Served(Mixture(backend, 2, 32, layers=3, kinds=MIXED, **LLAMA))
    served.check({"a": 37, "b": 1, "c": 70}, row_count=3)
    served.check({"b": 1, "a": 1, "c": 20, "d": 2})
    for _ in range(6 if backend.device == "cuda" else 1):
        served.check({"d": 1, "c": 1, "a": 1})


@pytest.mark.parametrize(
    ("storage", "dtype"),
    [
        (torch.bfloat16, torch.bfloat16),
        (torch.float16, torch.float16),
        ("int4_zero_point/64", torch.bfloat16),
        ("int8", torch.float16),
    ],
    ids=str,
)
def test_a_model_in_16_bits(backend, storage, dtype):
    options = {"dtype": dtype, "sharpness": 0.5, "centred": True, "inner": 128, "expert_inner": 64, **LLAMA}
    kinds = ("dense", "shared" if dtype == torch.float16 else "routed")
    served = ServedMixture(Mixture(backend, 2, 64, storage, kinds=kinds, **options), cache_type=dtype)
    served.check({"a": 90, "b": 3})
    for _ in range(6 if backend.device == "cuda" else 1):
        served.check({"a": 1, "b": 1})


@on_each_device
def test_a_token_does_not_depend_on_its_neighbours(backend):
    """Not even on a NaN in one, which the same experts take."""
    model = Mixture(backend, 2, 32, kinds=("routed", "shared"), experts=3, **LLAMA)
    model.positions = lambda x, past: torch.zeros(x.shape[:2], dtype=torch.int64, device=x.device)
    for sequences in (3, 90):
        x = model.tokens(sequences)
        x[1, 0, 5] = torch.nan
        together, alone = (model.step(rows, model.cache(len(rows), 0, 1), 0)[0] for rows in (x, x[2:3]))
        assert together.isnan().any(-1).flatten().nonzero().tolist() == [[1]]
        assert_near(together[2:3], alone.double(), f"one of {sequences}")


def trace(model, x):
    sequences, queries, _ = x.shape
    widths = [model.width, model.heads * model.head_size, model.width, model.inner]
    inputs = [x.new_full((sequences * queries, width), torch.nan) for width in widths]
    rope, cache = (model.positions(x, 0), model.frequencies, AMPLITUDE), model.cache(sequences, 0, queries)
    stream = x.clone()
    model.backend.op.trace_block(model.handle, stream, *rope, cache, model.workspace(sequences * queries), inputs)
    return stream, inputs, model.reference(model.blocks[0], x.double(), cache[0], 0, None)[0]


@on_each_device
@pytest.mark.parametrize(
    ("kind", "experts", "sequences"),
    [("routed", 6, 2), ("shared", 6, 2), ("shared", 32, 115)],
    ids=["routed", "shared", "slices"],
)
def test_a_traced_block(backend, kind, experts, sequences):
    """With 32 picks each, 1,035 tokens are two unequal slices."""
    shape = {"experts": experts, "top_k": 32 if experts == 32 else 2, "expert_inner": 8, "inner": 24}
    model = Mixture(backend, 2, 8, layers=1, kinds=(kind,), **shape, **LLAMA)
    stream, inputs, expected = trace(model, model.tokens(sequences, 9))
    normed = model.last_normed.flatten(0, 1)
    assert_near(stream, expected, "the stream")
    assert_near(inputs[2], normed, "the input of up")
    if kind == "shared":
        assert_near(inputs[3], activated("silu", model.blocks[0].up, normed), "the input of down")
    else:
        assert inputs[3].isnan().all()


@on_each_device
def test_a_long_prompt_needs_no_more_room_for_its_experts(backend):
    def growth(kind):
        handle = Mixture(backend, 2, 8, layers=1, kinds=(kind,), experts=8, top_k=8, expert_inner=512).handle
        return backend.op.workspace_size(handle, 2**20) - backend.op.workspace_size(handle, 2**13)

    assert growth("shared") == growth("dense")
