"""`generate` on the C++ engine takes and returns what transformers' does."""

import itertools
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteria, StoppingCriteriaList
from transformers.generation.streamers import BaseStreamer

import opsmith
from opsmith.inference import engine_model

from .families import SHAPED_LIKE_LLAMA, TRANSFORMERS, VOCABULARY, also_for, for_families
from .helpers import (
    accelerate,
    assert_close,
    generate,
    generate_in_stock_loop,
    in_our_loop,
    left_padded,
    needs_transformers,
    positions_of,
    skip_unless_stock_computes_in,
    tiny_model,
    tokens,
)

XTTS_SAMPLING = {"do_sample": True, "temperature": 0.75, "top_k": 50, "top_p": 0.85, "repetition_penalty": 10.0}


def describe(options):
    return ",".join(f"{name}={value}" for name, value in options.items()) or "defaults"


def assert_own_loop_agrees(pair, *inputs, **options):
    expected = generate(pair.stock, *inputs, **options)
    with in_our_loop(pair.engine):
        actual = generate(pair.engine, *inputs, **options)
    assert_close(actual, expected)
    return actual


def greedy_continuation(pair, ids):
    return pair.stock.generate(ids, max_new_tokens=12)[:, ids.shape[1] :].tolist()


def set_generation_defaults(pair, **options):
    pair.change_both(lambda model: setattr(model, "generation_config", GenerationConfig(**options)))


def streamer_of(kind, put, end=list):
    streamer = kind()
    streamer.put, streamer.end = put, end
    return streamer


def transcript(generator, kind, *inputs, **options):
    """Reads the tensors only in the end, which shows up a buffer that the loop reused."""
    events = []
    generator.generate(*inputs, streamer=streamer_of(kind, events.append, lambda: events.append(None)), **options)
    return ["end" if ids is None else (ids.device.type, ids.tolist()) for ids in events]


def test_the_default_length(pair, device):
    assert_own_loop_agrees(pair, tokens(2, 5, device))


@pytest.mark.parametrize("options", [{"max_new_tokens": 1}, {"max_new_tokens": 70}, {"max_length": 11}], ids=describe)
def test_lengths(pair, device, options):
    assert_own_loop_agrees(pair, tokens(2, 5, device), **options)


@for_families("Llama")
def test_hundreds_of_tokens_after_padding(family, device):
    """The cache grows several times."""
    pair = accelerate(tiny_model(device, family=family, num_hidden_layers=1, max_position_embeddings=512))
    ids, mask = left_padded([0, 2], 4, device)
    with in_our_loop(pair.engine):
        sequences = pair.engine.generate(ids, attention_mask=mask, max_new_tokens=270)
    mask = torch.cat([mask, mask.new_ones((2, 270))], dim=1)
    logits = pair.stock(sequences, attention_mask=mask, position_ids=positions_of(mask)).logits
    assert_close(sequences[:, 4:], logits[:, 3:-1].argmax(-1))


@for_families("Llama")
def test_prompts_that_take_several_steps_draw_the_stock_tokens(family, device):
    pair = accelerate(tiny_model(device, family=family, num_hidden_layers=1, max_position_embeddings=512))
    ids, mask = left_padded([0, 290, 7] * 7, 300, device)
    assert_own_loop_agrees(pair, ids, attention_mask=mask, max_new_tokens=3, do_sample=True)
    assert sum(pair.engine.stats()["blocks"].values()) > 3


@for_families("Llama")
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6, "top_p": 0.9, "max_length": 17},
        {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05, "min_p": 0.0, "max_new_tokens": 12},
    ],
    ids=["llama", "qwen"],
)
def test_a_chat_models_generation_config(pair, device, options):
    set_generation_defaults(pair, do_sample=True, bos_token_id=1, pad_token_id=0, eos_token_id=[0, 209], **options)
    if "max_length" in options and (5, 0) <= TRANSFORMERS.release < (5, 17):
        pytest.skip("this transformers may take max_length for a number of new tokens")
    assert assert_own_loop_agrees(pair, tokens(2, 5, device)).shape == (2, 17)
    assert_own_loop_agrees(pair, tokens(2, 5, device), max_new_tokens=4, do_sample=False)


