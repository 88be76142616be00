"""A call that cannot be served is a clear error, and the model works afterwards."""

import contextlib
import gc

import pytest
import torch

from .families import POSITIONS, also_for, part_of
from .helpers import (
    accelerate,
    assert_close,
    decode,
    left_padded,
    needs_transformers,
    step,
    tiny_model,
    tokens,
)


def raises_too_long():
    """Stock fails with an IndexError on the CPU, and with a device assertion that ends all use of the GPU."""
    return pytest.raises(ValueError, match=str(POSITIONS))


@contextlib.contextmanager
def gpu_memory_to_spare(spare_bytes):
    gc.collect()
    torch.cuda.empty_cache()
    total = torch.cuda.get_device_properties(0).total_memory
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare_bytes) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_too_long_a_prompt(pair, device):
    with raises_too_long():
        pair.fast(tokens(1, POSITIONS + 1, device))
    pair.assert_decodes_like_stock()


def test_too_many_new_tokens_leave_the_cache_usable(pair, device):
    ids = tokens(2, POSITIONS, device)
    _, cache = step(pair.fast, ids[:, :-1])
    with raises_too_long():
        step(pair.fast, ids[:, -2:], cache)
    last, cache = step(pair.fast, ids[:, -1:], cache)
    assert_close(last, pair.stock(ids).logits[:, -1:])
    with raises_too_long():
        step(pair.fast, ids[:, -1:], cache)


@pytest.mark.parametrize("loop", ["engine", "fast"])
def test_generating_past_the_last_position(pair, device, loop):
    ids = tokens(1, POSITIONS - 3, device)
    generator = getattr(pair, loop)
    with raises_too_long():
        generator.generate(ids, max_new_tokens=5)
    # The last token is never fed back, so it needs no position.
    assert_close(generator.generate(ids, max_new_tokens=4), pair.stock.generate(ids, max_new_tokens=4))


@needs_transformers("4.52", "attention without a table of n_positions rows")
def test_padding_does_not_count_as_positions(pair, device):
    ids, mask = left_padded([10, 12], POSITIONS + 4, device)
    pair.assert_agree(lambda model: decode(model, ids, POSITIONS + 1, mask)[mask.bool()])


@also_for("Llama")
def test_neither_or_both_of_ids_and_embeddings(pair, device):
    ids = tokens(1, 3, device)
    for inputs in [{}, {"input_ids": ids, "inputs_embeds": part_of(pair.stock, "wte")(ids)}]:
        with pytest.raises(ValueError, match="inputs_embeds"):
            pair.fast(**inputs)
    pair.assert_decodes_like_stock()


@also_for("Llama")
def test_embeddings_of_the_wrong_width(pair, device):
    with pytest.raises((ValueError, RuntimeError)):
        pair.fast(inputs_embeds=torch.zeros(1, 3, 48, device=device))
    pair.assert_decodes_like_stock()


@also_for("Llama")
def test_a_cache_of_another_batch_size(pair, device):
    _, cache = step(pair.fast, tokens(2, 4, device))
    with pytest.raises((ValueError, RuntimeError)):
        step(pair.fast, tokens(3, 1, device), cache)
    pair.assert_decodes_like_stock()


@pytest.mark.parametrize("token", [-1, 10**6])
@also_for("Llama")
def test_a_token_outside_the_vocabulary_on_the_cpu(family, token):
    pair = accelerate(tiny_model("cpu", family=family))
    for call in (pair.fast, lambda ids: pair.engine.generate(ids, max_new_tokens=2)):
        with pytest.raises((IndexError, ValueError)):
            call(torch.tensor([[3, token]]))
    pair.assert_decodes_like_stock()


@pytest.mark.gpu
@also_for("Llama")
def test_too_little_gpu_memory(family):
    sizes = {"max_position_embeddings": 1024, "num_hidden_layers": 8, "num_key_value_heads": 4}
    pair = accelerate(tiny_model("cuda", family=family, **sizes))
    ids = tokens(128, 1000, "cuda")
    _, cache = step(pair.fast, ids[:, :4])
    # The embeddings fit (33 MB a tensor) and the cache does not (524 MB).
    with gpu_memory_to_spare(200 * 2**20):
        with pytest.raises(torch.cuda.OutOfMemoryError):
            step(pair.fast, ids[:, 4:], cache)
        with pytest.raises(torch.cuda.OutOfMemoryError):
            pair.engine.generate(ids, max_new_tokens=4)
    assert_close(step(pair.fast, ids[:, 4:5], cache)[0], pair.stock(ids[:, :5]).logits[:, 4:])
    assert_close(
        pair.engine.generate(ids[:2, :5], max_new_tokens=6), pair.stock.generate(ids[:2, :5], max_new_tokens=6)
    )
