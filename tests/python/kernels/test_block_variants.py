"""What Gemma 3, Phi-3 and Granite add to a Llama block: each alone, and together in every kind of step."""

import instruction_sets
import pytest
import torch
from matrices import TYPES, Matrix, only_on_gpu, random_matrix
from test_decoding import GPU_PATHS
from test_forward import GIVEN, Served
from test_gather import Irregular
from transformer import AMPLITUDE, GEMMA, LLAMA, Model, Scales

pytestmark = pytest.mark.usefixtures("one_thread")

# For what the CPU does outside the code of an instruction set.
once_a_device = pytest.mark.parametrize("backend", ["baseline", GPU_PATHS[0]], indirect=True)

GRANITE = LLAMA | {"scales": Scales(inputs=3, residual=0.22, logits=1 / 8), "biases": True}
PHI = LLAMA | {"split": False, "fused_gate": True, "rotated": 24}
FAMILIES = {"gemma": GEMMA | {"scales": Scales(table=11.3)}, "granite": GRANITE, "phi": PHI}
# Each with whether the resident kernel takes it.
FEATURES = {
    "offset norms": ({"offset_norms": True, "head_norms": True}, False),
    "output norms": ({"output_norms": True}, False),
    "scaled output norms": ({"output_norms": True, "scales": Scales(residual=-0.3)}, False),
    "scales": (GRANITE, True),
    "local rope": ({"local_rope": True, "windows": (5, 0)}, False),
    "local rope in every layer": ({"local_rope": True, "windows": (5,)}, True),
    "partial rope": ({"rotated": 24, "head_norms": True}, True),
    "partial rope of three pairs": ({"rotated": 6}, False),
    "fused gate": ({"fused_gate": True, "biases": True}, True),
}
# Through a GPU's resident kernel or graph, each form of its GEMV, and its GEMM.
STEPS = [(1, 1), (3, 1), (1, 7), (2, 35)]


@pytest.mark.parametrize("backend", [*instruction_sets.COMPILED, *GPU_PATHS], indirect=True)
@pytest.mark.parametrize("feature", FEATURES)
def test_each_alone(backend, feature):
    options, is_resident = FEATURES[feature]
    model = Model(backend, 4, 32, torch.float16, key_heads=2, inner=96, persistent=is_resident, **LLAMA | options)
    for sequences, queries in STEPS:
        model.check_random(sequences, queries, 9)


@once_a_device
@pytest.mark.parametrize("kind", [{}, {"offset": 1}, {"orders": (1, 2, 0)}], ids=["odd", "unaligned", "reordered"])
def test_all_together_in_the_slow_kernels(backend, kind):
    options = GEMMA | {"rotated": 4, "scales": GRANITE["scales"], "width": 37, "inner": 51} | kind
    for output_norms in (False, True):
        model = (Irregular if "orders" in kind else Model)(backend, 3, 10, **options | {"output_norms": output_norms})
        for sequences, queries in STEPS[::3]:
            model.check_random(sequences, queries, 9)