def test_max_new_tokens_wins_over_max_length(pair, device):
    assert assert_own_loop_agrees(pair, tokens(1, 5, device), max_length=7, max_new_tokens=6).shape == (1, 11)


@also_for("Mistral")
def test_prompts_and_batches_of_changing_size(pair, device):
    for rows, length in [(1, 1), (70, 3), (2, 40), (17, 2), (1, 1)]:
        assert_own_loop_agrees(pair, tokens(rows, length, device), max_new_tokens=5)


@also_for(*SHAPED_LIKE_LLAMA)
def test_a_tokenizers_output_as_keywords_is_left_unchanged(pair, device):
    ids, mask = left_padded([0, 4, 2], 6, device)
    assert_own_loop_agrees(pair, input_ids=ids, attention_mask=mask, max_new_tokens=10)
    assert_close((ids, mask), left_padded([0, 4, 2], 6, device))


@also_for("Mistral")
def test_a_right_padded_prompt(pair, device):
    ids, mask = left_padded([0, 2], 6, device)
    options = {"attention_mask": mask.flip(1), "max_new_tokens": 6}
    assert_close(generate(pair.engine, ids.flip(1), **options), generate(pair.stock, ids.flip(1), **options))


@also_for("Llama")
def test_padding_inside_a_prompt(pair, device):
    ids, mask = (each.roll(2, 1) for each in left_padded([0, 2], 6, device))
    assert_own_loop_agrees(pair, ids, attention_mask=mask, max_new_tokens=6, repetition_penalty=1.5)


@pytest.mark.parametrize("eos", [0, 1], ids=["pad-is-eos", "pad-is-not-eos"])
@also_for("Llama")
def test_padding_without_a_mask(pair, device, eos):
    ids, _ = left_padded([0, 3], 6, device)
    assert_own_loop_agrees(pair, ids, pad_token_id=0, eos_token_id=eos, max_new_tokens=6)


def test_it_stops_at_the_eos_token(pair, device):
    ids = tokens(1, 5, device)
    eos = greedy_continuation(pair, ids)[0][3]
    assert assert_own_loop_agrees(pair, ids, eos_token_id=eos, max_new_tokens=40).shape[1] <= 9


@pytest.mark.parametrize("pad", [{"pad_token_id": 0}, {}], ids=["pad-given", "pad-defaults-to-eos"])
def test_rows_that_end_at_different_eos_tokens_are_padded(pair, device, pad):
    ids = tokens(2, 5, device)
    first, second = greedy_continuation(pair, ids)
    options = {"attention_mask": torch.ones_like(ids), "eos_token_id": [first[1], second[6]], **pad}
    sequences = assert_own_loop_agrees(pair, ids, max_new_tokens=40, **options)
    assert sequences.shape[1] <= 12
    assert sequences[0, -1] == pad.get("pad_token_id", first[1])


@pytest.mark.parametrize("minimum", [2, 3, 4, 12])
def test_min_new_tokens_holds_back_eos(pair, device, minimum):
    ids = tokens(1, 5, device)
    options = {"eos_token_id": greedy_continuation(pair, ids)[0][3], "pad_token_id": 0, "max_new_tokens": 12}
    assert assert_own_loop_agrees(pair, ids, min_new_tokens=minimum, **options).shape[1] >= 5 + minimum


@also_for("Llama")
def test_a_limit_beyond_the_models_positions_is_fine_if_eos_comes_first(pair, device):
    ids = tokens(1, 5, device)
    assert_own_loop_agrees(pair, ids, eos_token_id=greedy_continuation(pair, ids)[0][3], max_new_tokens=10**12)


