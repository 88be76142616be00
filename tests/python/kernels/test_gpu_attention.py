"""The edges of the GPU's attention kernels: tiles of rows and keys, padded heads, splits, pages and strides."""

import pytest
import torch
from matrices import TYPES, only_on_gpu
from test_forward import Served
from transformer import LLAMA, MASKS, Model

pytestmark = only_on_gpu

# Queries and pasts around the tiles of 16 to 64 keys and 64 or 128 rows.
PROMPTS = [(1, 17, 0), (2, 64, 0), (1, 129, 63), (3, 33, 130), (1, 300, 1)]


def one_layer(backend, dtype, head_size, group, key_heads=2, **options):
    shape = {"key_heads": key_heads, "width": 64, "inner": 64, "layers": 1}
    return Model(backend, group * key_heads, head_size, dtype, **(shape | LLAMA | options))


def check_prompt(model, sequences, queries, past, mask=None):
    """A 16-bit model's prompts are rounded to its type before the tensor cores."""
    if model.dtype == torch.float32:
        model.check_random(sequences, queries, past, mask)
        return
    x = model.tokens(sequences, queries).to(model.dtype)
    cache = model.cache(sequences, past, queries + 2, model.dtype)
    out, _ = model.step(x, cache, past, mask)
    expected, fresh = model.reference(model.blocks[0], x.double(), cache[0], past, mask)
    expected, rounding = model.final(expected), 3 * torch.finfo(model.dtype).eps
    assert ((out - expected).norm(dim=-1) < rounding * expected.norm(dim=-1)).all(), (sequences, queries, past)
    assert ((cache[0, ..., past:-2, :] - fresh).norm(dim=-1) < rounding * fresh.norm(dim=-1)).all()
    assert cache[..., -2:, :].isnan().all()


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize(
    ("head_size", "group"), [(8, 2), (40, 1), (64, 1), (64, 4), (64, 7), (72, 3), (128, 8), (136, 3), (256, 2)]
)
def test_prompts(backend, dtype, head_size, group):
    model = one_layer(backend, dtype, head_size, group, head_norms=group % 2 == 1)
    for case in PROMPTS:
        check_prompt(model, *case)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("kind", [None, *MASKS], ids=str)
@pytest.mark.parametrize("window", [0, 1, 70])
def test_prompts_under_masks_and_windows(backend, dtype, head_size, kind, window):
    model = one_layer(backend, dtype, head_size, 3, windows=(window,))
    for case in PROMPTS[1:]:
        check_prompt(model, *case, kind and model.mask(kind, *case))


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
def test_the_lowest_float_in_a_mask_is_finite(backend, dtype):
    """A row of nothing else attends to all keys alike, as in torch."""
    model = one_layer(backend, dtype, 64, 2)
    check_prompt(model, 2, 40, 3, model.mask(torch.float32, 2, 40, 3).nan_to_num())


@pytest.mark.parametrize("cache_type", TYPES[1:], ids=str)
@pytest.mark.parametrize("head_size", [24, 128])
def test_a_float32_model_keeps_its_precision_over_a_16_bit_cache(backend, cache_type, head_size):
    model = one_layer(backend, torch.float32, head_size, 4)
    for case in PROMPTS:
        model.check_random(*case, cache_type=cache_type)


@pytest.mark.parametrize("cache_type", TYPES[1:], ids=str)
@pytest.mark.parametrize(("head_size", "group"), [(8, 1), (64, 4), (64, 11), (72, 2), (128, 8)])
@pytest.mark.parametrize("window", [0, 37])
def test_decodes(backend, cache_type, head_size, group, window):
    model = one_layer(backend, torch.float32, head_size, group, windows=(window,))
    for sequences, past in [
        (2, 15),
        (2, 256),
        (80, 15),
        (80, 16),
        (70, 256),
        (2, 3000),
        (300, 0),
        (300, 270),
        (600, 3),
    ]:
        model.check_random(sequences, 1, past, model.mask(MASKS[past % 3], sequences, 1, past), cache_type)
        model.check_random(sequences, 1, past, None, cache_type)


@pytest.mark.parametrize("dtype", TYPES[:2], ids=str)
@pytest.mark.parametrize("head_size", [64, 128, 136])
@pytest.mark.parametrize("layout", ["heads_first", "slots_first", "unaligned"])
@pytest.mark.parametrize("window", [0, 100])
def test_long_and_short_sequences_in_any_layout_of_pages(backend, dtype, head_size, layout, window):
    model = one_layer(backend, dtype, head_size, 4, windows=(window,))
    served = Served(model, 16, dtype, pages=200)
    if layout == "slots_first":
        served.cache = served.cache.transpose(3, 4).contiguous().transpose(3, 4)
    if layout == "unaligned":
        served.cache = torch.nn.functional.pad(served.cache, (1, 0))[..., 1:]
    served.check({"a": 900, "b": 3, "c": 32})
    served.check({"b": 1, "c": 1, "a": 700, "d": 31})
    served.check({"b": 1, "a": 3})
    for _ in range(6):
        served.check({"a": 1, "b": 1, "c": 1, "d": 1})
    served.check({"a": 1})


@pytest.mark.parametrize("page_size", [16, 64])
def test_one_token_after_another_across_pages(backend, page_size):
    served = Served(one_layer(backend, torch.float16, 64, 4, layers=2, windows=(0, 100)), page_size, torch.float16)
    served.check({"a": 120, "b": 3})
    for name in "ab" * 14:
        served.check({name: 1})
