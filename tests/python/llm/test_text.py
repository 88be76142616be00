"""From tokens to text, and where a text stops."""

import random
from unittest import mock

import pytest

import opsmith
from opsmith.llm.detokenizer import Detokenizer, StopStrings
from opsmith.llm.tokenizer import Tokenizer

from . import folders
from .folders import END, PROSE, greedy


@pytest.fixture(params=[folders.byte_level_tokenizer, folders.sentencepiece_tokenizer], ids=lambda make: make.__name__)
def tokenizer(request, tmp_path):
    folders.save_tokenizer(tmp_path, request.param())
    return Tokenizer(tmp_path)


def one_by_one(tokenizer, prompt, tokens, skips_special=True):
    detokenizer = Detokenizer(tokenizer, prompt, skips_special)
    return [*(detokenizer.add([token], is_last=False) for token in tokens), detokenizer.add([], is_last=True)]


def test_a_text_comes_back_in_whole_characters(tokenizer):
    draw = random.Random(0)
    for _ in range(200):
        prompt, rest = (draw.choice("x日🎉") + "".join(draw.choices(PROSE, k=draw.randint(0, 12))) for _ in range(2))
        start, whole = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, f"{prompt} {rest}"))
        if prompt.endswith(" "):
            continue
        tokens = whole[len(start) :]
        for silent in (END, folders.VOCABULARY - 1):
            tokens.insert(draw.randint(0, len(tokens)), silent)
        assert "".join(one_by_one(tokenizer, start, tokens)) == f" {rest}"


def test_special_tokens_are_shown_on_request(tokenizer):
    assert "".join(one_by_one(tokenizer, [], [END, END], skips_special=False)) == "</s></s>"


def test_a_character_that_is_cut_off_is_marked(tokenizer):
    tokens = tokenizer.encode("the 𝄞", add_special_tokens=False)[:-1]
    *pieces, last = one_by_one(tokenizer, [], tokens)
    assert ("".join(pieces), set(last)) == ("the ", {"\ufffd"})


@pytest.mark.parametrize("repeated", ["the", "</s>", "half a character"])
def test_the_work_is_linear(tokenizer, repeated):
    token = tokenizer.encode("𝄞" if " " in repeated else repeated, add_special_tokens=False)[-1]
    tokenizer.backend_tokenizer = backend = mock.Mock(wraps=tokenizer.backend_tokenizer)
    one_by_one(tokenizer, [token] * 1000, [token] * 1000)
    assert sum(len(call.args[0]) for call in backend.decode.call_args_list) < 100 * 1000


def test_no_part_of_a_stop_string_gets_out():
    draw = random.Random(0)
    for _ in range(500):
        stops = ["".join(draw.choices("abc", k=draw.randint(2, 5))) for _ in range(2)]
        pieces = ["".join(draw.choices("abc", k=draw.randint(0, 3))) for _ in range(8)]
        watcher, seen, passed = StopStrings(stops, keeps_stop=False), "", ""
        for count, piece in enumerate(pieces, start=1):
            certain, stop = watcher.add(piece, may_stop=True, is_last=count == len(pieces))
            seen, passed = seen + piece, passed + certain
            assert (stop is not None) == any(each in seen for each in stops)
            if stop:
                seen = seen[: min(seen.find(each) for each in stops if each in seen)]
                break
            assert len(seen) - len(passed) < max(map(len, stops))
        assert passed == seen


@pytest.fixture
def free(llm):
    """What the model writes when nothing stops it."""
    return llm.generate(PROSE, greedy(60))[0].outputs[0]


def test_stop_strings(llm, free):
    stop = free.text[12:17]
    before = free.text[: free.text.index(stop)]
    plain, kept = llm.generate(
        [PROSE] * 2, [greedy(60, stop=stop), greedy(60, stop=[stop, "☃"], include_stop_str_in_output=True)]
    )
    output = plain.outputs[0]
    assert (output.text, output.finish_reason, output.stop_reason) == (before, "stop", stop)
    assert output.token_ids == free.token_ids[: len(output.token_ids)] != free.token_ids
    assert kept.outputs[0].text == before + stop
    assert "".join(llm.stream(PROSE, greedy(4000, stop=stop))) == before
    assert llm.generate(PROSE, greedy(60, stop=stop, min_tokens=60))[0].outputs[0] == free
    assert (free.finish_reason, free.stop_reason) == ("length", None)
    assert llm.stats()["steps"] < 300


@pytest.mark.parametrize("named_by", ["the call", "generation_config", "tokenizer_config"])
def test_stop_tokens(tiny, device, free, tmp_path, named_by):
    token = next(token for token in free.token_ids[5:] if token < len(tiny.tokenizer))
    tokens = free.token_ids[: free.token_ids.index(token) + 1]
    files = {
        "generation_config": {"eos_token_id": [END, token]},
        "tokenizer_config": {"eos_token": tiny.tokenizer.convert_ids_to_tokens(token)},
    }
    llm = tiny.copy(tmp_path / "copy", **{name: keys for name, keys in files.items() if name == named_by}).open(device)
    ids = [token] if named_by == "the call" else None
    settings = [{}, {"ignore_eos": True}, {"min_tokens": 30}]
    results = llm.generate([PROSE] * 3, [greedy(60, stop_token_ids=ids, **each) for each in settings])
    output, ignoring, longer = (result.outputs[0] for result in results)
    assert (output.token_ids, output.finish_reason, output.stop_reason) == (tokens, "stop", token if ids else None)
    assert output.text == tiny.tokenizer.decode(tokens[:-1], skip_special_tokens=True)
    assert ignoring == (output if ids else free)
    assert len(longer.token_ids) > 30
    assert token not in longer.token_ids[:30]


def test_the_models_length_ends_a_text(tiny, device):
    llm = tiny.open(device, max_model_len=20)
    for params in (greedy(None), greedy(100)):
        output = llm.generate({"prompt_token_ids": [5] * 12}, params)[0].outputs[0]
        assert (len(output.token_ids), output.finish_reason) == (8, "length")


def test_truncation_and_padding_in_the_file_are_not_applied(tmp_path):
    backend = folders.byte_level_tokenizer()
    expected = backend.encode(PROSE).ids
    backend.enable_truncation(4)
    backend.enable_padding(length=200)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(tmp_path)([PROSE]).input_ids == [expected]


def test_default_settings_come_from_the_generation_config(tiny, tmp_path):
    saved = tiny.copy(tmp_path / "copy", generation_config={"top_k": 1, "temperature": 0.6, "max_new_tokens": 21.0})
    llm = saved.open()
    assert llm.get_default_sampling_params() == opsmith.SamplingParams(top_k=1, temperature=0.6, max_tokens=21)
    assert llm.generate({"prompt_token_ids": [5]})[0].outputs[0].token_ids == tiny.greedy([5], 21)
    assert saved.open(generation_config="vllm").get_default_sampling_params() == opsmith.SamplingParams()
