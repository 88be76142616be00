"""transformers' loop around the kernels gives the stock tokens with every decoding strategy."""

import pytest
import torch

from .families import also_for, part_of
from .helpers import CACHE, accelerate, left_padded, needs_transformers, tiny_model, tokens
from .helpers import generate_in_stock_loop as generate


@also_for("Llama", "Qwen3")
def test_greedy(pair, device):
    sequence = pair.assert_agree(lambda model: generate(model, tokens(1, 5, device), max_new_tokens=40))
    assert len(sequence[0, 5:].unique()) >= 12, "a model that repeats itself makes the comparisons of tokens weak"


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, id="greedy"),
        pytest.param({"use_cache": False}, id="no-cache"),
        pytest.param({"do_sample": True, "top_p": 0.9}, id="sampling"),
        pytest.param({"do_sample": True, "num_return_sequences": 16}, id="several-sequences"),
        pytest.param({"num_beams": 3}, id="beams"),
        pytest.param({"num_beams": 4, "num_return_sequences": 2}, id="several-beams-returned"),
        pytest.param({"num_beams": 3, "do_sample": True}, id="sampled-beams"),
        pytest.param({"num_beams": 3, "use_cache": False}, id="beams-without-cache"),
        pytest.param(
            {"cache_implementation": "static", "disable_compile": True},
            id="static-cache",
            marks=needs_transformers("4.52", "StaticCache in GPT-2"),
        ),
    ],
)
@also_for("Qwen2")
def test_a_left_padded_batch(pair, device, options):
    ids, mask = left_padded([0, 4, 2], 6, device)
    pair.assert_agree(
        lambda model: generate(model, ids, attention_mask=mask, pad_token_id=0, max_new_tokens=10, **options)
    )


@also_for("Llama")
def test_inputs_embeds(pair, device):
    embeds = part_of(pair.stock, "wte")(tokens(2, 5, device))
    mask = torch.ones(2, 5, dtype=torch.long, device=device)
    options = {"inputs_embeds": embeds, "attention_mask": mask, "bos_token_id": 1, "pad_token_id": 0}
    pair.assert_agree(lambda model: generate(model, max_new_tokens=8, **options))


@also_for("Llama")
def test_scores_and_hidden_states(pair, device):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_hidden_states": True}

    def everything_returned(model):
        output = generate(model, tokens(2, 5, device), max_new_tokens=5, **options)
        return output.sequences, output.scores, output.hidden_states

    pair.assert_agree(everything_returned)


@needs_transformers("4.39", "a cache in generate's output")
@also_for("Qwen2")
def test_a_second_turn_on_the_returned_cache(pair, device):
    def two_turns(model):
        first = generate(model, tokens(1, 5, device), max_new_tokens=4, return_dict_in_generate=True)
        conversation = torch.cat([first.sequences, tokens(1, 3, device, seed=1)], dim=1)
        return generate(model, conversation, max_new_tokens=6, **{CACHE: first[CACHE]})

    pair.assert_agree(two_turns)


@also_for("Llama")
def test_assisted_decoding(pair, device, family):
    assistants = accelerate(tiny_model(device, family=family, num_hidden_layers=2))
    assistant_of = {pair.stock: assistants.stock, pair.fast: assistants.fast}
    options = {"max_new_tokens": 12, "eos_token_id": 0, "pad_token_id": 0}
    pair.assert_agree(
        lambda model: generate(model, tokens(1, 5, device), assistant_model=assistant_of[model], **options)
    )


@needs_transformers("4.39", "prompt lookup")
@also_for("Qwen2")
def test_prompt_lookup_decoding(pair, device):
    ids = tokens(1, 6, device).repeat(1, 3)
    options = {"prompt_lookup_num_tokens": 4, "max_new_tokens": 12, "eos_token_id": 0, "pad_token_id": 0}
    pair.assert_agree(lambda model: generate(model, ids, **options))
