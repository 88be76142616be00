"""Bad input fails its own call with a clear error, and costs nothing else."""

import copy
import math
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import opsmith

from .folders import VOCABULARY, assert_idle, greedy, token_lists, tokens_of


@pytest.mark.parametrize(
    ("prompt", "kind", "words"),
    [
        ({"prompt_token_ids": []}, ValueError, "empty"),
        ({"prompt_token_ids": [5] * 4096}, ValueError, "4,?096"),
        ({"prompt_token_ids": [VOCABULARY]}, ValueError, str(VOCABULARY)),
        ({"prompt_token_ids": [-1]}, ValueError, "-1"),
        ({"prompt_token_ids": [2**32 + 5]}, ValueError, "out of range"),
        ({"prompt_token_ids": [1.5]}, TypeError, "must be an int"),
        ({"prompt_embeds": torch.zeros(4, 32)}, ValueError, r"\[length, 64\]"),
        ({"prompt_embeds": torch.zeros(2, 4, 64)}, ValueError, r"\[length, 64\]"),
        ({"prompt_embeds": [[0.0] * 64, [0.0] * 63]}, ValueError, r"\[length, 64\]"),
        ({"prompt_embeds": torch.zeros(0, 64)}, ValueError, "empty"),
        ({"prompt_embeds": torch.full((2, 64), math.nan)}, (ValueError, RuntimeError), "finite|NaN"),
        ({"prompt": "a", "multi_modal_data": {}}, ValueError, "multi_modal_data"),
        ({"role": "user", "content": "a"}, ValueError, "one of the keys"),
        pytest.param("a" * 10**6, ValueError, "1,000,000 characters", id="long"),
        pytest.param("\ud800", ValueError, "not valid Unicode", id="surrogate"),
        (None, TypeError, "NoneType"),
    ],
)
def test_prompts(llm, tiny, prompt, kind, words):
    other = llm.stream({"prompt_token_ids": [5]}, greedy(6, detokenize=False))
    with pytest.raises(kind, match=f"(?=.*prompt 1).*({words})"):
        llm.generate(["good", prompt], greedy(100))
    assert list(other) == tiny.greedy([5], 6)


@pytest.mark.parametrize(
    "setting",
    [
        {"temperature": -1},
        {"temperature": math.nan},
        {"temperature": "1"},
        {"top_p": 0},
        {"top_k": 1.5},
        {"n": 0},
        {"max_tokens": 0},
        {"max_tokens": 2**70},
        {"min_tokens": 17},
        {"logprobs": 21},
        {"stop": [""]},
        {"stop_token_ids": [-1]},
        {"seed": 0.5},
        {"presence_penalty": 0.5},
        {"prompt_logprobs": 0},
        {"temprature": 1},
    ],
    ids=str,
)
def test_settings(tiny, setting):
    ((name, value),) = setting.items()
    with pytest.raises((TypeError, ValueError), match=name):
        opsmith.SamplingParams(**setting)
    params = opsmith.SamplingParams()
    with pytest.raises((AttributeError, TypeError, ValueError), match=name):
        setattr(params, name, value)
        tiny.open().generate("a", params)


@pytest.mark.parametrize(
    "option",
    [
        {"dtype": "int8"},
        {"weights": "int3"},
        {"device": "tpu"},
        {"device": "cuda:99"},
        {"max_model_len": 10**6},
        {"max_num_seqs": "many"},
        {"tensor_parallel_size": 2},
        {"quantization": "awq"},
        {"colour": "red"},
    ],
    ids=str,
)
def test_options(tiny, option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        tiny.open(**option)


def test_harmless_keywords_of_vllm_are_taken(tiny):
    llm = tiny.open(dtype="auto", tensor_parallel_size=1, gpu_memory_utilization=0.9, trust_remote_code=True)
    params = greedy(4, top_k=-1, presence_penalty=0.0, stop=None)
    (result,) = llm.generate(prompts=[5, 6], sampling_params=params, use_tqdm=False, lora_request=None)
    assert result.outputs[0].token_ids == tiny.greedy([5, 6], 4)
    assert llm.generate([]) == []


def test_a_request_that_can_never_fit(llm, tiny, device):
    small = tiny.open(device, kv_cache_memory_bytes=2 * llm.stats()["page_bytes"])
    with pytest.raises(ValueError, match=r"prompt 1.*cache"):
        tokens_of(small, [[5], [5] * 200], greedy(4))
    assert_idle(small)
    assert tokens_of(small, [[5] * 20], greedy(4)) == [tiny.greedy([5] * 20, 4)]


@pytest.mark.parametrize("skew", [1, 7])
def test_scores_that_are_not_finite_do_not_spread(tiny, device, tmp_path, skew):
    """The bad token follows a shared page, and `skew` moves it within attention's tiles."""
    saved = tiny.copy(tmp_path / "copy")
    tensors = load_file(tiny.folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"]).clone()
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"].index_fill(0, torch.tensor(2), math.nan)
    save_file(tensors, saved.folder / "model.safetensors")
    (start,) = token_lists(96)
    llm = saved.open(device, max_num_batched_tokens=64 + skew)
    with pytest.raises(RuntimeError, match="not finite"):
        tokens_of(llm, [start + 20 * [2]], greedy(4))
    assert tokens_of(llm, [[*start, 5]], greedy(4)) == [tiny.greedy([*start, 5], 4)]
    assert_idle(llm)


def test_wrong_calls(llm):
    for call, kind, words in [
        (lambda: llm.generate(["a", "b"], [greedy(1)]), ValueError, "2 prompts, but 1"),
        (lambda: llm.generate("a", {"temperature": 0}), TypeError, "opsmith.SamplingParams"),
        (lambda: llm.stream(["a", "b"]), ValueError, "one prompt"),
        (lambda: llm.stream("a", greedy(1, n=2)), ValueError, "n=1"),
        (lambda: llm.stream({"prompt_token_ids": []}), ValueError, "empty"),
        (lambda: llm.chat("Hello"), TypeError, "role"),
        (lambda: llm.chat([]), ValueError, "at least one message"),
        (lambda: llm.chat([{"role": "user", "content": [{"image_url": ""}]}]), TypeError, "must be text"),
        (lambda: llm.chat([{"role": "user"}], continue_final_message=True), ValueError, "add_generation_prompt"),
        (lambda: copy.copy(llm), TypeError, "each process"),
    ]:
        with pytest.raises(kind, match=words):
            call()


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer_config.json", "config.json", "model.safetensors"])
def test_a_truncated_file_is_named(tiny, tmp_path, file):
    saved = tiny.copy(tmp_path / "copy")
    (saved.folder / file).write_bytes((tiny.folder / file).read_bytes()[:-30])
    with pytest.raises(ValueError, match=rf"\b{file}"):
        saved.open()


def test_a_missing_package_names_the_extra(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    with pytest.raises(ModuleNotFoundError, match=r'(?s)tokenizers.*pip install "\.\[llm\]"'):
        tiny.open()