@for_families("Llama")
def test_a_limit_beyond_any_memory_is_fine_if_eos_comes_first(family, device):
    pair = accelerate(tiny_model(device, family=family, num_key_value_heads=4, head_dim=64))
    ids = tokens(1, 5, device)
    assert_own_loop_agrees(pair, ids, eos_token_id=greedy_continuation(pair, ids)[0][3], max_new_tokens=sys.maxsize)


@pytest.mark.parametrize("penalty", [0.6, 1.5])
@also_for("Llama")
def test_greedy_with_a_repetition_penalty(pair, device, penalty):
    ids, mask = left_padded([0, 3], 20, device)
    assert_own_loop_agrees(pair, ids, attention_mask=mask, repetition_penalty=penalty, max_new_tokens=20)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"top_k": 0},
        {"top_k": 1},
        {"top_k": 5},
        {"top_k": 2 * VOCABULARY},
        {"temperature": 0.3},
        {"temperature": 2.5, "top_k": 0},
        {"top_p": 0.7, "top_k": 0},
        {"top_p": 1e-6},
        {"repetition_penalty": 1.8},
        pytest.param({"top_k": 0, "top_p": 0.7, "min_p": 0.2}, marks=needs_transformers("4.41", "min_p")),
        {"suppress_tokens": list(range(100)), "begin_suppress_tokens": list(range(100, 200))},
        {"num_return_sequences": 3},
        XTTS_SAMPLING,
    ],
    ids=describe,
)
def test_sampling_draws_the_stock_tokens_from_the_same_seed(pair, device, options):
    assert_own_loop_agrees(pair, tokens(3, 5, device), max_new_tokens=16, **{"do_sample": True, **options})


@pytest.mark.skipif(sys.platform == "win32", reason="MinGW's std::sort orders ties otherwise than torch's")
@pytest.mark.parametrize("top_k", [0, 50])
def test_top_p_cuts_equal_scores_where_stock_does(device, top_k):
    model = tiny_model(device, tie_word_embeddings=False)
    # Each score is one of three elements of the hidden state, so ties are exact in any order of summing.
    model.lm_head.weight.copy_(torch.eye(64)[torch.arange(VOCABULARY) % 3])
    options = {"do_sample": True, "top_k": top_k, "top_p": 0.6, "max_new_tokens": 16}
    assert_own_loop_agrees(accelerate(model), tokens(3, 5, device), **options)


@for_families("Llama")
def test_in_bfloat16_the_cpu_draws_the_tokens_of_transformers_loop(family):
    model = tiny_model("cpu", family=family, vocab_size=20000, num_hidden_layers=1)
    engine = opsmith.init_inference(model, torch.bfloat16)
    ids, options = tokens(8, 1, "cpu"), {"do_sample": True, "temperature": 0.5, "max_new_tokens": 40}
    with in_our_loop(engine):
        assert_close(generate(engine, ids, **options), generate_in_stock_loop(model, ids, **options))


def test_sampling_from_gpt2s_vocabulary(device):
    pair = accelerate(tiny_model(device, vocab_size=50257, n_layer=1))
    assert_own_loop_agrees(pair, tokens(2, 5, device), max_new_tokens=8, **XTTS_SAMPLING)


def test_each_call_draws_new_samples(pair, device):
    ids = tokens(1, 5, device)
    first = generate(pair.engine, ids, do_sample=True, max_new_tokens=16)
    assert not torch.equal(pair.engine.generate(ids, do_sample=True, max_new_tokens=16), first)


def test_a_stop_token_leaves_the_random_stream_where_stock_leaves_it(pair, device):
    options = {"do_sample": True, "max_new_tokens": 12, "pad_token_id": 0}
    ids = tokens(1, 5, device)
    stop = generate(pair.stock, ids, **options)[0, 8].item()

    def next_draws(model):
        assert generate(model, ids, eos_token_id=stop, **options).shape[1] <= 9
        return torch.rand(4, device=device)

    assert torch.equal(next_draws(pair.engine), next_draws(pair.stock))