@once_a_device
@pytest.mark.parametrize("storage", [*TYPES, "int4_zero_point/64"], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_paged_steps(backend, family, storage):
    model = Model(backend, 4, 32, storage, key_heads=2, inner=192, sharpness=0.5, centred=True, **FAMILIES[family])
    served = Served(model, cache_type=model.dtype, cap=2 if family == "gemma" else 0)
    served.check({"a": 70, "b": 3}, row_count=5)
    served.check({"b": 1, "a": 11})
    # A GPU replays a graph from the fourth on.
    for _ in range(5 if backend.device == "cuda" else 1):
        served.check({"a": 1, "b": 1})


@only_on_gpu
@pytest.mark.parametrize("storage", TYPES[1:], ids=str)
@pytest.mark.parametrize("output_norms", [False, True])
def test_a_wide_model_through_split_k_and_fused_norms(backend, storage, output_norms):
    options = GEMMA | GRANITE | {"output_norms": output_norms, "width": 4352, "inner": 2048, "sharpness": 0.5}
    served = Served(Model(backend, 4, 256, storage, key_heads=1, rotated=192, **options), cache_type=storage)
    served.check({"a": 150} | dict.fromkeys(range(20), 2))
    for batch in (1, 4, 12, 20):
        served.check(dict.fromkeys(range(batch), 1))


@once_a_device
@pytest.mark.parametrize("storage", [torch.bfloat16, "int8", "int4_zero_point/32", "fp6_e3m2"], ids=str)
def test_rows_of_a_matrix(backend, storage):
    matrix = random_matrix(backend, storage, 50, 136, torch.float16)
    x = torch.eye(136, device=backend.device)
    out = x.new_empty(136, 20)
    backend.op.multiply(x, backend.op.rows_of(backend.op.rows_of(matrix.handle, 3, 47), 4, 20), out)
    torch.testing.assert_close(out.double(), matrix(x.double())[:, 7:27], rtol=1e-4, atol=1e-4)


@once_a_device
def test_the_tables_scale_is_rounded_and_spares_given_embeddings(backend):
    served = Served(Model(backend, 2, 16, scales=Scales(table=3072**0.5, inputs=12), **LLAMA), cache_type=TYPES[2])
    inputs, batch = served.arguments({"a": 2})
    inputs[0][1], inputs[2] = GIVEN, served.model.tokens(1, 2)[0]
    found = inputs[2].new_empty(2, 2, 32)
    parts = served.op.inputs(*inputs), served.op.batch(*batch), served.cache
    no_logits = served.ints([]), found.new_empty(0, len(served.head.weight)), []
    served.op.forward_with_states(served.handle, *parts, *no_logits, served.workspace, None, found)
    torch.testing.assert_close(found[0, 0], (55.5 * 12 * served.tables[0].weight[inputs[0][0]]).float())
    torch.testing.assert_close(found[0, 1], 12 * inputs[2][1])


@once_a_device
@pytest.mark.parametrize("queries", [1, 30])
def test_a_hybrid_step_with_two_ropes(backend, queries):
    model = Model(backend, 2, 32, layers=3, **GEMMA)
    x, whole = model.tokens(2, queries), model.cache(2, 30, queries)
    caches, out = [whole[1:2].clone(), whole[::2, ..., 10:, :].clone()], torch.empty_like(x)
    rope = (model.positions(x, 30), model.frequencies, AMPLITUDE)
    backend.op.hybrid_step(
        model.handle, x, *rope, caches, [30, 20], [None] * 2, model.workspace(2 * queries), out, None
    )
    model.check(x, whole, 30)
    torch.testing.assert_close(out, model.step(x, whole, 30)[0], rtol=1e-4, atol=1e-4)


@once_a_device
@pytest.mark.parametrize("family", FAMILIES)
def test_a_traced_block(backend, family):
    model = Model(backend, 2, 32, layers=1, **FAMILIES[family])
    (block,), x, cache = model.blocks, model.tokens(2, 30), model.cache(2, 0, 30)
    stream, traced = x.clone(), [x.new_empty(60, width) for width in (64, 64, 64, model.inner)]
    rope = (model.positions(x, 0), model.frequencies, AMPLITUDE)
    backend.op.trace_block(model.handle, stream, *rope, cache, model.workspace(60), traced)
    x = x.double() * model.scales.inputs
    qkv, attended, up, inner = (each.view(2, 30, -1).double() for each in traced)
    middle = x + model.added(block, 0, block.output(attended))
    expected = model.reference(block, x, cache[0], 0, None)[0]
    found = [qkv, up, middle + model.added(block, 1, block.down(inner)), stream.double()]
    torch.testing.assert_close(
        found, [block.attention_norm(x), block.mlp_norm(middle), expected, expected], rtol=2e-4, atol=2e-4
    )


class Overflowing(Model):
    """All that float16 need not store passes its range: only the keys, the values and the final state fit."""

    def norm(self, width, rms, dtype=None):
        is_head_or_final = width == self.head_size or hasattr(self, "blocks")
        weight = (self.random(width).clamp(-2, 2) / 8 + 1) * (1 if is_head_or_final else 40000)
        norm = super().norm(width, rms)
        norm.handle, norm.weight = self.backend.op.offset_rms_norm(weight, 1e-5), 1 + weight.double()
        return norm

    def block(self, window):
        block = super().block(window)
        weight = (block.qkv[2].weight / 16).half()
        block.qkv[2] = Matrix(self.backend.op.matrix(weight, None), weight.double(), None)
        return block


@pytest.mark.parametrize("storage", [torch.float16, "fp8_e4m3"], ids=str)
def test_a_float16_model_whose_values_pass_its_range(backend, storage):
    shape = {"key_heads": 1, "width": 256, "inner": 512, "sharpness": 0.5, "dtype": torch.float16}
    model = Overflowing(backend, 2, 64, storage, **shape, **GEMMA)
    served, block = Served(model, cache_type=torch.float16), model.blocks[0]
    x = model.tokens(1, 9).double()
    gate, up = (matrix(block.mlp_norm(x)) for matrix in block.up)
    for values in (block.attention_norm(x), block.qkv[0](block.attention_norm(x)), gate, block.down(gate * up)):
        assert values.half().isinf().any()
    out, _ = model.step(x.half(), model.cache(1, 0, 9, torch.float16), 0, keep_inputs=False)
    expected, inputs = model.step(x.half().float(), model.cache(1, 0, 9, torch.float16), 0)
    assert inputs[1].half().isinf().any()
    torch.testing.assert_close(out.float(), expected, rtol=0, atol=0.02)
    served.check({"a": 90} | dict.fromkeys(range(20), 1))
    for batch in (1, 7, 20):
        served.check(dict.fromkeys(range(batch), 1))
