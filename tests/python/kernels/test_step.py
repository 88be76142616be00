"""`step` against a float64 transformer written out in torch."""

from dataclasses import dataclass

import pytest
import torch
from torch.nn import functional

TYPES = [torch.float32, torch.float16, torch.bfloat16]
ACTIVATIONS = {
    "identity": lambda x: x,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "gelu": functional.gelu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": functional.relu,
    "silu": functional.silu,
}


@dataclass
class Model:
    backend: object
    heads: int
    head_size: int
    dtype: torch.dtype = torch.float32
    activation: str = "gelu_tanh"
    layers: int = 2
    inner: int = 72

    def __post_init__(self):
        self.width = width = self.heads * self.head_size
        self.scale = 2 / self.head_size**0.5
        op = self.backend.op

        def norm():
            return self.random(width) / 4 + 1, self.random(width) / 4

        def linear(rows, columns):
            return self.random(rows, columns) / columns**0.5, self.random(rows) / 4

        self.attentions = [(norm(), linear(3 * width, width), linear(width, width)) for _ in range(self.layers)]
        self.mlps = [(norm(), linear(self.inner, width), linear(width, self.inner)) for _ in range(self.layers)]
        self.final = norm()
        self.handle = op.stack(
            [
                op.attention_layer(op.layer_norm(*n, 1e-5), *a, *b, self.heads, self.scale)
                for n, a, b in self.attentions
            ],
            [op.mlp_layer(op.layer_norm(*n, 1e-5), *a, *b, self.activation) for n, a, b in self.mlps],
            op.layer_norm(*self.final, 1e-5),
        )

    def random(self, *shape, dtype=None):
        return torch.randn(shape, device=self.backend.device).to(dtype or self.dtype)

    def cache(self, sequences, past, room, dtype=torch.float32):
        """NaN in the unused part shows any read of it."""
        cache = self.random(self.layers, 2, sequences, self.heads, past + room, self.head_size, dtype=dtype)
        cache[..., past:, :] = torch.nan
        return cache

    def workspace(self, tokens):
        return torch.full((self.backend.op.workspace_size(self.handle, tokens),), torch.nan, device=self.backend.device)

    def step(self, x, cache, past, mask=None, workspace=None):
        out = torch.full_like(x, torch.nan)
        inputs = x.new_full((self.layers, *x.shape), torch.nan)
        workspace = self.workspace(x.shape[0] * x.shape[1]) if workspace is None else workspace
        self.backend.op.step(self.handle, x, cache, past, mask, workspace, out, inputs)
        return out, inputs

    def reference(self, x, cache, past, bias):
        """Attends over the cache that the step left, and returns the keys and values that belong in it."""

        def norm(x, parameters):
            return functional.layer_norm(x, (self.width,), *(each.double() for each in parameters), 1e-5)

        def linear(x, parameters):
            return functional.linear(x, *(each.double() for each in parameters))

        x = x.double()
        inputs, fresh = [], []
        for attention, mlp, layer in zip(self.attentions, self.mlps, cache, strict=True):
            inputs.append(x)
            qkv = linear(norm(x, attention[0]), attention[1]).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
            fresh.append(qkv[1:])
            keys, values = layer[..., : past + x.shape[1], :].double()
            weights = (qkv[0] @ keys.mT * self.scale + bias).softmax(-1).nan_to_num(0)
            x = x + linear((weights @ values).transpose(1, 2).flatten(2), attention[2])
            x = x + linear(ACTIVATIONS[self.activation](linear(norm(x, mlp[0]), mlp[1])), mlp[2])
        return norm(x, self.final), torch.stack(inputs), torch.stack(fresh)

    def check(self, x, cache, past, mask=None, workspace=None):
        before = cache.clone()
        out, inputs = self.step(x, cache, past, mask, workspace)
        total = past + x.shape[1]
        bias = torch.full((x.shape[1], total), -torch.inf, device=x.device).triu(past + 1)
        if mask is not None:
            bias = mask[..., :total] if mask.dim() == 4 else bias.where(mask[:, None, None, :total] != 0, -torch.inf)
        expected, expected_inputs, fresh = self.reference(x, cache, past, bias)
        close = {"rtol": 2e-4, "atol": 2e-4}
        torch.testing.assert_close(out.double(), expected, **close)
        torch.testing.assert_close(inputs.double(), expected_inputs, **close)
        rounding = max(torch.finfo(cache.dtype).eps, 2e-4)
        torch.testing.assert_close(cache[..., past:total, :].double(), fresh, rtol=rounding, atol=2e-4)
        assert torch.equal(cache[..., :past, :], before[..., :past, :])
        assert cache[..., total:, :].isnan().all()

    def check_random(self, sequences, queries, past, mask=None, cache_type=torch.float32):
        x = self.random(sequences, queries, self.width, dtype=torch.float32)
        self.check(x, self.cache(sequences, past, queries + 2, cache_type), past, mask)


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


@pytest.mark.parametrize("head_size", [10, 32])
@pytest.mark.parametrize("past", [0, 40, 900])
@pytest.mark.parametrize("kind", [torch.int64, torch.bool, torch.float32])
def test_masks(backend, head_size, past, kind):
    model = Model(backend, 2, head_size, torch.float16)
    keep = torch.rand(3, 2, 4, past + 6, device=backend.device) < 0.6
    keep[1, ..., : past + 2] = False
    if kind == torch.float32:
        mask = torch.randn_like(keep, dtype=kind).where(keep, -torch.inf)
    else:
        mask = keep[:, 0, 0].to(kind).t().contiguous().t()
    model.check_random(3, 4, past, mask)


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
def test_the_number_of_threads_changes_nothing(backend):
    model = Model(backend, 5, 50, inner=1003)
    x, cache = model.random(2, 3, model.width), model.cache(2, 90, 3)
    usual, outputs = torch.get_num_threads(), []
    for threads in (1, 3, usual):
        torch.set_num_threads(threads)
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
