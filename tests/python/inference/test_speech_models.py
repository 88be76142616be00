"""The ways in which XTTS, Tortoise, IndexTTS and CosyVoice set up and call their language models."""

import pytest
import torch

import opsmith

from .families import TRANSFORMERS, for_families
from .helpers import (
    CACHE,
    MatrixProducts,
    Pair,
    accelerate,
    assert_as_accurate_as_stock,
    assert_close,
    generate,
    left_padded,
    reference_copy,
    round_weights,
    tiny_model,
    tokens,
)
from .speech_model import START_CODE, STOP_CODE, WIDTH, SpeechModel

CODES = {"bos_token_id": START_CODE, "eos_token_id": STOP_CODE, "pad_token_id": STOP_CODE, "max_new_tokens": 12}
SAMPLING = {"do_sample": True, "temperature": 0.75, "top_k": 50, "top_p": 0.85, "repetition_penalty": 10.0}


def prefix(rows, device):
    return torch.randn(rows, 20, WIDTH, generator=torch.Generator().manual_seed(0)).to(device)


def stream(model, device):
    return model.decoder.stream(model.decoder.store_prefix(prefix(1, device)), count=12)


@pytest.fixture
def xtts(device):
    """Accelerated on the CPU as fp32 over fp16-rounded weights; `wte` and the device come afterwards."""
    model = SpeechModel()
    stock = round_weights(reference_copy(model), torch.float16)
    pair = Pair(stock, model, opsmith.init_inference(model.decoder.half(), dtype=torch.float32))
    pair.change_both(lambda model: setattr(model.gpt, "wte", model.code_embedding))
    pair.change_both(lambda model: model.to(device))
    return pair


@pytest.mark.parametrize(
    "options",
    [
        pytest.param(SAMPLING, id="xtts"),
        pytest.param({**SAMPLING, "num_beams": 3}, id="indextts"),
        pytest.param({**SAMPLING, "num_return_sequences": 4, "use_cache": False}, id="tortoise"),
    ],
)
def test_generate_on_a_left_padded_batch(xtts, device, options):
    _, mask = left_padded([0, 6], 21, device)

    def speak(model):
        ids = model.decoder.store_prefix(prefix(2, device))
        return generate(model.decoder, ids, attention_mask=mask, **CODES, **options)

    xtts.assert_agree(speak)


def test_engine_generate_goes_through_the_wrappers_forward(xtts, device):
    ids = xtts.stock.decoder.store_prefix(prefix(1, device))
    xtts.fast.decoder.store_prefix(prefix(1, device))
    assert_close(
        generate(xtts.engine, ids, **CODES, **SAMPLING), generate(xtts.stock.decoder, ids, **CODES, **SAMPLING)
    )


def test_streaming(xtts, device):
    xtts.assert_agree(lambda model: list(stream(model, device)))


def test_a_streaming_step_leaves_torch_no_matrix_product(xtts, device):
    codes = stream(xtts.fast, device)
    next(codes)
    with MatrixProducts() as products:
        next(codes)
    assert products.seen == []


def test_latent_passes_in_the_middle_of_a_stream(xtts, device):
    def interrupt(model):
        return [(item, model.latents(prefix(1, device), tokens(1, 9, device))) for item in stream(model, device)]

    xtts.assert_agree(interrupt)


def test_a_latent_pass_needs_no_token_table(xtts, device):
    xtts.change_both(lambda model: delattr(model.gpt, "wte"))
    xtts.assert_agree(lambda model: model.latents(prefix(1, device), tokens(1, 9, device)))


def test_a_new_wrapper_around_the_same_gpt2_stays_fast(xtts, device):
    xtts.change_both(SpeechModel.build_decoder)
    xtts.assert_agree(lambda model: list(stream(model, device)))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_16_bit_weights_under_autocast_with_fp32_positions(dtype):
    """`wpe`'s fp32 zeros widen the input, so fp32 activations meet 16-bit weights. Stock runs this only on a GPU."""
    device = "cuda"
    model = SpeechModel().to(device, dtype)
    stock = reference_copy(model)
    opsmith.init_inference(model.decoder)
    codes, embeds = tokens(2, 9, device), prefix(2, device).to(dtype)
    exact = reference_copy(stock).double().latents(embeds.double(), codes)
    with torch.autocast(device, dtype):
        assert_as_accurate_as_stock(model.latents(embeds, codes), stock.latents(embeds, codes), exact)


def speak_as_cosyvoice(model, device):
    """Embeddings in, the last hidden state out, and a mask of one column once there is a cache.

    Since transformers 4.53 that hides the cache, so CosyVoice's users patch in a whole mask.
    """
    x, cache, states = prefix(1, device), None, []
    for length in range(20, 24):
        mask = torch.ones(1, x.shape[1] if TRANSFORMERS.release < (4, 53) else length, dtype=torch.bool, device=device)
        output = model(
            inputs_embeds=x, attention_mask=mask, output_hidden_states=True, use_cache=True, **{CACHE: cache}
        )
        x, cache = output.hidden_states[-1][:, -1:], output[CACHE]
        states.append(x)
    return states


@for_families("Qwen2")
def test_cosyvoices_calls_need_no_head(device, family):
    pair = accelerate(tiny_model(device, family=family, use_sliding_window=False, sliding_window=None))
    expected = speak_as_cosyvoice(pair.stock, device)
    assert_close(speak_as_cosyvoice(pair.fast, device), expected)
    pair.fast.lm_head = torch.nn.Identity()
    assert_close(speak_as_cosyvoice(pair.fast, device), expected)
    assert (sum(pair.engine.stats()["blocks"].values()), pair.engine.stats()["fallbacks"]) == (8, {})