@also_for("Llama")
def test_a_dozen_sequences(pair, device):
    assert_own_loop_agrees(pair, tokens(12, 3, device), max_new_tokens=5)


def test_options_do_not_carry_over_to_the_next_call(pair, device):
    for options in [XTTS_SAMPLING, {}, {"do_sample": True, "temperature": 2.0}, {"repetition_penalty": 2.0}, {}]:
        assert_own_loop_agrees(pair, tokens(2, 5, device), max_new_tokens=8, **options)


def test_a_result_survives_the_next_call_and_can_be_edited(pair, device):
    first = pair.engine.generate(tokens(1, 5, device), max_new_tokens=6)
    pair.engine.generate(tokens(1, 5, device, seed=1), max_new_tokens=6)
    assert_close(first.add_(1), pair.stock.generate(tokens(1, 5, device), max_new_tokens=6) + 1)


@pytest.mark.parametrize("rows", [1, 3])
@also_for("Llama")
def test_a_streamer_sees_what_it_sees_from_stock(pair, device, rows):
    ids = tokens(rows, 5, device)
    options = {"eos_token_id": greedy_continuation(pair, ids)[0][3], "pad_token_id": 0, "max_new_tokens": 8}
    expected = transcript(pair.stock, BaseStreamer, ids, **options)
    with in_our_loop(pair.engine):
        assert transcript(pair.engine, BaseStreamer, ids, **options) == expected
        assert transcript(pair.engine, SimpleNamespace, ids, **options) == expected


def test_an_error_in_the_streamer_leaves_the_engine_usable(pair, device):
    streamer = streamer_of(BaseStreamer, mock.Mock(side_effect=[None, None, BrokenPipeError]))
    with pytest.raises(BrokenPipeError):
        pair.engine.generate(tokens(1, 5, device), streamer=streamer, max_new_tokens=8)
    assert_own_loop_agrees(pair, tokens(1, 5, device), max_new_tokens=8)


def failing(error, when):
    allocate = engine_model._allocate

    def fail_or_allocate(device, lent, size, on_host):
        if when():
            raise error
        return allocate(device, lent, size, on_host)

    return mock.patch.object(engine_model, "_allocate", fail_or_allocate)


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.cuda.OutOfMemoryError])
def test_an_error_while_allocating_comes_out_as_it_is(pair, device, error):
    calls = itertools.count()
    with failing(error, lambda: next(calls) == 1), pytest.raises(error):
        pair.engine.generate(tokens(1, 5, device), max_new_tokens=8)
    assert_own_loop_agrees(pair, tokens(1, 5, device), max_new_tokens=8)


def test_the_cache_does_without_room_to_spare(pair, device):
    calls = itertools.count()
    with failing(torch.cuda.OutOfMemoryError, lambda: next(calls) == 0):
        assert_own_loop_agrees(pair, tokens(1, 5, device), do_sample=True, max_new_tokens=40)


@pytest.mark.parametrize("beams", [1, pytest.param(2, marks=needs_transformers("4.41", "one method for beams"))])
def test_scores_that_are_no_distribution(pair, device, beams):
    pair.fast.lm_head.weight[0] = torch.nan
    with pytest.raises(RuntimeError, match="cannot sample"):
        pair.engine.generate(tokens(1, 5, device), do_sample=True, num_beams=beams, max_new_tokens=8)


def test_keywords_override_a_generation_config_without_changing_it(pair, device):
    config = GenerationConfig(max_new_tokens=9, **XTTS_SAMPLING)
    original = config.to_dict()
    assert_own_loop_agrees(pair, tokens(2, 5, device), generation_config=config, temperature=2.0)
    assert config.to_dict() == original


