"""examples/demo.py, on tiny models saved to a folder."""

import functools
import re
import runpy
import sys
from pathlib import Path

import pytest
import tokenizers
import transformers

from .families import POSITIONS, VOCABULARY
from .helpers import stock_blocks_allowed, tiny_model

DEMO = Path(__file__).parents[3] / "examples" / "demo.py"


@pytest.fixture
def run_demo(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", [str(DEMO), *map(str, arguments)])
        with stock_blocks_allowed(), pytest.raises(SystemExit) as stop:
            runpy.run_path(str(DEMO), run_name="__main__")
        return stop.value.code, *capsys.readouterr()

    return run


def save_with_tokenizer(model, folder):
    """Every word of the tokenizer holds a terminal's escape sequence."""
    words = {f"word{index}\x1b[2J\x9b\r": index for index in range(VOCABULARY)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token=next(iter(words))))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def test_it_prints_the_same_text_twice_without_control_codes(run_demo, tmp_path):
    status, out, _ = run_demo("--model", save_with_tokenizer(tiny_model("cpu"), tmp_path), "--prompt", "Once upon")
    assert status == 0
    results = dict(re.findall(r"(\w+): [\d.]+ tokens/s\n(Once upon.*)", out))
    assert results["opsmith"] == results["transformers"]
    assert results["opsmith"].count("word") == 64
    assert out.replace("\n", "").isprintable()


def test_random_weights_load_nothing(run_demo, monkeypatch):
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", None)
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", None)
    # The full shape would take longer than all the other tests of the demo.
    monkeypatch.setattr(transformers, "GPT2Config", functools.partial(transformers.GPT2Config, n_layer=1, n_embd=24))
    status, out, _ = run_demo("--random-weights")
    assert status == 0
    assert re.findall(r"(\w+): [\d.]+ tokens/s", out) == ["transformers", "opsmith"]


def test_a_folder_without_a_model(run_demo, tmp_path):
    status, _, err = run_demo("--model", tmp_path)
    assert status == 1
    assert f"error: cannot load {tmp_path}" in err


def test_an_unsupported_model(run_demo, tmp_path):
    config = transformers.OpenAIGPTConfig(vocab_size=VOCABULARY, n_embd=8, n_layer=1, n_head=1)
    status, _, err = run_demo("--model", save_with_tokenizer(transformers.OpenAIGPTLMHeadModel(config), tmp_path))
    assert status == 1
    assert "is not supported" in err


@pytest.mark.parametrize("words", [0, POSITIONS])
def test_an_empty_or_too_long_prompt(run_demo, tmp_path, words):
    status, _, err = run_demo("--model", save_with_tokenizer(tiny_model("cpu"), tmp_path), "--prompt", "a " * words)
    assert status == 1
    assert f"the prompt has {words} tokens" in err
