"""The model's own `generate` on the C++ engine: beams, guidance, embeddings, users' code and what it returns."""

import functools

import pytest
import torch
import transformers
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList

from opsmith.inference import engine_loop
from opsmith.inference.description import Ends
from opsmith.inference.engine_loop import Loop
from opsmith.inference.families import parts
from opsmith.inference.generation_options import Decoding, Guidance, Prompts
from opsmith.inference.patching.override import override_of

from .families import VOCABULARY, also_for, for_families
from .helpers import (
    CACHE,
    accelerate,
    assert_close,
    generate,
    in_our_loop,
    left_padded,
    needs_transformers,
    randomize,
    recorded_fallbacks,
    tiny_model,
    tokens,
)

INDEX_TTS = {"do_sample": True, "top_k": 30, "top_p": 0.8, "temperature": 0.8, "repetition_penalty": 10.0}
DRAWS_BEAMS = needs_transformers("4.41", "one method for beams")
# So many that beams and rows end at different times.
STOPS = {"eos_token_id": list(range(3, VOCABULARY, 14)), "pad_token_id": 1}
EVERYTHING = dict.fromkeys(["return_dict_in_generate", "output_scores", "output_logits", "output_hidden_states"], True)


@pytest.fixture(autouse=True)
def steps_are_queued_ahead(monkeypatch):
    """As on a GPU. test_engine_generate.py has the CPU's order."""
    monkeypatch.setattr(engine_loop, "_ASYNCHRONOUS", ("cpu", "cuda"))


def describe(options):
    return "-".join(options) or "defaults"


def both(pair, device, *inputs, **options):
    """Ours and stock's, which must leave torch's generator alike."""
    expected = generate(pair.stock, *inputs, **options)
    next_draws = torch.rand(3, device=device)
    with in_our_loop(pair.engine):
        actual = generate(pair.fast, *inputs, **options)
    assert torch.equal(torch.rand(3, device=device), next_draws)
    return actual, expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {**STOPS, "num_return_sequences": 3},
        {**STOPS, "length_penalty": 2.0, "min_new_tokens": 3},
        {**STOPS, "length_penalty": -1.0, "pad_token_id": 0},
        {**STOPS, "early_stopping": True, "num_return_sequences": 2},
        {**STOPS, "early_stopping": "never"},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.5},
        pytest.param({**STOPS, "do_sample": True, "top_k": 0}, marks=DRAWS_BEAMS),
        pytest.param({**INDEX_TTS, "eos_token_id": 5, "pad_token_id": 5, "length_penalty": 0.0}, marks=DRAWS_BEAMS),
        pytest.param({"do_sample": True, "top_p": 0.01, "min_p": 0.9}, marks=DRAWS_BEAMS),
    ],
    ids=describe,
)
def test_beams(pair, device, options):
    ids, mask = left_padded([0, 30], 37, device)
    assert_close(*both(pair, device, ids, attention_mask=mask, num_beams=3, max_new_tokens=30, **options))


@for_families("Llama", "Mistral")
@pytest.mark.parametrize("options", [{"num_beams": 4}, {"do_sample": True, "num_return_sequences": 4}], ids=describe)
def test_rows_that_share_a_prompts_pages(pair, device, options):
    assert_close(*both(pair, device, tokens(2, 70, device), max_new_tokens=20, **options))


@also_for("Llama")
@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {**INDEX_TTS, "num_return_sequences": 2}], ids=describe)
def test_padded_embeddings(pair, device, options):
    ids, mask = left_padded([0, 3], 40, device)
    inputs = {"inputs_embeds": pair.stock.get_input_embeddings()(ids) * 0.9, "attention_mask": mask}
    assert_close(*both(pair, device, **inputs, max_new_tokens=12, bos_token_id=1, **STOPS, **options))