def test_the_models_generation_config_gives_the_defaults(pair, device):
    set_generation_defaults(pair, max_new_tokens=7, **XTTS_SAMPLING)
    assert assert_own_loop_agrees(pair, tokens(2, 5, device)).shape == (2, 12)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0},
        {"temperature": -1.0},
        {"top_k": -1},
        {"top_p": -0.5},
        {"repetition_penalty": -1.0},
        {"max_new_tokns": 3},
    ],
    ids=describe,
)
def test_bad_values_are_refused_by_name(pair, device, options):
    [name] = options
    for generator in (pair.stock, pair.engine):
        with pytest.raises(ValueError, match=name.removeprefix("repetition_")):
            generator.generate(tokens(1, 5, device), do_sample=True, max_new_tokens=3, **options)
    assert_own_loop_agrees(pair, tokens(1, 5, device), max_new_tokens=3)


class StopAtNineTokens(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.tensor([input_ids.shape[1] >= 9], device=input_ids.device)


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "typical_p": 0.3},
        {"no_repeat_ngram_size": 1},
        {"forced_eos_token_id": 3},
        {"use_cache": False},
        {"do_sample": True, "top_p": 1.5},
        {"do_sample": True, "top_k": 10**30},
        {"do_sample": True, "temperature": float("inf")},
        {"min_length": 8.0},
        pytest.param({"eos_token_id": 3.0, "pad_token_id": 0.0}, marks=needs_transformers("4.46", "float token ids")),
        {"logits_processor": LogitsProcessorList([lambda ids, scores: -scores])},
        {"stopping_criteria": StoppingCriteriaList([StopAtNineTokens()])},
        {"prefix_allowed_tokens_fn": lambda row, ids: [4, 5, 6]},
    ],
    ids="-".join,
)
def test_other_options(pair, device, options):
    ids = tokens(1, 5, device)
    assert_own_loop_agrees(pair, ids, **{"max_new_tokens": 20, "pad_token_id": 0, **options})


@for_families("Llama")
def test_a_mask_of_other_values_than_0_and_1(pair, device):
    ids, mask = left_padded([0, 2], 6, device)
    options = {"attention_mask": 5 * mask, "max_new_tokens": 8}
    assert_close(pair.engine.generate(ids, **options), pair.stock.generate(ids, **options))


def test_other_options_in_the_models_generation_config_count_too(pair, device):
    set_generation_defaults(pair, suppress_tokens=list(range(150)))
    ids = tokens(1, 5, device)
    assert_close(pair.engine.generate(ids, max_new_tokens=8), pair.stock.generate(ids, max_new_tokens=8))


def test_no_prompt_starts_from_the_bos_token(pair):
    options = {"bos_token_id": 7, "max_new_tokens": 6}
    assert_close(pair.engine.generate(**options), pair.stock.generate(**options))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@also_for("Llama")
def test_in_16_bits_each_greedy_token_is_among_the_exact_best(device, family, dtype):
    """Rounding may swap near ties, so the tokens are scored rather than compared."""
    skip_unless_stock_computes_in(dtype, device)
    pair = accelerate(tiny_model(device, family=family).to(dtype))
    with in_our_loop(pair.engine):
        sequences = pair.engine.generate(tokens(3, 5, device), max_new_tokens=20)
    logits = pair.stock.double()(sequences).logits[:, 4:-1]
    shortfall = logits.amax(-1) - logits.gather(-1, sequences[:, 5:, None])[..., 0]
    assert shortfall.max() <= 8 * torch.finfo(dtype).eps * logits.abs().max()


@also_for("Mistral")
def test_a_pad_that_is_no_token(pair, device):
    ids = tokens(2, 5, device)
    options = {
        "attention_mask": torch.ones_like(ids),
        "max_new_tokens": 8,
        "eos_token_id": greedy_continuation(pair, ids)[0][1],
    }
    expected = generate(pair.stock, ids, pad_token_id=0, **options)
    with in_our_loop(pair.engine):
        actual = generate(pair.engine, ids, pad_token_id=-1, **options)
    assert actual[0, -1] == -1
    assert_close(actual.clamp(min=0), expected)
