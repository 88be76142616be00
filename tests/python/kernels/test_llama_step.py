"""Steps through Llama-shaped blocks, for several tokens at once or in sizes that no fast path takes."""

import instruction_sets
import pytest
import torch
from matrices import COMPACT, STORAGES, TYPES, only_on_gpu
from transformer import ACTIVATIONS, LLAMA, MASKS, Model

pytestmark = pytest.mark.usefixtures("one_thread")

FEATURES = [
    {"rms": True},
    {"biases": False},
    {"split": True},
    {"gated": True},
    {"rotary": True},
    {"head_norms": True},
    {"key_heads": 2},
    {"width": 96},
    {"windows": (3, 0)},
]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: next(iter(feature)))
def test_each_difference_from_gpt2_alone(backend, feature):
    for head_size, storage in [(10, torch.float32), (32, torch.float16)]:
        model = Model(backend, 4, head_size, storage, inner=96, persistent=storage == torch.float16, **feature)
        for sequences, queries in [(1, 1), (2, 3)]:
            model.check_random(sequences, queries, 6)


@pytest.mark.parametrize("storage", STORAGES, ids=str)
@pytest.mark.parametrize(("head_size", "width", "inner"), [(6, 37, 51), (32, 160, 288)])
def test_every_storage(backend, storage, head_size, width, inner):
    options = LLAMA | {"biases": True, "head_norms": True}
    options["persistent"] = width % 32 == 0 and storage != "fp6_e3m2"
    model = Model(backend, 6, head_size, storage, key_heads=2, width=width, inner=inner, **options)
    for sequences, queries, past in [(1, 1, 5), (2, 1, 0), (3, 3, 70), (16, 1, 9), (1, 33, 2)]:
        model.check_random(sequences, queries, past, cache_type=model.dtype)


@pytest.mark.parametrize("group", [1, 2, 3, 4, 5, 7, 8, 16])
@pytest.mark.parametrize(("head_size", "cache_type"), list(zip([22, 64, 128], TYPES, strict=True)), ids=str)
def test_groups_of_heads(backend, group, head_size, cache_type):
    model = Model(backend, 2 * group, head_size, key_heads=2, width=32, layers=1, **LLAMA)
    for sequences, queries, past in [(1, 1, 0), (3, 1, 130), (1, 5, 61), (2, 2, 1100)]:
        model.check_random(sequences, queries, past, cache_type=cache_type)


@pytest.mark.parametrize("kind", [None, *MASKS], ids=str)
@pytest.mark.parametrize("past", [0, 40, 900])
def test_windows_under_each_mask(backend, kind, past):
    windows = (1, 2, 42, 600, 2**40)
    model = Model(backend, 4, 32, torch.float16, key_heads=2, width=32, layers=5, windows=windows, **LLAMA)
    model.check_random(3, 4, past, kind and model.mask(kind, 3, 4, past))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_gates_take_any_activation(backend, activation):
    Model(backend, 2, 16, torch.bfloat16, inner=96, gated=True, activation=activation).check_random(2, 2, 3)


def test_matrices_of_different_kinds_in_one_stack(backend):
    class Mixed(Model):
        def matrix(self, rows, columns):
            self.storage = {(192, 64): "int4", (128, 64): "fp8_e4m3", (64, 128): torch.float16}.get(
                (rows, columns), torch.float32
            )
            return super().matrix(rows, columns)

    model = Mixed(backend, 1, 64, inner=128, gated=True)
    for sequences in (1, 4):
        model.check_random(sequences, 1, 8)


@pytest.mark.parametrize("queries", [1, 3])
def test_distant_positions(backend, queries):
    """A quick sine is far out at such angles."""

    class Distant(Model):
        def positions(self, x, past):
            return super().positions(x, past) + 1_000_000

    Distant(backend, 2, 64, torch.bfloat16, inner=128, persistent=True, **LLAMA).check_random(1, queries, 4)


@only_on_gpu
@pytest.mark.parametrize("storage", COMPACT, ids=str)
def test_model_sized_batches(backend, storage):
    model = Model(backend, 32, 64, storage, key_heads=8, inner=8192, **LLAMA)
    for sequences, past in [(2, 5000), (4, 128), (16, 700), (32, 128), (33, 1)]:
        model.check_random(sequences, 1, past, cache_type=model.dtype)


@pytest.mark.parametrize("storage", COMPACT, ids=str)
@pytest.mark.parametrize("options", [{}, LLAMA], ids=["gpt2", "llama"])
def test_batches_of_a_16_bit_model(backend, storage, options):
    """A GPU rounds the inputs of their products to 16 bits, as the stock model does."""
    model = Model(backend, 4, 32, storage, width=416, inner=1056, layers=1, **options)
    for sequences in (9, 16, 33):
        x, cache = model.tokens(sequences).to(model.dtype), model.cache(sequences, 5, 1, model.dtype)
        out, _ = model.step(x, cache, 5)
        expected = model.final(model.reference(model.blocks[0], x.double(), cache[0], 5, None)[0])
        assert ((out - expected).norm(dim=-1) < 2 * torch.finfo(model.dtype).eps * expected.norm(dim=-1)).all()


@pytest.mark.parametrize("options", [{}, LLAMA], ids=["gpt2", "llama"])
def test_a_batch_of_very_wide_rows(backend, options):
    Model(backend, 2, 32, torch.float16, width=8352, inner=96, layers=1, **options).check_random(9, 1, 3)


@pytest.mark.parametrize("backend", instruction_sets.COMPILED, indirect=True)
@pytest.mark.parametrize("storage", [torch.bfloat16, "int4"], ids=str)
def test_the_number_of_threads_changes_nothing(backend, storage, set_num_threads):
    model = Model(backend, 6, 50, storage, key_heads=2, inner=403, layers=1, **LLAMA)
    for queries, past in [(1, 2000), (3, 90)]:
        x, cache = model.tokens(1, queries), model.cache(1, past, queries)
        outputs = []
        for threads in (1, 2, 5):
            set_num_threads(threads)
            outputs.append(model.step(x, cache, past)[0])
        assert all(torch.equal(output, outputs[0]) for output in outputs)