@also_for("Llama")
@pytest.mark.parametrize("negative", [0, 4], ids=["no-negative-prompt", "negative-prompt"])
def test_guidance_scale(pair, device, negative):
    options = {"negative_prompt_ids": tokens(2, negative, device, seed=1)} if negative else {}
    options |= {"guidance_scale": 2.5, "max_new_tokens": 16, "do_sample": True, "repetition_penalty": 1.3, **STOPS}
    assert_close(*both(pair, device, tokens(2, 6, device), **options))
    assert pair.engine.stats()["head"] == {}, "the negative prompt went through the model's forward"


class StopAtAMultipleOfSeven(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 7 == 0


def favour_the_last_token_plus_one(ids, scores):
    """It draws too, so it must be called just when stock calls it."""
    return scores.scatter_add(1, (ids[:, -1:] + 1) % VOCABULARY, 3 * torch.rand(len(ids), 1, device=ids.device))


@pytest.mark.parametrize("stops", [{}, STOPS], ids=["no-padding", "padding"])
def test_a_users_processor_and_criterion(pair, device, stops):
    options = {
        "logits_processor": LogitsProcessorList([favour_the_last_token_plus_one]),
        "stopping_criteria": StoppingCriteriaList([StopAtAMultipleOfSeven()]),
    }
    actual, expected = both(pair, device, tokens(3, 5, device), max_new_tokens=60, **INDEX_TTS, **options, **stops)
    assert_close(actual, expected)
    assert actual.shape[1] < 65


def test_a_users_processor_sees_the_beams(pair, device):
    options = {"logits_processor": LogitsProcessorList([favour_the_last_token_plus_one]), "num_beams": 3}
    assert_close(*both(pair, device, tokens(2, 5, device), max_new_tokens=12, **options))


def test_a_change_of_the_model_that_beams_cannot_follow_is_an_error(pair, device):
    def hook_the_head(ids, scores):
        pair.fast.lm_head.register_forward_hook(lambda module, args, out: -out)
        return scores

    with pytest.raises(RuntimeError, match="has changed the model"):
        generate(pair.fast, tokens(1, 5, device), max_new_tokens=4, num_beams=2, logits_processor=[hook_the_head])


def test_outputs_follow_a_change_of_the_model(pair, device):
    def run(model):
        def hook_the_head(ids, scores):
            if ids.shape[1] == 7:
                model.lm_head.register_forward_hook(lambda module, args, out: -out)
                model.base_model.ln_f.register_forward_hook(lambda module, args, out: out.flip(-1))
            return scores

        output = generate(model, tokens(2, 5, device), max_new_tokens=6, logits_processor=[hook_the_head], **EVERYTHING)
        continued = model(output.sequences[:, -1:], **{CACHE: output[CACHE]}).logits
        return output.sequences, output.logits, output.hidden_states, continued

    with recorded_fallbacks():
        pair.assert_agree(run)


def test_a_processor_that_keeps_its_state_on_the_model(pair, device):
    def remember(ids, scores):
        setattr(pair.fast, f"scores_{len(vars(pair.fast))}", scores)
        return scores

    assert_close(*both(pair, device, tokens(1, 5, device), max_new_tokens=4, num_beams=2, logits_processor=[remember]))


@pytest.mark.parametrize("options", [{}, INDEX_TTS], ids=describe)
def test_a_processor_that_cuts_the_vocabulary_short(pair, device, options):
    options = {**options, "repetition_penalty": 1.0, "logits_processor": [lambda ids, scores: scores[:, :50]]}
    assert_close(*both(pair, device, tokens(2, 5, device), max_new_tokens=8, **options))


@DRAWS_BEAMS
def test_drawn_beams_that_outnumber_the_allowed_sequences(pair, device):
    def allowed(row, ids):
        return [10, 11] if len(ids) == 5 else [3]

    options = {"prefix_allowed_tokens_fn": allowed, "eos_token_id": 3, "pad_token_id": 1, "num_beams": 4}
    actual = generate(pair.fast, tokens(1, 5, device), max_new_tokens=6, do_sample=True, **options)
    assert_close(actual, generate(pair.stock, tokens(1, 5, device), max_new_tokens=6, **options))
    assert pair.engine.stats()["generate"] == {"opsmith": 1}


class MakeTheLastTokenEven(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        input_ids[:, -1] -= input_ids[:, -1] % 2
        return input_ids[:, -1] < 0


def test_a_criterion_that_edits_the_last_tokens(pair, device):
    options = {"stopping_criteria": StoppingCriteriaList([MakeTheLastTokenEven()]), "max_new_tokens": 12}
    assert_close(*both(pair, device, tokens(3, 5, device), **options))
    with pytest.raises(RuntimeError, match="repetition penalty"):
        generate(pair.fast, tokens(3, 5, device), repetition_penalty=1.5, **options)


def test_stop_iteration_reaches_the_caller(pair, device):
    def cancel(ids, scores):
        raise StopIteration

    with pytest.raises(StopIteration):
        generate(pair.fast, tokens(1, 5, device), max_new_tokens=4, logits_processor=[cancel])


class WithItsOwnCache(transformers.GPT2LMHeadModel):
    def generate(self, ids, **options):
        of_another_prompt = self(ids[:, :-1].flip(1), use_cache=True)[CACHE]
        return super().generate(ids, **options, **{CACHE: of_another_prompt})


class WithOtherCopies(transformers.GPT2LMHeadModel):
    def _expand_inputs_for_generation(self, *args, **kwargs):
        ids, others = super()._expand_inputs_for_generation(*args, **kwargs)
        return torch.cat([ids[:1], ids[1:].flip(1)]), others


@pytest.mark.parametrize(("kind", "copies"), [(WithItsOwnCache, 1), (WithOtherCopies, 2)], ids=["cache", "copies"])
def test_a_subclass_that_prepares_the_loops_inputs(device, kind, copies):
    pair = accelerate(tiny_model(device, kind))
    options = {"max_new_tokens": 12, "do_sample": True, "num_return_sequences": copies}
    pair.assert_agree(lambda model: generate(model, tokens(1, 9, device), **options))


def test_a_wrapped_generate_keeps_the_engines_loop(pair, device):
    inner = pair.fast.generate
    pair.fast.generate = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))
    assert pair.fast.generate.__name__ == "generate"
    assert_close(*both(pair, device, tokens(1, 5, device), max_new_tokens=4))


