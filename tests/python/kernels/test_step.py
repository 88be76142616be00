"""`step` on GPT-2's blocks, against a float64 transformer written out in torch."""

import instruction_sets
import pytest
import torch
from matrices import TYPES
from transformer import ACTIVATIONS, LLAMA, Model

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize(("heads", "head_size"), [(3, 7), (5, 8), (2, 36), (2, 64), (1, 80), (1, 160), (1, 264)])
def test_head_sizes_and_context_lengths(backend, dtype, heads, head_size):
    model = Model(backend, heads, head_size, dtype)
    for sequences, queries, past in [
        (1, 1, 0),
        (1, 1, 1),
        (2, 1, 255),
        (1, 1, 300),
        (3, 3, 70),
        (1, 37, 5),
        (2, 2, 1500),
    ]:
        model.check_random(sequences, queries, past, cache_type=dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("heads", [16, 25, 34])
def test_wide_models(backend, dtype, heads):
    model = Model(backend, heads, 64, dtype, layers=1, inner=264, column_major=(heads == 25,))
    for sequences in (1, 3, 11):
        model.check_random(sequences, 1, 9)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, activation):
    Model(backend, 2, 16, activation=activation).check_random(2, 2, 3)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("family", [{}, LLAMA | {"head_norms": True}], ids=["gpt2", "qwen3"])
@pytest.mark.parametrize("column_major", [(True,), (True, False), (False,)], ids=["columns", "mixed", "rows"])
def test_tensors_in_either_layout_at_any_address(backend, dtype, family, column_major):
    for offset in (0, 1, 4):
        persistent = not any(column_major) and offset * torch.finfo(dtype).bits % 128 == 0
        options = {"column_major": column_major, "offset": offset, "persistent": persistent}
        model = Model(backend, 2, 32, dtype, inner=224, **options, **family)
        for sequences, queries in [(1, 1), (3, 1), (2, 19)]:
            model.check_random(sequences, queries, 5)


@pytest.mark.parametrize("which", range(14))
def test_one_column_major_matrix_among_row_major_ones(backend, which):
    """Were it read as the others are, by the resident kernel or with the rest of its list, it would be scrambled."""
    layouts = tuple(index == which for index in range(14))
    model = Model(
        backend, 2, 32, torch.float16, inner=64, column_major=layouts, persistent=True, most_decodes=0, **LLAMA
    )
    for sequences in (1, 2):
        model.check_random(sequences, 1, 5)


@pytest.mark.parametrize("activation", ["gelu_tanh", "quick_gelu", "silu"])
def test_activations_far_from_zero(backend, activation):
    """The exponential overflows on one side."""
    model = Model(backend, 2, 16, activation=activation, layers=1)
    (up,) = model.blocks[0].up
    up.bias[:6] = torch.tensor([-1e20, -1e4, -90, -12, 12, 90])
    model.check_random(2, 1, 3)


@pytest.mark.parametrize("head_size", [10, 32])
@pytest.mark.parametrize("past", [0, 40, 900])
@pytest.mark.parametrize("kind", [torch.int64, torch.bool, torch.float32])
def test_masks(backend, head_size, past, kind):
    model = Model(backend, 2, head_size, torch.float16)
    model.check_random(3, 4, past, model.mask(kind, 3, 4, past))


@pytest.mark.parametrize("dtype", TYPES[:2])
def test_residual_streams_with_outliers_and_offsets(backend, dtype):
    model = Model(backend, 4, 64, dtype)
    for sequences in (1, 8):
        x = model.random(sequences, 1, model.width, dtype=torch.float32)
        model.check(x + 30, model.cache(sequences, 5, 1), 5)
        x[..., 0] = 4000
        model.check(x, model.cache(sequences, 5, 1), 5)


def test_one_workspace_serves_other_caches_positions_and_batches(backend):
    """On a GPU a step that comes again replays a graph, and these are enough to evict some."""
    model = Model(backend, 2, 64, torch.float16)
    most = 80 if backend.device == "cuda" else 4
    workspace = model.workspace(most)
    for sequences, past in [(1, 3), (1, 700), (2, 3), (2, 700), *((count, 9) for count in range(3, most)), (2, 5)]:
        for later in range(6 if backend.device == "cuda" else 2):
            model.check(model.tokens(sequences), model.cache(sequences, past + later, 3), past + later, None, workspace)


def test_steps_repeat_bit_for_bit(backend):
    model = Model(backend, 4, 64, torch.float16, layers=6)
    x, cache = model.random(2, 1, model.width, dtype=torch.float32), model.cache(2, 1200, 1)
    workspace = model.workspace(2)
    outputs = [model.step(x, cache, 1200, workspace=workspace)[0] for _ in range(20)]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("backend", instruction_sets.COMPILED, indirect=True)
@pytest.mark.parametrize(("column_major", "queries"), [(False, 3), (True, 1), (True, 3), (True, 20)])
def test_the_number_of_threads_changes_nothing(backend, set_num_threads, column_major, queries):
    model = Model(backend, 5, 50, inner=1003, column_major=(column_major,))
    x, cache = model.random(2, queries, model.width), model.cache(2, 90, queries)
    outputs = []
    for threads in (1, 2, 3, 16):
        set_num_threads(threads)
        outputs.append(model.step(x, cache, 90)[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
@pytest.mark.parametrize("column_major", [False, True])
def test_a_step_can_be_captured(backend, column_major):
    model = Model(backend, 2, 64, torch.float16, column_major=(column_major,))
    x, cache = model.random(1, 1, model.width), model.cache(1, 30, 1)
    model.step(x, cache, 30)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed, _ = model.step(x, cache, 30)
    x.normal_()
    graph.replay()
    assert torch.equal(replayed, model.step(x, cache, 30)[0])


def test_step_refuses_bad_arguments(backend):
    model = Model(backend, 2, 8)
    x, cache = model.random(2, 3, 16), model.cache(2, 4, 3)
    before = cache.clone()
    for arguments, message in [
        ((x, cache, 5), "room for 7 positions"),
        ((x, cache, -1), "room for 7 positions"),
        ((x[:1], cache, 4), "axis 2 of cache"),
        ((x[..., :8], cache, 4), "axis 2 of x"),
        ((x, cache, 4, torch.ones(2, 6, dtype=torch.bool, device=x.device)), "must cover 7 positions"),
        ((x, cache, 4, torch.ones(2, 7, dtype=torch.int32, device=x.device)), "mask must be bool"),
        ((x, cache, 4, None, model.workspace(1)), "workspace must hold"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.step(*arguments)
    torch.testing.assert_close(cache, before, rtol=0, atol=0, equal_nan=True)
    with pytest.raises(ValueError, match="activation must be"):
        Model(backend, 2, 8, activation="mish")
