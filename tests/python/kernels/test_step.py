"""`step` on GPT-2's blocks, against a float64 transformer written out in torch."""

import pytest
import torch
from matrices import TYPES
from transformer import ACTIVATIONS, Model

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
    model = Model(backend, heads, 64, dtype, layers=1, inner=264)
    for sequences in (1, 3, 11):
        model.check_random(sequences, 1, 9)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(backend, activation):
    Model(backend, 2, 16, activation=activation).check_random(2, 2, 3)


@pytest.mark.parametrize("dtype", TYPES)
def test_layers_made_from_tensors(backend, dtype):
    model, op = Model(backend, 3, 16, dtype), backend.op

    def tensors(*matrices):
        return [tensor for matrix in matrices for tensor in (matrix.stored, matrix.bias)]

    model.handle = op.stack(
        [op.attention_layer(b.attention_norm.handle, *tensors(*b.qkv, b.output), 3, model.scale) for b in model.blocks],
        [op.mlp_layer(b.mlp_norm.handle, *tensors(*b.up, b.down), model.activation) for b in model.blocks],
        model.final.handle,
    )
    model.check_random(2, 3, 5)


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
    """On a GPU these steps replay graphs, and are enough to evict some."""
    model = Model(backend, 2, 64, torch.float16)
    workspace = model.workspace(20)
    for sequences, past in [(1, 3), (1, 4), (1, 700), (1, 701), *((count, 9) for count in range(2, 21)), (1, 5)]:
        x = model.random(sequences, 1, model.width, dtype=torch.float32)
        model.check(x, model.cache(sequences, past, 3), past, workspace=workspace)


def test_steps_repeat_bit_for_bit(backend):
    model = Model(backend, 4, 64, torch.float16, layers=6)
    x, cache = model.random(2, 1, model.width, dtype=torch.float32), model.cache(2, 1200, 1)
    workspace = model.workspace(2)
    outputs = [model.step(x, cache, 1200, workspace=workspace)[0] for _ in range(20)]
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.parametrize("backend", ["baseline", "avx512"], indirect=True)
def test_the_number_of_threads_changes_nothing(backend, set_num_threads):
    model = Model(backend, 5, 50, inner=1003)
    x, cache = model.random(2, 3, model.width), model.cache(2, 90, 3)
    outputs = []
    for threads in (1, 2, 3):
        set_num_threads(threads)
        outputs.append(model.step(x, cache, 90)[0])
    assert all(torch.equal(output, outputs[0]) for output in outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"], indirect=True)
def test_a_step_can_be_captured(backend):
    model = Model(backend, 2, 64, torch.float16)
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