def finite(scores):
    return [each.nan_to_num(neginf=-50) for each in scores]


@also_for("Llama", "Mistral")
@pytest.mark.parametrize("options", [{**INDEX_TTS, **STOPS}, {"num_beams": 3, "num_return_sequences": 2}], ids=describe)
def test_what_return_dict_in_generate_returns(pair, device, options):
    ids, mask = left_padded([2] if "num_beams" in options else [0, 2, 1], 40, device)
    actual, expected = both(pair, device, ids, attention_mask=mask, max_new_tokens=9, **EVERYTHING, **options)
    assert (type(actual), list(actual)) == (type(expected), list(expected))
    assert isinstance(actual[CACHE], type(expected[CACHE]))
    for name in {"sequences", "sequences_scores", "beam_indices"} & actual.keys():
        assert_close(actual[name], expected[name])
    assert_close(finite(actual.scores), finite(expected.scores))
    assert_close(finite(actual.logits), finite(expected.logits))
    assert_close(actual.hidden_states[1:], expected.hidden_states[1:])
    assert_close(*([each[:, 2:] for each in output.hidden_states[0]] for output in (actual, expected)))
    if "num_beams" not in options:
        more = torch.nn.functional.pad(mask, (0, actual.sequences.shape[1] - 40), value=1)
        inputs = {"input_ids": actual.sequences[:, -1:], "attention_mask": more}
        assert_close(*(pair.stock(**inputs, **{CACHE: output[CACHE]}).logits for output in (actual, expected)))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True, "return_dict_in_generate": True, "use_cache": False}, "no cache"),
        ({"num_beams": 2, "max_time": 1e6}, "stopping criteria"),
        ({"prompt_lookup_num_tokens": 2, "eos_token_id": 0, "pad_token_id": 0}, "way of decoding"),
    ],
    ids=["hidden-states", "beams", "lookup"],
)
def test_stats_say_why_transformers_loop_ran(pair, device, options, reason):
    actual, expected = (
        generate(each, tokens(1, 5, device), max_new_tokens=4, **options) for each in (pair.fast, pair.stock)
    )
    assert_close(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    [found] = pair.engine.stats()["fallbacks"]["generate"]
    assert reason in found


def test_a_remembered_config_follows_lengths_and_edits(pair, device):
    ids = tokens(2, 5, device)
    for length in (3, 9):
        assert_close(*both(pair, device, ids, max_new_tokens=length))
    pair.change_both(lambda model: setattr(model.generation_config, "suppress_tokens", [0]))
    both(pair, device, ids, max_new_tokens=9)
    pair.change_both(lambda model: model.generation_config.suppress_tokens.extend(range(150)))
    assert both(pair, device, ids, max_new_tokens=9)[0][:, 5:].min() >= 150
    with pytest.raises(ValueError, match="max_new_tokens"):
        pair.fast.generate(ids, max_new_tokens=0)


def test_a_new_head_is_noticed(pair, device):
    both(pair, device, tokens(1, 5, device), max_new_tokens=4)
    pair.change_both(lambda model: setattr(model, "lm_head", torch.nn.Linear(64, VOCABULARY).to(device)))
    assert_close(*both(pair, device, tokens(1, 5, device), max_new_tokens=8))


@for_families("Llama")
@needs_transformers("4.46", "min_p")
@pytest.mark.parametrize("order", ["penalty temperature min_p top_p", "temperature top_k top_p penalty"])
def test_a_packages_own_loop(family, device, order):
    """As in Chatterbox: its own table, head and learned positions beside RoPE, and guidance on the raw logits."""
    pair = accelerate(tiny_model(device, family=family))
    ends = torch.nn.ModuleList([torch.nn.Embedding(90, 64), torch.nn.Embedding(50, 64), torch.nn.Linear(64, 90)])
    table, positions, head = randomize(ends).to(device)
    kinds = {
        "penalty": transformers.RepetitionPenaltyLogitsProcessor(3.0),
        "temperature": transformers.TemperatureLogitsWarper(0.8),
        "min_p": transformers.MinPLogitsWarper(0.1),
        "top_k": transformers.TopKLogitsWarper(9),
        "top_p": transformers.TopPLogitsWarper(0.8),
    }
    processors, once = LogitsProcessorList(map(kinds.get, order.split())), order.endswith("penalty")
    start, prefix = tokens(1, 30, device) % 90, torch.randn(2, 7, 64, device=device)

    torch.manual_seed(0)
    ids, embeddings, expected = start, prefix, []
    for index in range(20):
        hidden = pair.stock.base_model(inputs_embeds=embeddings).last_hidden_state[:, -1]
        positive, negative = head(hidden).split(1)
        scores = processors(ids[:, 30:] if once and index else ids, positive + 0.5 * (positive - negative))
        token = torch.multinomial(scores.softmax(-1), 1)
        expected.append((token[0], hidden[:1]))
        ids = torch.cat([ids, token], dim=1)
        embeddings = torch.cat([embeddings, (table(token) + positions.weight[index + 1]).expand(2, -1, -1)], dim=1)
    next_draws = torch.rand(3, device=device)

    torch.manual_seed(0)
    guidance = Guidance(Prompts(start, prefix[1:], next_position=1), 1.5, normalizes=False)
    loop = Loop(
        override_of(pair.fast.base_model),
        Ends([parts.table(table), parts.table(positions)], None, parts.projection(head)),
        Prompts(start, prefix[:1], next_position=1, penalized_once=once),
        Decoding(45, processors, do_sample=True, guidance=guidance),
        hidden_states=True,
    )
    assert_close([(step.tokens, step.hidden) for _, step in zip(range(20), loop, strict=False)], expected)
    assert torch.equal(torch.rand(3, device=device), next_draws), "it drew for a token that nobody took"
